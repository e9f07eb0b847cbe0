"""What a suite or a single example needs beyond the project's own dependencies."""

from __future__ import annotations

import posixpath
import re
import sys

from matrixkit.init.draft import Draft, Suite, step
from matrixkit.init.installers import Installer, Pip
from matrixkit.init.repository import NOT_THE_PRODUCT, imported_names, parents, strings
from matrixkit.init.requirements import project_requirements, read_requirements
from matrixkit.model.text import counted, some

_OWN = "The example's own dependencies."
# Packages that are imported under another name.
_IMPORTED_AS = {"scikit_learn": "sklearn", "pillow": "pil", "pyyaml": "yaml"}


def add_suite_setup(draft: Draft, installer: Installer) -> None:
    for name, suite in draft.suites.items():
        if suite.runs_pytest:
            _add_pytest(draft, suite, installer)
        else:
            _add_own_requirements(draft, suite, installer)
        _name_optional_imports(draft, name, suite, installer)
        if not installer.package:
            _add_import_path(suite, installer)


def _add_pytest(draft: Draft, suite: Suite, installer: Installer) -> None:
    required = list(installer.required)
    steps = []
    _, files = project_requirements(installer.repository)
    if files and isinstance(installer, Pip) and any(s.paths for s in draft.suites.values()):
        draft.found.append(", ".join(files))
        found = read_requirements(installer.repository, files)
        required += found.lines
        steps.append(installer.requirements_step(found, "What only the tests need."))
    if not any(re.match(r"pytest\b", each) for each in required):
        steps.append(step([f"{installer.install} pytest"], [], "No dependency brings it."))
    if steps:
        suite.settings = {"setup": steps, **suite.settings}


def _add_own_requirements(draft: Draft, suite: Suite, installer: Installer) -> None:
    """Give each example the nearest requirements.txt, in its folder or above."""
    repository = installer.repository
    folders = {}
    for cell_id, path in suite.paths.items():
        for folder in (path, *parents(path)):
            if f"{folder}/requirements.txt" in repository.files:
                folders[cell_id] = folder
                break
    found = {
        folder: read_requirements(repository, [f"{folder}/requirements.txt"], folder)
        for folder in folders.values()
    }
    if not found:
        return
    draft.found.append(f"{counted(len(found), 'requirements file')} among the examples")
    steps = {folder: installer.requirements_step(found[folder], _OWN, folder) for folder in found}
    if len(steps) == 1 and len(folders) == len(suite.paths):
        suite.settings["setup"] = list(steps.values())
    elif folders == suite.paths and all(
        e.inputs == e.files and not e.has_paths for e in found.values()
    ):
        command = f'{installer.install} -r "$MATRIXKIT_PATH/requirements.txt"'
        suite.settings["setup"] = [step([command], ["${{ path }}/requirements.txt"], _OWN)]
    else:
        for cell_id, folder in folders.items():
            draft.override(cell_id, setup=[steps[folder]])


def _add_import_path(suite: Suite, installer: Installer) -> None:
    """Let scripts import the repository's own packages, though nothing installs them."""
    marks = (re.fullmatch(r"(src/)?(\w+)/__init__\.py", p) for p in installer.repository.visible)
    roots = {mark[1] or "." for mark in marks if mark and mark[2] not in NOT_THE_PRODUCT}
    root = "src" if "src/" in roots else "."
    is_by_folder = "dirs" in suite.settings.get("discover", {})
    workdirs = suite.paths.values() if is_by_folder else ["."]
    paths = {posixpath.relpath(f"/{root}", f"/{workdir}") for workdir in workdirs}
    # `python -m pytest` looks in the root by itself.
    if roots and len(paths) == 1 and not (suite.runs_pytest and root == "."):
        suite.settings["env"] = {"PYTHONPATH": paths.pop()}


def _name_optional_imports(draft: Draft, name: str, suite: Suite, installer: Installer) -> None:
    """Point out the extras and groups that are not installed, but that its code imports from."""
    offers = {
        f"the {kind} {key}": _module_names(list(strings(value)))
        for kind, each in (("extra", installer.extras), ("group", installer.groups))
        for key, value in each.items()
        if key not in installer.chosen
    }
    if not offers:
        return
    repository = installer.repository
    paths = list(suite.paths.values())
    if suite.runs_pytest:
        paths = [path for path in repository.visible if path.startswith(("tests/", "test/"))]
    modules = filter(None, (repository.python(path) for path in paths if path.endswith(".py")))
    imported = {each.lower() for module in modules for each in imported_names(module)}
    lacking = imported - _module_names(installer.required) - sys.stdlib_module_names
    lacking -= {"pytest", *(folder.removeprefix("src/") for folder in repository.folders)}
    for offer in sorted(offers, key=lambda offer: len(offers[offer])):
        if needed := sorted(lacking & offers[offer]):
            lacking -= offers[offer]
            draft.left.append(
                f"some code of {name} imports {some(needed, 5)}: to run it, add {offer} in setup"
            )


def _module_names(requirements: list[str]) -> set[str]:
    names = {re.split(r"[^\w.-]", each)[0].lower().replace("-", "_") for each in requirements}
    return {_IMPORTED_AS.get(name, name) for name in names}
