# One host's sidecar, with Prometheus and Grafana: docker compose -f deploy/compose/compose.yaml up -d --build
name: rankwatch

x-sidecar: &sidecar
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - /run/rankwatch:/run/rankwatch
    - incidents:/var/lib/rankwatch

services:
  # Docker makes the socket's folder as root. Its owner can hand it to a group without any capability.
  prepare:
    <<: *sidecar
    user: "0:19400"
    network_mode: none
    entrypoint: [sh, -ec, "chgrp 19400 /run/rankwatch && chmod 0775 /run/rankwatch"]

  sidecar:
    <<: *sidecar
    depends_on:
      prepare: {condition: service_completed_successfully}
    uts: host
    # So that it tells the host's users from containers.
    pid: host
    ports: ["127.0.0.1:19400:19400"]
    mem_limit: 3g
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/prometheus/rules.yaml:/etc/prometheus/rules.yaml:ro
      - series:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/rankwatch/fleet.json
    volumes:
      - ../../dashboards/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../dashboards/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../dashboards/grafana:/etc/grafana/dashboards/rankwatch:ro
    restart: unless-stopped

volumes:
  incidents:
  series:
