# For a Prometheus inside the cluster, with the Secret `lendstream` mounted at /run/secrets.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: lendstream-worker
    dns_sd_configs: [{ names: [worker.lendstream.svc.cluster.local], type: A, port: 8080 }]
  - job_name: lendstream-gateway
    authorization: { credentials_file: /run/secrets/gateway-token }
    dns_sd_configs: [{ names: [gateway-pods.lendstream.svc.cluster.local], type: A, port: 8080 }]
  - job_name: lendstream-dispatcher
    authorization: { credentials_file: /run/secrets/monitor-token }
    dns_sd_configs: [{ names: [dispatcher.lendstream.svc.cluster.local], type: A, port: 8080 }]
  - job_name: lendstream-recorder
    authorization: { credentials_file: /run/secrets/monitor-token }
    dns_sd_configs: [{ names: [recorder.lendstream.svc.cluster.local], type: A, port: 8080 }]
  - job_name: lendstream-monitor
    authorization: { credentials_file: /run/secrets/monitor-token }
    dns_sd_configs: [{ names: [monitor.lendstream.svc.cluster.local], type: A, port: 8080 }]
  # Has no target where ingest does not run.
  - job_name: lendstream-ingest
    dns_sd_configs: [{ names: [ingest.lendstream.svc.cluster.local], type: A, port: 8080 }]
