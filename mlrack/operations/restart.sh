# Changes a service's files and restarts it, or leaves it as it was.
# Arguments: the service, a command that checks its configuration, then pairs of a path and its
# new text. Empty text removes the file.

service=$1 check=$2
shift 2
take_turn || exit
# Holds the old files until the service is known to run. After a killed run it is added to, so
# that undoing still leads back to the last state that worked.
journal=$state/$service-restart
killed_before=false
[ -d "$journal" ] && killed_before=true

count=0
while [ -s "$journal/$((count + 1)).path" ]; do count=$((count + 1)); done

keep() {
    entry=$journal/$((count + 1))
    rm -f -- "$entry.old"
    [ ! -e "$1" ] || cp -p -- "$1" "$entry.old" || return
    printf '%s' "$1" >"$entry.path" && count=$((count + 1))
}

undo() {
    while [ "$count" -gt 0 ]; do
        path=$(cat "$journal/$count.path")
        if [ -e "$journal/$count.old" ]; then
            copy "$journal/$count.old" "$path"
        else
            rm -f -- "$path"
        fi || fail "$path could not be restored from $journal"
        count=$((count - 1))
    done
}

restart() {
    # After a few failed starts systemd refuses the next, whatever has been mended since.
    systemctl reset-failed "$service" 2>/dev/null
    # cri-o's unit has no start time-out of its own.
    timeout 180 systemctl restart "$service" && systemctl is-active --quiet "$service"
}

give_up() {
    undo
    if [ "$2" = running ] && ! $killed_before || restart; then
        rm -rf -- "$journal"
        echo restored
    fi
    echo "$1"
    exit 1
}

# A dropped connection must not end this between the restart and the way back.
trap '' HUP PIPE
mkdir -p -- "$journal" && chmod 700 "$journal" || exit
while [ $# -gt 0 ]; do
    keep "$1" && if [ -n "$2" ]; then write "$1" "$2"; else rm -f -- "$1"; fi ||
        give_up unwritten running
    shift 2
done
# Its complaint may quote a file, and with it a registry's password.
eval "$check" >/dev/null 2>&1 || give_up refused running
restart || give_up down stopped
: >"$state/$service-restarted" && rm -rf -- "$journal"
