"""Which Python environments a cell's scripts use, as far as their text shows.

A wrong guess makes no cell green: the environments that were in fact used are checked afterwards.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from matrixkit.source.index import SourceTexts

_PYTHON_PROGRAM = re.compile(r"python[\d.]*|pytest|torchrun|accelerate|deepspeed|coverage")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^}]*))?\})")
_SEPARATOR = re.compile(r"[;&|()\n]+")
_INSTALLS_UV = re.compile(r"\binstall\b[^\n;&|]*[ \"']uv\b(?![./-])|astral\.sh/uv")
_MOST_SCRIPTS = 20

# uv's options. Those that say where packages are hold for `uv pip` too.
_INDEX_FLAGS = ("--offline", "--no-index", "--no-build-isolation")
_INDEX_OPTIONS = (
    *("--index", "--default-index", "--index-url", "-i", "--extra-index-url", "--find-links", "-f"),
    *("--index-strategy", "--config-file"),
)
_SYNC_FLAGS = (
    *("--all-extras", "--dev", "--no-dev", "--only-dev", "--no-default-groups", "--all-groups"),
    *("--all-packages", "--no-editable", "--locked", "--frozen", "--active", "--no-sources"),
)
_SYNC_OPTIONS = (
    *("--extra", "--no-extra", "--group", "--no-group", "--only-group", "--package", "--python"),
    *("-p", "--resolution", "--prerelease", "--exclude-newer"),
)
_OTHER_OPTIONS = (
    *("--directory", "--project", "--with", "-w", "--with-editable", "--with-requirements"),
    *("--env-file", "--cache-dir", "--color", "--link-mode", "--no-install-package", "-C", "-P"),
    *("--upgrade-package", "--reinstall-package", "--refresh-package", "--config-setting"),
)


@dataclass(frozen=True)
class Target:
    # `path` is the first Python on PATH, and `prefix` an environment that a script names.
    kind: Literal["path", "prefix", "uv", "poetry"]
    # From the workspace, unless it starts with / or ~. The prefix, or where the tool runs.
    folder: str = "."
    # The rest are for uv.
    sync_options: tuple[str, ...] = ()
    index_options: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = ()
    # Whether the command would first bring the environment up to date.
    syncs: bool = False
    # Whether it installs what the lock file says, whatever UV_NO_SYNC is.
    reinstalls: bool = False
    # Whether the script first installs uv itself.
    installs_uv: bool = False


def targets_of(
    scripts: Iterable[tuple[str, ...]],
    workdir: str,
    variables: Mapping[str, str],
    source: SourceTexts,
) -> list[Target]:
    found: list[Target] = []
    for commands in scripts:
        reader = _Reader(source, workdir, dict(variables), found)
        reader.read("\n".join(commands))
    return list(dict.fromkeys(found))


def uses_uv_project(scripts: Iterable[tuple[str, ...]], workdir: str, source: SourceTexts) -> bool:
    """Whether uv works in a project's own environment there, and never in the active one."""
    found = [each for each in targets_of(scripts, workdir, {}, source) if each.kind == "uv"]
    return bool(found) and not any("--active" in each.sync_options for each in found)


def project_folder(folder: str, source: SourceTexts) -> str | None:
    """Find the nearest folder with a pyproject.toml, as uv and Poetry do."""
    return next((each for each in ancestors(folder) if pyproject_in(each) in source.files), None)


def ancestors(folder: str) -> Iterator[str]:
    """Yield the folder and those above it, up to the workspace. Nothing if it lies outside."""
    if folder.startswith(("/", "~", "..")):
        return
    while folder != ".":
        yield folder
        folder = posixpath.dirname(folder) or "."
    yield folder


def pyproject_in(folder: str) -> str:
    return posixpath.normpath(f"{folder}/pyproject.toml")


