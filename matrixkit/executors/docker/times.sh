# shellcheck shell=sh disable=SC2154,SC3013
# Added to the supervisor for a job with caches. It gives files the times that file_times.py chose.
# A file that has its time already is left alone, since the engine copies each one that is changed.

# mk_use_time SECONDS MICROSECONDS
mk_use_time() {
    mk_second=$mk_folder/second mk_time=$mk_folder/time
    [ "$1" = "$mk_last_second" ] || touch -d "@$1" "$mk_second" ||
        mk_problem "caches needs a touch that takes -d @SECONDS; install coreutils in the image"
    mk_last_second=$1
    mk_touch "$mk_time" "$1.$2"
}

# mk_set_time_exactly FILE...
mk_set_time_exactly() {
    for mk_file; do
        shift
        if [ "$mk_file" -ot "$mk_time" ] || [ "$mk_file" -nt "$mk_time" ]; then
            [ ! -f "$mk_file" ] || set -- "$@" "$mk_file"
        fi
    done
    mk_set_time "$@"
}

# mk_set_time_at_least FILE...
mk_set_time_at_least() {
    for mk_file; do
        shift
        if [ -f "$mk_file" ] && [ ! -L "$mk_file" ] && [ "$mk_file" -ot "$mk_second" ]; then
            set -- "$@" "$mk_file"
        fi
    done
    mk_set_time "$@"
}

mk_set_time() {
    [ $# = 0 ] || touch -c -r "$mk_time" -- "$@" ||
        mk_problem "caches needs to set the times of the source files, such as $1, and cannot"
}

# mk_age_files_from_the_future FOLDER
mk_age_files_from_the_future() {
    : >"$mk_folder/now"
    find "$1" -xdev -type f -newer "$mk_folder/now" -exec sh -c '
        : >"$0" && touch "$0"
        for file; do [ ! "$file" -nt "$0" ] || touch -d @1 "$file"; done' "$mk_folder/later" {} +
}

# mk_remove_leftovers FOLDER TEST...
mk_remove_leftovers() {
    mk_cache=$1
    shift
    find "$mk_cache" -xdev -type f ! -path '*/site-packages/*' \( "$@" \) -exec rm -f {} +
}

# Gives them a new ctime, and nothing else.
mk_renew() {
    for mk_file; do [ ! -f "$mk_file" ] || touch -r "$mk_file" "$mk_file"; done
}
