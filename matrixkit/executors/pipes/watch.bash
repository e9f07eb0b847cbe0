# shellcheck shell=bash
# Finds failures that a pipe hides. Every bash in a job reads this file, through BASH_ENV.
#
# `pipefail` cannot do the job: it changes which branch a script takes, so a red script can turn
# green, and it counts a writer that died because its reader had seen enough. So scripts run with
# bash's own meaning, and traps look at PIPESTATUS afterwards. A hidden failure is
#   - passed over, where the script does not use the pipe's status, or ends it with `|| true`;
#   - the exit status, where the pipe comes last in a function, a subshell or a script, and is then
#     judged again where that was called;
#   - the end of the whole job, where `set -e`, a condition or `$?` would have seen it.
#
# It must work under `set -eu`, and with any IFS. It must not fork in the debug trap: bash 5.0 and
# older would lose the status of a pipe's stages that have already started.

_mk_self=${BASH_SOURCE[0]}
# The job's own script is in the same folder.
_mk_folder=${_mk_self%/*}
_mk_start=$PWD
_mk_off='' _mk_in_trap='' _mk_has_exit_trap='' _mk_has_set_traps=''
_mk_level=0 _mk_substitution='' _mk_call_depth=''
_mk_eval='' _mk_eval_line='' _mk_lent_pipefail=''
# The latest command; and by the depth of calls, the latest one there and where it stands.
_mk_last='' _mk_depth=0 _mk_commands=() _mk_lines=() _mk_files=()
# The statuses that were last judged, and a hidden one that is on its way to the caller.
_mk_seen='' _mk_hidden='' _mk_about='' _mk_exit_status=''
# Processes talk through two files. A script whose exit status is a hidden failure describes that
# in its caller's `inbox`. The `verdict` is shared, and says why all of them must end red.
_mk_callers_inbox=${MATRIXKIT_PIPE_INBOX-}
_mk_verdict=${MATRIXKIT_PIPE_VERDICT:-$_mk_folder/pipe-$$-$RANDOM}
_mk_inbox=$_mk_verdict-$$

# _mk_before_command LINE STATUS PIPESTATUS... LAST_ARGUMENT
# The last argument is only there so that $_ keeps its value.
_mk_before_command() {
    # Inside the script's own traps, BASH_COMMAND does not change.
    [[ -z $_mk_off$_mk_in_trap && $BASH_COMMAND != "$_mk_last" ]] || return 0
    [[ ${BASH_SOURCE[1]-} != "$_mk_self" ]] || return 0
    local depth=${#BASH_SOURCE[@]}
    # The job's own script is started with pipefail, in case this file is never read.
    if [[ -z $_mk_last && $0 == "$_mk_folder"/script ]]; then set +o pipefail; fi
    [[ $BASH_SUBSHELL == "$_mk_level" ]] || _mk_enter_subshell
    if [[ $# -gt 4 || -n $_mk_hidden$_mk_lent_pipefail || -s $_mk_inbox || -s $_mk_verdict ]]; then
        _mk_review "$BASH_COMMAND" "$2" "${@:3:$#-3}" || :
    else
        _mk_seen=
    fi
    case $_mk_last in trap\ *) _mk_trap_exit ;; esac
    case $BASH_COMMAND in
    trap\ * | set\ +* | exec\ * | wait\ [!-]*) _mk_follow_builtin ;;
    eval\ *) _mk_eval=$BASH_COMMAND _mk_eval_line=$1 ;;
    tee | tee\ * | tail | tail\ -*) _mk_lend_pipefail "$1" ;;
    esac
    # A subshell with an exit trap cannot hand its process id on to its last command, which breaks
    # `(server) & kill $!`. So it gets one only when it has opened a pipe.
    if [[ -z $_mk_has_exit_trap ]] && _mk_has_open_pipe; then _mk_trap_exit; fi
    _mk_last=$BASH_COMMAND
    _mk_depth=$depth
    _mk_commands[depth]=$BASH_COMMAND _mk_lines[depth]=$1 _mk_files[depth]=${BASH_SOURCE[1]-}
}

_mk_has_open_pipe() {
    local descriptor
    for descriptor in 3 4 5 6 7 8 9 10 11 12; do
        [[ -p /dev/fd/$descriptor ]] && return 0
    done
    return 1
}

# _mk_lend_pipefail LINE
# The stages' statuses are lost after the last pipe of an `eval`, and after one that `bash -c` runs
# in the background. As this reader cannot cause SIGPIPE, pipefail is turned on for the one pipe.
_mk_lend_pipefail() {
    [[ ! -o pipefail ]] || return 0
    if [[ $1 == "$_mk_eval_line" && $_mk_last != eval\ * ]]; then
        _mk_lent_pipefail='eval'
    elif [[ ${BASH_EXECUTION_STRING-} == *'&'*wait* ]]; then
        _mk_lent_pipefail=job
    fi
    if [[ -n $_mk_lent_pipefail ]]; then set -o pipefail; fi
}

_mk_enter_subshell() {
    _mk_level=$BASH_SUBSHELL _mk_hidden='' _mk_substitution=''
    _mk_has_exit_trap='' _mk_has_set_traps='' _mk_call_depth=''
    # As in `function &`, where the subshell is that one call.
    if [[ $depth -gt $_mk_depth ]]; then _mk_call_depth=$_mk_depth; fi
    if _mk_has_substitution "$_mk_last"; then _mk_substitution=1; fi
    # What PIPESTATUS still holds is the parent's to judge.
    _mk_seen=inherited
}

_mk_has_substitution() {
    [[ $1 == *['$<>']'('* || $1 == *'`'* ]]
}

# Keeps the watch in step with the builtins that bear on it.
_mk_follow_builtin() {
    [[ $BASH_COMMAND != trap\ * ]] || _mk_has_set_traps=1
    case $BASH_COMMAND in
    set\ +*o\ pipefail*)
        # The output of `set +o`, which restores all options, has that other one just before.
        [[ $_mk_last == set\ ?o\ physical ]] || _mk_off=1
        ;;
    exec\ [!0-9\<\>\&\{]*) export MATRIXKIT_PIPE_INBOX=$_mk_callers_inbox ;;
    # Functions would inherit the script's trap, which bash by itself does not do.
    trap\ *\ RETURN*) set +T ;;
    wait\ *)
        if [[ -n ${BASH_EXECUTION_STRING-} ]]; then
            _mk_lend_pipefail none
        elif ! declare -F wait >/dev/null; then
            _mk_replace_wait
        fi
        ;;
    trap\ *\ DEBUG*)
        [[ -o posix ]] || eval 'trap() { unset -f trap; builtin trap "$@"; _mk_trap_debug; }'
        ;;
    esac
}

# _mk_read FILE: sets `text`.
_mk_read() {
    IFS= read -r -d '' text <"$1" || :
}

# _mk_add_trap SIGNAL BEFORE AFTER: our commands around those that the script has set.
_mk_add_trap() {
    local signal=$1 before=$2 after=$3 copy=$_mk_inbox-trap-${BASHPID-$RANDOM} text=''
    if [[ -n $_mk_has_set_traps ]]; then
        builtin trap -p "$signal" >|"$copy" || return 0
        _mk_read "$copy"
    fi
    eval "set -- $text"
    # POSIX mode lists a signal that has no trap, too.
    [[ ${3-} != - ]] || set --
    [[ ${3-} == *_mk_* ]] || builtin trap -- "$before"$'\n'"${3-}"$'\n'"$after" "$signal"
}

# The redirections keep our commands out of `set -x`. In the other traps, they also set _mk_in_trap
# before any command has run, as this one would take that command for the script's.
# shellcheck disable=SC2016
_mk_on_debug='{ _mk_before_command "$LINENO" "$?" "${PIPESTATUS[@]}" "$_"; } 2>/dev/null'
# shellcheck disable=SC2016
_mk_on_return='{ _mk_before_return "$?" "${PIPESTATUS[@]}" "$_"; } 2>"${_mk_in_trap:=/dev/null}"'

_mk_trap_debug() {
    { _mk_add_trap DEBUG "$_mk_on_debug" ''; } 2>/dev/null
}

# shellcheck disable=SC2016
_mk_trap_exit() {
    _mk_has_exit_trap=1
    _mk_add_trap EXIT \
        '{ _mk_before_exit "$?" "${PIPESTATUS[@]}" && :; } 9>&2 2>"${_mk_in_trap:=/dev/null}"' \
        '{ [[ -z $_mk_exit_status ]] || exit "$_mk_exit_status"; } 2>/dev/null'
}

# _mk_before_return STATUS PIPESTATUS... LAST_ARGUMENT
_mk_before_return() {
    if [[ -z $_mk_off && ${BASH_SOURCE[1]-} != "$_mk_self" ]]; then
        _mk_review return "${@:1:$#-1}" || :
        [[ $_mk_depth == 0 ]] || _mk_depth=$((_mk_depth - 1))
        # Before bash 5.1, such a subshell would end without its exit trap.
        if [[ -n $_mk_hidden && $_mk_depth == "$_mk_call_depth" ]]; then exit "$_mk_hidden"; fi
    fi
    _mk_in_trap=''
}

# _mk_before_exit STATUS PIPESTATUS...
# Returns the status that the script's own exit trap is to see.
_mk_before_exit() {
    local status=$1 is_exiting=1 was_off=$_mk_off text
    _mk_off=1
    [[ -n $was_off ]] || _mk_review exit "$@"
    if [[ -s $_mk_verdict && $BASH_SUBSHELL == 0 ]]; then
        _mk_hidden=${_mk_hidden:-1}
        _mk_read "$_mk_verdict"
        _mk_about=$text
    fi
    if [[ -n $_mk_hidden ]]; then
        [[ $status != 0 ]] || status=$_mk_hidden _mk_exit_status=$_mk_hidden
        _mk_pass_on
    fi
    if [[ $BASH_SUBSHELL == 0 && $_mk_verdict == "$_mk_folder/pipe-$$-"* ]]; then
        if compgen -G "$_mk_verdict*" >/dev/null; then command -p rm -f "$_mk_verdict"*; fi
    fi
    return "$status"
}

_mk_pass_on() {
    if [[ $BASH_SUBSHELL != 0 ]]; then
        # Bash runs no trap for `( )` itself, so its parent does not know where that stands.
        [[ -n $_mk_substitution ]] || _mk_about="subshell $_mk_about"
        printf '%s' "$_mk_about" >|"$_mk_inbox"
    elif [[ -n $_mk_callers_inbox ]]; then
        printf '%s' "$_mk_about" >|"$_mk_callers_inbox"
    else
        printf 'matrixkit: %s\n' "$_mk_about" >&9
    fi
}

# _mk_review NEXT_COMMAND STATUS PIPESTATUS...
# Judges the command that has just ended. Leaves a failure in _mk_hidden if the caller is to get it.
_mk_review() {
    local next=$1 status=$2 previous=${_mk_commands[_mk_depth]-} context='' statuses
    shift 2
    if [[ -s $_mk_verdict ]]; then _mk_end_job; fi
    printf -v statuses '%s ' "$@"
    if [[ -n $_mk_lent_pipefail ]]; then
        set +o pipefail
        if [[ $_mk_lent_pipefail == eval && $# == 1 && $1 != 0 ]]; then
            _mk_commands[_mk_depth]=$_mk_eval
            _mk_note_hidden "$1" "$previous"
        fi
        _mk_lent_pipefail=''
    fi
    if [[ -s $_mk_inbox && $_mk_seen != inherited ]]; then _mk_read_inbox "$@"; fi
    if [[ -z $_mk_hidden && $_mk_seen != inherited ]] && _mk_find_hidden "$@"; then
        _mk_context "$_mk_depth"
        # PIPESTATUS stays as it is until another command has ended.
        if [[ $statuses == "$_mk_seen" && $context != piped\ * ]]; then _mk_hidden=''; fi
    fi
    _mk_seen=$statuses
    [[ -n $_mk_hidden ]] || return 0
    [[ -n $context ]] || _mk_context "$_mk_depth"
    if [[ $next == *PIPESTATUS* || $context == *ignored ]]; then
        _mk_hidden=''
    elif [[ $context == *tested ]] || [[ $status == 0 && $# == 1 && $1 != 0 ]]; then
        _mk_is_anothers_probe || _mk_end_job
        _mk_hidden=''
    elif _mk_passes_status_on "$next"; then
        return 0
    elif [[ $next == *'$?'* && $next != echo\ * ]] && ! _mk_is_anothers_probe; then
        _mk_end_job
    elif _mk_errexit_holds; then
        _mk_end_job
    else
        _mk_hidden=''
    fi
}

_mk_passes_status_on() {
    case $1 in exit | return | exit\ *'$?'* | return\ *'$?'*) return 0 ;; esac
    return 1
}

# _mk_read_inbox PIPESTATUS...
# Takes over the failure of a script or subshell, if its status has reached this shell.
_mk_read_inbox() {
    local text
    _mk_read "$_mk_inbox"
    : >|"$_mk_inbox"
    if [[ $text == subshell\ * ]]; then
        text=${text#subshell }
        [[ $previous == wait\ * ]] || context=unknown
    elif _mk_has_substitution "$previous" && ! _mk_is_assignment "$previous"; then
        return 0
    fi
    [[ ${*: -1} != 0 ]] || return 0
    _mk_hidden=${*: -1} _mk_about=$text
    [[ -z $context ]] || return 0
    # Under plain bash that status was 0, so the script must not go on by it unseen.
    _mk_context "$_mk_depth"
    [[ $context != unknown ]] || context=tested
}

_mk_is_assignment() {
    [[ ${1%%=*} != *[!A-Za-z0-9_]* ]]
}

# _mk_find_hidden PIPESTATUS...
_mk_find_hidden() {
    [[ $# -gt 1 && ${*: -1} == 0 && ! -o pipefail ]] || return 1
    while [[ $# -gt 1 ]]; do
        # 141 is death by SIGPIPE, which a reader that takes all of its input cannot have caused.
        if [[ $1 != 0 && $1 != 141 ]] || { [[ $1 == 141 && $# == 2 ]] && _mk_reads_all "$previous"; }; then
            _mk_hidden=$1
        fi
        shift
    done
    [[ -n $_mk_hidden ]] && _mk_note_hidden "$_mk_hidden" "$previous"
}

# _mk_note_hidden STATUS READER
_mk_note_hidden() {
    local file=${_mk_files[_mk_depth]:-bash -c} place=${_mk_commands[_mk_depth]-}
    _mk_hidden=$1
    place=${place%%$'\n'*}
    [[ $file != "$_mk_folder"/script ]] || file="the cell's script"
    _mk_about="$file, line ${_mk_lines[_mk_depth]-0}: a pipe hid exit status $_mk_hidden"
    _mk_about+=" (at '${place:0:80}'). If that may fail, end the pipe with '|| true'"
    if ! _mk_reads_all "$2"; then
        _mk_about+="; if it only failed because the reader stopped early, write to a file first"
    fi
}

_mk_reads_all() {
    case $1 in tee | tee\ * | tail | tail\ -*) return 0 ;; esac
    return 1
}

# Installed software and configure scripts ask `if tool --help | grep -q flag`, and mean just that.
_mk_is_anothers_probe() {
    local file=${_mk_files[_mk_depth]-}
    if _mk_reads_all "$previous" || [[ $file == "$_mk_folder"/script ]]; then return 1; fi
    [[ -o posix ]] || [[ $file == /* && $file != "${MATRIXKIT_WORKSPACE-}"/* ]]
}

# Bash leaves out `set -e` in all of a function whose own status is tested.
_mk_errexit_holds() {
    [[ -o errexit ]] || return 1
    local depth context
    for ((depth = _mk_depth - 1; depth > 0; depth--)); do
        [[ -n ${_mk_commands[depth]-} ]] || continue
        _mk_context "$depth"
        case $context in *tested | *ignored) return 1 ;; esac
    done
}

_mk_end_job() {
    [[ -s $_mk_verdict ]] || printf '%s' "$_mk_about" >|"$_mk_verdict"
    _mk_off=1
    [[ -n ${is_exiting-} ]] || exit "${_mk_hidden:-1}"
}

# With a trap, `bash -c server` would stay between the caller and the server.
_mk_is_one_program() {
    case ${BASH_EXECUTION_STRING-;} in
    *[\|\;\&\!$'\n']* | source\ * | .\ * | eval\ *) return 1 ;;
    esac
    ! declare -F -- "${BASH_EXECUTION_STRING%% *}" >/dev/null
}

if [[ $- != *i* ]] && ! _mk_is_one_program; then
    export MATRIXKIT_PIPE_INBOX=$_mk_inbox MATRIXKIT_PIPE_VERDICT=$_mk_verdict
    set -T
    _mk_trap_exit
    builtin trap -- "$_mk_on_return" RETURN
    builtin trap -- "$_mk_on_debug" DEBUG
fi
