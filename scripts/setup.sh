#!/usr/bin/env bash
# Installs those of the named tools that are missing: with apt-get on Debian, with Homebrew on macOS.
# Usage: scripts/setup.sh TOOL...    (`is_present` lists the tools)
# Keep to bash 3.2, which is what macOS has.
set -euo pipefail

# Debian puts servers in /usr/sbin, which is not on an ordinary user's PATH.
PATH=$PATH:/usr/sbin:/sbin
SERVICE_POLICY=/usr/sbin/policy-rc.d

say() { echo "setup: $*" >&2; }
fail() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null; }
as_root() { if [ "$EUID" -eq 0 ]; then "$@"; else sudo "$@"; fi; }

is_present() {
    case $1 in
        # A compiler is no use without the C library's headers.
        cc) echo '#include <stdlib.h>' | cc -E - ;;
        python3) python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' ;;
        # The pinned mypy needs a newer Python than the examples do.
        python3-venv) python3 -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 10))' ;;
        busybox | chromium | curl | docker | git | nats-server | nginx | redis-server | systemd-analyze) has "$1" ;;
        mkfs.ext4 | tsc | tsp | wrk) has "$1" ;;
        # Only Linux can confine jobs.
        bubblewrap) has bwrap || [ "$(uname -s)" != Linux ] ;;
        node) has node && has npm ;;
        compose) docker compose version || has docker-compose ;;
        prometheus) has prometheus && has promtool ;;
        sshd) has sshd && has ssh ;;
        # The tests copy this one into an image.
        system-python) /usr/bin/python3 -c 'import ensurepip' ;;
        procps) has ps && has pgrep ;;
        rustfmt) cargo fmt --version ;;
        clippy) cargo clippy --version ;;
        *) false ;;
    esac >/dev/null 2>&1
}

describe() {
    case $1 in
        cc) echo "a C compiler" ;;
        python3) echo "python3 (3.9 or newer)" ;;
        python3-venv) echo "python3 (3.10 or newer) with its venv module" ;;
        *) echo "$1" ;;
    esac
}

list() {
    local tool separator=
    for tool; do
        printf '%s%s' "$separator" "$(describe "$tool")"
        separator=", "
    done
}

require_cargo() {
    local needed found oldest
    needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$(dirname "$0")/../Cargo.toml")
    if ! has cargo && [ -n "${SUDO_USER:-}" ]; then
        fail "cargo is not on root's PATH. Run make without sudo: it calls sudo itself, only to install packages."
    fi
    has cargo || fail "cargo is not on PATH. Install Rust $needed or newer (https://rustup.rs), then open a new shell."
    found=$(cargo --version | cut -d ' ' -f 2) || fail "cargo does not run. With rustup, try: rustup default stable"
    oldest=$(printf '%s\n' "$needed" "$found" | sort -t . -k 1,1n -k 2,2n | sed -n 1p)
    [ "$oldest" = "$needed" ] || fail "cargo is $found, and $needed or newer is needed. With rustup: rustup update"
}

install_with_rustup() {
    has rustup || fail "$1 is missing. Install it the way you installed Rust."
    say "installing with rustup: $1"
    rustup component add "$1"
}

install_with_homebrew() {
    local tool formulae=()
    has brew || fail "missing: $(list "$@"). Install Homebrew (https://brew.sh), then try again."
    for tool; do
        case $tool in
            cc) fail "a C compiler is missing. Install Apple's with: xcode-select --install" ;;
            python3 | python3-venv) formulae+=(python) ;;
            tsc) formulae+=(typescript) ;;
            redis-server) formulae+=(redis) ;;
            tsp) formulae+=(task-spooler) ;;
            busybox | chromium | compose | docker | mkfs.ext4 | sshd | system-python | systemd-analyze) fail "$tool is only set up on Debian." ;;
            *) formulae+=("$tool") ;;
        esac
    done
    say "installing with Homebrew: ${formulae[*]}"
    brew install "${formulae[@]}"
}

install_with_apt() {
    local tool packages=()
    for tool; do
        case $tool in
            cc) packages+=(gcc libc6-dev) ;;
            busybox) packages+=(busybox-static) ;;
            compose) packages+=(docker-compose) ;;
            systemd-analyze) packages+=(systemd) ;;
            node) packages+=(nodejs npm) ;;
            tsc) packages+=(node-typescript) ;;
            docker) packages+=(docker.io) ;;
            nginx) packages+=(nginx-light) ;;
            sshd) packages+=(openssh-server openssh-client) ;;
            system-python) packages+=(python3-venv) ;;
            mkfs.ext4) packages+=(e2fsprogs) ;;
            tsp) packages+=(task-spooler) ;;
            *) packages+=("$tool") ;;
        esac
        case $tool in
            nginx | prometheus | redis-server) new_services+=" $tool" ;;
            sshd) has sshd || new_services+=" ssh" ;;
        esac
    done
    [ "$EUID" -eq 0 ] || has sudo || fail "there is no sudo here. As root, run: apt-get install ${packages[*]}"

    say "installing with apt-get: ${packages[*]}"
    # One broken source should not stop us: the installation fails by itself if it matters.
    as_root apt-get -qq update || say "apt-get update failed; trying with the package lists at hand"
    trap disable_new_services EXIT
    hold_back_new_services
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=120 install --no-install-recommends "${packages[@]}" >/dev/null ||
        fail "apt-get could not install: ${packages[*]}"
}

# Debian starts and enables a server when it is installed, nginx on every interface. We only need the programs.
new_services=
wrote_service_policy=false

hold_back_new_services() {
    if [ -z "$new_services" ] || [ -e "$SERVICE_POLICY" ]; then return; fi
    wrote_service_policy=true
    as_root tee "$SERVICE_POLICY" >/dev/null <<POLICY
#!/bin/sh
# Written by Agent-Reach's scripts/setup.sh for the length of one installation. Safe to delete.
for service in$new_services; do
    case "\$*" in *"\$service"*) exit 101 ;; esac
done
POLICY
    as_root chmod 755 "$SERVICE_POLICY"
}

disable_new_services() {
    local service
    if $wrote_service_policy; then as_root rm -f "$SERVICE_POLICY"; fi
    for service in $new_services; do
        has "$service" || continue
        say "leaving the $service system service off: only the program is needed"
        # The machine's own policy may have let it start.
        if [ -d /run/systemd/system ]; then as_root systemctl --quiet stop "$service"; fi
        if has systemctl; then
            as_root systemctl --quiet disable "$service"
        elif [ -e "/etc/init.d/$service" ]; then
            as_root update-rc.d "$service" disable
        fi
    done
}

missing=()
for tool; do
    case $tool in
        cargo) require_cargo ;;
        rustfmt | clippy) is_present "$tool" || install_with_rustup "$tool" ;;
        *) is_present "$tool" || missing+=("$tool") ;;
    esac
done
[ ${#missing[@]} -gt 0 ] || exit 0

if [ "$(uname -s)" = Darwin ]; then
    install_with_homebrew "${missing[@]}"
elif has apt-get; then
    install_with_apt "${missing[@]}"
else
    fail "missing: $(list "${missing[@]}"). Only apt-get and Homebrew are automated; use this system's package manager."
fi

hash -r
for tool in "${missing[@]}"; do
    is_present "$tool" || fail "still missing: $(describe "$tool"). The package is too old, or PATH finds another first."
done
