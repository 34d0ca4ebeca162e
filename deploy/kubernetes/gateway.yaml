apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: gateway }
  template:
    metadata:
      labels: { app: gateway }
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gateway
          image: lendstream
          args: [gateway, --host, 0.0.0.0, --port, "8080"]
          envFrom:
            - configMapRef: { name: kafka }
            - secretRef: { name: kafka, optional: true }
          env:
            - name: LENDSTREAM_TOKEN
              valueFrom: { secretKeyRef: { name: lendstream, key: gateway-token } }
          ports: [{ name: http, containerPort: 8080 }]
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 30, timeoutSeconds: 5, failureThreshold: 10 }
          readinessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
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
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: { app: gateway }
  ports: [{ name: http, port: 8080, targetPort: http }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: gateway }
---
# For Prometheus to find each pod.
apiVersion: v1
kind: Service
metadata:
  name: gateway-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: gateway }
  ports: [{ name: http, port: 8080, targetPort: http }]
