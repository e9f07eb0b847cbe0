"""Images made for one test, and projects that real build tools build."""

import io
import os
import re
import secrets
import sys
import tarfile
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

from docker.errors import APIError

from support import images, needs, tools


@contextmanager
def built_images(base):
    """Yields a function from Dockerfile instructions, and files to copy, to an image's name."""
    client, tags = images.engine(), []

    def build(instructions, files=None):
        tags.append(tag := f"matrixkit-test-built:{secrets.token_hex(6)}")
        # The label keeps tests from sharing, and so from removing, each other's images.
        dockerfile = f"FROM {base}\nLABEL test={tag}\n{instructions}\n"
        context = io.BytesIO()
        with tarfile.open(fileobj=context, mode="w") as archive:
            for name, text in {"Dockerfile": dockerfile, **(files or {})}.items():
                content = textwrap.dedent(text).lstrip("\n").encode()
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        context.seek(0)
        # The search of the cache fails if another worker removes an image meanwhile.
        client.images.build(
            fileobj=context, custom_context=True, tag=tag, forcerm=True, nocache=True
        )
        return tag

    try:
        yield build
    finally:
        for tag in tags:
            with suppress(APIError):
                client.api.remove_image(tag)


def with_toolchain(place):
    """The place's settings, with this machine's compilers and Python mounted into a container."""
    folders = dict.fromkeys(("/usr", "/lib", "/lib64", sys.base_prefix))
    if Path(needs.program("make")).parent == tools.BIN:
        # A fetched one is on no login's PATH, and on no image's.
        place = {**place, "env": {"PATH": f"{tools.BIN}:{os.defpath}"}}
        folders[str(tools.CACHE)] = None
    if "image" not in place:
        return place
    return {**place, "mounts": [f"{f}:{f}:ro" for f in folders if os.path.exists(f)]}


@contextmanager
def cache_of_one_test(in_container):
    """Yields a cache's name, and removes its volumes afterwards."""
    name = f"test-{secrets.token_hex(4)}"
    try:
        yield name
    finally:
        for volume in images.engine().volumes.list(filters={"name": name}) if in_container else ():
            with suppress(APIError):
                volume.remove()


# It builds in $B, and prints `cc NAME` for each file that it compiles. `check` fails on a bug.
MAKE_PROJECT = {
    "Makefile": """
        check: $(B)/app
        \t@! grep bug $<
        $(B)/app: $(B)/main.o $(B)/other.o
        \t@cat $^ > $@
        $(B)/%.o: %.c
        \t@echo cc $*; cat $< > $@
    """,
    "main.c": "bug\n",
    "other.c": "fine\n",
}


def write_with_old_time(checkout, name, text):
    """As `cp -p` and `tar` do. Every version of the file gets the same time."""
    checkout.write({name: text})
    os.utime(checkout.root / name, (10**9, 10**9))


def compiled(checkout, status, *words):
    """The files that a run with this exit status compiles, in set-up and in its cells."""
    checkout.run(*words).exits(status)
    logs = Path(checkout.report()["path"]).rglob("*.log")
    return sorted(name for log in logs for name in re.findall(r"^cc (\w+)", log.read_text(), re.M))


def bug_comes_back(checkout):
    """MAKE_PROJECT's bug is fixed and brought back. Only the changed file may be built again."""
    write_with_old_time(checkout, "main.c", "bug\n")
    assert compiled(checkout, 1) == ["main", "other"]
    write_with_old_time(checkout, "main.c", "fix\n")
    assert compiled(checkout, 0) == ["main"]
    write_with_old_time(checkout, "main.c", "bug\n")
    os.utime(checkout.root / "other.c")
    assert compiled(checkout, 1) == ["main"]
    assert compiled(checkout, 1) == []
