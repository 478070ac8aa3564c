#!/usr/bin/env bash
# Checks the types, builds the wheel, installs it outside the checkout, and tests it against a real sidecar.
# Usage: REACH=path/to/reach clients/python/check.sh [PYTEST_ARGUMENT...]
set -euo pipefail

client=$(cd "$(dirname "$0")" && pwd)
root=$(cd "$client/../.." && pwd)
tools=$root/target/tools/python
REACH=${REACH:-$root/target/debug/reach}
[ -x "$REACH" ] || { echo "check: $REACH is not a program. Set REACH to a built reach." >&2; exit 1; }
REACH=$(cd "$(dirname "$REACH")" && pwd)/$(basename "$REACH")
export REACH PIP_DISABLE_PIP_VERSION_CHECK=1

if ! cmp -s "$client/requirements.txt" "$tools/installed"; then
    python3 -m venv --clear "$tools"
    "$tools/bin/python" -m pip install --quiet --no-compile --requirement "$client/requirements.txt"
    cp "$client/requirements.txt" "$tools/installed"
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$tools/bin/mypy" --strict --cache-dir "$tools/mypy-cache" "$client/src/reach_client" "$root/examples/langchain"

"$tools/bin/python" -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir dist "$client"
"$tools/bin/python" -m pip install --quiet --no-index --root-user-action ignore --target site dist/*.whl
export PYTHONPATH=$scratch/site
test -f site/reach_client/py.typed
# With -S there is nothing to import but the standard library and the wheel.
"$tools/bin/python" -S -c 'from reach_client import Agent, Client, call; Client()'

"$tools/bin/python" -m pytest --quiet -p no:cacheprovider --basetemp "$scratch/tests" "$client/tests" "$@"
