# shellcheck shell=sh
# Moves downloaded wheels between the download cache and the cache that uv has in a job.
#
# uv unpacks each wheel, downloaded or built, into archive-vN/ID. For one from an index, it writes
# NAME.http, which holds that id, a link NAME to the folder, and NAME.msgpack with the metadata.
# Wheels from a path or a plain URL are not shared, as the same name may stand for other content.
#
# uv can use neither a link as archive-vN/ID, nor an archive-vN on another file system. So the
# shared folders are reached through the link archive-vN/_/_, and their ids are changed to start
# with _/_/. One level up, an older `uv cache prune` would follow the link and remove them all.
# uv downloads again whatever it cannot find, so a failure here only costs time.

# mk_lend_wheels SHARED UV_CACHE MARK
# MARK gets the time of the start, and the archives that came with the image.
mk_lend_wheels() (
    mk_earlier=$(cd "$2" && echo archive-v*/*)
    if cd "$1/uv" && mkdir -p "$2"; then
        cp -R wheels-v* "$2"
        for mk_bucket in archive-v*; do
            [ -d "$mk_bucket" ] && mkdir -p "$2/$mk_bucket/_" &&
                ln -sfn "$1/uv/$mk_bucket" "$2/$mk_bucket/_/_"
        done
    fi
    echo "$mk_earlier" >"$3"
)

# mk_keep_wheels SHARED UV_CACHE MARK
# Shares the new wheels, and leaves neither those nor the lent ones in the job's cache.
mk_keep_wheels() (
    mk_shared=$1/uv mk_mark=$3
    cd "$2" && mk_draft=$(mktemp -d "$1/draft.XXXXXX") || exit 0
    mk_earlier=$(cat "$mk_mark")
    for mk_package in wheels-v*/pypi/* wheels-v*/index/*/*; do
        for mk_entry in "$mk_package"/*.http; do
            [ ! -L "${mk_entry%.http}" ] || mk_keep_wheel "${mk_entry%.http}"
        done
        for mk_entry in "$mk_package"/*.msgpack; do
            [ -f "$mk_entry" ] || continue
            # shellcheck disable=SC3013
            if [ ! -f "$mk_shared/$mk_entry" ] || [ "$mk_entry" -nt "$mk_mark" ]; then
                mk_share "$mk_entry" "$mk_entry"
            fi
        done
    done
    rm -rf "$mk_draft"
    set --
    for mk_entry in wheels-v*/pypi/*/*.* wheels-v*/index/*/*/*.*; do
        case $mk_entry in
        *.http) [ -L "${mk_entry%.http}" ] || set -- "$@" "$mk_entry" ;;
        *.msgpack | *.lock) set -- "$@" "$mk_entry" ;;
        esac
        [ $# -lt 200 ] || { rm -f "$@" && set --; }
    done
    rm -f "$@" archive-v*/_/_
    rmdir wheels-v*/index/*/* wheels-v*/*/* wheels-v*/* wheels-v* archive-v*/_ archive-v* "$PWD"
    :
)

# mk_keep_wheel LINK
mk_keep_wheel() {
    mk_target=$(readlink "$1")
    mk_id=${mk_target##*/} mk_bucket=${mk_target%/*}
    mk_bucket=${mk_bucket##*/}
    case $mk_bucket/$mk_id in archive-v*/????????????????*) ;; *) return ;; esac
    # The image may have changed one of its own, through a hard link.
    case " $mk_earlier " in *" $mk_bucket/$mk_id "*) return ;; esac
    # Another job may have shared the same wheel meanwhile.
    # shellcheck disable=SC3013
    if [ ! "$mk_shared/$1.http" -nt "$mk_mark" ]; then
        mk_point_at_shared "$1.http" "$mk_id" || return
        mk_archive=$mk_bucket/${mk_id#????}
        [ -d "$mk_shared/$mk_archive" ] || mk_share "$mk_bucket/$mk_id" "$mk_archive" || return
        mk_share "$mk_draft/entry" "$1.http"
    fi
    rm -rf "$1" "${mk_bucket:?}/$mk_id"
}

# mk_point_at_shared FILE ID
# Writes the draft `entry`: the file, with _/_/ in place of the id's first four characters.
mk_point_at_shared() {
    mk_head=$(head -c 200 "$1" | LC_ALL=C tr -c 'A-Za-z0-9_-' .)
    mk_before=${mk_head%%"$2"*}
    [ "$mk_before" != "$mk_head" ] && cp "$1" "$mk_draft/entry" &&
        printf _/_/ | dd of="$mk_draft/entry" bs=1 seek=${#mk_before} conv=notrunc
}

# mk_share FILE PATH
# In two moves, since the first may be a copy, and other jobs must see all of it or nothing.
mk_share() {
    mkdir -p "$mk_shared/${2%/*}" && mv "$1" "$mk_draft/${2##*/}" &&
        mv -f "$mk_draft/${2##*/}" "$mk_shared/${2%/*}/"
}

# mk_report_downloads SHARED
# Prints its size in KiB. That takes a while to measure, so it may be a day old.
mk_report_downloads() {
    if [ -z "$(find "$1/size" -mmin -1440)" ]; then
        find "$1" -maxdepth 1 -name 'draft.*' -mmin +1440 -exec rm -rf {} +
        du -sk "$1" >"$1/size"
    fi
    read -r mk_size _ <"$1/size" && echo "downloads $mk_size"
    :
}
