#!/bin/sh
# Make a base image from Debian's packages, for hosts that reach no container registry.
#
# mmdebstrap only downloads and unpacks here. The packages are configured inside a container,
# where the engine supplies root, so anyone who may use the engine can run this.
set -eu

usage="usage: ${0##*/} [--force] [TAG]    (default tag: matrixkit-base:bookworm)"
tag=matrixkit-base:bookworm
force=false
for argument in "$@"; do
    case $argument in
        --force) force=true ;;
        -h | --help) echo "$usage" && exit 0 ;;
        -*) echo "$usage" >&2 && exit 2 ;;
        *) tag=$argument ;;
    esac
done

say() { echo "make-base-image: $*" >&2; }
die() { say "$@" && exit 1; }

# Run one step with its output held back, and show the end of that output if it fails.
step() {
    what=$1
    shift
    say "$what"
    "$@" >"$work/log" 2>&1 || {
        tail -n 15 "$work/log" >&2
        die "failed while $what"
    }
}

# Unpack mmdebstrap into the work folder, with private package lists: the system stays as it is.
fetch_mmdebstrap() (
    mkdir -p "$work/apt/lists/partial" "$work/apt/cache" && cd "$work/apt" || exit
    set -- -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache" \
        -o "APT::Sandbox::User=$(id -un)"
    # One unreachable source is no reason to stop: the download says whether the rest sufficed.
    apt-get "$@" update || true
    apt-get "$@" download mmdebstrap && dpkg-deb --extract mmdebstrap_*.deb "$work/tools"
)

unpack() {
    # shellcheck disable=SC2016  # mmdebstrap gives its hooks the root folder as $1.
    TMPDIR=$work "$mmdebstrap" --mode=chrootless --variant=extract \
        --skip=check/chrootless \
        --include='?essential' \
        --include=apt,mawk,usr-is-merged,ca-certificates,python3,python3-venv \
        --setup-hook='for d in bin sbin lib lib64; do mkdir -p "$1/usr/$d"; ln -s "usr/$d" "$1/$d"; done' \
        --extract-hook='mkdir "$1/debs" && cp "$1"/var/cache/apt/archives/*.deb "$1/debs"' \
        bookworm "$work/root" || return
    (cd "$work/root/usr/share" && rm -rf doc info lintian locale man) || return
    tar -C "$work/root" --owner=0 --group=0 -cf "$work/root.tar" . &&
        docker import "$work/root.tar" "$scratch"
}

configure() {
    docker run --name "$scratch" --network none --interactive "$scratch" /bin/sh -eu <<'SCRIPT'
export DEBIAN_FRONTEND=noninteractive PATH=/usr/sbin:/usr/bin
mkdir -p /etc/dpkg/dpkg.cfg.d /var/lib/dpkg
for folder in doc info lintian locale man; do
    echo "path-exclude=/usr/share/$folder/*"
done >/etc/dpkg/dpkg.cfg.d/small-image
# Everything is on disk already, so the order that dpkg would insist on does not matter.
install() { dpkg --force-depends --force-unsafe-io --force-confnew --install "$@"; }
ln -sf mawk /usr/bin/awk
install /debs/base-passwd_*.deb
install /debs/base-files_*.deb
install /debs/*.deb
test -z "$(dpkg --audit)"
python3 -m venv /opt/venv
/opt/venv/bin/pip uninstall --yes setuptools
chmod 1777 /tmp /var/tmp
rm -rf /debs /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/log/*.log /root/.cache
SCRIPT
}

# Export and import again, so that the image is one layer without the package files.
import_image() {
    docker export --output "$work/root.tar" "$scratch" &&
        docker import \
            --change 'ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
            --change 'ENV LANG=C.UTF-8' \
            --change 'CMD ["bash"]' \
            "$work/root.tar" "$tag"
}

clean_up() {
    docker rm --force "$scratch" >/dev/null 2>&1 || true
    docker rmi "$scratch" >/dev/null 2>&1 || true
    rm -rf "$work"
}

command -v docker >/dev/null || die "the docker command is missing; install Docker Engine"
docker version >/dev/null 2>&1 ||
    die "no Docker engine answers; start it, or ask to join the group 'docker'"
if ! $force && docker image inspect "$tag" >/dev/null 2>&1; then
    say "$tag exists already (--force makes it again)"
    exit 0
fi
command -v apt-get >/dev/null ||
    die "this needs apt; run it on Debian, then bring the image here with 'docker save' and 'docker load'"

# The image's file modes must not depend on who made it.
umask 022
work=$(mktemp -d "${TMPDIR:-/tmp}/matrixkit-base.XXXXXX")
scratch=matrixkit-base-scratch-$(od -An -N6 -tx1 /dev/urandom | tr -d ' ')
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

if ! mmdebstrap=$(command -v mmdebstrap); then
    (step "fetching mmdebstrap" fetch_mmdebstrap) ||
        die "install it with 'sudo apt-get install mmdebstrap', then run this again"
    mmdebstrap=$work/tools/usr/bin/mmdebstrap
fi
step "downloading Debian's packages" unpack
step "installing them in a container" configure
step "importing the image" import_image
say "made $tag"
