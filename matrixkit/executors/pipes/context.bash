# shellcheck shell=bash disable=SC2034,SC2154
# Reads from a script's source what it does with a command's status. See watch.bash.

# A simple command with its comment: all up to an operator that is not quoted or nested.
_mk_simple="\\\\.|\"([^\"\\\\]|\\\\.)*\"|'[^']*'|[\$<>=][(]([^()]|[(][^()]*[)])*[)]|[<>]&|&>|>[|]"
_mk_simple=$'^([^;&|()\n"\'\\\\#]|[^ ;&|()\n"\'\\\\]#|'$_mk_simple$')*(#[^\n]*)?'
_mk_word_end='([^[:alnum:]_=-]|$)'
_mk_gap='[\\[:space:]]*'

# _mk_find_context DEPTH
# Sets `__context` to what the script does with the status of that command: `ignored` (as with
# `|| true`), `tested`, `unused` or `unknown`; after `piped`, if it is the last stage of a pipe.
# Bash does not tell a trap this.
_mk_find_context() {
    local __before __rest __matched=(${BASH_REMATCH[@]+"${BASH_REMATCH[@]}"})
    __context=unknown
    if _mk_locate "${_mk_commands[$1]-}" "${_mk_files[$1]-}" "${_mk_lines[$1]-0}"; then
        _mk_classify
    fi
    # It is read-only before bash 5.1.
    if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] > 500)); then
        BASH_REMATCH=(${__matched[@]+"${__matched[@]}"})
    fi
}

# _mk_skip PATTERN: takes a match off the front of `__rest`.
_mk_skip() {
    [[ $__rest =~ $1 ]] || return 1
    __rest=${__rest:${#BASH_REMATCH[0]}}
}

# Sets `__context` from the source `__before` a command and the `__rest` from that command on.
_mk_classify() {
    local __piped='' __closer="[}]|fi|done|esac"
    [[ $__before =~ (^|[^|])[|]\&?$_mk_gap$ ]] && __piped='piped '
    __before=${__before##*$'\n'}
    _mk_skip "$_mk_simple"
    # The debug trap does not run for a stage that is a loop or a group.
    while [[ $__rest =~ ^[|]\&?$_mk_gap([\({]|(while|until|for|if|case)$_mk_word_end) ]]; do
        __piped='piped '
        _mk_skip_compound || break
        _mk_skip "$_mk_simple"
    done
    if [[ $__rest == '|'[!'|']* || $__rest == '&'[!'&']* ]]; then
        __context=unused
        return 0
    fi
    # The status of `$( )` goes to the command around it, which the parent shell judges.
    [[ -n $_mk_substitution ]] || __closer+='|[)]'
    while [[ $__rest =~ ^[\;[:space:]]*($__closer)$_mk_word_end ]]; do
        _mk_skip "^[;[:space:]]*($__closer)"
        _mk_skip "$_mk_simple"
    done
    if _mk_is_excused || _mk_has_no_taker; then
        __context=${__piped}ignored
    elif [[ $__rest =~ ^([|][|]|\&\&|[\;[:space:]]*(then|do)$_mk_word_end) ]]; then
        __context=${__piped}tested
    elif [[ $__before =~ (^|[\;\ ])!\ [^\;]*$ ]]; then
        __context=${__piped}tested
    else
        __context=${__piped}unused
    fi
}

# Whether `|| true` follows, or a message that goes to no file.
_mk_is_excused() {
    local __rest=$__rest
    _mk_skip "^[|][|]$_mk_gap" || return 1
    [[ $__rest =~ ^(true|/bin/true|:|echo|printf)$_mk_word_end ]] || return 1
    [[ $__rest =~ $_mk_simple && ! ${BASH_REMATCH[0]} =~ \>\ *[^\&\>\ ][^\'\"]*$|\>\ *\"[^\"]*\"\ *$ ]]
}

# Whether it stands in `<( )`, or in a `$( )` whose status no command gets, as in a `for` list.
_mk_has_no_taker() {
    [[ $__before =~ [\<\>][\(][^\)]*$ ]] && return 0
    [[ -z $_mk_substitution && $__before =~ [$][\(][^\)]*$|^[^\`]*\`[^\`]*$ ]]
}

# Takes a loop, a group or the like off the front of `__rest`.
_mk_skip_compound() {
    local __open=0 __length
    _mk_skip "^[|]&?$_mk_gap"
    local __separators='^[;&|()[:space:]]*'
    [[ $__rest != '('* ]] || __separators='^[;&|[:space:]]*'
    while __length=${#__rest} && _mk_skip "$__separators"; do
        if [[ $__rest =~ ^([{]|while|until|for|select|if|case)$_mk_word_end || $__rest == '('* ]]; then
            __open=$((__open + 1))
            _mk_skip '^([({]|[a-z]+)'
        elif [[ $__rest =~ ^([}]|done|fi|esac)$_mk_word_end || $__rest == ')'* ]]; then
            __open=$((__open - 1))
            _mk_skip '^([)}]|[a-z]+)'
            [[ $__open != 0 ]] || return 0
        else
            _mk_skip '^(do|then|else|elif|!)[[:space:]]' || _mk_skip "$_mk_simple"
        fi
        [[ ${#__rest} != "$__length" ]] || return 1
    done
}

# _mk_locate COMMAND FILE LINE
# Sets `__rest` to the source from that command on, and `__before` to what leads up to it.
_mk_locate() {
    local __text=${BASH_EXECUTION_STRING-} __file=$2 __lines=() __line
    [[ $__file == /* || ! -f $_mk_start/$__file ]] || __file=$_mk_start/$__file
    [[ ! -f $__file ]] || _mk_read "$__file"
    while IFS= read -r __line; do __lines+=("$__line"); done <<<"$__text"
    # Bash has tidied the command's spacing, and its line number may be a little off.
    local __words=${1%%[$'\n<>']*} __distance
    while __words=${__words% } && [[ -n $__words ]]; do
        for __distance in 0 1 -1 2 -2 3 -3 -4 -5 -6 -7 -8; do
            _mk_locate_in_line $(($3 - 1 + __distance)) && return 0
        done
        [[ $__words == *[\ \(]* ]] || break
        __words=${__words%[ (]*}
    done
    return 1
}

# _mk_locate_in_line INDEX: looks there for `__words`, first as a stage of a pipe.
_mk_locate_in_line() {
    local __start __line
    [[ $1 -ge 0 && ${__lines[$1]-} == *"$__words"* ]] || return 1
    for __start in '(^|[|][&[:space:]]*)' '(^|[^[:alnum:]_])'; do
        [[ ${__lines[$1]} =~ $__start("$__words"([^[:alnum:]_\(].*|[\(][^\)].*)?)$ ]] || continue
        __rest=${BASH_REMATCH[2]}
        __before=${__lines[$1]%"$__rest"}
        [[ $1 == 0 ]] || __before=${__lines[$1 - 1]}$'\n'$__before
        for __line in "${__lines[@]:$1+1:100}"; do __rest+=$'\n'$__line; done
        return 0
    done
    return 1
}
