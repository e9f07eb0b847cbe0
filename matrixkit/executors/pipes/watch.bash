# shellcheck shell=bash disable=SC2034,SC2154
# Finds failures that a pipe hides. Every bash in a job reads these files, through BASH_ENV.
#
# `pipefail` cannot do the job: it changes which branch a script takes, so a red script can turn
# green, and it counts a writer that died because its reader had seen enough. So scripts run with
# bash's own meaning, and traps look at PIPESTATUS afterwards. This file follows the script,
# verdict.bash judges what it finds, and traps.bash keeps the script's own traps working.
# With the same traps, commands.bash records the command at which a script fails.
#
# Rules for all of these files:
#   - They must work under `set -eu`, in POSIX mode, and with any IFS.
#   - Even local names have a prefix, as a script's read-only variable cannot be made local.
#   - The debug trap must not fork: bash 5.0 and older would lose the status of a pipe's stages
#     that have already started.

_mk_self=${BASH_SOURCE[0]}
# The job's own scripts are in the same folder, and their names begin with `script`.
_mk_folder=${_mk_self%/*}
_mk_start=$PWD _mk_workspace=${MATRIXKIT_WORKSPACE-}
_mk_off='' _mk_must_stop='' _mk_exit_status=''
_mk_in_our_trap='' _mk_in_their_trap='' _mk_has_exit_trap='' _mk_has_error_trap=''
_mk_level=0 _mk_substitution='' _mk_call_depth=''
_mk_eval='' _mk_eval_line='' _mk_lent_pipefail=''
# The latest command; and by the depth of calls, the latest one there and where it stands.
_mk_last='' _mk_depth=0 _mk_commands=() _mk_lines=() _mk_files=()
# The statuses that were last judged, and a hidden one that is on its way to the caller.
_mk_seen='' _mk_hidden='' _mk_about=''
# Processes talk through two files. A script whose exit status is a hidden failure describes that
# in its caller's `inbox`. The `verdict` is shared, and says why all of them must end red.
_mk_callers_inbox=${MATRIXKIT_PIPE_INBOX-}
_mk_verdict=${MATRIXKIT_PIPE_VERDICT:-$_mk_folder/pipe-$$-$RANDOM}
_mk_inbox=$_mk_verdict-$$

# _mk_before_command LINE STATUS PIPESTATUS... LAST_ARGUMENT
# Fails if the shell must stop, or our traps pause. The last argument keeps the value of $_.
_mk_before_command() {
    [[ ${BASH_SOURCE[1]-} != "$_mk_self" ]] || return 0
    if [[ -n $_mk_in_their_trap ]]; then
        _mk_settle_for_trap "${@:2:$#-2}"
        return 1
    fi
    [[ -z $_mk_in_our_trap ]] || return 0
    local __depth=${#BASH_SOURCE[@]}
    # The job's own script is started with pipefail, in case this file is never read.
    if [[ -z $_mk_last && $0 == "$_mk_folder"/script* ]]; then set +o pipefail; fi
    local __takes_over=''
    [[ $BASH_SUBSHELL == "$_mk_level" ]] || _mk_enter_subshell "$1"
    if [[ ($_mk_can_ask_job == 1 || ! -o nounset) && ${!-} != "$_mk_job" ]]; then _mk_note_job; fi
    if [[ $2 != 0 || ($# -gt 4 && $BASH_COMMAND == *PIPESTATUS*) ]]; then
        # No command has ended if a function is only being entered.
        [[ $__depth -gt $_mk_depth ]] || _mk_settle command "${@:2:$#-2}"
    fi
    if [[ $# -gt 4 || -n $_mk_hidden$_mk_lent_pipefail || -s $_mk_inbox || -s $_mk_verdict ]]; then
        _mk_review "$BASH_COMMAND" "$2" "${@:3:$#-3}"
        [[ -z $_mk_must_stop ]] || return 1
        [[ -z $__takes_over ]] || echo yes >|"$_mk_inbox-judged"
    else
        _mk_seen=''
    fi
    case $BASH_COMMAND in
    trap | trap\ * | set\ +* | exec\ * | wait\ [!-]*) _mk_follow_builtin ;;
    eval\ *) _mk_eval=$BASH_COMMAND _mk_eval_line=$1 ;;
    t*) if _mk_is_tee_or_tail "$BASH_COMMAND"; then _mk_lend_pipefail "$1"; fi ;;
    esac
    # A subshell with an exit trap cannot hand its process id on to its last command, which breaks
    # `(server) & kill $!`. So it gets one only when it has opened a pipe.
    if [[ -z $_mk_has_exit_trap && $BASH_COMMAND != trap* ]] && _mk_has_open_pipe; then
        _mk_trap_exit ''
    fi
    _mk_last=$BASH_COMMAND
    _mk_depth=$__depth
    _mk_commands[__depth]=$BASH_COMMAND _mk_lines[__depth]=$1 _mk_files[__depth]=${BASH_SOURCE[1]-}
    _mk_serial=$((_mk_serial + 1)) _mk_open_depth=$__depth _mk_link='' _mk_keeps_status=''
    _mk_line_before=$_mk_line _mk_line=$1
    case $BASH_COMMAND in
    # The first of these is how the start of a function looks.
    "${_mk_commands[__depth - 1]-}" | for\ * | case\ *) _mk_keeps_status=1 ;;
    exit* | return* | exec\ * | *=*PIPESTATUS* | *"${_mk_kept_name:-PIPESTATUS}="*) _mk_follow_command "$2" ;;
    *=*) [[ $2 == 0 ]] || _mk_keep "$2" ;;
    esac
    if [[ -n $_mk_note ]]; then
        _mk_write_note
    elif [[ -s $_mk_inbox-failed && $BASH_SUBSHELL == 0 ]] && ! _mk_has_open_pipe; then
        _mk_forget_child
    fi
    return 0
}

# _mk_before_return STATUS PIPESTATUS... LAST_ARGUMENT
# Fails if the shell must stop.
_mk_before_return() {
    _mk_in_our_trap=''
    [[ ${BASH_SOURCE[1]-} != "$_mk_self" && -z $_mk_in_their_trap ]] || return 0
    _mk_in_our_trap=1
    _mk_review return "${@:1:$#-1}"
    [[ $_mk_depth == 0 ]] || _mk_depth=$((_mk_depth - 1))
    # Before bash 5.1, a subshell that is one call would end without its exit trap.
    if [[ -n $_mk_hidden && $_mk_depth == "$_mk_call_depth" ]]; then _mk_must_stop=1; fi
    _mk_in_our_trap=''
    [[ -z $_mk_must_stop ]]
}

# _mk_before_exit STATUS PIPESTATUS...
# Returns the status that the script's own exit trap is to see.
_mk_before_exit() {
    # The debug trap has nothing to do in here, but each call would copy its long function.
    local _mk_debug_handler=: __status=$1 __text
    [[ $1 == 0 || -n $_mk_must_stop ]] || _mk_settle command "$@"
    _mk_review exit "$@"
    if [[ -s $_mk_verdict && $BASH_SUBSHELL == 0 ]]; then
        _mk_hidden=${_mk_hidden:-1}
        _mk_read "$_mk_verdict"
        _mk_about=$__text
    fi
    if [[ -n $_mk_hidden ]]; then
        [[ $__status != 0 ]] || __status=$_mk_hidden _mk_exit_status=$_mk_hidden
        _mk_pass_on
    fi
    if [[ $__status != 0 && $BASH_SUBSHELL == 0 && -z $_mk_open_depth && -n $_mk_failure ]]; then
        _mk_report "$_mk_failure"
    fi
    if [[ $BASH_SUBSHELL == 0 && $_mk_verdict == "$_mk_folder/pipe-$$-"* ]]; then
        if compgen -G "$_mk_verdict*" >/dev/null; then command -p rm -f "$_mk_verdict"*; fi
    elif [[ $BASH_SUBSHELL == 0 ]]; then
        _mk_remove_notes
    fi
    _mk_off=1 _mk_hidden='' _mk_must_stop='' _mk_in_their_trap=1
    _mk_keep_bare_exit "$__status"
    return "$__status"
}

_mk_pass_on() {
    if [[ $BASH_SUBSHELL != 0 ]]; then
        # The parent does not know where a `( )` stands in the source.
        [[ -n $_mk_substitution ]] || _mk_about="subshell $_mk_about"
        printf '%s' "$_mk_about" >|"$_mk_inbox"
    elif [[ -n $_mk_callers_inbox ]]; then
        printf '%s' "$_mk_about" >|"$_mk_callers_inbox"
    else
        printf 'matrixkit: %s\n' "$_mk_about" >&9
    fi
}

# _mk_enter_subshell LINE
_mk_enter_subshell() {
    local __level_before=$_mk_level
    _mk_level=$BASH_SUBSHELL _mk_has_exit_trap='' _mk_substitution='' _mk_call_depth=''
    [[ -o errtrace ]] || _mk_has_error_trap=''
    # As in `function &`, where the subshell is that one call.
    if [[ $__depth -gt $_mk_depth ]]; then _mk_call_depth=$_mk_depth; fi
    if _mk_has_substitution "$_mk_last" && [[ $_mk_last == *"${BASH_COMMAND%% *}"* ]]; then
        # The parent has already judged what PIPESTATUS holds. Before a `( )`, it has not.
        _mk_substitution=1 _mk_seen=inherited _mk_hidden=''
    elif [[ -n $_mk_hidden ]]; then
        __takes_over=1
    fi
    _mk_open_note "$1" "$__level_before"
}

_mk_has_substitution() {
    [[ $1 == *['$<>']'('* || $1 == *'`'* ]]
}

_mk_has_open_pipe() {
    local __descriptor
    for __descriptor in 3 4 5 6 7 8 9 10 11 12; do
        [[ -p /dev/fd/$__descriptor ]] && return 0
    done
    return 1
}

# Keeps the watch in step with the builtins that bear on it.
_mk_follow_builtin() {
    case $BASH_COMMAND in
    set\ +*o\ pipefail*)
        # The output of `set +o`, which restores all options, has that other one just before.
        [[ $_mk_last == set\ ?o\ physical ]] || _mk_off=1
        ;;
    exec\ [!0-9\<\>\&\{]*) export MATRIXKIT_PIPE_INBOX=$_mk_callers_inbox ;;
    wait\ *)
        if [[ -n ${BASH_EXECUTION_STRING-} ]]; then
            _mk_lend_pipefail none
        elif [[ -z $_mk_off ]] && ! declare -F wait >/dev/null; then
            _mk_replace_wait
        fi
        ;;
    trap\ -l*) ;;
    trap\ -[pP]*) declare -F trap >/dev/null || _mk_replace_trap ;;
    trap\ *\ RETURN | trap\ *\ RETURN\ *)
        # Functions would inherit the script's trap, which bash by itself does not do.
        set +T
        _mk_on_return=''
        ;;
    trap | trap\ *) declare -F trap >/dev/null || _mk_replace_trap ;;
    esac
}

# _mk_lend_pipefail LINE
# The stages' statuses are lost after the last pipe of an `eval`, and after one that `bash -c` runs
# in the background. And a script on standard input, or an exported function, has no source to read.
# As this reader cannot cause SIGPIPE, pipefail is turned on for the one pipe.
_mk_lend_pipefail() {
    [[ ! -o pipefail && -z $_mk_off ]] || return 0
    if [[ $1 == "$_mk_eval_line" && $_mk_last != eval\ * ]]; then
        _mk_lent_pipefail='eval'
    elif [[ ${BASH_EXECUTION_STRING-} == *'&'*wait* ]]; then
        _mk_lent_pipefail=job
    elif [[ $- == *s* || ${BASH_SOURCE[2]-} == environment ]]; then
        _mk_lent_pipefail=unread
    fi
    if [[ -n $_mk_lent_pipefail ]]; then set -o pipefail; fi
}

# _mk_read FILE: sets `__text`.
_mk_read() {
    IFS= read -r -d '' __text <"$1" || :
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
    _mk_trap_exit ''
    _mk_resume
fi
