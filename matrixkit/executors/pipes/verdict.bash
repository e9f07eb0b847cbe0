# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# Judges a failure that a pipe has hidden. See watch.bash. The failure is
#   - passed over, where the script does not use the pipe's status, or ends it with `|| true`;
#   - the exit status, where the pipe comes last in a function, a subshell or a script, and is then
#     judged again where that was called;
#   - the end of the whole job, where `set -e`, a condition or `$?` would have seen it.
#
# Where the source cannot be read, as for a script on standard input or an exported function, a
# failure before `tee` or `tail` counts unless `|| true` follows. Before another reader it counts only
# under `set -e`, as the last command or before `$?`. Two pipes on one line that end in the same
# command are both judged as the first is. Bash 4.4 does not see a failure at the end of `$( )`.

# _mk_review NEXT_COMMAND STATUS PIPESTATUS...
# Judges the command that has just ended. Leaves a failure in _mk_hidden if the caller is to get it.
_mk_review() {
    local __next=$1 __status=$2 __previous=${_mk_commands[_mk_depth]-} __context=''
    shift 2
    [[ -z $_mk_off$_mk_must_stop ]] || return 0
    if [[ -s $_mk_verdict ]]; then
        _mk_end_job
        return 0
    fi
    # A `( )` that came next has judged the failure that this shell still holds.
    if [[ -n $_mk_hidden && -s $_mk_inbox-judged ]]; then
        _mk_hidden=''
        : >|"$_mk_inbox-judged"
    fi
    _mk_find_failure "$@"
    [[ -n $_mk_hidden ]] || return 0
    _mk_settle hidden "$_mk_hidden" "$@"
    [[ -n $__context ]] || _mk_find_context "$_mk_depth"
    if [[ $__next == *PIPESTATUS* || $__context == *ignored ]]; then
        _mk_hidden=''
    elif [[ $__context == *tested ]] || [[ $__status == 0 && $# == 1 && $1 != 0 ]]; then
        if _mk_is_anothers_probe; then _mk_hidden=''; else _mk_end_job; fi
    elif _mk_passes_status_on "$__next"; then
        return 0
    elif _mk_uses_status "$__next" && ! _mk_is_anothers_probe; then
        _mk_end_job
    elif _mk_errexit_holds; then
        _mk_end_job
    else
        _mk_hidden=''
    fi
}

# _mk_find_failure PIPESTATUS...
# Sets _mk_hidden, if the command that has just ended holds a hidden failure.
_mk_find_failure() {
    local __statuses __lent=$_mk_lent_pipefail
    printf -v __statuses '%s ' "$@"
    if [[ -n $_mk_lent_pipefail ]]; then
        set +o pipefail
        if [[ $_mk_lent_pipefail == eval && $# == 1 && $1 != 0 ]]; then
            _mk_commands[_mk_depth]=$_mk_eval
            _mk_note_hidden "$1" "$__previous"
        fi
        _mk_lent_pipefail=''
    fi
    if [[ $_mk_seen != inherited ]]; then
        [[ ! -s $_mk_inbox ]] || _mk_read_inbox "${*: -1}"
        if [[ -z $_mk_hidden ]] && _mk_find_failed_stage "$@"; then
            _mk_find_context "$_mk_depth"
            # Under pipefail, what follows `||` has just been chosen to run.
            if [[ $__lent == unread ]]; then
                case $__next in true | :) __context='piped ignored' ;; *) __context='piped tested' ;; esac
            fi
            # PIPESTATUS stays as it is until another command has ended.
            if [[ $__statuses == "$_mk_seen" && $__context != piped\ * ]]; then _mk_hidden=''; fi
        fi
    fi
    _mk_seen=$__statuses
}

# _mk_read_inbox STATUS
# Takes over the failure of a script or subshell, if its status has reached this shell.
_mk_read_inbox() {
    local __text
    _mk_read "$_mk_inbox"
    : >|"$_mk_inbox"
    [[ $1 != 0 ]] || return 0
    if [[ $__text == subshell\ * ]]; then
        __text=${__text#subshell }
        [[ $__previous == wait\ * ]] || __context=unknown
    elif _mk_has_substitution "$__previous" && ! _mk_is_assignment "$__previous"; then
        return 0
    fi
    _mk_hidden=$1 _mk_about=$__text
    [[ -z $__context ]] || return 0
    # Under plain bash that status was 0, so the script must not go on by it unseen.
    _mk_find_context "$_mk_depth"
    [[ $__context != unknown ]] || __context=tested
}

# _mk_find_failed_stage PIPESTATUS...
_mk_find_failed_stage() {
    [[ $# -gt 1 && ${*: -1} == 0 && ! -o pipefail ]] || return 1
    while [[ $# -gt 1 ]]; do
        if [[ $1 != 0 && $1 != 141 ]]; then _mk_hidden=$1; fi
        # 141 is death by SIGPIPE, which a reader that takes all of its input cannot have caused.
        if [[ $1 == 141 && $# == 2 ]] && _mk_reads_all "$__previous"; then _mk_hidden=$1; fi
        shift
    done
    [[ -n $_mk_hidden ]] && _mk_note_hidden "$_mk_hidden" "$__previous"
}

# _mk_note_hidden STATUS READER
# judge/logs/evidence.py knows this message by "a pipe hid" and "stopped early".
_mk_note_hidden() {
    local __file=${_mk_files[_mk_depth]:-bash -c} __place=${_mk_commands[_mk_depth]-}
    _mk_hidden=$1
    __place=${__place%%$'\n'*}
    [[ $__file != "$_mk_folder"/script* ]] || __file="the cell's script"
    _mk_about="$__file, line ${_mk_lines[_mk_depth]-0}: a pipe hid exit status $1"
    _mk_about+=" (at '${__place:0:80}'). If that may fail, end the pipe with '|| true'"
    if ! _mk_reads_all "$2"; then
        _mk_about+="; if it only failed because the reader stopped early, write to a file first"
    fi
}

_mk_reads_all() {
    [[ $1 == cat ]] || _mk_is_tee_or_tail "$1"
}

_mk_is_tee_or_tail() {
    [[ $1 == tee || $1 == tee\ * || $1 == tail || $1 == tail\ -* ]]
}

_mk_is_assignment() {
    [[ ${1%%=*} != *[!A-Za-z0-9_]* ]]
}

_mk_passes_status_on() {
    case $1 in exit | return) return 0 ;; exit\ * | return\ *) _mk_uses_status "$1" ;; *) return 1 ;; esac
}

# Printing it is no use of it, but writing it to a file is.
_mk_uses_status() {
    [[ $1 == *'$?'* || $1 == *'${?'* ]] && [[ $1 != echo\ * || $1 == *'> '* ]]
}

# Installed software and configure scripts ask `if tool --help | grep -q flag`, and mean just that.
_mk_is_anothers_probe() {
    local __file=${_mk_files[_mk_depth]-}
    if _mk_reads_all "$__previous" || [[ $__file == "$_mk_folder"/script* ]]; then return 1; fi
    [[ -o posix ]] || [[ $__file == /* && $__file != "${MATRIXKIT_WORKSPACE-}"/* ]]
}

# Bash leaves out `set -e` and the error trap in all of a function whose own status is tested.
_mk_errexit_holds() {
    [[ -o errexit || -n $_mk_has_error_trap ]] || return 1
    local __depth __context
    for ((__depth = _mk_depth - 1; __depth > 0; __depth--)); do
        [[ -n ${_mk_commands[__depth]-} ]] || continue
        _mk_find_context "$__depth"
        case $__context in *tested | *ignored) return 1 ;; esac
    done
    return 0
}

_mk_end_job() {
    [[ -s $_mk_verdict ]] || printf '%s' "$_mk_about" >|"$_mk_verdict"
    _mk_must_stop=1
}
