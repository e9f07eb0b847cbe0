"""Finding the project's packages, and having a cell's Python say where it imports them from.

`python examples/train.py` looks in `examples/` and not at the root, so a release in the image can
stand in for the source. The check says what the cell can import, not what it did import. It does
not see a PYTHONPATH or an environment that a called script sets, apart from the project's `.venv`.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import lru_cache

from matrixkit.model.requirements import canonical
from matrixkit.model.settings import Settings
from matrixkit.prepare.recipe import Recipe
from matrixkit.run.probes import probe_arguments
from matrixkit.run.python_starts import python_starts
from matrixkit.source.index import SourceIndex, source_index

_PACKAGING_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_SOURCE_FOLDERS = ("src", "python", "lib")
# Folders whose code is not what the project offers, though many wheels ship one by mistake.
_NOT_THE_PRODUCT = re.compile(
    r"tests?|testing|examples?|docs?|scripts|tools|benchmarks?|build|dist|setup|conftest|noxfile"
    r"|_?vendor(?:ed)?|third[-_]?party|3rdparty|extern(?:al)?|deps|\..*"
)
_NAME = re.compile(r"""(?:^|[\s(,])(?:name|NAME)\s*=\s*["']?([\w.-]+)""")
_MODULES = re.compile(r"py[-_]modules\s*=\s*(\[[^\]]*\]|.*(?:\n[ \t]+\S.*)*)")
_DEEPEST = 3
_MOST_PACKAGES = 50


@dataclass(frozen=True)
class ProjectPackage:
    # As it is imported.
    name: str
    # Its folder, or its file, from the source's root.
    path: str
    # The folder that one would give to `pip install`.
    project: str
    # Whether it is surely meant to be installed, as a folder called `datasets` or `utils` is not.
    is_declared: bool


@lru_cache(maxsize=4)
def project_packages(source: SourceIndex) -> list[ProjectPackage]:
    """Of several with one name, the one that is nearest to the root."""
    paths = [path for path in source.files if path.count("/") <= _DEEPEST + 2]
    python_files = sorted((path for path in paths if path.endswith(".py")), key=_depth)
    packaging = (path for path in paths if posixpath.basename(path) in _PACKAGING_FILES)
    nested = {posixpath.dirname(path) for path in packaging if _depth(path) < _DEEPEST}
    found: dict[str, ProjectPackage] = {}
    for project in sorted({"", *filter(_is_product, nested)}, key=lambda path: (len(path), path)):
        prefix = f"{project}/" if project else ""
        declared = _declared_names(source, prefix)
        inside = (path.removeprefix(prefix) for path in python_files if path.startswith(prefix))
        for path in _one_in_each_deep_folder(inside):
            if package := _package_of(path, project, declared, source):
                found.setdefault(package.name, package)
    return sorted(found.values(), key=lambda each: not each.is_declared)[:_MOST_PACKAGES]


def _depth(path: str) -> int:
    return path.count("/")


def _one_in_each_deep_folder(paths: Iterable[str]) -> Iterable[str]:
    """From two folders down, a file's own name has no say in which package it belongs to."""
    first: dict[str, str] = {}
    for path in paths:
        first.setdefault(path.rpartition("/")[0] if _depth(path) > 1 else path, path)
    return first.values()


def _is_product(folder: str) -> bool:
    return not any(map(_NOT_THE_PRODUCT.fullmatch, folder.split("/")))


def _declared_names(source: SourceIndex, prefix: str) -> set[str]:
    """The distribution's name and its single modules. setup.py is code, so this only searches."""
    text = "\n".join(source.text(prefix + name) for name in _PACKAGING_FILES)
    modules = re.findall(r"\w+", " ".join(_MODULES.findall(text)))
    return {canonical(name) for name in (*_NAME.findall(text), *modules)}


def _package_of(
    path: str, project: str, declared: set[str], source: SourceIndex
) -> ProjectPackage | None:
    """The top-level package that holds a Python file, whose path is from the project's folder."""

    def is_package(*parts: str) -> bool:
        return posixpath.join(project, *parts, "__init__.py") in source.files

    parts = path.split("/")
    start = 0
    if len(parts) > 1 and not is_package(parts[0]) and _is_product(parts[0]):
        is_named_below = canonical(parts[1]) in declared and canonical(parts[0]) not in declared
        start = int(parts[0] in _SOURCE_FOLDERS or is_named_below)
    is_declared = (
        parts[:start] == ["src"] or canonical(parts[start].removesuffix(".py")) in declared
    )
    # A namespace, such as `google`, is shared with other projects: go down to what is ours.
    end = start + 1
    while end < len(parts) - 1 and not is_package(*parts[:end]):
        end += 1
    name = ".".join(parts[start:end]).removesuffix(".py")
    is_declared = is_declared or canonical(name) in declared
    is_plain_package = end == start + 1 and is_package(*parts[:end])
    is_importable = all(part.isidentifier() and part != "__init__" for part in name.split("."))
    is_product = _is_product(name.partition(".")[0]) or canonical(name) in declared
    if not (is_importable and is_product and (is_declared or is_plain_package)):
        return None
    return ProjectPackage(name, posixpath.join(project, *parts[:end]), project, is_declared)


def import_check(settings: Settings, recipe: Recipe) -> tuple[str, ...]:
    """The job's epilogue. Empty unless the source has a package and the cell may start Python."""
    source = source_index(recipe.source)
    starts = python_starts(settings, source)
    packages = project_packages(source) if starts else []
    if not packages:
        return ()
    request = {
        "packages": list(map(asdict, packages)),
        "starts": list(map(asdict, starts)),
        "has_partial_step": any(step.inputs for step in settings.setup),
    }
    return (*probe_arguments("import_probe.py"), json.dumps(request))
