# shellcheck shell=sh
# The relay is a second container in a cell's pod, from the same image. It keeps the job's output in
# files, so that a broken connection loses none, and ends the pod when the heartbeats stop. The job's
# supervisor kills every process in its own container, so none of this could live there.

cd /matrixkit/relay || exit

# main SECONDS
# The cell's container reads its jobs from `control`, and ends when that closes.
main() {
    trap exit TERM
    mkfifo draft && exec 3<>draft && ln draft control || exit
    quiet=0
    while [ "$quiet" -lt "$1" ]; do
        sleep 1 &
        wait $!
        quiet=$((quiet + 1))
        [ ! -e heartbeat ] || { rm heartbeat && quiet=0; }
    done
}

heartbeats() {
    while read -r _; do : >heartbeat && echo; done
}

# start NUMBER, with the job's program as input
start() {
    mkfifo "output-$1" "reports-$1" && : >"log-$1" || exit
    {
        cat "reports-$1" >"reported-$1" &
        cat "output-$1" >>"log-$1"
        wait
        : >"ended-$1"
    } </dev/null >/dev/null 2>&1 &
    { echo "$1" && cat; } >control
    follow "$1" 0
}

stop() {
    echo stop 1<>control
}

# follow NUMBER OFFSET
# Prints the log from there. On standard error, empty lines show that it is alive. The reports
# follow, and then the log's size.
follow() {
    echo $$ >follower
    exec <"log-$1"
    dd bs=1 skip="$2" count=0 2>/dev/null || exit
    round=0
    # One whose connection broke gives way to the next.
    while read -r latest <follower && [ "$latest" = $$ ]; do
        [ $((round % 20)) != 0 ] || echo >&2
        round=$((round + 1))
        if [ -e "ended-$1" ]; then
            cat && cat "reported-$1" >&2 && stat -c 'log-size %s' "log-$1" >&2
            return
        fi
        cat
        sleep 0.1
    done
    return 1
}

pack() {
    tar -cf - -C /matrixkit "$1"
}

unpack_inputs() {
    tar -xof - -C /matrixkit
}

list_model() {
    [ ! -d "/matrixkit/hub/$1" ] || (cd /matrixkit/hub && find "$1" ! -type d)
}

# Other pods may share the cache, so a file appears only when it is whole.
unpack_model() {
    draft=/matrixkit/hub/.locks/matrixkit-$1
    trap 'cd / && rm -rf "$draft"' EXIT
    mkdir -p "$draft" && cd "$draft" && tar -xof - || exit
    find . ! -type d | while IFS= read -r file; do
        mkdir -p "../../${file%/*}" && mv -f "$file" "../../$file" || exit
    done
}

# add_ref VIEW REPOSITORY REF COMMIT
add_ref() {
    folder=/matrixkit/hub/$1/$2
    ref=$folder/refs/$3
    mkdir -p "${ref%/*}" && ln -sfn "../../../../$2/snapshots" "$folder/snapshots" || exit
    [ -s "$ref" ] || printf %s "$4" >"$ref"
}

"$@"
