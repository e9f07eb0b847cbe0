# shellcheck shell=sh
# Process 1 of every container. It arrives on standard input together with the job, so no variable
# is in the container's configuration, from where a commit would copy it into an image.
#
# Standard output is the job's. On standard error it reports `problem TEXT`, `warning TEXT`,
# `earlier INODES`, `stopped`, its failed commands, its packages, `packed-results BASE64`, the names
# of its folders that are not empty and, last, `exit STATUS`. It ends the job when a line comes on
# standard input, or when that closes, as it does if matrixkit is killed.

exec 3<&0 4>&2 </dev/null 2>/dev/null
mk_path=$PATH
# shellcheck disable=SC2034
mk_first_folder=$PWD
mk_stopping=
mk_end_mark=
mk_clock_interval=

# A job that has an epilogue defines this anew.
mk_epilogue() { :; }
# These too. They call results.sh.
mk_before_job() { :; }
mk_after_job() { :; }
# And these, which call downloads/container.sh.
mk_before_installing() { :; }
mk_after_installing() { :; }

mk_problem() {
    printf 'problem %s\n' "$1" >&4
    exit 125
}

mk_report_warnings() {
    for mk_file in "$1"/*.warning; do
        [ ! -f "$mk_file" ] || cat "$mk_file" >&4
    done
}

# mk_touch FILE SECONDS
# BusyBox takes only whole seconds.
mk_touch() {
    touch -d "@$2" "$1" || touch -d "@${2%.*}" "$1"
}

# mk_overwrite FILE SECONDS TEXT
mk_overwrite() {
    { [ ! -L "$1" ] || rm "$1"; } && printf %s "$3" >"$1" || mk_problem "cannot write the edited $1"
    mk_touch "$1" "$2" || mk_problem "cannot set the time of $1"
}

# Only as process 1 does "all processes" mean just this container's.
mk_signal_all() {
    if [ $$ = 1 ]; then kill "-$1" -1; else kill "-$1" 0; fi
}

mk_watch() {
    trap '' TERM
    PATH=$mk_path
    read -r _ <&3
    kill -USR1 $$
    mk_signal_all TERM
    mk_left=$1
    while [ "$mk_left" -gt 0 ] && mk_signal_all 0; do
        sleep 0.1 || sleep 1
        mk_left=$((mk_left - 1))
    done
    mk_signal_all KILL
}

# Timestamps give the job's own time, which matrixkit cannot measure while it is suspended.
mk_timestamp() {
    read -r mk_uptime _ </proc/uptime && echo "$1 $mk_uptime" >&4
}

mk_keep_time() {
    PATH=$mk_path
    while sleep "$mk_clock_interval" 4>&-; do mk_timestamp clock; done
}

# Output may still be on its way through a filter, as after `exec > >(tee log)`. Processes that read
# a pipe get 5 s to finish. Others get 1 s, and only while one is busy: it may be about to read.
mk_drain() {
    mk_tick=0
    while [ "$mk_tick" -lt 100 ] && [ -z "$mk_stopping" ]; do
        mk_awaited=
        for mk_process in /proc/[0-9]*; do
            case ${mk_process#/proc/} in "$$" | "$mk_watcher") continue ;; esac
            # shellcheck disable=SC3013
            [ $$ = 1 ] || [ "$mk_process/ns/mnt" -ef /proc/$$/ns/mnt ] || continue
            # One that has just ended may have left a child that this round has not listed.
            read -r mk_stat <"$mk_process/stat" || mk_stat=") R 0"
            # shellcheck disable=SC2086
            set -- ${mk_stat##*) }
            if [ -p "$mk_process/fd/0" ]; then
                mk_awaited=1
            elif [ "$mk_tick" -lt 20 ]; then
                case $1 in R | D) mk_awaited=1 ;; esac
            elif [ "$2" = $$ ]; then
                # A daemon that holds a filter's pipe open keeps it from finishing.
                kill -KILL "${mk_process#/proc/}"
            fi
        done
        [ -n "$mk_awaited" ] || return 0
        sleep 0.05 || { sleep 1; mk_tick=$((mk_tick + 19)); }
        mk_tick=$((mk_tick + 1))
    done
}

# mk_note_earlier_files FOLDER
# What this container's user has in someone else's folder before the job is not the job's.
mk_note_earlier_files() {
    # shellcheck disable=SC3067
    [ ! -O "$1" ] || return 0
    mk_inodes=$(find "$1" -xdev -user "$(id -u)" -exec stat -c %i {} +)
    for mk_inode in $mk_inodes; do eval "mk_earlier_$mk_inode=1"; done
    # shellcheck disable=SC2086
    echo earlier $mk_inodes >&4
}

# mk_restore_owner FOLDER [UID]
# What that user, or else this container's, added to a folder of the host goes to its owner.
mk_restore_owner() {
    # shellcheck disable=SC3067
    [ $# = 2 ] || [ ! -O "$1" ] || return 0
    set -- "$1" "${2:-$(id -u)}"
    mk_owner=$(stat -c %u:%g "$1") || return 0
    [ "${mk_owner%:*}" != "$2" ] || return 0
    # A path with a line break cannot go through the list of lines.
    find "$1" -xdev -user "$2" \( -path '*
*' -exec chown -h "$mk_owner" {} + -o -exec stat -c '%i %n' {} + \) | mk_chown_new_files
}

mk_chown_new_files() {
    while IFS= read -r mk_line; do
        eval "[ -z \"\$mk_earlier_${mk_line%% *}\" ]" || continue
        set -- "$@" "${mk_line#* }"
        if [ $# = 200 ]; then
            chown -h "$mk_owner" "$@"
            set --
        fi
    done
    [ $# = 0 ] || chown -h "$mk_owner" "$@"
}

# The folders of the first python on PATH, and those that uv and `pip --user` install into.
mk_list_packages() {
    for mk_site in "$MATRIXKIT_WORKSPACE"/.venv/lib/python*/site-packages \
        "$HOME"/.local/lib/python*/site-packages \
        "${1%/bin/*}"/local/lib/python*/dist-packages "${1%/bin/*}"/local/lib/python*/site-packages \
        "${1%/bin/*}"/lib/python*/dist-packages "${1%/bin/*}"/lib/python*/site-packages; do
        [ -d "$mk_site" ] || continue
        # Starting a program takes longer than all the rest, so an empty folder starts none.
        set -- "$mk_site"/*.*-info
        [ ! -e "$1" ] && [ $# = 1 ] || LC_ALL=C stat -c 'package %Y %n' "$@"
        for mk_file in "$mk_site"/*.dist-info/direct_url.json; do
            mk_name=${mk_file%/*}
            [ ! -f "$mk_file" ] || printf 'direct %s %s\n' "${mk_name##*/}" "$(tr -d '\n' <"$mk_file")"
        done
    done
}

# matrixkit keeps only the last MiB of the reports.
mk_report_failed_commands() {
    [ -f "$mk_folder/failed-commands" ] || return 0
    mk_room=500000
    while IFS= read -r mk_line; do
        mk_room=$((mk_room - ${#mk_line}))
        [ "$mk_room" -lt 0 ] || printf 'command %s\n' "$mk_line"
    done <"$mk_folder/failed-commands"
}

mk_report_unless_empty() {
    for mk_file in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        if [ -e "$mk_file" ] || [ -L "$mk_file" ]; then
            echo "${1##*/}" >&4
            return
        fi
    done
}

# Asking the engine for small results would take much longer. Large ones make tar fail.
mk_pack_results() {
    set -- "$1" "$1"/results/*
    [ ! -e "$2" ] || (
        trap '' XFSZ
        # The glob sorts them, as the engine does.
        cd "$1" && ulimit -f 256 &&
            TAR_OPTIONS='' tar -cf "$mk_folder/results.tar" results/* &&
            mk_packed=$(base64 -w0 "$mk_folder/results.tar") &&
            echo "packed-results $mk_packed"
    )
}

# Podman mounts an empty folder in place of one that it cannot see.
mk_require_inputs() {
    [ -n "$(mk_report_unless_empty "$1" 4>&1)" ] || mk_problem "the engine cannot see its inputs"
}

# mk_start PROGRAM [ARGUMENT...]
# entrypoint.sh replaces this, mk_settle_status and mk_epilogue.
mk_start() {
    if ! mk_python=$(command -v python) && mk_python=$(command -v python3); then
        ln -s "$mk_python" "$mk_folder/python" && PATH=$PATH:$mk_folder
    fi
    command -v "$1" >/dev/null || mk_problem "the image has no $1; install it, or set shell"
    # In the foreground, because a background command would ignore SIGINT for good.
    (exec "$@" 2>&1 3<&- 4>&-)
}

mk_settle_status() { :; }

# mk_run GRACE_TENTHS RUN_FOLDER ARTIFACTS_FOLDER WORKDIR PROGRAM [ARGUMENT...]
# The job defines mk_exports, mk_defaults and mk_restore_all_owners.
mk_run() {
    mk_grace=$1 mk_folder=$2 mk_artifacts=$3
    cd "$4" || mk_problem "the workdir $4 does not exist"
    shift 4
    mk_exports
    mk_defaults
    mk_before_job
    mk_before_installing
    ulimit -S -c 0
    trap : TERM PIPE
    trap mk_stopping=1 USR1
    mk_watch "$mk_grace" >/dev/null 4>&- &
    mk_watcher=$!
    mk_timestamp clock
    if [ -n "$mk_clock_interval" ]; then
        mk_keep_time >/dev/null 3<&- &
        mk_clock=$!
    fi
    mk_start "$@"
    mk_status=$?
    [ -z "$mk_clock_interval" ] || kill "$mk_clock"
    mk_timestamp ended
    PATH=$mk_path
    mk_drain
    mk_settle_status
    if [ -n "$mk_stopping" ]; then
        echo stopped >&4
        wait "$mk_watcher"
    fi
    if [ $$ = 1 ]; then kill -KILL -1; else kill -KILL "$mk_watcher"; fi
    mk_after_job
    mk_after_installing
    mk_restore_all_owners
    mk_report_failed_commands >&4
    [ -z "$mk_python" ] || mk_list_packages "$mk_python" >&4
    [ -n "$mk_stopping" ] || mk_epilogue >&4
    [ -z "$mk_end_mark" ] || mk_pack_results "${mk_artifacts%/*}" >&4
    for mk_name in artifacts results stacks output; do
        mk_report_unless_empty "${mk_artifacts%/*}/$mk_name"
    done
    echo "exit $mk_status" >&4
    mk_finish
}

# A pod replaces this.
mk_finish() {
    # Soon after a container ends, the engine drops the output that has not been read.
    if [ -n "$mk_end_mark" ]; then
        printf %s "$mk_end_mark"
        read -r _ <&3
    fi
    exit "$mk_status"
}
