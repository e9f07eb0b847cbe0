# shellcheck shell=sh disable=SC2154,SC2034
# Added to the supervisor for a job that starts through its image's ENTRYPOINT. See payload.py.

# mk_start ENTRYPOINT...
# The job defines mk_inner, the program that runs its script.
mk_start() {
    # dash would drop the functions that the entry point exports. With --posix, bash reads no BASH_ENV.
    if mk_shell=$(command -v bash); then mk_shell="$mk_shell --posix"; else mk_shell=$(command -v sh); fi
    printf '#!%s\n%s' "$mk_shell" "$mk_inner" >"$mk_folder/enter"
    : >"$mk_folder/entered"
    # The entry point may change to another user.
    chmod 755 "$mk_folder/enter" || mk_problem "entrypoint needs chmod, which the image lacks"
    chmod 666 "$mk_folder/entered"
    chmod 777 "${mk_artifacts%/*}/results" "${mk_artifacts%/*}/stacks"
    # It starts in the image's WORKDIR, as it may be a path from there. The program is named twice
    # because an entry point in shell form takes its first argument as $0.
    (cd "$mk_first_folder" && exec "$@" "$mk_folder/enter" "$mk_folder/enter" 2>&1 3<&- 4>&-)
}

# The script's first failure counts, whatever the entry point made of it.
mk_settle_status() {
    mk_started=0 mk_ended=0 mk_failure=
    while read -r mk_word mk_text; do
        case $mk_word in
        started) mk_started=$((mk_started + 1)) ;;
        python) mk_python=$mk_text ;;
        ended)
            mk_ended=$((mk_ended + 1))
            [ "$mk_text" = 0 ] || mk_failure=${mk_failure:-$mk_text}
            ;;
        esac
    done <"$mk_folder/entered"
    mk_status=${mk_failure:-$mk_status}
    [ -z "$mk_stopping$mk_failure" ] || return 0
    mk_fix="remove entrypoint, or have it end in exec \"\$@\""
    if [ "$mk_started" = 0 ]; then
        echo "problem the image's ENTRYPOINT ended with status $mk_status and never ran the script; $mk_fix"
    elif [ "$mk_ended" != "$mk_started" ] && [ "$mk_status" = 0 ]; then
        echo "problem the image's ENTRYPOINT ended before the script did; $mk_fix"
    fi >&4
}

mk_epilogue() { cat "$mk_folder/epilogue"; }
