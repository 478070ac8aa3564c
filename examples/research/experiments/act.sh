set -e
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT
job=$(reach job submit --dir ../../experiment --sweep "HIDDEN=$(cat)" -- python3 train.py)
reach job wait "$job"
reach job get "$job" --to "$results"
cat "$results"/*/metrics.json
