# shellcheck shell=bash disable=SC2016,SC2064,SC2034,SC2154
# Sets our traps, and fits the script's own in with them. See watch.bash.

# The redirections keep our commands out of `set -x`. Some also set a flag before any command has
# run, as the debug trap would otherwise take that command for one of the script's.
_mk_stop='exit "${_mk_hidden:-1}"'
# In a trap, a bare `exit` or `return` has the status from before the trap. Each run of another trap
# would replace that status, so ours pause while one of the script's runs. Not in a function, as
# bash would put them back when that returns.
_mk_pause='builtin trap - DEBUG ${_mk_on_return:+RETURN}'
_mk_on_debug='{ "${_mk_debug_handler-_mk_before_command}" "$LINENO" "$?" "${PIPESTATUS[@]}" "$_"; } '
_mk_on_debug+='2>/dev/null '
_mk_on_debug+="|| { [[ -z \$_mk_must_stop ]] && $_mk_pause; } 2>/dev/null || $_mk_stop"
_mk_on_return='{ _mk_before_return "$?" "${PIPESTATUS[@]}" "$_"; } '
_mk_on_return+='2>/dev/null >&$((_mk_in_our_trap = 1)) || '$_mk_stop
_mk_on_exit='{ _mk_before_exit "$?" "${PIPESTATUS[@]}" && :; } '
_mk_on_exit+='9>&2 2>/dev/null >&$((_mk_in_our_trap = 1))'
_mk_after_exit='{ [[ -z $_mk_exit_status ]] || exit "$_mk_exit_status"; } 2>/dev/null'
_mk_before_their_trap=$'{\t'
_mk_after_their_trap=$'\n''} >&$((_mk_in_their_trap = 1)); { _mk_resume "$_"; } 2>/dev/null'

_mk_resume() {
    _mk_in_their_trap=''
    [[ -z $_mk_on_return ]] || builtin trap -- "$_mk_on_return" RETURN
    builtin trap -- "$_mk_on_debug" DEBUG
}

# _mk_keep_bare_exit STATUS
# Older versions forget that they are in the exit trap once any other trap has run there.
_mk_keep_bare_exit() {
    ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 502)) || return 0
    _mk_bare_status=$1
    set +o posix
    eval 'exit() { builtin exit "${1:-$((BASH_SUBSHELL == _mk_level ? _mk_bare_status : $?))}"; }'
}

# _mk_trap_exit THEIR_COMMANDS
_mk_trap_exit() {
    _mk_has_exit_trap=1
    builtin trap -- "$_mk_on_exit; $1"$'\n'"$_mk_after_exit" EXIT
}

# A function takes the place of the builtin, for one call. POSIX mode would not look for it, and
# without errtrace the error trap would be put back when it returns.
_mk_replace_trap() {
    _mk_was_posix='' _mk_had_errtrace=''
    if [[ -o posix ]]; then _mk_was_posix=1; fi
    if [[ -o errtrace ]]; then _mk_had_errtrace=1; fi
    set +o posix -o errtrace
    # By eval, as POSIX mode refuses even to read this name.
    eval 'trap() { { _mk_set_trap "$@"; } 9>&2 2>/dev/null; }'
}

_mk_set_trap() {
    local __action=- __signal
    unset -f trap
    [[ -n $_mk_had_errtrace ]] || set +o errtrace
    [[ -z $_mk_was_posix ]] || set -o posix
    if [[ $# == 0 || $1 == -[pP] ]]; then
        _mk_list_traps "$@"
        return
    fi
    builtin trap "$@" 2>&9 || return
    [[ ${1-} != -- ]] || shift
    # Signals with no commands before them are reset.
    if [[ $# -gt 1 && ($1 == *[!0-9]* || -z $1) ]]; then
        __action=$1
        shift
    fi
    [[ $__action != - ]] || __action=''
    for __signal; do _mk_fit_in "$__action" "$__signal"; done
    return 0
}

# Scripts ask whether a trap is set, and add to its commands, so they must see only their own.
_mk_list_traps() {
    local __text __ours __end=$'\n'
    __text=$(builtin trap "$@" 2>&9) || return
    __text+=$__end
    for __ours in "trap -- '$_mk_on_exit; $__end$_mk_after_exit' EXIT$__end" \
        "$_mk_on_exit; " "$__end$_mk_after_exit" \
        "trap -- '${_mk_on_debug%%"$__end"*}' DEBUG$__end" "${_mk_on_debug%%"$__end"*}$__end" \
        "trap -- '$_mk_on_return' RETURN$__end" "$_mk_after_their_trap"; do
        __text=${__text//"$__ours"/}
    done
    __text=${__text//"-- '$_mk_before_their_trap"/"-- '"}
    printf '%s' "${__text#"$__end"}"
}

# _mk_fit_in COMMANDS SIGNAL
_mk_fit_in() {
    case $2 in
    EXIT | exit | 0) _mk_trap_exit "$1" ;;
    DEBUG | debug)
        _mk_on_debug=${_mk_on_debug%%$'\n'*}${1:+$'\n'$1}
        builtin trap -- "$_mk_on_debug" DEBUG
        ;;
    *)
        case $2 in ERR | err) _mk_has_error_trap=${1:+1} ;; esac
        [[ -z $1 ]] || builtin trap -- "$_mk_before_their_trap$1$_mk_after_their_trap" "$2"
        ;;
    esac
}
