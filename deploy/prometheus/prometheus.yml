# For the Compose stack. Add an `alerting` section to have the alerts sent anywhere.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lendstream-worker
    static_configs: [{ targets: ["worker-1:8080", "worker-2:8080"] }]
  - job_name: lendstream-gateway
    authorization: { credentials_file: /run/secrets/gateway-token }
    static_configs: [{ targets: ["gateway:8080"] }]
  - job_name: lendstream-dispatcher
    authorization: { credentials_file: /run/secrets/monitor-token }
    static_configs: [{ targets: ["dispatcher:8080"] }]
  - job_name: lendstream-recorder
    authorization: { credentials_file: /run/secrets/monitor-token }
    static_configs: [{ targets: ["recorder:8080"] }]
  - job_name: lendstream-monitor
    authorization: { credentials_file: /run/secrets/monitor-token }
    static_configs: [{ targets: ["monitor:8080"] }]
  # Has no target where ingest does not run.
  - job_name: lendstream-ingest
    dns_sd_configs: [{ names: [ingest], type: A, port: 8080 }]
