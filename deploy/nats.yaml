# One NATS node, for the compose files to extend. It needs a volume at /data.

services:
  node:
    image: ${NATS_IMAGE:-nats:2.15-alpine}
    user: "10001:10001"
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    entrypoint: [sh, /nats.sh]
    environment: {GOMEMLIMIT: 1GiB}
    volumes: ["./nats.sh:/nats.sh:ro", "credentials:/credentials:ro"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      timeout: 5s
      start_period: 120s
