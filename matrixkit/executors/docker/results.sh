# shellcheck shell=sh disable=SC2154
# Added to the supervisor for a cell's own job. See payload.py.

# mk_add_pth NAME TEXT
# Writes the file into the Python environments on PATH, and into those in the usual places.
mk_add_pth() {
    mk_name=$1 mk_text=$2 mk_rest=$PATH:
    set -- "$MATRIXKIT_WORKSPACE"/*/ "$MATRIXKIT_WORKSPACE"/.[!.]*/ .venv "$HOME"/*/ /opt/*/
    while [ -n "$mk_rest" ]; do
        mk_entry=${mk_rest%%:*} mk_rest=${mk_rest#*:}
        case $mk_entry in
        */bin | */bin/) set -- "$@" "${mk_entry%/bin*}" "${mk_entry%/bin*}"/envs/*/ ;;
        esac
    done
    mk_list_mounts
    # Many lead to the same folder, and each look is slow in a new container.
    mk_seen=:
    for mk_prefix; do
        mk_resolve "$mk_prefix/lib" || continue
        case $mk_seen in *":$mk_real:"*) continue ;; esac
        mk_seen=$mk_seen$mk_real:
        # Named in full, since a glob would list all of the standard library.
        for mk_library in "$mk_real"/python3*; do
            mk_write_pth "$mk_library/site-packages"
            mk_write_pth "$mk_library/dist-packages"
        done
    done
}

# Sets mk_real to the folder's path without links. Fails if there is no such folder.
mk_resolve() {
    mk_back=$PWD
    [ -d "$1" ] && CDPATH='' cd -P "$1" && mk_real=$PWD && cd "$mk_back" || return
}

# Only once, as `read` makes a system call for each byte, and GPUs bring dozens of mounts.
mk_list_mounts() {
    mk_mounts=
    while read -r _ mk_point _; do
        case $mk_point in / | "$MATRIXKIT_WORKSPACE") continue ;; esac
        mk_mounts="$mk_mounts$mk_point "
    done </proc/self/mounts
}

mk_write_pth() {
    mk_resolve "$1" || return 0
    mk_outlasts_job || printf %s "$mk_text" >"$1/$mk_name"
}

# Whether mk_real is in a cache or a mount, where nothing of ours may stay behind.
mk_outlasts_job() {
    mk_unseen=$mk_mounts
    while [ -n "$mk_unseen" ]; do
        mk_point=${mk_unseen%% *} mk_unseen=${mk_unseen#* }
        # From an escaped character on, such as a space, anything may match.
        case $mk_real/ in "$mk_point"/* | "${mk_point%%\\*}"[[:space:]]*) return 0 ;; esac
    done
    return 1
}

# mk_list_junit GLOB...
# Prints `TIME SIZE|PATH` for the files that may match. matrixkit checks each path again.
mk_list_junit() (
    cd "$MATRIXKIT_WORKSPACE" || exit
    IFS=
    for mk_glob; do
        # shellcheck disable=SC2086
        case $mk_glob in
        *'**'*)
            mk_top=./${mk_glob%%'**'*}
            find ${mk_top%/*}/ -name "${mk_glob##*/}" -exec stat -L -c '%y %s|%n' {} +
            ;;
        *) stat -L -c '%y %s|%n' ./$mk_glob ;;
        esac
    done
)

mk_note_junit() {
    mk_seen_junit=$(mk_list_junit "$@")
}

# mk_copy_junit TARGET MOST_BYTES GLOB...
mk_copy_junit() {
    mk_target=$1 mk_most=$2 mk_count=0
    shift 2
    mk_list_junit "$@" | while IFS= read -r mk_line; do
        case "
$mk_seen_junit
" in *"
$mk_line
"*) continue ;; esac
        mk_file=$MATRIXKIT_WORKSPACE/${mk_line#*|}
        [ -f "$mk_file" ] || continue
        mk_count=$((mk_count + 1))
        {
            printf '%s\n' "${mk_line#*|./}"
            head -c "$mk_most" "$mk_file"
        } >"$mk_target-$mk_count"
    done
}