@dataclass
class _Reader:
    source: SourceTexts
    cwd: str
    variables: dict[str, str]
    found: list[Target]
    is_activated: bool = False
    installs_uv: bool = False
    # What the scripts set of uv's own variables.
    uv_env: dict[str, str] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)

    def read(self, text: str) -> None:
        self.installs_uv = self.installs_uv or bool(_INSTALLS_UV.search(text))
        outer_folders = []
        words: list[str] = []
        for token in (*_tokens(text), ";"):
            if not _SEPARATOR.fullmatch(token):
                words.append(self._expanded(token))
                continue
            self._command(words)
            words = []
            for char in token:
                if char == "(":
                    outer_folders.append(self.cwd)
                elif char == ")" and outer_folders:
                    self.cwd = outer_folders.pop()

    def _expanded(self, word: str) -> str:
        known = {**self.variables, "HOME": "~", "MATRIXKIT_WORKSPACE": "\0", "PWD": "."}
        return _VARIABLE.sub(lambda use: known.get(use[1] or use[2]) or use[3] or use[0], word)

    def _path(self, word: str) -> str:
        if word.startswith("\0"):
            return posixpath.normpath(f".{word[1:]}")
        return posixpath.normpath(word if word.startswith("~") else posixpath.join(self.cwd, word))

    def _command(self, words: list[str]) -> None:
        if words[:1] in (["echo"], ["printf"]):
            return
        assigned = {}
        # The program may come after a keyword or a wrapper, such as `timeout 60`.
        for at, word in enumerate(words):
            if assignment := _ASSIGNMENT.fullmatch(word):
                assigned[assignment[1]] = assignment[2]
            elif self._program(word.lstrip("@"), words[at + 1 :], assigned):
                return
        if len(words) - len(assigned) == words[:1].count("export"):
            self.variables |= assigned
            self.uv_env |= _of_uv(assigned)

    def _program(self, word: str, arguments: list[str], assigned: dict[str, str]) -> bool:
        """Note what the word starts. Returns whether it is a program that we know."""
        folder, name = posixpath.split(word)
        is_python = bool(_PYTHON_PROGRAM.fullmatch(name))
        is_activation = name in ("activate", "Activate.ps1")
        if word in ("cd", "pushd"):
            if arguments and "$" not in arguments[0]:
                self.cwd = self._path(arguments[0])
        elif is_python and arguments[:2] in (["-m", "uv"], ["-m", "poetry"]):
            return False
        elif name == "uv":
            self._uv(arguments, {**self.uv_env, **_of_uv(assigned)})
        elif name == "poetry":
            if {"run", "install", "sync"} & set(arguments[:3]):
                self.found.append(Target("poetry", self.cwd))
        elif posixpath.basename(folder) in ("bin", "Scripts") and (is_python or is_activation):
            self.found.append(Target("prefix", self._path(f"{folder}/..")))
            self.is_activated = self.is_activated or is_activation
        elif is_python:
            if not self.is_activated:
                self.found.append(Target("path"))
        elif name == "make":
            self._follow("Makefile")
        elif name.endswith((".sh", ".bash")):
            self._follow(word)
        else:
            return name in ("pip", "pip3", "uvx")
        return True

    def _follow(self, script: str) -> None:
        path = self._path(script)
        if path not in self.seen and len(self.seen) < _MOST_SCRIPTS:
            self.seen.add(path)
            inner = replace(self, variables=dict(self.variables), uv_env=dict(self.uv_env))
            inner.read(self.source.text(path))

    def _uv(self, words: list[str], env: dict[str, str]) -> None:
        command, options = _uv_options(words)
        if command not in ("run", "sync"):
            return
        given, variables = dict(options), {**self.variables, **env}
        folder = self._path(given.get("--directory") or variables.get("UV_WORKING_DIR") or ".")
        project = given.get("--project") or variables.get("UV_PROJECT") or "."
        folder = replace(self, cwd=folder)._path(project)
        if "--no-project" in given or project_folder(folder, self.source) is None:
            self.found.append(Target("path"))
            return
        never_syncs = variables.get("UV_NO_SYNC", "").lower() in ("1", "true", "yes", "on")
        target = Target(
            "uv",
            folder,
            _chosen(options, (*_SYNC_FLAGS, *_SYNC_OPTIONS)),
            _chosen(options, (*_INDEX_FLAGS, *_INDEX_OPTIONS)),
            tuple(sorted(env.items())),
            syncs=command == "sync" or not (never_syncs or "--no-sync" in given),
            reinstalls=command == "sync" or "--isolated" in given,
            installs_uv=self.installs_uv,
        )
        self.found.append(target)


def _tokens(text: str) -> list[str]:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\\\n", " ")
    text = re.sub(r"(?m)(?:^|[ \t])#.*|\d*>&[\d-]|&>", " ", text)
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|()\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    try:
        return list(lexer)
    except ValueError:
        # A quote that never ends, as in a here-document.
        return re.findall(r"[;&|()\n]+|[^\s;&|()\"']+", text)


def _of_uv(assigned: Mapping[str, str]) -> dict[str, str]:
    return {n: v for n, v in assigned.items() if n.startswith("UV_") and "$" not in v}


def _uv_options(words: list[str]) -> tuple[str | None, list[tuple[str, str]]]:
    """Return uv's command, and the options up to the program that it runs. A flag has no value."""
    command, options = None, []
    rest = iter(words)
    for word in rest:
        name, has_value, value = word.partition("=")
        if word == "--" or (command and not word.startswith("-")):
            break
        if not word.startswith("-"):
            command = word
            continue
        if not has_value and name in (*_INDEX_OPTIONS, *_SYNC_OPTIONS, *_OTHER_OPTIONS):
            value = next(rest, "")
        if "$" not in value:
            options.append((name, value))
    return command, options


def _chosen(options: list[tuple[str, str]], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for option in options if option[0] in names for word in option if word)
