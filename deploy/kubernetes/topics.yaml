# Creates the topics, or checks them. Until it has run, the other pods exit and are restarted.
apiVersion: batch/v1
kind: Job
metadata:
  name: topics
spec:
  ttlSecondsAfterFinished: 60
  template:
    metadata:
      labels: { app: topics }
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: topics
          image: lendstream
          args: [topics, --partitions, "4"]
          envFrom:
            - configMapRef: { name: kafka }
            - secretRef: { name: kafka, optional: true }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: kafka-tls, mountPath: /kafka-tls, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: kafka-tls, secret: { secretName: kafka-tls, optional: true, defaultMode: 288 } } # 0440
        - { name: tmp, emptyDir: {} }
