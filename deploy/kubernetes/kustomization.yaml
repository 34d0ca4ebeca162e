# Set the image, the broker and lendstream.toml, create the Secret (docs/deployment.md), then: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lendstream

resources: [topics.yaml, worker.yaml, gateway.yaml, dispatcher.yaml, recorder.yaml, monitor.yaml]

images:
  - { name: lendstream, newName: registry.example.com/lendstream, newTag: 0.1.0 }

configMapGenerator:
  - name: kafka
    literals: ["LENDSTREAM_BROKER=kafka.kafka.svc:9092"]
  # Its name carries a hash of the file, so a change of policy restarts the workers one by one.
  - name: policy
    files: [lendstream.toml]
