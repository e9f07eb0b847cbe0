"""The workflow files: their text, and how it differs from what the repository holds."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matrixkit.ci.github import RELEASES, WorkflowWriter
from matrixkit.ci.install import install_commands, install_warnings
from matrixkit.ci.yaml_text import YamlMap, as_yaml
from matrixkit.config.ci import HOSTED, Workflow
from matrixkit.model.cell import NO_RUNNER, Cell
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import Project
from matrixkit.plan.selection import Criteria, select
from matrixkit.source.git import repository_top

_FOLDER = ".github/workflows"
# The line that earlier versions wrote by default.
_OLD_INSTALL = re.compile(r"^ *pip install matrixkit==", re.MULTILINE)


@dataclass(frozen=True)
class WorkflowFile:
    path: Path
    # None for one that is not there, or that is no longer wanted.
    present: str | None
    wanted: str | None

    @property
    def is_stale(self) -> bool:
        return self.present != self.wanted

    def update(self) -> None:
        try:
            if self.wanted is None:
                self.path.unlink()
            else:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.write_text(self.wanted, "utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None


def workflow_files(project: Project) -> list[WorkflowFile]:
    """Return the files that `ci` asks for, and those that were written for it before."""
    root = project.root
    top = repository_top(root) or root
    config = (root / project.config_name).relative_to(top).as_posix()
    if "${{" in config or not config.isprintable():
        raise UsageError(f"a workflow cannot name the path {config!a}", "rename it")
    header = f"# Written by `matrixkit ci github` from {config}. Edit that, and write this again.\n"
    wanted = {}
    for workflow in project.config.ci:
        _selected(project, workflow)
        install = install_commands(project, workflow, top)
        writer = WorkflowWriter(project, workflow, install)
        wanted[top / _FOLDER / f"{writer.slug}.yml"] = header + _as_yaml(writer.document())
    files = []
    for path in sorted({*wanted, *(top / _FOLDER).glob("matrixkit-*.yml")}):
        present = _read(path)
        if present is None or present.startswith(header):
            files.append(WorkflowFile(path, present, wanted.get(path)))
        elif path in wanted:
            raise UsageError(
                f"{path} was not written from {config}, so it is left as it is",
                "remove or rename that file, or rename the entry under ci",
            )
    return files


def warnings(project: Project) -> Iterator[str]:
    for workflow in project.config.ci:
        for warning in install_warnings(workflow):
            yield f"{workflow.name}: {warning}"
        if workflow.blame and not (workflow.by_hand and workflow.history_source(project.config.ci)):
            yield (
                f"{workflow.name}: blame does nothing here, as it needs an earlier run's results"
                " and passes over pull requests; add schedule or push"
            )
        logs_in = workflow.prepare or workflow.report_runner != HOSTED
        if project.config.registry and workflow.by_hand and not logs_in:
            yield f"{workflow.name}: to push to the registry, add 'docker login' under prepare"
        if workflow.runner != HOSTED:
            continue
        for cell in _selected(project, workflow):
            needs_hardware = cell.settings.has_accelerator
            if needs_hardware and not cell.never_starts and cell.runner == NO_RUNNER:
                yield (
                    f"{workflow.name}: {cell.id} needs a {cell.settings.accelerator}, which"
                    f" {HOSTED[0]} lacks; set its runner, or the workflow's runner or runtime"
                )
                break


def earlier_workflow_warnings(project: Project) -> Iterator[str]:
    """Name the workflow files that install the unrelated `matrixkit` from the index."""
    top = repository_top(project.root) or project.root
    for path in sorted((top / _FOLDER).glob("matrixkit-*.yml")):
        if _OLD_INSTALL.search(_read(path) or ""):
            yield (
                f"{os.path.relpath(path)} installs matrixkit by name, which on the Python package"
                " index is an unrelated project; write it again, and if it has run, replace the"
                " secrets that its jobs held"
            )


def _selected(project: Project, workflow: Workflow) -> tuple[Cell, ...]:
    """Select the workflow's cells, so that a bad selection is refused before it is written."""
    criteria = Criteria(patterns=workflow.select, tags=workflow.tag, runtime=workflow.runtime)
    try:
        return select(project, criteria).cells
    except UsageError as error:
        raise workflow.node.error(f"{workflow.name}: {error.problem}", error.fix) from None


def _read(path: Path) -> str | None:
    try:
        return path.read_text("utf-8", errors="replace") if os.path.lexists(path) else None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _as_yaml(document: YamlMap) -> str:
    text = as_yaml(document, allow_unicode=True)
    for action, release in RELEASES.items():
        text = text.replace(f"uses: {action}\n", f"uses: {action} # {release}\n")
    text = text.replace("\n      actions: read\n", "\n      actions: read # For the history.\n")
    text = re.sub(r"(?m)^      packages: (?:read|write)$", r"\g<0> # For the snapshots.", text)
    # YAML 1.1 takes `on` for a boolean, and GitHub does not.
    return text.replace("\n'on':\n", "\non:\n", 1)
