"""A cell's scripts, and where in the config each is written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from matrixkit.check.findings import Place, ScriptRef, SettingRef
from matrixkit.config import values
from matrixkit.config.document import Items, Node, Table
from matrixkit.config.layer import Layer
from matrixkit.model.settings import Settings
from matrixkit.model.shell import step_arguments
from matrixkit.model.syntax import Site


@dataclass(frozen=True)
class CellScript:
    ref: ScriptRef
    commands: tuple[str, ...]
    args: tuple[str, ...] = ()
    workdir: str = "."

    def place(self, where: Place) -> Place:
        """Turn a site in this script's own text into a place in the config."""
        if not isinstance(where, Site) or where.source.path:
            return where
        lines = [line.strip() for line in where.source.text.split("\n")[: where.line]]
        text = lines[-1].removesuffix(' "$@"')
        if self.ref.setting == "setup":
            # Several layers add to it, so only its text can find it.
            return SettingRef("setup", text)
        return replace(self.ref, line=text, repeats=lines[:-1].count(lines[-1]))


def preparing_scripts(settings: Settings) -> list[CellScript]:
    """List the set-up steps and `preflight`, which are shell scripts even under `shell: python`."""
    found = [CellScript(ScriptRef("setup"), step.run) for step in settings.setup]
    if settings.preflight:
        found.append(CellScript(ScriptRef("preflight"), settings.preflight, (), settings.workdir))
    return found


def main_scripts(settings: Settings) -> list[CellScript]:
    if settings.run:
        return [CellScript(ScriptRef("run"), settings.run, settings.args, settings.workdir)]
    given = step_arguments(settings.steps, settings.shell, settings.args)
    return [
        CellScript(ScriptRef("steps", (index, "run")), step.run, given[index], settings.workdir)
        for index, step in enumerate(settings.steps)
    ]


def side_scripts(settings: Settings) -> list[CellScript]:
    """List each service's `run` and `ready`, and `teardown`."""
    found = {}
    for name, service in settings.services.items():
        found[ScriptRef("services", (name, "run"))] = service.run
        found[ScriptRef("services", (name, "ready"))] = service.ready
    found[ScriptRef("teardown")] = settings.teardown
    return [CellScript(ref, each, (), settings.workdir) for ref, each in found.items() if each]


def find_line(ref: ScriptRef, layers: Sequence[Layer]) -> tuple[Node, int] | None:
    """Find the command that holds the line, and the line's index in it. The last layer is first."""
    written = (layer[ref.setting].template for layer in layers if ref.setting in layer)
    scripts = (_inside(node, ref.path) for node in written)
    script = next(filter(None, scripts), None)
    if script is None:
        return None
    lines = [
        (command, index, line.strip())
        for command in values.items(script)
        for index, line in enumerate(values.text(command).split("\n"))
    ]
    same = [each for each in lines if each[2] == ref.line][ref.repeats :]
    # Where `args` are appended, the line has lost its comment.
    similar = [each for each in lines if ref.line and each[2].startswith(ref.line)]
    for command, index, _ in (*same, *similar):
        return command, index
    return script, 0


def _inside(node: Node, path: Sequence[int | str]) -> Node | None:
    for part in path:
        if isinstance(node, Items) and isinstance(part, int):
            node = node.items[part]
        elif isinstance(node, Table) and isinstance(part, str) and part in node.entries:
            node = node.entries[part]
        else:
            return None
    return node
