# shellcheck shell=sh disable=SC2154
# Added to the supervisor, with wheels.sh, for a job that has the download cache at $mk_downloads.

# Whether the folder is a cache or a mount of the user's, or lies in one.
mk_is_mounted() {
    mk_real=$(readlink -m "$1") || mk_real=$1
    while read -r _ mk_point _; do
        case $mk_real/ in "$mk_point"/*) return 0 ;; esac
    done </proc/self/mounts
    return 1
}

# mk_share_pip FOLDER...
mk_share_pip() {
    [ -z "${PIP_CACHE_DIR-}" ] && [ -w "$mk_downloads" ] || return
    ! mk_is_mounted "${XDG_CACHE_HOME:-$HOME/.cache}/pip" || return
    mkdir -p "$mk_folder/pip" || return
    for mk_name; do
        [ -d "$mk_downloads/pip/$mk_name" ] || mkdir -p "$mk_downloads/pip/$mk_name" || return
        shift
        set -- "$@" "$mk_downloads/pip/$mk_name"
    done
    ln -sf "$@" "$mk_folder/pip/" || return
    # An image sets this to stay small.
    unset PIP_NO_CACHE_DIR
    export PIP_CACHE_DIR="$mk_folder/pip"
}

mk_share_uv() {
    [ -z "${UV_CACHE_DIR-}" ] && [ -w "$mk_downloads" ] || return
    case ${UV_LINK_MODE-} in "" | copy | clone) ;; *) return 1 ;; esac
    ! mk_is_mounted "${XDG_CACHE_HOME:-$HOME/.cache}/uv" || return
    mk_uv_cache=${XDG_CACHE_HOME:-$HOME/.cache}/uv
    mk_uv_is_unwanted=
    [ -e "$mk_uv_cache" ] || mk_uv_is_unwanted=${UV_NO_CACHE-}
    unset UV_NO_CACHE
    mk_lend_wheels "$mk_downloads" "$mk_uv_cache" "$mk_folder/wheels-lent"
}

mk_keep_downloads() {
    [ -z "$mk_stopping" ] && [ -d "${mk_uv_cache-}" ] || return 0
    mk_keep_wheels "$mk_downloads" "$mk_uv_cache" "$mk_folder/wheels-lent"
    [ -z "$mk_uv_is_unwanted" ] || rm -rf "$mk_uv_cache"
}
