"""Prints a `warning` line for each project package that would be imported from elsewhere.

It runs in the cell, as text, on any Python from 3.7. It imports none of the project's code.
An installed copy is a build of the source if its files are the source's.
"""

from __future__ import annotations

import sys

# The working directory's modules must not take the place of the standard library's.
if __name__ == "__main__" and sys.path[:1] == [""]:
    del sys.path[0]

import json
import os
import re
import signal
import site
from importlib.util import find_spec
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_SECONDS = 20
_COMPILED = (".pyc", ".so", ".pyd", ".dll", ".dylib", ".o", ".a")
# Builds write these, and leave those out.
_WRITTEN_BY_BUILDS = re.compile(
    r"(^|[/_])(version|about|build_?info|git_?info|pb2)(_\w*)?(\.\w+)?$", re.IGNORECASE
)
_LEFT_OUT_OF_BUILDS = re.compile(r"(^|/)(tests?/|test_|conftest\.py|setup\.py)|_test\.py")


def main() -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(_MOST_SECONDS)
    request = json.loads(sys.argv[2])
    root = Path(os.environ["MATRIXKIT_WORKSPACE"]).resolve()
    site.main()
    starts = request["starts"]
    folder_lists = [each["folders"] for each in starts if not each["python"]]
    for package in request["packages"]:
        copies = {find_copy(package["name"], root, folders) for folders in folder_lists}
        for copy in sorted(filter(None, copies)):
            if warning := warning_about(package, copy, root, request["has_partial_step"]):
                warn(warning)
    for python in sorted({each["python"] for each in starts} - {""}):
        if (root / python).is_file():
            theirs = [{**each, "python": ""} for each in starts if each["python"] == python]
            ask_another(root / python, {**request, "starts": theirs})


def warn(text: str) -> None:
    # Not print, as the cell's encoding may lack some character of a path.
    os.write(1, os.fsencode("\nwarning " + text.replace("\n", " ") + "\n"))


def give_up(*_: object) -> None:
    warn(f"its Python did not say within {_MOST_SECONDS} s where it imports the project from")
    os._exit(1)


def ask_another(python: Path, request: dict[str, Any]) -> None:
    import subprocess

    loader = "import sys; exec(sys.argv[1])"
    command = [str(python), "-S", "-B", "-c", loader, sys.argv[1], json.dumps(request)]
    subprocess.run(command, check=False)


def find_copy(name: str, root: Path, first_folders: list[str]) -> Path | None:
    """The folder or file that `import name` would load."""
    top, *below = name.split(".")
    # A project's module may be named like one that this probe has loaded.
    if top in sys.modules and not below:
        return None
    usual_path = list(sys.path)
    sys.path[:0] = [str(root / folder) for folder in first_folders]
    try:
        spec = find_spec(top)
        if spec is None:
            return None
        places = list(spec.submodule_search_locations or [spec.origin or ""])
    except (ImportError, ValueError):
        return None
    finally:
        sys.path[:] = usual_path
    candidates = [Path(place, *below) for place in places if place]
    return next((path.resolve() for path in candidates if has_code(path)), None)


def has_code(path: Path) -> bool:
    return path.is_file() or any(path.rglob("*.py"))


def files_in(path: Path) -> dict[str, Path]:
    """By their paths from there, less what compilers write."""
    if path.is_file():
        return {"": path}
    found = (file for file in path.rglob("*") if file.suffix not in _COMPILED and file.is_file())
    return {file.relative_to(path).as_posix(): file for file in found}


def modules_in(files: dict[str, Path]) -> set[str]:
    return {name for name in files if name.endswith(".py")}


def warning_about(
    package: dict[str, Any], copy: Path, root: Path, has_partial_step: bool
) -> str | None:
    own = (root / package["path"]).resolve()
    if copy == own or not own.exists():
        return None
    ours, theirs = files_in(own), files_in(copy)
    if not package["is_declared"] and not are_related(modules_in(ours), modules_in(theirs)):
        return None
    distribution, url = distribution_of(copy, package["name"])
    is_built_here = url.rstrip("/") == (root / package["project"]).as_uri()
    difference = first_difference(ours, theirs, is_built_here, has_partial_step)
    if difference is None:
        return None
    how, name = difference
    shown = copy.relative_to(root) if root in copy.parents else copy
    where = f"{distribution} at {shown}" if distribution else shown
    fix = "install the project in the last set-up step, as with 'pip install -e .'"
    if is_built_here:
        fix = "let the step that installs it see all of the source, or use 'pip install -e .'"
    file = f"{package['path']}/{name}".rstrip("/")
    return (
        f"it can import {package['name']} from {where}, which is not this source or a build of it "
        f"({file} {how}); {fix}"
    )


def are_related(ours: set[str], theirs: set[str]) -> bool:
    """Whether they are versions of one package, and not two that happen to share a name."""
    ours, theirs = ({name for name in each if "__" not in name} for each in (ours, theirs))
    if not ours:
        # All that it has is __init__.py, which says nothing if the other is a large library.
        return len(theirs) < 5
    return len(ours & theirs) * 3 >= len(ours) or not theirs


def first_difference(
    ours: dict[str, Path], theirs: dict[str, Path], is_built_here: bool, has_partial_step: bool
) -> tuple[str, str] | None:
    """How they differ, and in which file. What a build adds or leaves out is no difference."""
    if ("" in ours) != ("" in theirs):
        return "differs", ""
    for name in sorted(ours.keys() & theirs.keys()):
        is_same = ours[name].read_bytes() == theirs[name].read_bytes()
        if not is_same and not _WRITTEN_BY_BUILDS.search(name):
            return "differs", name
    if is_built_here and not has_partial_step:
        return None
    installed_folders = {os.path.dirname(name) for name in theirs}
    for name in sorted(modules_in(ours) - theirs.keys()):
        folder = os.path.dirname(name)
        is_packaged = folder in installed_folders or f"{folder}/__init__.py" in ours
        if is_packaged and not _LEFT_OUT_OF_BUILDS.search(name):
            return "is missing there", name
    for name in () if is_built_here else sorted(modules_in(theirs) - ours.keys()):
        if not _WRITTEN_BY_BUILDS.search(name):
            return "is only there", name
    return None


def distribution_of(copy: Path, name: str) -> tuple[str, str]:
    """The name and version that installed the copy, and the URL that it was installed from."""
    site_folder = copy.parents[name.count(".")]
    start = copy.relative_to(site_folder).as_posix() + ("/" if copy.is_dir() else ",")
    for record in sorted(site_folder.glob("*.dist-info/RECORD")):
        label = record.parent.stem.replace("-", " ")
        if "\n" + start in "\n" + record.read_text(encoding="utf-8", errors="replace"):
            try:
                return label, json.loads(record.with_name("direct_url.json").read_bytes())["url"]
            except (OSError, ValueError, KeyError):
                return label, ""
    return "", ""


if __name__ == "__main__":
    main()
