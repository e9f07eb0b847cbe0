# shellcheck shell=bash disable=SC2034,SC2154
# Finds hidden failures in pipes that run in the background. See watch.bash.

# A pipe in the background sets no PIPESTATUS. Only `jobs` has its stages, and only until `wait`.
# This takes the place of that builtin, for one call.
_mk_replace_wait() {
    # shellcheck disable=SC2317,SC2329
    function wait {
        { local traced=${-//[!x]/} && set +x; } 2>/dev/null
        unset -f wait
        local LC_ALL=C failure status=0
        _mk_background_failure "${*: -1}" "$(jobs -l)"
        while [[ $failure == running ]]; do
            command -p sleep 0.05
            _mk_background_failure "${*: -1}" "$(jobs -l)"
        done
        builtin wait "$@" || status=$?
        if [[ $status == 0 && -n $failure ]]; then _mk_note_hidden "$failure" tee; fi
        {
            [[ -z $traced ]] || set -x
            return "$status"
        } 2>/dev/null
    }
}

# _mk_background_failure PID JOBS
# Sets `failure` to `running`, or the failure in an early stage of the pipe that ends in that process.
_mk_background_failure() {
    failure=''
    local line found='' stage='^(\[[0-9]+\][-+ ])? +([0-9]+) (.*)'
    while IFS= read -r line; do
        [[ $line =~ $stage ]] || continue
        local is_first=${BASH_REMATCH[1]} pid=${BASH_REMATCH[2]} state=${BASH_REMATCH[3]}
        [[ -z $is_first ]] || found=''
        if [[ $state == Running* ]]; then
            found=running
        elif [[ $found != running && $state =~ ^(Exit\ |Done[\(])([0-9]+) ]]; then
            found=${BASH_REMATCH[2]}
        elif [[ $found != running && ! $state =~ ^(\ |Done|Broken\ pipe|Stopped) ]]; then
            found=1
        fi
        if [[ $pid == "$1" && -z $is_first ]]; then failure=$found; fi
    done <<<"$2"
}
