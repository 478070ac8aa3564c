# Makes NATS a cluster of three: docker compose -f compose.yaml -f compose.cluster.yaml up --build --detach
# The cluster has volumes of its own, since a single server's store is not a node's.

x-node: &node
  extends: {file: nats.yaml, service: node}
  environment: &clustered
    CLUSTER_NODES: nats nats-2 nats-3
  depends_on:
    setup: {condition: service_completed_successfully}

x-client: &client
  environment:
    REACH_NATS: nats://nats:4222,nats://nats-2:4222,nats://nats-3:4222
  depends_on:
    nats-2: {condition: service_healthy}
    nats-3: {condition: service_healthy}

services:
  setup:
    volumes: ["nats-1:/volumes/nats-1", "nats-2:/volumes/nats-2", "nats-3:/volumes/nats-3"]

  nats:
    environment: *clustered
    volumes: ["nats-1:/data"]

  nats-2:
    <<: *node
    hostname: nats-2
    volumes: ["nats-2:/data"]

  nats-3:
    <<: *node
    hostname: nats-3
    volumes: ["nats-3:/data"]

  gateway: *client
  statistician-sidecar: *client
  report-writer-sidecar: *client
  worker: *client

volumes:
  nats-1:
  nats-2:
  nats-3:
