"""Installs `packages` into the environments that a cell uses, and restores recorded versions.

It runs in a set-up job, as text, on any Python from 3.7. `steps.py` writes its request.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_QUESTION = """
import json, os, sys
from importlib.util import find_spec
sys.path[:] = filter(None, sys.path)
found = {}
for folder in filter(os.path.isdir, sys.path):
    for info in os.listdir(folder):
        if info.endswith(".dist-info"):
            name, _, version = info[:-10].partition("-")
            is_direct = os.path.exists(os.path.join(folder, info, "direct_url.json"))
            found.setdefault(name, None if is_direct else version)
print(json.dumps([sys.executable, sys.prefix, bool(find_spec("pip")), found]))
"""
# Of the options of `uv sync`, those that choose the environment, and those that the lock notes.
_CHOOSING = ("--package", "--python", "-p")
_LOCKING = ("--python", "-p", "--resolution", "--prerelease", "--exclude-newer")


class CommandError(Exception):
    pass


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(requirement: str) -> str:
    return canonical(re.split(r"[^\w.-]", requirement)[0])


def tool(name: str) -> str | None:
    """Look also where its own installer puts it, which a cell's script would add to PATH."""
    folders = [*os.get_exec_path(), *(str(Path.home() / f) for f in (".local/bin", ".cargo/bin"))]
    return shutil.which(name, path=os.pathsep.join(folders))


class Environment:
    """One of the request's targets."""

    def __init__(self, target: dict[str, Any], request: dict[str, Any]) -> None:
        self.workspace = Path(os.environ["MATRIXKIT_WORKSPACE"])
        for name in ("sync_options", "index_options"):
            target = {**target, name: list(map(self._expanded, target[name]))}
        self.target, self.request = target, request
        self.kind = target["kind"]
        self.folder = self.workspace / os.path.expanduser(target["folder"])
        self.cwd = self.folder if self.kind in ("uv", "poetry") else self.workspace
        self.env = {**os.environ, **{name: self._expanded(text) for name, text in target["env"]}}
        for name in ("UV_NO_SYNC", "UV_PROJECT", "UV_WORKING_DIR"):
            self.env.pop(name, None)
        self.active = ["--active"] if "--active" in target["sync_options"] else []
        if self.kind == "uv" and not self.active:
            self.env.pop("VIRTUAL_ENV", None)
        if request["in_container"]:
            # It is the cell's own copy of the system.
            self.env.update(PIP_BREAK_SYSTEM_PACKAGES="1", UV_BREAK_SYSTEM_PACKAGES="1")
        self.python, self.prefix, self.has_pip = "", "", False
        # By name. None for one from a URL or a folder.
        self.versions: dict[str, str | None] = {}

    def _expanded(self, word: str) -> str:
        """Fill in the two folders that `targets.py` could not know."""
        return os.path.expanduser(word.replace("\0", str(self.workspace)))

    def run(self, *command: str, shown: bool = True) -> str:
        if shown:
            words = [os.path.basename(command[0]), *command[1:]]
            print("+", " ".join(map(shlex.quote, words)), flush=True)
        self.cwd.mkdir(parents=True, exist_ok=True)
        output = None if shown else subprocess.PIPE
        done = subprocess.run(command, cwd=self.cwd, env=self.env, stdout=output, check=False)
        if done.returncode:
            raise CommandError
        return os.fsdecode(done.stdout or b"")

    def program(self, name: str) -> str:
        found = tool(name)
        if found is None:
            print(f"error: the cell uses {name}, which set-up has not installed", flush=True)
            raise CommandError
        return found

    def uv_options(self, names: tuple[str, ...]) -> list[str]:
        words = self.target["sync_options"]
        return [
            word for at in range(len(words)) if words[at] in names for word in words[at : at + 2]
        ]

    def sync(self, *options: str) -> None:
        """Do what `uv run` would do first."""
        if self.target["syncs"]:
            own = (*self.target["sync_options"], *self.target["index_options"])
            self.run(self.program("uv"), "sync", "--inexact", *own, *options)

    def look(self) -> bool:
        """Find its Python and its packages. Returns whether it exists."""
        if self.kind == "uv":
            chosen = (*self.uv_options(_CHOOSING), *self.active)
            start = [self.program("uv"), "run", "--no-sync", *chosen, "python"]
        elif self.kind == "poetry":
            start = [self.program("poetry"), "run", "python"]
        else:
            folders = [str(self.folder / name) for name in ("bin", "Scripts")]
            path = os.pathsep.join(folders) if self.kind == "prefix" else None
            python = shutil.which("python", path=path) or shutil.which("python3", path=path)
            if python is None:
                return False
            start = [python]
        answer = self.run(*start, "-c", _QUESTION, shown=False).splitlines()[-1]
        self.python, self.prefix, self.has_pip, found = json.loads(answer)
        self.versions = {canonical(name): version for name, version in found.items()}
        return True

    @property
    def is_private(self) -> bool:
        """Whether it is the cell's own. On the host, one outside the slot is the user's."""
        slot = self.workspace.parent
        is_in_slot = {slot, slot.resolve()} & set(Path(self.prefix).parents)
        return bool(self.request["in_container"] or is_in_slot)

    def install(self, requirements: list[str], *, again: bool = False) -> None:
        options = ["--no-deps", "--force-reinstall"] if again else []
        uv = tool("uv")
        if uv and (self.request["prefers_uv"] or not self.has_pip):
            own = self.target["index_options"]
            self.run(uv, "pip", "install", "--python", self.python, *own, *options, *requirements)
        elif self.has_pip:
            self.run(self.python, "-m", "pip", "install", *options, *requirements)
        else:
            pip = self.program("pip")
            self.run(pip, "--python", self.python, "install", *options, *requirements)

    def install_packages(self) -> None:
        for requirements in self.request["rounds"]:
            self.install(requirements)
        # pip keeps what it has if the version is the same, wherever that came from.
        urls = [each for each in self.request["urls"] if name_in(each) in self.versions]
        if urls:
            self.install(urls, again=True)

    def restore(self) -> list[str]:
        """Give the packages that it has their recorded versions. Returns the pins that differed."""
        pins = [pin for pin in self.request["pins"] if self.versions.get(name_in(pin))]
        moved = [pin for pin in pins if self.versions[name_in(pin)] != pin.partition("==")[2]]
        if moved:
            with tempfile.TemporaryDirectory() as folder:
                wanted, limits = Path(folder, "recorded.txt"), Path(folder, "project.txt")
                # With those that have not moved, so that the installer sees what they require.
                wanted.write_text("\n".join(pins))
                limits.write_text("\n".join(self.request["limits"] or ["pip"]))
                self.install(["-r", str(wanted), "-c", str(limits)])
        if self.request["pinned_urls"]:
            self.install(self.request["pinned_urls"], again=True)
        return moved

    def lock(self, versions: list[str]) -> None:
        """Put the versions into the cell's copy of uv.lock, from which its scripts install."""
        for name in ("UV_LOCKED", "UV_FROZEN"):
            self.env.pop(name, None)
        options = [*self.uv_options(_LOCKING), *self.target["index_options"]]
        upgrades = [f"--upgrade-package={each}" for each in versions]
        try:
            self.run(self.program("uv"), "lock", *options, *upgrades)
        except CommandError:
            print("warning: uv.lock cannot take these versions, so uv sync will undo them")


