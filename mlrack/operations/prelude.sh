# Comes before every script that changes a host.

# A name in here is work that was begun and is not finished. v1 is the format's version.
state=/var/lib/mlrack/v1

fail() { printf '%s\n' "$*" >&2; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

# A script outlives the run that is killed. This waits for any such that has called it too.
take_turn() {
    mkdir -p -- "$state" || return
    if has flock; then exec 9<"$state" && flock 9; fi
}

# Moves $temporary to $1, so that a reader or a crash never meets half a file.
settle() {
    sync "$temporary" 2>/dev/null
    mv -f -- "$temporary" "$1" || return
    if has restorecon && [ -e /sys/fs/selinux/enforce ]; then restorecon "$1"; fi
    return 0
}

# The new file waits one folder up, because cri-o reads every file among its drop-ins.
stage() {
    temporary=${1%/*/*}/.mlrack-new
    mkdir -p -- "${1%/*}"
}

write() { stage "$1" && printf '%s' "$2" >"$temporary" && settle "$1"; }
copy() { stage "$2" && cp -p -- "$1" "$temporary" && settle "$2"; }

install_package() {
    if has apt-get; then
        export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
        set -- apt-get -y -q -o DPkg::Lock::Timeout=300 install --no-install-recommends "$1"
        # The update fails if any one source is broken, although the others may have the package.
        "$@" || { apt-get update; "$@"; }
    elif has dnf; then
        dnf -y install "$1"
    else
        yum -y install "$1"
    fi
}
