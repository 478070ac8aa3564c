#!/bin/sh
# Runs before everything else: makes the NATS password and the agents' secrets once, and gives the volumes to the
# containers' user.
set -eu
umask 077

# Usage: generate FILE PREFIX
generate() {
    if [ ! -s "$1" ]; then
        printf %s "$2" >"$1.new"
        od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >>"$1.new"
        mv "$1.new" "$1"
        sync
    fi
    chown 10001:10001 "$1"
}

password=/volumes/credentials/password
grep -q " ${password%/*} " /proc/mounts || { echo "setup: no volume is mounted at ${password%/*} for the credentials" >&2; exit 1; }
generate "$password" ""
for volume in /volumes/*-token; do
    # The prefix keeps YAML from taking it for a number.
    generate "$volume/secret" secret-
done
chown 10001:10001 /volumes/*
