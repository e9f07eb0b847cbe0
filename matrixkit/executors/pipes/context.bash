# shellcheck shell=bash disable=SC2034,SC2154
# Reads from a script's source what it does with a command's status. See watch.bash.

# _mk_context DEPTH
# Sets `context` to what the script does with the status of that command: `ignored` (as with
# `|| true`), `tested`, `unused` or `unknown`; after `piped`, if it is the last stage of a pipe.
# Bash does not tell a trap this, so it is read from the source.
_mk_context() {
    local before rest matched=(${BASH_REMATCH[@]+"${BASH_REMATCH[@]}"})
    context=unknown
    if _mk_locate "${_mk_commands[$1]-}" "${_mk_files[$1]-}" "${_mk_lines[$1]-0}"; then
        _mk_classify
    fi
    # It is read-only before bash 5.1.
    if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] > 500)); then
        BASH_REMATCH=(${matched[@]+"${matched[@]}"})
    fi
}

# Sets `context` from the source `before` a command and the `rest` from that command on.
_mk_classify() {
    local nl=$'\n' simple closer
    local quoted="\\\\.|\"([^\"\\\\]|\\\\.)*\"|'[^']*'"
    local nested="[\$<>][(]([^()]|[(][^()]*[)])*[)]"
    simple="^([^;&|()$nl\"'\\\\#]|[^ ;&|()$nl\"'\\\\]#|$quoted|$nested|[<>]&|&>|>[|])*(#[^$nl]*)?"
    closer="^[;[:space:]]*([}]|fi|done|esac)([^[:alnum:]_]|\$)"
    # The status of `$( )` goes to the command around it, which the parent shell judges.
    [[ -n $_mk_substitution ]] || closer+="|^[;[:space:]]*[)]"
    [[ $rest =~ $simple ]] && rest=${rest:${#BASH_REMATCH[0]}}
    if [[ $rest == '|'[!'|']* || $rest == '&'[!'&']* ]]; then
        context=unused
        return 0
    fi
    context=''
    [[ $before =~ [|][\&\\[:space:]]*$ && ! $before =~ [|][|][\\[:space:]]*$ ]] && context='piped '
    while [[ $rest =~ $closer ]]; do
        [[ $rest =~ ^[\;[:space:]]*([a-z]+|.) ]] && rest=${rest:${#BASH_REMATCH[0]}}
        [[ $rest =~ $simple ]] && rest=${rest:${#BASH_REMATCH[0]}}
    done
    local harmless="^[|][|][\\\\[:space:]]*(true|/bin/true|:|echo|printf)([^[:alnum:]_-]|\$)"
    local tested="^([|][|]|&&|[;[:space:]]*(then|do)([^[:alnum:]_]|\$))"
    before=${before##*"$nl"}
    if [[ $rest =~ $harmless || $before == *['<>']'('* && $before != *')'* ]]; then
        context+=ignored
    elif [[ $rest =~ $tested || $before =~ (^|[\;\ ])!\ [^\;]*$ ]]; then
        context+=tested
    else
        context+=unused
    fi
}

# _mk_locate COMMAND FILE LINE
# Sets `rest` to the source from that command on, and `before` to what leads up to it.
_mk_locate() {
    local text=${BASH_EXECUTION_STRING-} file=$2 lines=() line
    [[ $file == /* || ! -f $_mk_start/$file ]] || file=$_mk_start/$file
    [[ ! -f $file ]] || _mk_read "$file"
    while IFS= read -r line; do lines+=("$line"); done <<<"$text"
    # Bash has tidied the command's spacing, and its line number may be a little off.
    local words=${1%%[$'\n<>']*} distance at pattern window IFS=$'\n'
    while words=${words% } && [[ -n $words ]]; do
        for distance in 0 1 -1 2 -2 3 -3 -4 -5 -6 -7 -8; do
            at=$(($3 - 1 + distance))
            [[ $at -ge 0 && ${lines[at]-} == *"$words"* ]] || continue
            for pattern in '(^|[|][&[:space:]]*)' '(^|[^[:alnum:]_])'; do
                [[ ${lines[at]} =~ $pattern("$words"([^[:alnum:]_].*)?)$ ]] || continue
                rest=${BASH_REMATCH[2]}
                before=${lines[at]%"$rest"}
                [[ $at == 0 ]] || before=${lines[at - 1]}$'\n'$before
                window="${lines[*]:at+1:60}"
                rest+=$'\n'$window
                return 0
            done
        done
        [[ $words == *[\ \(]* ]] || break
        words=${words%[ (]*}
    done
    return 1
}
