# Adds ingest: docker compose -f compose.yaml -f compose.ingest.yaml up
services:
  ingest:
    extends: { file: compose.yaml, service: gateway }
    command: [ingest, /config/mapping.toml, --data-dir, /data/state, --host, 0.0.0.0, --port, "8080"]
    ports: !reset []
    environment: !override
      LENDSTREAM_BROKER: kafka:19092
    volumes:
      - type: bind
        source: ${LENDSTREAM_MAPPING:?the full path of your mapping}
        target: /config/mapping.toml
        read_only: true
      - ingest:/data

volumes: { ingest: {} }
