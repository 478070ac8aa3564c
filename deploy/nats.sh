#!/bin/sh
# Starts one NATS node. With CLUSTER_NODES, the host names of all nodes, it is part of a cluster.
set -eu
umask 077

fail() { echo "nats: $*" >&2; exit 1; }

grep -q ' /data ' /proc/mounts || fail "no volume is mounted at /data, so everything stored would be lost with this container"
[ -w /data ] || fail "the volume at /data is not writable by user $(id -u); the setup service hands it over"
[ -s /credentials/password ] || fail "there is no /credentials/password: mount the volume that the setup service fills"
password=$(cat /credentials/password)

# The free space, or more than the streams have reserved. Left to choose, a server before 2.12.5 goes by the free space
# alone, and starts without the streams whose reservations no longer fit.
free=$(df -Pk /data | awk 'NR == 2 { printf "%.0f", $4 * 1024 }')
reserved=$(cat /data/jetstream/*/streams/*/meta.inf 2>/dev/null | grep -o '"max_bytes":[0-9]*' |
    awk -F : '{ sum += $2 } END { printf "%.0f", sum * 1.25 }')

cat >/tmp/nats.conf <<CONFIG
server_name: "$(hostname)"
listen: "0.0.0.0:4222"
http: "127.0.0.1:8222"
authorization { user: reach, password: "$password" }
jetstream { store_dir: "/data", sync_interval: always, max_file_store: $((free > reserved ? free : reserved)) }
# With the default, a peer that is cut off would go unnoticed for minutes.
ping_interval: "5s"
CONFIG

if [ -n "${CLUSTER_NODES:-}" ]; then
    cat >>/tmp/nats.conf <<CONFIG
cluster {
    name: reach
    listen: "0.0.0.0:6222"
    authorization { user: route, password: "$password" }
    # Clients know the nodes by name. The addresses that they would be told change with each container.
    no_advertise: true
    routes: [$(for node in $CLUSTER_NODES; do printf '"nats://route:%s@%s:6222" ' "$password" "$node"; done | sed 's/" "/", "/g')]
}
CONFIG
fi
exec nats-server --config /tmp/nats.conf
