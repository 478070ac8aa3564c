#!/usr/bin/env bash
# Builds the last release for the upgrade tests, and fetches the nats-server that its README had Debian 12 install.
# Usage: scripts/build-released.sh FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."

RELEASE=3e105b9
folder=$PWD/$1
target=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}")

rm -rf "$folder"
mkdir -p "$folder/source"
git archive "$RELEASE" | tar -C "$folder/source" -xf -
# The dependencies are shared with this checkout. Another debug setting keeps the release's own crates apart from ours.
(cd "$folder/source" && CARGO_TARGET_DIR=$target CARGO_PROFILE_DEV_DEBUG=false cargo build --locked -p agent-reach)
mv "$target/debug/reach" "$folder/reach"

cd "$folder"
apt-get -qq download 'nats-server=2.9.*' 2>/dev/null || { apt-get -qq update && apt-get -qq download 'nats-server=2.9.*'; }
dpkg-deb --fsys-tarfile nats-server_*.deb | tar --strip-components 3 -xf - ./usr/sbin/nats-server
rm -rf source nats-server_*.deb
