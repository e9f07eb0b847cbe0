# shellcheck shell=sh disable=SC2154
# Holds one worker's script back until matrixkit sends USR1. start_gate.py adds the call.

mk_open=
trap 'mk_open=1' USR1

# mk_mark KEY
mk_mark() {
    printf '\036%s - end %s 0\n' "$mk_token" "$1"
}

# mk_wait HOST_NAME PROGRAM
mk_wait() {
    if ! command -v "$2" >/dev/null; then
        echo "there is no $2; install it, or set shell"
        exit 127
    fi
    mk_mark "pid-$$"
    if [ -n "$1" ] && command -v getent >/dev/null; then
        until getent hosts "$1" >/dev/null; do sleep 0.2 || sleep 1; done
    fi
    mk_mark resolved
    while [ -z "$mk_open" ]; do sleep 0.05 || sleep 1; done
    mk_mark started
}
