#!/usr/bin/env bash
# Builds the package, installs it outside the checkout, and tests it there against the sidecar in $REACH.
# Usage: REACH=path/to/reach check.sh [TEST_FILE...]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
REACH=$(command -v "${REACH:?must name the reach program}") || { echo "REACH names no program" >&2; exit 1; }
REACH=$(cd "$(dirname "$REACH")" && pwd)/$(basename "$REACH")
export REACH
project=$(mktemp -d)
trap 'rm -rf "$project"' EXIT

package=$("$here/build.sh" "$project")
cd "$project"
echo '{"private": true, "type": "module"}' >package.json
npm install --offline --no-audit --no-fund --loglevel=error "./$package"
cp -RL "$here/node_modules/@types" node_modules/
cp "$here"/tests/*.js "$here/../../docs/typescript.md" .

[ $# -gt 0 ] || set -- ./*.test.js
node --test "$@"
