"""Finding where a repository's code runs, and what must be installed there first."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterator

from matrixkit.check.source_reader import SourceReader
from matrixkit.config.document import Node, Scalar, Table
from matrixkit.config.parser import parse
from matrixkit.init.draft import Draft, Section
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import FREE_WORKSPACE, IMAGE_REFERENCE

_WORKFLOW = re.compile(r"\.github/workflows/[^/]+\.ya?ml")
_IMAGE = re.compile(IMAGE_REFERENCE.regex, re.ASCII)
_PROCESSES = re.compile(r"^[^#\n]*--(?:nproc[-_]per[-_]node|num_gpus)[= ]+([1-8])\b", re.MULTILINE)
_REQUIREMENTS = re.compile(
    r"(?:requirements/|examples/|tests/)?"
    r"(?:(?:tests?|dev)[-_])?requirements(?:[-_](?:tests?|dev))?\.txt"
    r"|requirements/(?:base|common|tests?|dev)\.txt"
)
_INCLUDE = re.compile(r"^(?:-[rc]|--requirement|--constraint)[\s=]*(\S+)", re.MULTILINE)
_LOCAL = re.compile(r"^(?:-e\s*|--editable[\s=]+)?\.|file:|^-f|^--find-links", re.MULTILINE)
_EXTRAS = re.compile(r"^\[project\.optional-dependencies\]\s*$(.*?)(?=^\[|\Z)", re.M | re.S)


def add_runtimes(draft: Draft, reader: SourceReader) -> None:
    """Add runtimes in order of preference. The last is the host, which any machine has."""
    roots = tuple(f"{suite.name}/" for suite in draft.suites)
    scripts = [p for p in reader.files.files if p.startswith(roots) and p.endswith(".sh")]
    names = {part.settings.get("discover", {}).get("script") for part in draft.suites}
    scripts = [path for path in scripts if posixpath.basename(path) in names] or scripts
    counts = [int(n) for path in scripts for n in _PROCESSES.findall(reader.read(path) or "")]
    gpus: dict[str, object] = {"accelerator": "gpu", "devices": max(counts, default=1)}
    tpus: dict[str, object] = {"accelerator": "tpu", "devices": "all"}
    hardware = gpus if counts else {}
    if used := Counter(_containers(draft, reader)).most_common():
        # A repository's CPU images are mostly for its linters and docs.
        (image, kind), _ = min(used, key=lambda each: each[0][1] is None)
        hardware = {"gpu": gpus, "tpu": tpus, None: hardware}[kind]
        draft.found.append(f"the image {image} in .github/workflows/")
        settings = {"image": image, "workspace": FREE_WORKSPACE, **hardware}
        draft.runtimes.append(
            Section(kind or "container", "The image of your workflows.", settings)
        )
    if hardware:
        name = f"host-{hardware['accelerator']}"
        draft.runtimes.append(Section(name, "No container.", {"host": True, **hardware}))
    comment = "No container: a private copy of the source, in its own virtual environment."
    draft.runtimes.append(Section("host", comment, {"host": True}))
    draft.preferred = [runtime.name for runtime in draft.runtimes]
    _add_dockerfile(draft, reader, hardware)


def _add_dockerfile(draft: Draft, reader: SourceReader, hardware: dict[str, object]) -> None:
    """Offer a Dockerfile, but do not prefer it: it may have nothing that tests need."""
    for folder in (".", "docker", ".docker", ".devcontainer", "ci"):
        path = posixpath.normpath(f"{folder}/Dockerfile")
        text = reader.read(path) or ""
        # Elsewhere, what it copies is most likely outside the folder that `build` sends.
        if text and (folder == "." or not re.search(r"^\s*(?:COPY|ADD)\s", text, re.MULTILINE)):
            draft.found.append(f"{path}: try it with --runtime docker")
            comment = "Try it with --runtime docker, then name it under defaults."
            settings = {"build": folder, "workspace": FREE_WORKSPACE, **hardware}
            draft.runtimes.append(Section("docker", comment, settings))
            return


def _containers(draft: Draft, reader: SourceReader) -> Iterator[tuple[str, str | None]]:
    """Yield each workflow job's image, and the accelerator that it seems to be for."""
    for path in filter(_WORKFLOW.fullmatch, reader.files.files):
        try:
            jobs = _under(parse(reader.read(path) or "", path), "jobs")
        except UsageError as error:
            draft.found.append(f"a workflow that was not read: {error.problem}")
            continue
        for job in jobs.entries.values() if isinstance(jobs, Table) else ():
            container = _under(job, "container")
            image = _text(_under(container, "image") or container)
            hints = [image, _text(_under(container, "options")), _text(_under(job, "runs-on"))]
            if _IMAGE.fullmatch(image):
                yield image, _accelerator(" ".join(hints).lower())


def _accelerator(hints: str) -> str | None:
    if re.search(r"(?<![a-z])tpu", hints):
        return "tpu"
    return "gpu" if re.search(r"cuda|nvidia|gpu", hints) else None


def _under(node: Node | None, key: str) -> Node | None:
    return node.entries.get(key) if isinstance(node, Table) else None


def _text(node: Node | None) -> str:
    return node.text if isinstance(node, Scalar) else ""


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
