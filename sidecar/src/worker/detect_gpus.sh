# Prints this machine's cards: the lines of `nvidia-smi -L`, a CSV line for each card that answers, and the cards that
# are in MIG mode. A line that starts with "failed:" has what `nvidia-smi` said instead.
if command -v nvidia-smi >/dev/null; then
    query() { nvidia-smi "$@" --query-gpu=index,uuid,memory.total,memory.free,name --format=csv,noheader,nounits; }
    # On its own, since old drivers refuse a whole query for this field.
    nvidia-smi --query-gpu=uuid,mig.mode.current --format=csv,noheader 2>/dev/null | sed -n 's/^\(.*\), Enabled$/mig: \1/p' &
    listed=$(nvidia-smi -L 2>&1) || echo "failed: exit code $?:" $(printf '%s\n' "$listed" | grep -v '(UUID: ' | head -n 3)
    printf '%s\n' "$listed"
    # One dead card can fail the query for all.
    query || for index in $(printf '%s\n' "$listed" | sed -n 's/^GPU \([0-9]*\):.*/\1/p'); do query -i "$index"; done
    wait
elif [ "$(uname -sm)" = "Darwin arm64" ]; then
    echo "0, GPU-apple, $(($(sysctl -n hw.memsize) / 1048576)), [N/A], $(sysctl -n machdep.cpu.brand_string)"
fi
true
