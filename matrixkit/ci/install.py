"""The commands with which a workflow installs matrixkit. They never ask an index for it by name."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import yaml

from matrixkit.ci.origin import Origin, installed_origin
from matrixkit.config.ci import HOSTED, Workflow
from matrixkit.model.distribution import DISTRIBUTION
from matrixkit.plan.project import Project

_URL_TO_FILL_IN = "git+https://HOST/OWNER/REPOSITORY@COMMIT"
_INSTALLER = re.compile(r"\b(pip[\d.]*|pipx|uv|uvx|poetry|pdm|pipenv)\b")
_REQUIREMENT = re.compile(
    r"(?P<name>(nox[-_.]+)?matrixkit)\s*(\[[^\]]*\])?\s*((?P<url>@\s*\w[\w+]*:.*)|[<>=!~;(@].*)?",
    re.IGNORECASE,
)
_OLD_EGG = re.compile(r"[#&]egg=matrixkit(?![\w.-])", re.IGNORECASE)
# After these, `matrixkit` is a folder or the like, and no requirement.
_OPTIONS_WITH_A_PATH = ("-e", "--editable", "-f", "--find-links", "-t", "--target", "--prefix")


def install_commands(project: Project, workflow: Workflow, top: Path) -> tuple[str, ...]:
    """Return the workflow's own `install`, or else a command for where this copy came from.

    `top` is the top of the repository.
    """
    if workflow.install:
        return workflow.install
    origin = installed_origin()
    extras = _extras(project, workflow)
    on_hosted_runner = HOSTED in (workflow.runner, workflow.report_runner)
    if origin.url and not (origin.is_private and on_hosted_runner):
        return (_pip_install(f"{DISTRIBUTION}{extras} @ {origin.url}"),)
    command = _pip_install(_suggested_requirement(origin, extras, project.root, top))
    line = yaml.safe_dump({"install": command}, width=1 << 20, allow_unicode=True).strip()
    raise workflow.node.error(
        f"{workflow.name} has no 'install', and a runner cannot fetch this copy of matrixkit:"
        f" it {origin.description}",
        f"say where runners get it, with a line like this under {workflow.name}:\n  {line}",
    )


def install_warnings(workflow: Workflow) -> Iterator[str]:
    """Say how the workflow's install would take the wrong package, or is likely to fail."""
    if not workflow.install and installed_origin().needs_login:
        yield (
            "jobs install matrixkit from an address that needs a login, and get none;"
            " unless the runners have one, set 'install' and name its token under 'secrets'"
        )
    script = "\n".join(workflow.install)
    matches = [_REQUIREMENT.fullmatch(word) for word in _installer_arguments(script)]
    named = {(m["name"].lower() == "matrixkit", bool(m["url"])) for m in matches if m}
    instead = f"install '{DISTRIBUTION} @ {_URL_TO_FILL_IN}', or a path such as ./tools/matrixkit"
    if (True, False) in named:
        yield (
            "'install' asks for matrixkit by name, which on the Python package index is an"
            f" unrelated project, in a step that holds the workflow's secrets; {instead}"
        )
    if (False, False) in named:
        yield (
            f"'install' asks for {DISTRIBUTION} by name, which is not published on the Python"
            f" package index; unless your own index is the only one asked, {instead}"
        )
    if (True, True) in named or _OLD_EGG.search(script):
        yield f"'install' gives a URL the name matrixkit, which pip refuses; call it {DISTRIBUTION}"


def installs_by_old_name(workflow_text: str) -> bool:
    """Tell whether a workflow file has the line that earlier versions wrote by default."""
    return bool(re.search(r"^ *pip install matrixkit==", workflow_text, re.MULTILINE))


def _pip_install(requirement: str) -> str:
    return shlex.join(["pip", "install", requirement])


def _extras(project: Project, workflow: Workflow) -> str:
    """Installers do not record extras, so take those that the cells need."""
    cells = project.altered(project.cells, (), workflow.runtime)
    variants = (variant for cell in cells for variant in cell.variants)
    return "[tpu]" if any(settings.tpu_vm for settings in variants) else ""


def _suggested_requirement(origin: Origin, extras: str, root: Path, top: Path) -> str:
    if origin.path and origin.path.is_relative_to(top):
        steps_up = [".."] * len(root.relative_to(top).parts)
        return "/".join([*(steps_up or ["."]), *origin.path.relative_to(top).parts]) + extras
    return f"{DISTRIBUTION}{extras} @ {_URL_TO_FILL_IN}"


def _installer_arguments(script: str) -> Iterator[str]:
    """Yield the words that follow pip or its like, in each command of the script."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|()")
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:
            # A quotation that goes on in the next line.
            words = line.split()
        in_installer = False
        for previous, word in zip(["", *words], words, strict=False):
            if not word.strip(";&|()"):
                in_installer = False
            elif in_installer and previous not in _OPTIONS_WITH_A_PATH:
                yield word
            elif _INSTALLER.fullmatch(word.rpartition("/")[2]):
                in_installer = True
