#!/usr/bin/env bash
# Packages the client, and builds and runs its example from the package, outside the checkout. REACH names the binary.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
reach=$(realpath "${REACH:-$root/target/debug/reach}")
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
folder=$(mktemp -d)
started=()
trap 'kill "${started[@]}" 2>/dev/null; wait; rm -rf "$folder"' EXIT

(cd "$root" && cargo package --quiet --allow-dirty --no-verify --exclude-lockfile -p reach-schemas -p reach-client)
cd "$folder"
for package in reach-schemas reach-client; do
    mkdir $package
    tar -xzf "$CARGO_TARGET_DIR"/package/$package-*.crate -C $package --strip-components 1
done
cd reach-client
cp "$root/Cargo.lock" .
cargo build --quiet --offline --example add --config 'patch.crates-io.reach-schemas.path="../reach-schemas"' \
    --config 'profile.dev.package."*".debug=false'

unset "${!REACH_@}"
export REACH_DATA_DIR=$folder/data REACH_LOG_LEVEL=error
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
"$reach" up --listen "127.0.0.1:$port" &
started=($!)
echo '{name: adder, capabilities: [add]}' >adder.yaml
"$reach" run adder.yaml --exec -- python3 -c 'import json, sys; print([sum(json.load(sys.stdin).values())])' &
started=($! "${started[@]}")
for _ in $(seq 200); do "$reach" agents adder >/dev/null 2>&1 && break; sleep 0.1; done
sum=$(REACH_URL=http://127.0.0.1:$port REACH_TOKEN=$("$reach" token example) "$CARGO_TARGET_DIR/debug/examples/add")
[ "$sum" = "[3]" ] || { echo "the example printed $sum" >&2; exit 1; }
echo "The packaged Rust client works."
