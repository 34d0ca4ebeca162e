# Optional: kustomization.yaml says how to add it.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ingest
spec:
  replicas: 1
  serviceName: ingest
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app: ingest }
  template:
    metadata:
      labels: { app: ingest }
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: ingest
          image: lendstream
          args: [ingest, /config/mapping.toml, --data-dir, /data/state, --host, 0.0.0.0, --port, "8080"]
          envFrom:
            - configMapRef: { name: kafka }
            - secretRef: { name: kafka, optional: true }
          ports: [{ name: http, containerPort: 8080 }]
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 120 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 30, timeoutSeconds: 5, failureThreshold: 10 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 5, timeoutSeconds: 5 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: mapping, mountPath: /config }
            - { name: kafka-tls, mountPath: /kafka-tls, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: mapping, configMap: { name: mapping } }
        - { name: kafka-tls, secret: { secretName: kafka-tls, optional: true, defaultMode: 288 } } # 0440
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: ingest
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: ingest }
  ports: [{ name: http, port: 8080, targetPort: http }]
