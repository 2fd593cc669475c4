# The page is at http://127.0.0.1:8000, gRPC at :8001, Grafana at :3000 and Prometheus at :9090.
name: seqserve

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Makes the starter models that the volume lacks, then exits.
  models:
    <<: *confined
    build: { context: ., target: train }
    image: seqserve-train
    pull_policy: build
    volumes: ["models:/models"]

  seqserve:
    <<: *confined
    build: { context: ., target: serve }
    image: seqserve
    pull_policy: build
    depends_on:
      models: { condition: service_completed_successfully }
    environment:
      SEQSERVE_API_KEY: ${SEQSERVE_API_KEY:-}
      SEQSERVE_API_KEY_FILE: ${SEQSERVE_API_KEY_FILE:+/run/secrets/api-keys}
      SEQSERVE_GRPC_PORT: 8001
    secrets: [api-keys]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]
    volumes: ["models:/models:ro"]
    read_only: true
    tmpfs: [/tmp] # the workers share their metrics there
    restart: unless-stopped
    stop_grace_period: 70s # past the 60 s that a request may take

  # Only with `--profile watch`.
  watch:
    <<: *confined
    profiles: [watch]
    image: seqserve
    pull_policy: never
    depends_on: [seqserve] # which builds the image, and waits for the models
    command:
      - watch
      - /models/zero-shot
      - --prometheus=http://prometheus:9090
      - --query=${SEQSERVE_WATCH_QUERY:-sum by (model) (rate(seqserve_requests_total[5m]))}
    healthcheck: { disable: true } # the image's own asks the service
    volumes: ["models:/models:ro"]
    read_only: true
    restart: unless-stopped

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.1
    depends_on: [prometheus]
    environment:
      # Anyone who reaches the port may look, and there is no account to sign in to.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/seqserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

secrets:
  api-keys:
    file: ${SEQSERVE_API_KEY_FILE:-/dev/null} # user 10001 must be able to read it

volumes:
  models:
  prometheus:
