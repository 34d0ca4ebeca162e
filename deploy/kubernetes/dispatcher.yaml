apiVersion: apps/v1
kind: Deployment
metadata:
  name: dispatcher
spec:
  replicas: 1
  selector:
    matchLabels: { app: dispatcher }
  template:
    metadata:
      labels: { app: dispatcher }
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: dispatcher
          image: lendstream
          args: [dispatch, --host, 0.0.0.0, --port, "8080"]
          envFrom:
            - configMapRef: { name: kafka }
            - secretRef: { name: kafka, optional: true }
          env:
            - name: LENDSTREAM_TOKEN
              valueFrom: { secretKeyRef: { name: lendstream, key: monitor-token } }
            - name: LENDSTREAM_WEBHOOK_URL
              valueFrom: { secretKeyRef: { name: lendstream, key: webhook-url } }
            - name: LENDSTREAM_WEBHOOK_SECRET
              valueFrom: { secretKeyRef: { name: lendstream, key: webhook-secret } }
          ports: [{ name: http, containerPort: 8080 }]
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 30, timeoutSeconds: 5, failureThreshold: 10 }
          readinessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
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
---
# For Prometheus to find each pod.
apiVersion: v1
kind: Service
metadata:
  name: dispatcher
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: dispatcher }
  ports: [{ name: http, port: 8080, targetPort: http }]