def main(text: str) -> None:
    request = json.loads(text)
    environments = [Environment(target, request) for target in request["targets"]]
    try:
        if request["stage"] == "project":
            install_project(environments)
        else:
            install(environments, request)
    except CommandError:
        sys.exit(1)


def install_project(environments: list[Environment]) -> None:
    for each in environments:
        if each.kind == "uv" and each.look():
            each.sync(*(f"--no-install-package={name}" for name in sorted(each.versions)))


def existing(environments: list[Environment], request: dict[str, Any]) -> list[Environment]:
    """Make those that `uv run` would make. Returns each that may be changed, once."""
    without_source = ["--no-install-workspace"] if request["stage"] == "dependencies" else []
    for each in environments:
        if each.kind == "uv":
            each.sync(*without_source)
    found = [each for each in environments if each.look()]
    if not found:
        # The cell's script makes it, and perhaps from this one.
        on_path = Environment({**environments[0].target, "kind": "path"}, request)
        found = [on_path] if on_path.look() else []
    by_prefix: dict[str, Environment] = {}
    for each in sorted(found, key=lambda each: each.kind != "uv"):
        if each.is_private:
            by_prefix.setdefault(each.prefix, each)
        else:
            print(f"warning: {each.prefix} is not the cell's own, so nothing is installed there")
    return list(by_prefix.values())


def install(environments: list[Environment], request: dict[str, Any]) -> None:
    try:
        found = existing(environments, request)
    except CommandError:
        if request["rounds"]:
            raise
        print("warning: no version is restored; the cell's script will meet the same error")
        return
    has_project = any(each.kind in ("uv", "poetry") for each in found)
    reinstalls = any(each.target["reinstalls"] for each in environments)
    for each in found:
        each.install_packages()
        moved = []
        # Elsewhere, the constraints have done it.
        if each.kind != "path" or not has_project:
            moved = each.restore() if each.look() else []
        versions = [*request["versions"], *moved]
        if each.kind == "uv" and reinstalls and versions:
            each.lock(versions)
        elif each.kind == "uv" and (request["rounds"] or request["pinned_urls"] or moved):
            leave_note(request["notes"]["no_sync"], [])
    leave_note(request["notes"]["pythons"], [each.python for each in found])


def leave_note(name: str, lines: list[str]) -> None:
    Path.home().mkdir(parents=True, exist_ok=True)
    (Path.home() / name).write_bytes(b"".join(os.fsencode(line) + b"\n" for line in lines))
