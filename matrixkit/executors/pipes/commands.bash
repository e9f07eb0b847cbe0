# shellcheck shell=bash disable=SC2016,SC2034,SC2154
# Records the command at which a script failed. See watch.bash.
#
# These functions only gather facts. judge/commands/trace.py reads them, and judge/commands/failed_command.py
# decides from the source what they prove. A failure is these items, each a list of fields:
#   failure STATUS STAGES KIND PID PARENT_PID LATEST_JOB PROGRAM
#   frame FILE LINE COMMAND    for the command, and then for each call that led to it
#   link HOW                   if a failure follows that may be the cause of this one

_mk_item=$'\036' _mk_field=$'\037'
_mk_no_status=${_mk_item}failure$_mk_field$_mk_field
# It counts commands, so that what a subshell noted earlier is not taken for news.
_mk_serial=0
# The depth of the latest command, until it is known to have failed; and the link from it.
_mk_open_depth='' _mk_link=''
# The debug trap also runs where no command ends, and `$?` stays as it is.
_mk_keeps_status=''
_mk_failure=''
# A variable that was set right after a failure, as in `status=$?`.
_mk_kept_name='' _mk_kept_failure=''
# The debug trap does not run for a `( )`, only inside it. So a subshell notes each of its commands
# in a file. The name has the parent's latest line and job, which keeps background subshells apart.
_mk_note='' _mk_note_serial='' _mk_line=0 _mk_line_before=0
# The commands that started background jobs, by process id; and the latest of those ids.
_mk_jobs=() _mk_job=''
# Each job may leave a note in a folder that is in memory. After so many, no command is named.
_mk_jobs_left=1000
# Under `set -u`, bash 4 has no way to ask whether there is a job.
_mk_can_ask_job=$((BASH_VERSINFO[0] > 4))

# Call when `$!` has changed, before the next command is taken for the latest.
_mk_note_job() {
    local __facts __job
    _mk_describe job
    _mk_job=$__job _mk_jobs_left=$((_mk_jobs_left - 1))
    [[ -z $__job || $_mk_jobs_left -le 0 ]] || _mk_jobs[__job]=$_mk_no_status$__facts
}

# _mk_link_job ARGUMENT: the `wait` for that job has failed.
_mk_link_job() {
    [[ -z $1 || $1 == *[!0-9]* ]] || _mk_set_link job "${_mk_jobs[10#$1]-}"
}

# _mk_follow_command STATUS
# For the few commands that need more than the debug trap does itself, as each call takes time.
_mk_follow_command() {
    case $BASH_COMMAND in
    exit | exit\ * | return | return\ *) _mk_link_exit ;;
    exec\ [!0-9\<\>\&\{]*) [[ $BASH_SUBSHELL != 0 ]] || _mk_report_exec ;;
    *=*) _mk_keep "$1" ;;
    esac
}

_mk_link_exit() {
    if [[ -n $_mk_kept_name && $BASH_COMMAND == *'$'*"$_mk_kept_name"* ]]; then
        _mk_set_link kept "$_mk_kept_failure"
    else
        _mk_set_link earlier "$_mk_failure"
    fi
}

