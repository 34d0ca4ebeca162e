# One host, one Kafka node: for trials and small lenders. docs/operations.md lists the variables to set.
name: lendstream

x-environment: &environment
  LENDSTREAM_BROKER: kafka:19092

x-watched-environment: &watched-environment
  <<: *environment
  LENDSTREAM_TOKEN: ${LENDSTREAM_MONITOR_TOKEN:?make one with openssl rand -hex 24}

x-lendstream: &lendstream
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *environment

x-service: &service
  <<: *lendstream
  restart: unless-stopped
  stop_grace_period: 45s
  depends_on:
    topics: { condition: service_completed_successfully }
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/healthz')"]
    interval: 15s
    start_period: 2m

x-bundle: &bundle
  type: bind
  source: ${LENDSTREAM_BUNDLE:?the full path of a folder that lendstream train wrote}
  target: /bundle
  read_only: true

x-config: &config
  type: bind
  source: ${LENDSTREAM_CONFIG:-./kubernetes/lendstream.toml}
  target: /config/lendstream.toml
  read_only: true

services:
  kafka:
    image: apache/kafka:4.1.2
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_LISTENERS: STACK://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]
      interval: 30s
      start_period: 1m

  topics:
    <<: *lendstream
    command: [topics, --partitions, "${LENDSTREAM_PARTITIONS:-4}"]
    depends_on:
      kafka: { condition: service_healthy }

  # Each worker needs a volume of its own, so more workers are more services, not replicas.
  worker-1: &worker
    <<: *service
    command:
      [worker, --bundle, /bundle, --config, /config/lendstream.toml, --data-dir, /data/state, --host, 0.0.0.0, --port, "8080"]
    volumes: [*bundle, *config, "worker-1:/data"]
  worker-2:
    <<: *worker
    volumes: [*bundle, *config, "worker-2:/data"]

  gateway:
    <<: *service
    command: [gateway, --host, 0.0.0.0, --port, "8080"]
    ports: ["127.0.0.1:8080:8080"]
    environment:
      <<: *environment
      LENDSTREAM_TOKEN: ${LENDSTREAM_GATEWAY_TOKEN:?make one with openssl rand -hex 24}

  dispatcher:
    <<: *service
    command: [dispatch, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *watched-environment
      LENDSTREAM_WEBHOOK_URL: ${LENDSTREAM_WEBHOOK_URL:?the https URL that takes interventions}
      LENDSTREAM_WEBHOOK_SECRET: ${LENDSTREAM_WEBHOOK_SECRET:?whsec_ and the output of openssl rand -base64 32}

  recorder:
    <<: *service
    command: [record, --out, /data/history, --host, 0.0.0.0, --port, "8080"]
    environment: *watched-environment
    volumes: ["recorder:/data"]

  monitor:
    <<: *service
    command: [monitor, --bundle, /bundle, --data-dir, /data/monitor, --host, 0.0.0.0, --port, "8080"]
    environment: *watched-environment
    ports: ["127.0.0.1:8700:8080"]
    volumes: [*bundle, "monitor:/data"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [gateway-token, monitor-token]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?the password of Grafana's user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/lendstream.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/lendstream.json:/dashboards/lendstream.json:ro
      - grafana:/var/lib/grafana

secrets:
  gateway-token: { environment: LENDSTREAM_GATEWAY_TOKEN }
  monitor-token: { environment: LENDSTREAM_MONITOR_TOKEN }

volumes: { kafka: {}, worker-1: {}, worker-2: {}, recorder: {}, monitor: {}, prometheus: {}, grafana: {} }
