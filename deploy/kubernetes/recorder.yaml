# Exactly one. Its volume holds the only lasting copy of the events and decisions: back it up.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: recorder
spec:
  replicas: 1
  serviceName: recorder
  selector:
    matchLabels: { app: recorder }
  template:
    metadata:
      labels: { app: recorder }
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: recorder
          image: lendstream
          args: [record, --out, /data/history, --host, 0.0.0.0, --port, "8080"]
          envFrom:
            - configMapRef: { name: kafka }
            - secretRef: { name: kafka, optional: true }
          env:
            - name: LENDSTREAM_TOKEN
              valueFrom: { secretKeyRef: { name: lendstream, key: monitor-token } }
          ports: [{ name: http, containerPort: 8080 }]
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 30, timeoutSeconds: 5, failureThreshold: 10 }
          readinessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: kafka-tls, mountPath: /kafka-tls, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: kafka-tls, secret: { secretName: kafka-tls, optional: true, defaultMode: 288 } } # 0440
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 50Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: recorder
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: recorder }
  ports: [{ name: http, port: 8080, targetPort: http }]
