"""Finding what must be installed before a repository's code runs."""

from __future__ import annotations

import posixpath
import re
import shlex

from matrixkit.check.source_reader import SourceReader
from matrixkit.init.draft import Draft

_REQUIREMENTS = re.compile(
    r"(?:requirements/|examples/|tests/)?"
    r"(?:(?:tests?|dev)[-_])?requirements(?:[-_](?:tests?|dev))?\.txt"
    r"|requirements/(?:base|common|tests?|dev)\.txt"
)
_INCLUDE = re.compile(r"^(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", re.MULTILINE)
_LOCAL = re.compile(r"^(?:-e\s*|--editable[\s=]+)?\.|file:|^-f|^--find-links", re.MULTILINE)
_EXTRAS = re.compile(r"^\[project\.optional-dependencies\]\s*$(.*?)(?=^\[|\Z)", re.M | re.S)


def add_setup(draft: Draft, reader: SourceReader) -> None:
    files = sorted(filter(_REQUIREMENTS.fullmatch, reader.files.files), key=len)
    # Where there is a file for tests, that for development adds only editors' tools.
    if any("test" in posixpath.basename(path) for path in files):
        files = [path for path in files if "dev" not in path]
    if files:
        draft.found.append(", ".join(files))
        command = "pip install " + " ".join(f"-r {shlex.quote(path)}" for path in files)
        inputs = _with_includes(files, reader)
        # A requirement that names a folder needs the source too. So may a file that was not read.
        texts = [_read(reader, path) for path in inputs]
        needs_source = any(text is None or _LOCAL.search(text) for text in texts)
        draft.setup.append(command if needs_source else {"run": command, "inputs": inputs})
    _add_package(draft, reader)


def _read(reader: SourceReader, path: str) -> str | None:
    """Read a file with the line endings that pip accepts."""
    text = reader.read(path)
    return text and "\n".join(text.splitlines())


def _with_includes(files: list[str], reader: SourceReader) -> list[str]:
    found = list(files)
    for path in found:
        for name in _INCLUDE.findall(_read(reader, path) or ""):
            included = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            if included in reader.files.file_set and included not in found:
                found.append(included)
    return found


def _add_package(draft: Draft, reader: SourceReader) -> None:
    project = _read(reader, "pyproject.toml") or ""
    legacy = reader.read("setup.py") or ""
    if re.search(r"^\[(?:project|build-system)\]", project, re.MULTILINE):
        draft.found.append("a package (pyproject.toml)")
    elif legacy:
        draft.found.append("a package (setup.py)")
    else:
        return
    extras = re.findall(r"^(\w+)\s*=", "".join(_EXTRAS.findall(project)), re.MULTILINE)
    extra = next((name for name in ("test", "tests", "testing", "dev") if name in extras), None)
    command = f"pip install -e '.[{extra}]'" if extra else "pip install -e ."
    if re.search(r"setuptools[-_]scm|hatch-vcs", project + legacy):
        # A cell's copy of the source has no git history to take the version from.
        draft.setup.append({"run": command, "env": {"SETUPTOOLS_SCM_PRETEND_VERSION": "0.0.0"}})
    else:
        draft.setup.append(command)
