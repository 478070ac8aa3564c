# A mesh on one machine: NATS, two agents, a worker and Prometheus. docs/deployment.md has the details.
#
#   docker compose up --build --detach
#   docker compose exec gateway reach call write_report '{"title": "Sales", "values": [3, 5, 10]}'

x-locked-down: &locked-down
  user: "10001:10001"
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-reach-image: &reach-image
  context: ..
  dockerfile: deploy/Dockerfile

x-mesh: &mesh
  REACH_NATS: nats://nats:4222
  REACH_NATS_USER: reach
  REACH_NATS_PASSWORD_FILE: /credentials/password
  REACH_METRICS_LISTEN: 0.0.0.0:9502
  # Passed on from your shell or .env, if set there.
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

x-sidecar: &sidecar
  <<: *locked-down
  image: ${REACH_IMAGE:-agent-reach}
  environment: *mesh
  depends_on:
    nats: {condition: service_healthy}
  healthcheck: {test: [CMD, reach, ready], interval: 2s, timeout: 5s, start_period: 60s}
  # Longer than the sidecar's own --shutdown-timeout.
  stop_grace_period: 40s

# It adds the agent's secret to the manifest, and so sends it with each call.
x-agent-sidecar: &agent-sidecar
  <<: *sidecar
  entrypoint:
    - sh
    - -ec
    - |
      umask 077
      secret=$$(cat /token/secret)
      sed "s/^agent:.*/&\\n  secret: $$secret/" /agent/manifest.yaml >/tmp/manifest.yaml
      exec reach "$$@"
    - reach
  command: [up, --require-token, --manifest, /tmp/manifest.yaml, --agent-url, "http://127.0.0.1:8000/", --token-dir, /token]

# An agent has its own token and secret, and nothing else. It listens on loopback, where only its sidecar can reach it.
x-agent: &agent
  <<: *locked-down
  image: ${PYTHON_IMAGE:-python:3.12-slim}
  init: true
  command:
    - sh
    - -ec
    - |
      REACH_TOKEN=$$(cat /token/*.token)
      REACH_AGENT_SECRET=$$(cat /token/secret)
      export REACH_TOKEN REACH_AGENT_SECRET
      exec python3 /agent/agent.py
  environment: {PORT: "8000", REACH_URL: "http://127.0.0.1:9501"}
  # Healthy once its sidecar has seen it answer. A sidecar that restarts gets a new network namespace, so an agent
  # that finds none beside it ends itself, to be restarted in that one.
  healthcheck:
    test: >-
      python3 -c "import http.client as h; c = h.HTTPConnection('127.0.0.1:9501'); c.request('GET', '/readyz?agents=true');
      exit(2 * (c.getresponse().status != 200))"; code=$$?; [ $$code != 1 ] || kill 1; [ $$code = 0 ]
    interval: 5s
    start_period: 60s

services:
  setup:
    image: ${REACH_IMAGE:-agent-reach}
    build:
      <<: *reach-image
      args:
        RUST_IMAGE: ${RUST_IMAGE:-rust:1-bookworm}
        BASE_IMAGE: ${BASE_IMAGE:-debian:bookworm-slim}
    user: "0:0"
    network_mode: none
    entrypoint: [sh, /setup.sh]
    volumes:
      - ./setup.sh:/setup.sh:ro
      - credentials:/volumes/credentials
      - nats:/volumes/nats
      - statistician-token:/volumes/statistician-token
      - report-writer-token:/volumes/report-writer-token

  nats:
    extends: {file: nats.yaml, service: node}
    hostname: nats
    volumes: ["nats:/data"]
    depends_on:
      setup: {condition: service_completed_successfully}

  # For callers that are no agents: your shell, and programs on this machine that have a token.
  gateway:
    <<: *sidecar
    command: [up, --listen, "0.0.0.0:9501"]
    ports: ["127.0.0.1:${GATEWAY_PORT:-9501}:9501"]
    volumes: ["credentials:/credentials:ro"]
    # So that `up` returns only when the first call will work.
    depends_on:
      statistician: {condition: service_healthy}
      report-writer: {condition: service_healthy}

  statistician-sidecar:
    <<: *agent-sidecar
    volumes: ["credentials:/credentials:ro", "../examples/statistician:/agent:ro", "statistician-token:/token"]

  statistician:
    <<: *agent
    network_mode: service:statistician-sidecar
    volumes: ["../examples/statistician:/agent:ro", "statistician-token:/token:ro"]
    depends_on:
      statistician-sidecar: {condition: service_healthy}

  report-writer-sidecar:
    <<: *agent-sidecar
    volumes: ["credentials:/credentials:ro", "../examples/report_writer:/agent:ro", "report-writer-token:/token"]

  report-writer:
    <<: *agent
    network_mode: service:report-writer-sidecar
    volumes: ["../examples/report_writer:/agent:ro", "report-writer-token:/token:ro"]
    depends_on:
      report-writer-sidecar: {condition: service_healthy}

  # This container cannot confine jobs. With --unconfined, an allowed agent could read the NATS password.
  worker:
    <<: *locked-down
    image: ${WORKER_IMAGE:-agent-reach-worker}
    build:
      <<: *reach-image
      args:
        RUST_IMAGE: ${RUST_IMAGE:-rust:1-bookworm}
        BASE_IMAGE: ${PYTHON_IMAGE:-python:3.12-slim}
    init: true
    command: [worker, --name, compose]
    environment: *mesh
    volumes: ["credentials:/credentials:ro", "worker:/data"]
    depends_on:
      nats: {condition: service_healthy}
    # It drains for this long. Jobs that run longer are run again when it is back.
    stop_grace_period: 1m

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    entrypoint: [prometheus, --config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

volumes:
  credentials:
  nats:
  prometheus:
  report-writer-token:
  statistician-token:
  worker:
