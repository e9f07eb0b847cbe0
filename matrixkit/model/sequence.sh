# shellcheck shell=sh disable=SC2154
# The driver of a cell with steps, services or a teardown. sequence.py adds the calls.
#
# It only starts scripts, and marks in the output where each begins and ends. matrixkit keeps the
# time limits, and ends a script by signals. It sends USR1 here to have the other steps skipped.

mk_folder=${0%[/\\]*}
mk_results=$MATRIXKIT_ARTIFACTS/../results
# It holds the status of a service that has exited.
mk_service_exit=$mk_results/exit-$$
mk_status=0
mk_skipping=
mk_services=
mk_since=
mk_newline='
'
trap 'mk_skipping=1' USR1
# A shell would add a line of its own for each script that a signal ends.
exec 2>/dev/null
# With job control each script has a process group, so that its `kill 0` spares the others. Only on
# Linux can matrixkit find all groups of a job.
if [ -n "$mk_token" ] && [ -n "${BASH_VERSION-}" ] && [ -d /proc/self ]; then
    set -m
    trap : INT
fi

# mk_mark begin|end KEY [STATUS]
mk_mark() {
    [ -n "$mk_token" ] || return 0
    read -r mk_now _ </proc/uptime || mk_now=-
    printf '\036%s %s %s %s %s\n' "$mk_token" "$mk_now" "$1" "$2" "${3:-0}"
}

mk_may_go_on() {
    [ -z "$mk_skipping" ] && [ ! -s "$mk_service_exit" ]
}

# A pytest in `ready` or the teardown says nothing of the cell. matrixkit_pytest.py reads this.
mk_count_no_tests() {
    export MATRIXKIT_PYTEST_SESSION=uncounted
}

# Each of the next five takes KEY PROGRAM [ARGUMENT...].

mk_service() {
    mk_key=$1
    shift
    mk_mark begin "$mk_key"
    (
        (exec "$@" >>"$mk_results/$mk_key.log" 2>&1)
        mk_code=$?
        mk_mark end "$mk_key" "$mk_code"
        echo "$mk_code" >"$mk_service_exit"
    ) &
    mk_services="$mk_services $!"
}

mk_ready() {
    mk_may_go_on || return 0
    mk_key=$1
    shift
    mk_mark begin "$mk_key"
    mk_code=1
    while mk_may_go_on; do
        (mk_count_no_tests && exec "$@" >"$mk_results/$mk_key.log" 2>&1)
        mk_code=$?
        [ "$mk_code" != 0 ] || break
        sleep 0.2 || sleep 1
    done
    # What it prints as it is stopped does not say why it was not ready.
    if [ "$mk_code" != 0 ] && [ ! -s "$mk_service_exit" ]; then
        printf '\n--- matrixkit: not ready in time ---\n' >>"$mk_results/service-${mk_key#*-}.log"
    fi
    mk_mark end "$mk_key" "$mk_code"
}

mk_keep_going() {
    mk_may_go_on || return 0
    mk_in_foreground "$@"
    mk_save_junit
    [ "$mk_status" != 0 ] || mk_status=$mk_code
}

mk_step() {
    mk_may_go_on || return 0
    mk_keep_going "$@"
    [ "$mk_code" = 0 ] || mk_skipping=1
}

mk_teardown() {
    mk_count_no_tests
    mk_in_foreground "$@"
}

mk_in_foreground() {
    mk_key=$1
    shift
    mk_mark begin "$mk_key"
    (exec "$@" 2>&1)
    mk_code=$?
    mk_mark end "$mk_key" "$mk_code"
}

# A later step or the teardown may replace or move a JUnit file, so each is copied after its step.
# sequence.py defines `mk_find_junit TEST...`, if the cell has any.
mk_note_junit() {
    mk_since=$mk_results/since-$$
    : >"$mk_since"
    mk_earlier=$(mk_find_junit -newer "$mk_since")
}

mk_save_junit() {
    [ -n "$mk_since" ] || return 0
    mk_count=0
    mk_find_junit -newer "$mk_since" | while IFS= read -r mk_file; do
        case "$mk_newline$mk_earlier$mk_newline" in *"$mk_newline$mk_file$mk_newline"*) continue ;; esac
        mk_count=$((mk_count + 1))
        {
            printf '%s\n' "${mk_file#./}"
            head -c "$mk_most_junit" "$MATRIXKIT_WORKSPACE/$mk_file"
        } >"$mk_results/junit-$mk_key-$mk_count"
    done
}

# Nothing says when a service without `ready` has started. Most that cannot start exit at once.
mk_let_services_start() {
    ! mk_may_go_on || sleep 1
}

mk_end_script() {
    # A client notices that a service is dying before that has exited.
    if [ -n "$mk_services" ] && [ ! -s "$mk_service_exit" ]; then
        if [ "$mk_status" = 0 ]; then sleep 0.2; else sleep 1; fi
    fi
    if read -r mk_code <"$mk_service_exit"; then
        [ "$mk_code" != 0 ] || mk_code=1
        mk_status=$mk_code
    fi
    mk_mark end script "$mk_status"
}

# matrixkit now asks the services to stop. What is left after that ends with the job.
mk_finish() {
    mk_mark end sequence
    mk_left=${mk_token:+40}
    # Other workers may still use them, so matrixkit first waits until all have got this far.
    [ -z "$mk_left" ] || [ "${MATRIXKIT_WORKERS:-1}" = 1 ] || mk_left=999999999
    for mk_pid in $mk_services; do
        while [ "${mk_left:-0}" -gt 0 ] && kill -0 "$mk_pid"; do
            sleep 0.1 || mk_left=0
            mk_left=$((mk_left - 1))
        done
    done
    exit "$mk_status"
}
