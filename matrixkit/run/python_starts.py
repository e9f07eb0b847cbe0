"""How a cell's script starts Python, as far as its text shows.

Python looks first in the folder of its script, or for -c and -m in the working directory. So of
two cells with the same packages, one may import the source and the other an installed release.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from dataclasses import dataclass, field

from matrixkit.model.settings import Settings
from matrixkit.source.index import SourceIndex

# The first python on PATH, and the one that uv makes for a project.
ON_PATH, PROJECT_VENV = "", ".venv/bin/python"

_WITHOUT_PYTHON = (
    *("true", "false", ":", "echo", "printf", "test", "[", "exit", "set", "fi", "done", "sleep"),
    *("cat", "ls", "pwd", "grep", "head", "tail", "tee", "wc", "sort", "diff", "cmp", "sed", "tr"),
    *("cut", "touch", "mkdir", "rm", "cp", "mv", "ln", "chmod", "date", "seq", "nvidia-smi"),
    *("pip", "pip3"),
)
_KEYWORDS = ("if", "then", "else", "elif", "while", "until", "do", "!", "time", "exec", "env")
_SEPARATOR = re.compile(r"[;&|()\n]+")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_STARTS_PROGRAMS = re.compile(r"subprocess|os\.(?:system|exec|spawn)|sys\.executable")
# Stands for the root of the cell's source in the paths that we work out.
_ROOT = "/\0"


@dataclass(frozen=True)
class PythonStart:
    # Relative paths are from the root of the source.
    python: str
    # What comes before the rest of `sys.path`.
    folders: tuple[str, ...] = ()


def python_starts(settings: Settings, source: SourceIndex) -> list[PythonStart]:
    """List the ways in which it may start Python. An unknown command may start any."""
    starts = []
    # What `ready` and `teardown` import is not what the cell tests.
    for script in (*settings.main_scripts, *(each.run for each in settings.services.values())):
        text = "\n".join(script)
        shell = _Shell(source, posixpath.normpath(f"{_ROOT}/{settings.workdir}"))
        if settings.shell == "python":
            shell.run(["python", "-c", text])
        else:
            shell.read(text)
        starts += shell.starts
    return list(dict.fromkeys(starts))


@dataclass
class _Shell:
    source: SourceIndex
    # None once we have lost track of it.
    cwd: str | None
    python_path: tuple[str, ...] = ()
    activated: str | None = None
    starts: list[PythonStart] = field(default_factory=list)

    def read(self, text: str) -> None:
        text = re.sub(r"\$\(pwd\)|`pwd`", "$PWD", text).replace("\\\n", " ")
        text = re.sub(r"(?m)^[ \t]*#.*|\d*>&[\d-]|&>", " ", text)
        lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|()\n")
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
        try:
            tokens = list(lexer)
        except ValueError:
            self._start(self._pythons(), ())
            return
        for inner in re.findall(r"(?:\$\(|`)\s*([^\s)`]+)", text):
            if inner not in _WITHOUT_PYTHON:
                self._start(self._pythons(), ())
        words: list[str] = []
        for token in (*tokens, ";"):
            if not _SEPARATOR.fullmatch(token):
                words.append(token)
                continue
            self.run(words)
            words = []
            # A subshell's `cd` and exports end with it.
            if ")" in token:
                self.cwd, self.python_path = None, ()

    def run(self, words: list[str]) -> None:
        python_path = self.python_path
        is_export = words[:1] == ["export"]
        while words and (words[0] in (*_KEYWORDS, "export") or _ASSIGNMENT.fullmatch(words[0])):
            name, _, value = words[0].partition("=")
            if name == "PYTHONPATH":
                python_path = self._python_path(value)
            words = words[1:]
        if is_export:
            self.python_path = python_path
        elif (
            not words or words[0] in _WITHOUT_PYTHON or words[:2] in (["uv", "pip"], ["uv", "sync"])
        ):
            return
        elif words[0] == "cd":
            self.cwd = self._path(words[1]) if len(words) == 2 else None
        elif words[0] in (".", "source") and words[-1].endswith("bin/activate"):
            self.activated = self._path(words[-1].removesuffix("activate") + "python")
        else:
            self._run_program(words, python_path)

    def _run_program(self, words: list[str], python_path: tuple[str, ...]) -> None:
        pythons = self._pythons()
        if words[:2] == ["uv", "run"] and len(words) > 2 and "pyproject.toml" in self.source.files:
            pythons, words = [PROJECT_VENV], words[2:]
            if words[0].endswith(".py"):
                words = ["python", *words]
        elif posixpath.basename(posixpath.dirname(words[0])) == "bin":
            beside = self._path(posixpath.dirname(words[0]) + "/python")
            is_python = "python" in words[0] or "venv" in words[0]
            if beside and is_python:
                pythons = [beside]
        if not re.fullmatch(r"python[\d.]*", posixpath.basename(words[0])):
            self._start(pythons, python_path)
            return
        arguments = [word for word in words[1:] if word not in ("-u", "-B", "-O")]
        for first in self._first_folders(arguments):
            self._start(pythons[:1], (first, *python_path) if first else python_path)

    def _first_folders(self, arguments: list[str]) -> list[str | None]:
        """What Python, and each Python that it may start, puts first on its path."""
        mode = arguments[0] if arguments else "-"
        if arguments[:2] == ["-m", "pip"] or mode in ("-V", "--version", "setup.py"):
            return []
        if mode in ("-", "-c"):
            folders, code = [self.cwd], " ".join(arguments)
        elif mode == "-m":
            # A launcher, such as torch.distributed.run, starts the script that it is given.
            is_launcher = arguments[1:2] not in (["pytest"], ["unittest"])
            scripts = [word for word in arguments if word.endswith(".py") and is_launcher]
            folders, code = [self.cwd, *(self._path(f"{path}/..") for path in scripts)], ""
        elif not mode.startswith("-") and (script := self._path(mode)):
            folders, code = [posixpath.dirname(script)], self.source.text(_from_root(script))
        else:
            return [None]
        return [*folders, None] if _STARTS_PROGRAMS.search(code) else folders

    def _pythons(self) -> list[str]:
        return [self.activated] if self.activated else [ON_PATH, PROJECT_VENV]

    def _start(self, pythons: list[str], folders: tuple[str, ...]) -> None:
        inside = tuple(map(_from_root, folders))
        self.starts += [PythonStart(_from_root(python), inside) for python in pythons]

    def _python_path(self, value: str) -> tuple[str, ...]:
        folders: list[str] = []
        for entry in re.sub(r"\$\{PYTHONPATH:[-+][^}]*\}", ":$PYTHONPATH", value).split(":"):
            if entry in ("$PYTHONPATH", "${PYTHONPATH}"):
                folders += self.python_path
            elif entry and (path := self._path(entry)):
                folders.append(path)
        return tuple(folders)

    def _path(self, word: str) -> str | None:
        word = re.sub(r"^\$(?:MATRIXKIT_WORKSPACE\b|\{MATRIXKIT_WORKSPACE\})", _ROOT, word)
        word = re.sub(r"^\$(?:PWD\b|\{PWD\})", ".", word)
        if re.search(r"[$`*~]", word) or not (self.cwd or word.startswith("/")):
            return None
        return posixpath.normpath(posixpath.join(self.cwd or "", word))


def _from_root(path: str) -> str:
    return posixpath.relpath(path, _ROOT) if path.startswith(_ROOT) else path
