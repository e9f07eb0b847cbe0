"""The steps that follow a cell's own set-up. Each runs `installer.py` with a request."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from typing import Any

from msgspec import Struct

from matrixkit.model import requirements
from matrixkit.model.package_notes import NO_SYNC, PYTHONS, has_package_step
from matrixkit.model.settings import Settings, Step
from matrixkit.model.shell import Script
from matrixkit.prepare.packages.projects import UvProject
from matrixkit.prepare.packages.targets import Target, targets_of
from matrixkit.source.index import SourceTexts

# With any other variable of the cell, each value of an axis would need a snapshot of its own.
_FOR_INSTALLERS = re.compile(
    r"(?:PIP|UV|POETRY|CONDA|XDG|CMAKE|SETUPTOOLS_SCM)_\w+|PATH|HOME|VIRTUAL_ENV|PYTHONUSERBASE"
    r"|LD_LIBRARY_PATH|CC|CXX|\w*FLAGS|CUDA_HOME|TORCH_CUDA_ARCH_LIST|MAX_JOBS|(?i:\w+_proxy)"
)
_WHEELS = ("**/*.whl",)
_PROJECT_FILES = (
    *("**/pyproject.toml", "**/uv.lock", "**/uv.toml", "**/.python-version", "**/poetry.toml"),
)
# An image may have no Python but the one that uv gets.
_WITH_ANY_PYTHON = (
    'PATH=$PATH:$HOME/.local/bin; command -v python >/dev/null && exec python "$@"; '
    'command -v uv >/dev/null && exec uv run --no-project python "$@"; '
    "echo 'error: packages needs Python or uv, and the image has neither'; exit 1"
)


class PackageStep(Struct, frozen=True):
    # Its `run` is only a title.
    step: Step
    script: Script


def cell_targets(
    settings: Settings, variables: Mapping[str, str], source: SourceTexts
) -> list[Target]:
    """List the environments that the cell's scripts use. `variables` are those of its matrix."""
    scripts = (*settings.main_scripts, *(each.run for each in settings.services.values()))
    if settings.shell == "python":
        scripts = ()
    found = targets_of(scripts, settings.workdir, {**settings.env, **variables}, source)
    return [each for each in found if not each.installs_uv] or [Target("path")]


def package_steps(
    settings: Settings, variables: Mapping[str, str], passed: Iterable[str], source: SourceTexts
) -> list[PackageStep]:
    """`passed` are the names that `pass_env` carries."""
    if not has_package_step(settings):
        return []
    targets = cell_targets(settings, variables, source)
    projects = [UvProject(each.folder, source) for each in targets if each.kind == "uv"]
    of_setup = targets_of((step.run for step in settings.setup), ".", settings.env, source)
    ignores_constraints = any(each.kind in ("uv", "poetry") for each in (*targets, *of_setup))
    wanted = requirements.at_commits(settings.packages, settings.url_constraints)
    names = set(map(requirements.name_of, wanted))
    urls = [pin for pin in settings.url_constraints if requirements.name_of(pin) not in names]
    pins = [line for line in settings.constraints if "==" in line] if ignores_constraints else []
    if not (wanted or pins or urls):
        return []
    text = "\n".join(command for step in settings.setup for command in step.run)
    request: dict[str, Any] = {
        "targets": list(map(asdict, targets)),
        "rounds": requirements.rounds(wanted),
        "urls": [each for each in wanted if requirements.parse(each).url],
        "versions": _versions(wanted),
        "pins": pins,
        "pinned_urls": urls,
        "limits": _limits(projects, names) if pins else [],
        "prefers_uv": bool(projects or re.search(r"\buv +(?:pip|sync)\b", text)),
        "in_container": settings.in_container,
        "notes": {"pythons": PYTHONS, "no_sync": NO_SYNC},
        "stage": "all",
    }
    title = f"install {', '.join(wanted)}" if wanted else "restore the recorded packages"
    locks_again = any(each.reinstalls for each in targets)
    # A search tries many sources in any case, and must run each as the cell would.
    needs_source = bool(pins) or any(p.needs_source(locks_again=locks_again) for p in projects)
    if needs_source or any(step.inputs is None for step in settings.setup):
        return [_step(title, request, None, settings, passed)]
    reads_project = request["prefers_uv"] or ignores_constraints
    inputs = (*_WHEELS, *(_PROJECT_FILES if reads_project else ()))
    steps = [_step(title, {**request, "stage": "dependencies"}, inputs, settings, passed)]
    syncs = any(each.syncs for each in targets) and not locks_again
    if syncs and any(project.is_built for project in projects):
        last = {**request, "stage": "project"}
        steps.append(_step("install the project, as uv run would", last, None, settings, passed))
    return steps


def _versions(wanted: Iterable[str]) -> list[str]:
    """Write them as `uv lock --upgrade-package` takes them."""
    parsed = [each for each in map(requirements.parse, wanted) if each.specifier]
    return [f"{each.name}{each.specifier}" for each in parsed if not each.marker]


def _limits(projects: Iterable[UvProject], names: set[str]) -> list[str]:
    """What the source asks for holds against a recorded version, but not against `packages`."""
    limits = (limit for project in projects for limit in project.requirements())
    return [limit for limit in limits if requirements.name_of(limit) not in names]


def _step(
    title: str,
    request: Mapping[str, Any],
    inputs: tuple[str, ...] | None,
    settings: Settings,
    passed: Iterable[str],
) -> PackageStep:
    of_steps = (name for step in settings.setup for name in step.secrets)
    step = Step(
        run=(title,),
        inputs=inputs,
        env={name: text for name, text in settings.env.items() if _FOR_INSTALLERS.fullmatch(name)},
        pass_env=tuple(filter(_FOR_INSTALLERS.fullmatch, passed)),
        mounts=settings.mounts,
        secrets=tuple(
            sorted(set(filter(_FOR_INSTALLERS.fullmatch, (*of_steps, *settings.secrets))))
        ),
    )
    program = ("sh", "-c", _WITH_ANY_PYTHON, "sh") if settings.in_container else ("python",)
    text = f"{_installer()}\nmain({json.dumps(request)!a})\n"
    return PackageStep(step, Script((*program, "-I"), text))


@cache
def _installer() -> str:
    return files(__package__).joinpath("installer.py").read_text(encoding="utf-8")
