# A job's side on an SSH host. Usage, in the job's folder: sh remote.sh ACTION RUN [ARGUMENT...]
# Every action can be repeated after a dropped connection. A run's state is in the folder run-RUN.
action=$1 token=$2 run=$PWD/run-$2
shift 2

# Prints the run's processes: its process group, and on Linux all that have inherited its mark, in any session.
processes() {
    {
        [ ! -s "$run/group" ] || ps -A -o pgid= -o stat= -o pid= | awk -v group="$(cat "$run/group")" '$1 == group && $2 !~ /^Z/ { print $3 }'
        grep -ls "REACH_RUN=$token" /proc/[0-9]*/environ | cut -d / -f 3
    } 2>/dev/null | sort -u
}

# Usage: end_processes SECONDS_OF_GRACE
end_processes() {
    signal=TERM ticks=$(($1 * 10))
    while pids=$(processes) && [ -n "$pids" ]; do
        [ "$ticks" -gt 0 ] || signal=KILL
        [ -z "$signal" ] || kill -s "$signal" $pids 2>/dev/null
        signal= ticks=$((ticks - 1))
        sleep 0.1
    done
    # Its number may go to another process now.
    rm -f "$run/group"
}

finish() { echo "$1" >"$run/ending" && mv "$run/ending" "$run/end"; }
is_supervised() { [ "$(cat "$run/boot")" = "$(boot)" ] && kill -0 "$(cat "$run/supervisor")"; } 2>/dev/null
boot() { cat /proc/sys/kernel/random/boot_id 2>/dev/null; }
detached() { if command -v setsid >/dev/null; then exec setsid "$@"; else exec perl -e 'setpgrp; exec @ARGV' "$@"; fi; }

case $action in
# The arguments are the cards' locks. Standard input is a script that sets the job's variables and runs its command.
start)
    script=$(cat)
    case $script in *'# end') ;; *) exit 255 ;; esac
    mkdir "$run" 2>/dev/null || exit 0
    : >"$run/log"
    boot >"$run/boot"
    # Through a variable, so that secrets reach neither the disk nor a list of processes.
    (export REACH_SCRIPT="$script"; detached sh remote.sh supervise "$token" "$@") </dev/null >>"$run/log" 2>&1 &
    echo $! >"$run/supervisor"
    ;;
supervise)
    if [ $# -gt 0 ] && command -v flock >/dev/null; then
        lock=$1
        shift
        mkdir -m 755 "$lock" 2>/dev/null
        [ -r "$lock" ] || { echo "[reach] setup failed: cannot lock a GPU at $lock"; finish 125; exit; }
        # With -o, since a confined job could get out through an open folder.
        flock -n -o "$lock" sh remote.sh supervise "$token" "$@"
        [ -e "$run/end" ] || [ -e "$run/begun" ] || finish busy
        exit
    fi
    : >"$run/begun"
    [ ! -e "$run/stop" ] || { finish stopped; exit; }
    # A shell makes all that it starts in the background ignore SIGINT.
    reset=$(env --default-signal echo env --default-signal 2>/dev/null)
    (export REACH_RUN="$token"; detached $reset sh -c 'echo $$ >"$0/group"; [ ! -e "$0/stop" ] && script=$REACH_SCRIPT && unset REACH_SCRIPT && eval "$script"' "$run")
    code=$?
    [ -e "$run/stop" ] && code=stopped || end_processes 2
    finish "$code"
    ;;
# Prints the log from byte $1 on, until the run is over.
follow)
    offset=$1
    [ -e "$run/log" ] || exit 0
    while :; do
        is_over=true
        [ -e "$run/end" ] || ! is_supervised || is_over=false
        size=$(($(wc -c <"$run/log")))
        if [ "$size" -gt "$offset" ]; then
            tail -c "+$((offset + 1))" "$run/log" | head -c "$((size - offset))" || exit 255
            offset=$size
        fi
        ! $is_over || exit 0
        # The connection may be gone, which a silent job would never show us.
        printf . >&2 || exit 255
        sleep 0.2
    done
    ;;
result)
    [ -e "$run/end" ] || ! is_supervised || exit 255
    cat "$run/end" 2>/dev/null || { [ "$(cat "$run/boot" 2>/dev/null)" = "$(boot)" ] && end_processes 0; echo lost; }
    ;;
stop)
    mkdir -p "$run" && : >"$run/stop"
    if [ "$(cat "$run/boot" 2>/dev/null)" = "$(boot)" ]; then end_processes "$1"; fi
    ;;
# Prints the job's files, each ended by a NUL: the size, or - if the job has not written it, then a space and the path.
list)
    {
        find output -mindepth 1 \( -type f -o -type l -o -empty \) -exec sh "$0" sizes - {} +
        find work -mindepth 1 \( -type f -o -type l -o -empty \) \( -cnewer unpacked -exec sh "$0" sizes - {} + -o -exec printf -- '- %s\0' {} + \)
    } 2>/dev/null
    true
    ;;
sizes)
    stat --printf '%s %n\0' -- "$@" 2>/dev/null || for file; do printf '%d %s\0' "$(wc -c <"$file")" "$file"; done
    ;;
esac
