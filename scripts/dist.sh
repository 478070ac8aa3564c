#!/usr/bin/env bash
# Packs a built `reach` for this system, and the Python and TypeScript clients, with their checksums.
# Usage: scripts/dist.sh PROGRAM FOLDER
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
reach=$1 out=$2
name=reach-$("$reach" --version | cut -d ' ' -f 2)-$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

mkdir -p "$stage/$name/completions" "$stage/packages" "$out"
cp -R "$reach" "$root/README.md" "$root/CHANGELOG.md" "$root/docs" "$stage/$name"
"$reach" completions bash >"$stage/$name/completions/reach.bash"
"$reach" completions zsh >"$stage/$name/completions/_reach"
"$reach" completions fish >"$stage/$name/completions/reach.fish"
tar -czf "$stage/packages/$name.tar.gz" -C "$stage" "$name"

python3 -m venv "$stage/venv"
"$stage/venv/bin/pip" wheel --quiet --disable-pip-version-check --no-deps --wheel-dir "$stage/packages" "$root/clients/python"
"$root/clients/typescript/build.sh" "$stage/packages" >/dev/null

cp "$stage"/packages/* "$out"
(cd "$stage/packages" && if command -v sha256sum >/dev/null; then sha256sum -- *; else shasum -a 256 -- *; fi) | tee "$out/SHA256SUMS"
