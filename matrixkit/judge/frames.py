"""Telling the user's stack frames from those of libraries, and naming them."""

from __future__ import annotations

import re

# Installed packages, the standard library, and code that has no file of its own.
_LIBRARY = re.compile(
    r"(?:^|/)(?:site|dist)-packages/"
    r"|(?:^|/)lib(?:64)?/(?:python|pypy)\d[\d.]{0,8}t?/"
    r"|(?:^|/)(?i:python)[\d.]{0,8}(?:/x64)?/Lib/"
    r"|(?:^|/)(?:bin|Scripts)/[\w-]{1,80}(?:\.exe/__main__\.py)?$"
    r"|(?:^|/)(?:torchinductor_[^/]{0,80}|\.cargo/registry|rustc)/"
    r"|/pip-(?:install|build-env)-\w{1,20}/"
    r"|\.p(?:yx|xi|xd)$"
    r"|^<(?!string>|stdin>)"
)
# A host's copy of the source, and the copy that Ray gives its workers.
_COPY_OF_SOURCE = re.compile(r"/live/workspace/|/working_dir_files/_ray_pkg_\w{1,64}/")


def is_users(path: str) -> bool:
    return not _LIBRARY.search(path.replace("\\", "/"))


def describe(path: str, line: int, function: str, workspace: str) -> str:
    """Name a frame, as in `train.py:52 in step`. `workspace` is a container's `workspace`."""
    place = f"{relative(path, workspace)}:{line}"
    return f"{place} in {function}" if function else place


def relative(path: str, workspace: str) -> str:
    with_slashes = path.replace("\\", "/")
    if copy := _COPY_OF_SOURCE.search(with_slashes):
        path = with_slashes[copy.end() :]
    elif workspace:
        path = path.removeprefix(workspace.rstrip("/") + "/")
    return path.removeprefix("./")
