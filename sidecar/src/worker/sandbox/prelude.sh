# Usage: sh -c THIS THIS [profile PATH | mount PATH | read-only PATH]... -- COMMAND...
# Readies, inside the sandbox, what the job has asked its worker for.
fail() { echo "[reach] setup failed: $*"; exit 125; }

while [ "$1" != -- ]; do
    kind=$1 path=$2
    shift 2
    [ -e "$path" ] || fail "there is no $path on this machine"
    if [ "$kind" = profile ]; then
        export PATH="$path/bin:$PATH"
        if [ -d "$path/conda-meta" ]; then export CONDA_PREFIX="$path"; else export VIRTUAL_ENV="$path"; fi
    elif [ "$kind" = read-only ]; then
        # In a mount namespace of the job's own. Anyone but root needs a user namespace for that, and then their id back.
        protect='mount --rbind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
        as_root= as_before=
        [ "$(id -u)" = 0 ] || as_root=--map-root-user as_before="unshare --map-user=$(id -u) --map-group=$(id -g)"
        if unshare $as_root --mount sh -c "$protect" "$path" $as_before true 2>/dev/null; then
            exec unshare $as_root --mount sh -c "$protect" "$path" $as_before sh -c "$0" "$0" "$@"
        fi
        [ ! -w "$path" ] || fail "this machine cannot make $path read-only for one job. Use the docker sandbox, take the worker's write permission away, or drop :ro"
    fi
done
shift
exec "$@"
