# Set the image, the broker and lendstream.toml, create the Secret (docs/operations.md), then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lendstream

# To ingest your own topics, add ingest.yaml here, and your mapping below.
resources: [topics.yaml, worker.yaml, gateway.yaml, dispatcher.yaml, recorder.yaml, monitor.yaml]

images:
  - { name: lendstream, newName: registry.example.com/lendstream, newTag: 0.1.0 }

configMapGenerator:
  - name: kafka
    literals:
      - LENDSTREAM_BROKER=kafka.kafka.svc:9092
      # - LENDSTREAM_LOG_FORMAT=json
      # Every pod mounts the Secret kafka-tls, if there is one. For a private CA or a client certificate:
      # - LENDSTREAM_TLS_CA_FILE=/kafka-tls/ca.crt
      # - LENDSTREAM_TLS_CERT_FILE=/kafka-tls/tls.crt
      # - LENDSTREAM_TLS_KEY_FILE=/kafka-tls/tls.key
  # Its name carries a hash of the file, so a change of policy restarts the workers one by one.
  - name: policy
    files: [lendstream.toml]
  # - name: mapping
  #   files: [mapping.toml]
