#!/bin/sh
# Make an image with conda-forge's CPU build of PyTorch, for `nox -s torchrun`.
set -eu

tag=matrixkit-torch:cpu
base=matrixkit-base:bookworm

say() { echo "make-torch-image: $*" >&2; }
die() { say "$@" && exit 1; }

[ $# = 0 ] || die "it takes no arguments; to make the image again, first run: docker rmi $tag"
if docker image inspect "$tag" >/dev/null 2>&1; then
    say "$tag exists already"
    exit 0
fi
command -v micromamba >/dev/null || die "micromamba is missing; put it on PATH"
"${0%/*}/make-base-image.sh"

umask 022
work=$(mktemp -d "${TMPDIR:-/tmp}/matrixkit-torch.XXXXXX")
scratch=matrixkit-torch-scratch-$$
trap 'docker rm --force "$scratch" >/dev/null 2>&1; rm -rf "$work"' EXIT
trap 'exit 130' INT
trap 'exit 143' HUP TERM

say "installing PyTorch"
prefix=$work/opt/torch
# The build with OpenBLAS, which is far smaller than MKL.
micromamba create --quiet --yes --no-pyc --prefix "$prefix" --relocate-prefix /opt/torch \
    --override-channels --channel conda-forge 'pytorch=*=cpu_generic*' python=3.12
rm -rf "$prefix/include" "$prefix/conda-meta" "$prefix"/lib/python3.12/site-packages/torch/include
find "$prefix" -name '*.a' -delete
# Each container starts without bytecode of its own, so compile what a job imports.
env -u PYTHONDONTWRITEBYTECODE "$prefix/bin/python" -c 'import torch.distributed.run'

# One layer, since some storage drivers take long to commit a large one.
say "importing the image"
docker create --name "$scratch" "$base" >/dev/null
docker export --output "$work/root.tar" "$scratch"
tar -C "$work" --owner=0 --group=0 --append --file "$work/root.tar" opt/torch
docker import \
    --change 'ENV PATH=/opt/torch/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
    --change 'ENV LANG=C.UTF-8' \
    --change 'CMD ["bash"]' \
    "$work/root.tar" "$tag" >/dev/null
say "made $tag"
