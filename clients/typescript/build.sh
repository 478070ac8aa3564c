#!/usr/bin/env bash
# Compiles the client and packs it as FOLDER/reach-client-VERSION.tgz. Usage: build.sh [FOLDER]
set -euo pipefail
destination=$(cd "${1:-.}" && pwd)
cd "$(dirname "$0")"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# Debian keeps Node's declarations in its nodejs package, which cannot be installed beside another Node.
unpack_node_types() {
    local version
    version=$(apt-cache madison nodejs 2>/dev/null | awk '$3 ~ /dfsg/ && !found++ { print $3 }') || true
    if [ -z "$version" ]; then
        echo "Node's type declarations are missing. In $PWD, run: npm install --no-save @types/node@18" >&2
        exit 1
    fi
    (cd "$stage" && apt-get -qq -o APT::Sandbox::User=root download "nodejs=$version" >&2)
    dpkg-deb --extract "$stage"/*.deb "$stage/debian"
}

if [ ! -e node_modules/@types/node ]; then
    types=/usr/share/nodejs/@types/node
    [ -e "$types" ] || { unpack_node_types; types=$stage/debian$types; }
    mkdir -p node_modules/@types
    cp -RL "$types" node_modules/@types/
fi

tsc --project . --outDir "$stage/package/dist" >&2
cp package.json "$stage/package"
cd "$stage/package"
npm pack --offline --loglevel=error --pack-destination "$destination"
