# How survey.sh reports: records of a kind, a name and a body, each after $separator.

record() { printf '%s%s\0%s\0' "$separator" "$1" "$2"; }
say() { record "$1" "$2" && printf '%s' "${3-}"; }
has() { command -v "$1" >/dev/null 2>&1; }

# False for what is absent. A path behind a folder that cannot be entered may well exist.
present() {
    { [ -e "$1" ] || [ -L "$1" ]; } && return
    parent=${1%/*}
    while [ -n "$parent" ] && [ ! -e "$parent" ]; do parent=${parent%/*}; done
    [ -d "$parent" ] && [ ! -x "$parent" ]
}

unreadable() { record unreadable "$1" && { cat -- "$1" >/dev/null; } 2>&1; }

file() {
    present "$2" || return 0
    record "$1" "$2"
    cat -- "$2" 2>/dev/null || unreadable "$2"
}

# The lines of some files that hold a word. Builtins only, since there are many such files.
lines() {
    kind=$1 word=$2
    shift 2
    for path; do
        present "$path" || continue
        if [ -r "$path" ] && [ ! -d "$path" ]; then
            record "$kind" "$path"
            while IFS= read -r line || [ -n "$line" ]; do
                case $line in *"$word"*) printf '%s\n' "$line" ;; esac
            done <"$path"
        else
            unreadable "$path"
        fi
    done
}

run() {
    name=$1
    shift
    record output "$name"
    "$@" 2>/dev/null || say failed "$name" "exit status $?"
}

listable() {
    [ -r "$1" ] && [ -x "$1" ] && return
    say unreadable "$1" "the folder cannot be listed"
    return 1
}