# _mk_set_link HOW FAILURE. A loop of `test || return` would make the chain grow without end.
_mk_set_link() {
    _mk_link=''
    [[ -z $2 || ${#2} -gt 8000 ]] || _mk_link=${_mk_item}link$_mk_field$1$2
}

# _mk_keep STATUS
_mk_keep() {
    local __name=${BASH_COMMAND%%=*} __facts __job
    __name=${__name##* }
    [[ $__name != "$_mk_kept_name" ]] || _mk_kept_name=''
    case $1:${BASH_COMMAND#*=} in
    *PIPESTATUS*) ;;
    0:*) return 0 ;;
    *:*'$?'* | *:[1-9] | *:'$(('*) ;;
    *) return 0 ;;
    esac
    _mk_set_link earlier "$_mk_failure"
    _mk_describe assignment
    _mk_kept_name=$__name _mk_kept_failure=$_mk_no_status$__facts _mk_link=''
}

# _mk_settle KIND STATUS PIPESTATUS...
# Sets _mk_failure, as the latest command or a subshell after it has failed.
_mk_settle() {
    local __kind=$1 __status=$2 __stages __facts __job __text=''
    shift 2
    _mk_describe "$__kind"
    if [[ -s $_mk_inbox-note-$_mk_line-$__job ]] && _mk_read_note "$_mk_line" "$_mk_serial"; then
        __facts=$__text
    elif [[ -s $_mk_note ]] && _mk_read_others_note; then
        __facts=$__text
    elif [[ -z $_mk_open_depth || -n $_mk_keeps_status ]]; then
        return 0
    elif [[ $# == 2 && $1 != 0 ]] && _mk_read_note "$_mk_line_before" "$((_mk_serial - 1))"; then
        # As in `main | tee log`, where a subshell has run the function.
        __facts+=${_mk_item}link${_mk_field}stage${_mk_item}failure$_mk_field$1$_mk_field$1$__text
    fi
    if [[ -s $_mk_inbox-failed ]]; then
        _mk_read "$_mk_inbox-failed"
        __facts+=${_mk_item}link${_mk_field}child$__text
        [[ $BASH_SUBSHELL != 0 ]] || _mk_forget_child
    fi
    builtin printf -v __stages '%s ' "$@"
    _mk_failure=${_mk_item}failure$_mk_field$__status$_mk_field$__stages$__facts
    _mk_open_depth='' _mk_serial=$((_mk_serial + 1))
}

# _mk_settle_for_trap STATUS PIPESTATUS...
# One of the script's own traps has begun. If that exits, a command is to blame only if it failed.
_mk_settle_for_trap() {
    if [[ $1 != 0 ]]; then
        _mk_settle command "$@"
    elif [[ -n $_mk_open_depth ]]; then
        _mk_failure='' _mk_open_depth='' _mk_serial=$((_mk_serial + 1))
    fi
}

# _mk_describe KIND
# Sets `__facts` to the latest command's failure from its KIND on, and `__job` to `$!`.
_mk_describe() {
    local __at=${_mk_open_depth:-0} __file __command
    if [[ -o nounset ]]; then set +u && __job=$! && set -u; else __job=$!; fi
    builtin printf -v __facts "$_mk_field%s" "$1" "$$" "$PPID" "$__job" "$0"
    # Without this option, functions and subshells have run unseen.
    [[ -o functrace && $_mk_jobs_left -gt 0 ]] || return 0
    for (( ; __at > 1 && __at > _mk_open_depth - 8; __at--)); do
        __file=${_mk_files[__at]-} __command=${_mk_commands[__at]-}
        [[ $__file == /* || $__file == "$0" || ! -f $__file ]] || __file=${PWD-}/$__file
        [[ $__file == /* ]] || __file=$_mk_start/$__file
        __facts+=${_mk_item}frame$_mk_field$__file$_mk_field${_mk_lines[__at]-0}$_mk_field${__command:0:200}
    done
    __facts+=$_mk_link
}

# _mk_open_note LINE LEVEL_BEFORE: call as a subshell begins.
_mk_open_note() {
    if [[ -n $_mk_substitution && ($1 == "$_mk_line" || $_mk_last == *$'\n'*) ]]; then
        # The command around a `$( )` answers for it.
        _mk_note=''
        return 0
    fi
    [[ $_mk_jobs_left -gt 0 ]] || return 0
    local __facts __job
    _mk_describe subshell
    [[ $2 != 0 ]] || _mk_note=$_mk_inbox-note-$_mk_line-$__job _mk_note_serial=$_mk_serial
    # A subshell within a subshell may be running in the background, so nothing is known.
    if [[ $BASH_SUBSHELL != 1 && -n $_mk_note ]]; then
        builtin printf '%s\0' "$_mk_note_serial${__facts%%"$_mk_item"*}" 1<>"$_mk_note"
        _mk_note=''
    fi
}

# Not truncating the file keeps this fast. The text ends at the null.
_mk_write_note() {
    local __facts __job
    _mk_describe subshell
    builtin printf '%s\0' "$_mk_note_serial$__facts" 1<>"$_mk_note"
}

# _mk_read_note LINE SERIAL
# Sets `__text`, or fails if no subshell has run since that command began. It needs `__job`.
_mk_read_note() {
    local __file=$_mk_inbox-note-$1-$__job
    [[ $BASH_SUBSHELL == 0 && -s $__file ]] || return 1
    _mk_read "$__file"
    [[ $__text == "$2$_mk_field"* ]] || return 1
    __text=${__text#"$2"}
}

# In a subshell, sets `__text` to the note of one just before it, or of one within it.
_mk_read_others_note() {
    _mk_read "$_mk_note"
    [[ $__text == "$_mk_note_serial$_mk_field"* ]] || return 1
    __text=${__text#"$_mk_note_serial"}
    [[ $_mk_serial == "$_mk_note_serial" || $__text != *"$_mk_item"* ]]
}

_mk_forget_child() {
    builtin printf '' >|"$_mk_inbox-failed"
}

# No trap runs after `exec`, and the program's status will be the script's.
_mk_report_exec() {
    local __facts __job
    _mk_describe exec
    _mk_report "$_mk_no_status$__facts" exec
    _mk_remove_notes
}

# A build may run many thousands of scripts.
_mk_remove_notes() {
    if compgen -G "$_mk_inbox-note-*" >/dev/null; then command -p rm -f "$_mk_inbox"-note-*; fi
}

# _mk_report FAILURE [exec]
# Tells the calling script, or else matrixkit, which also gets the text of the scripts involved.
_mk_report() {
    local __failure=$1 __script=$0 __text
    # The job's script has started this one by `exec`, so they have one process id.
    if [[ -s $_mk_inbox-exec ]]; then
        _mk_read "$_mk_inbox-exec"
        __script=${__text%%"$_mk_item"*}
        __failure=${__text#"$__script"}${_mk_item}link${_mk_field}child$1
    fi
    if [[ -n ${2-} && $__script == "$_mk_folder"/script* ]]; then
        builtin printf %s "$__script$__failure" >|"$_mk_inbox-exec"
    fi
    case $__script in
    # It fails until its service is ready.
    "$_mk_folder"/script-ready-*) ;;
    "$_mk_folder"/script*) _mk_print_report "$__script" "$__failure" >>"$_mk_folder/failed-commands" ;;
    *) [[ -z $_mk_callers_inbox ]] || builtin printf %s "$__failure" >|"$_mk_callers_inbox-failed" ;;
    esac
}

# _mk_print_report SCRIPT FAILURE
# In this locale, %q leaves nothing that a reader could take for the end of a line.
_mk_print_report() {
    local LC_ALL=C __rest=$2 __file __text __room=100000 __sent=''
    builtin printf '%s trace %q\n' "${1##*/}" "$_mk_workspace$2"
    while [[ $__rest == *"${_mk_item}frame$_mk_field"* && $__room -gt 0 ]]; do
        __rest=${__rest#*"${_mk_item}frame$_mk_field"}
        __file=${__rest%%"$_mk_field"*}
        [[ -f $__file && $__sent != *"$__file$_mk_field"* ]] || continue
        [[ $__file == "$1" || $__file == "$_mk_workspace"/* ]] || continue
        __sent+=$__file$_mk_field __text=''
        IFS= builtin read -r -d '' -n "$__room" __text <"$__file"
        __room=$((__room - ${#__text}))
        builtin printf '%s source %q\n' "${1##*/}" "$__file$_mk_field$__text"
    done
}
