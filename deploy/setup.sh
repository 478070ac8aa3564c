#!/bin/sh
# Runs before everything else: makes the NATS password once, and gives the volumes to the containers' user.
set -eu
umask 077

password=/volumes/credentials/password
grep -q " ${password%/*} " /proc/mounts || { echo "setup: no volume is mounted at ${password%/*} for the credentials" >&2; exit 1; }
if [ ! -s "$password" ]; then
    od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$password.new"
    mv "$password.new" "$password"
    sync
fi
chown 10001:10001 /volumes/* "$password"
