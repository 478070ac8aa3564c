#!/usr/bin/env bash
# Usage: make_image.sh NAME [PATH | FROM=TO]...
set -euo pipefail
name=$1
shift
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"
mkdir -m 1777 "$root/tmp"

# Any image can be the base of ours, which needs the C library and libgcc.
for path in /bin/busybox "$(ldd /usr/bin/apt | grep -o '/[^ ]*libgcc_s[^ ]*')" /usr/bin/awk "$@"; do
    target=$root${path#*=}
    mkdir -p "${target%/*}"
    # Python's folder has links that lead nowhere.
    if [ -d "$path" ]; then cp -RL "$path" "$target" 2>/dev/null || true; else cp -L "${path%=*}" "$target"; fi
done
chmod -R a+rX "$root"
programs=$(find "$root" -type f \( -perm -u+x -o -name '*.so' \) -not -name '*.py')
cp -L --parents $({ ldd $programs 2>/dev/null || true; } | grep -o '/[^ :]* (' | tr -d ' (' | sort -u) "$root"
for applet in $(busybox --list); do [ -e "$root/bin/$applet" ] || ln -s busybox "$root/bin/$applet"; done
tar -C "$root" -cf - . | docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin' - "$name"
