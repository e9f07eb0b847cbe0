# shellcheck shell=bash disable=SC2034,SC2154
# Finds hidden failures in pipes that run in the background. See watch.bash.

# A pipe in the background sets no PIPESTATUS. Only `jobs` has its stages, and only until `wait`.
# This takes the place of that builtin, for one call.
_mk_replace_wait() {
    # shellcheck disable=SC2317,SC2329
    function wait {
        { local __traced=${-//[!x]/} && set +x; } 2>/dev/null
        unset -f wait
        local LC_ALL=C __failure __status=0
        _mk_background_failure "${*: -1}" "$(jobs -l)"
        while [[ $__failure == running ]]; do
            command -p sleep 0.05
            _mk_background_failure "${*: -1}" "$(jobs -l)"
        done
        builtin wait "$@" || __status=$?
        if [[ $__status == 0 && -n $__failure ]]; then _mk_note_hidden "$__failure" tee; fi
        {
            _mk_link_job "${*: -1}"
            [[ -z $__traced ]] || set -x
            return "$__status"
        } 2>/dev/null
    }
}

# _mk_background_failure PID JOBS
# Sets `__failure` to `running`, or the failure in an early stage of the pipe that ends in that process.
_mk_background_failure() {
    __failure=''
    local __line __found='' __stage='^(\[[0-9]+\][-+ ])? +([0-9]+) (.*)'
    while IFS= read -r __line; do
        [[ $__line =~ $__stage ]] || continue
        local __is_first=${BASH_REMATCH[1]} __pid=${BASH_REMATCH[2]} __state=${BASH_REMATCH[3]}
        [[ -z $__is_first ]] || __found=''
        if [[ $__state == Running* ]]; then
            __found=running
        elif [[ $__found != running && $__state =~ ^(Exit\ |Done[\(])([0-9]+) ]]; then
            __found=${BASH_REMATCH[2]}
        elif [[ $__found != running && ! $__state =~ ^(\ |Done|Broken\ pipe|Terminated|Stopped) ]]; then
            __found=1
        fi
        if [[ $__pid == "$1" && -z $__is_first ]]; then __failure=$__found; fi
    done <<<"$2"
}
