# Prints this machine's cards: the lines of `nvidia-smi -L`, then a CSV line for each card that answers.
if command -v nvidia-smi >/dev/null; then
    query() { nvidia-smi "$@" --query-gpu=index,uuid,memory.total,memory.free,name --format=csv,noheader,nounits; }
    listed=$(nvidia-smi -L)
    printf '%s\n' "$listed"
    # One dead card can fail the query for all.
    query || for index in $(printf '%s\n' "$listed" | sed -n 's/^GPU \([0-9]*\):.*/\1/p'); do query -i "$index"; done
elif [ "$(uname -sm)" = "Darwin arm64" ]; then
    echo "0, GPU-apple, $(($(sysctl -n hw.memsize) / 1048576)), [N/A], $(sysctl -n machdep.cpu.brand_string)"
fi
true
