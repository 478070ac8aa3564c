# Usage, in a job's working folder: sh -c THIS confine BWRAP HOME CACHE [KIND PATH]... -- COMMAND...
# Runs the command under bubblewrap. It sees the system, the programs on the PATH, and its own folders.
# The kinds are hidden, mount, read-only, profile, and gpus with any path. The hidden ones come first, sorted.
# REACH_SCRIPT sets the job's variables. It runs inside, since some of them would act on this script.
fail() { echo "[reach] setup failed: $*"; exit 125; }

# Lists are lines, and only built-in commands are used where possible, since every job waits for this.
nl='
'
IFS=$nl
set -f
add() { options=$options$*$nl; }
is_within() { case $1/ in "${2%/}"/*) ;; *) false ;; esac; }
is_within_any() { for outer in $2; do ! is_within "$1" "$outer" || return 0; done; false; }

# Sets $real to a path whose folders are no links.
resolve() {
    case $1 in *"$nl"*) fail "a path with a line break cannot be confined" ;; /*) ;; *) return 1 ;; esac
    if [ -d "$1" ]; then cd -P "$1" && real=$PWD; else [ -e "$1" ] && cd -P "${1%/*}/" && real=${PWD%/}/${1##*/}; fi
} 2>/dev/null

cover() { if [ -d "$1" ]; then add --tmpfs "$1"; else add --ro-bind /dev/null "$1"; fi; }

hide() {
    resolve "$1" && [ -r "$real" ] || return 0
    case $real in / | /tmp | /usr | /usr/bin | /usr/sbin | /etc | /opt | /dev/null) return ;; esac
    is_within_any "$real" "$hidden" && return
    others=$hidden hidden=$real$nl
    for other in $others; do is_within "$other" "$real" || hidden=$hidden$other$nl; done
    cover "$real"
}

is_shown() { is_within_any "$1" "$reopened" || { is_within_any "$1" "$shown" && ! is_within_any "$1" "$hidden"; }; }
note_shown() { if is_within_any "$1" "$hidden"; then reopened=$reopened$1$nl; else shown=$shown$1$nl; fi; }

# Usage: bind OPTION PATH. What is hidden below the path stays so.
bind() {
    resolve "$2" || return 0
    if [ "$1" != --ro-bind-once ] || ! is_shown "$real"; then
        add "${1%-once}" "$real" "$real"
        note_shown "$real"
        below=
        for secret in $hidden $secrets; do
            [ "$secret" != "$real" ] && is_within "$secret" "$real" && ! is_within_any "$secret" "$below" || continue
            cover "$secret"
            below=$below$secret$nl
        done
        covered=$covered$below
    fi
    is_shown "${2%/}" || { case $2/ in */../* | */./* | *//*?) ;; *) add --symlink "$real" "${2%/}" ;; esac; note_shown "${2%/}"; }
}

# A folder of programs or libraries. One that is itself hidden, or holds everything, is left out.
show() {
    resolve "$1" && [ "$real" != / ] && [ "$real" != /tmp ] || return 0
    case $nl$hidden$secrets in *"$nl$real$nl"*) return ;; esac
    bind --ro-bind-once "$1"
}

# With the installation that a Python's programs belong to, and that which a venv was made from.
show_programs() {
    folder=${1%/}
    prefix=${folder%/*}
    case $folder in /bin | /sbin | /usr/bin | /usr/sbin | /usr/local/bin | /usr/local/sbin) return ;; esac
    case $seen in *"$nl$folder$nl"*) return ;; esac
    seen=$seen$nl$folder$nl
    if [ "${folder##*/}" = shims ] || [ -d "$prefix/conda-meta" ] || [ -f "$prefix/pyvenv.cfg" ] || has_python "$prefix"; then
        show "$prefix"
    fi
    show "$folder"
    [ -f "$prefix/pyvenv.cfg" ] || return 0
    while read -r line; do
        base=${line#home = }
        [ "$base" != "$line" ] || continue
        ! has_python "${base%/*}" || show "${base%/*}"
        show "$base"
    done <"$prefix/pyvenv.cfg"
}
has_python() { set +f; set -- "$1"/lib/python3*/os.py; set -f; [ -e "$1" ]; }
each_of() { IFS=:; set -- "$1" $2; IFS=$nl; action=$1; shift; for entry; do "$action" "$entry"; done; }

bwrap=$1
command -v "$bwrap" >/dev/null || fail "bubblewrap is not installed"
cd -P . && work=$PWD job=${PWD%/*}
for path in "$job/tmp" "$job/output" "$job/environment" "$2" "$3"; do
    [ -d "$path" ] || mkdir -p "$job/tmp" "$job/output" "$job/environment" "$2" "$3" || fail "cannot make the job's folders"
done
cd -P "$2" && home=$PWD && cd "$work" && cd -P "$3" && cache=$PWD || fail "cannot enter the job's folders"
shift 3

options= shown= reopened= hidden= secrets= covered= seen=
add --unshare-user --unshare-pid --unshare-ipc --new-session --cap-drop ALL --proc /proc --dev /dev --bind "$job/tmp" /tmp
for path in /usr /etc /opt /sys /bin /sbin /lib /lib32 /lib64 /nix/store /run/systemd/resolve /run/resolvconf; do show "$path"; done
[ ! -L /etc/resolv.conf ] || show "$(readlink -f /etc/resolv.conf)"
for path in "$HOME" /etc/agent-reach /etc/shadow /etc/shadow- /etc/gshadow /etc/ssh /etc/ssl/private; do hide "$path"; done
while [ "$1" = hidden ]; do
    case $2 in /*) path=$2 ;; *) path=$work/$2 ;; esac
    hide "$path"
    ! resolve "$path" || secrets=$secrets$real$nl
    shift 2
done
each_of show_programs "$PATH"
each_of show "$LD_LIBRARY_PATH:$CUDA_HOME:$SSL_CERT_FILE:$SSL_CERT_DIR"

while [ "$1" != -- ]; do
    [ "$1" = gpus ] || [ -e "$2" ] || fail "there is no $2 on this machine"
    case $1 in
    mount) bind --bind "$2" ;;
    read-only) bind --ro-bind "$2" ;;
    profile) show "$2" && show_programs "$2/bin" ;;
    gpus)
        # The driver makes this device at its first use, with a program that cannot become root inside.
        [ -e /dev/nvidia-uvm ] || nvidia-modprobe -u -c 0 2>/dev/null
        set +f
        for device in /dev/nvidia* /dev/dri /dev/kfd /dev/dxg /dev/infiniband; do add --dev-bind-try "$device" "$device"; done
        set -f
        show /run/nvidia
        ;;
    esac
    shift 2
done
shift

for path in "$work" "$job/output" "$job/environment" "$home" "$cache"; do add --bind "$path" "$path"; done
for path in $hidden; do case $nl$reopened in *"$nl$path$nl"*) ;; *) covered=$covered$path$nl ;; esac; done
for path in $covered; do [ ! -d "$path" ] || add --remount-ro "$path"; done
cd "$work" || exit
unset OLDPWD
export HOME="$home" TMPDIR=/tmp REACH_OUTPUT_DIR="$job/output"
exec "$bwrap" $options --remount-ro / --chdir "$work" /bin/sh -c '
eval "$REACH_SCRIPT"
unset REACH_SCRIPT
command -v -- "$1" >/dev/null || { echo "[reach] setup failed: cannot start \"$1\": there is no such program"; exit 127; }
exec "$@"' sh "$@"
