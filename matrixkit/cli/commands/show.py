"""`matrixkit show`."""

from __future__ import annotations

import json
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from rich.text import Text

from matrixkit.cli.config_warnings import print_warnings
from matrixkit.config.document import file_and_line
from matrixkit.model.cell import Cell
from matrixkit.model.errors import ExitCode, UsageError
from matrixkit.model.settings import Model, Mount, ScriptStep, Service, Step
from matrixkit.model.text import counted, duration
from matrixkit.plan import patterns
from matrixkit.plan.origins import DEFAULT, Part, origins, value_of
from matrixkit.plan.project import Project, load_project
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.report import data, terminal

Mask = Callable[[str], str]


def show(args: Namespace) -> int:
    project = load_project(args.config)
    print_warnings(project)
    layers = project.last_layers(args.assignments, args.runtime)
    cell = project.planner.cell(_one_cell(args.cell, project), layers)
    if cell.settings.refusal:
        raise cell.refusal_error(cell.settings)
    host_environment = HostEnvironment(project.cells.values(), [cell])
    mask = host_environment.hidden.mask_text
    parts = origins(project, cell, layers)
    command, notes = None, _notes(cell)
    if cell.settings.in_container and cell.settings.main_scripts:
        from matrixkit.show.docker_run import DockerRun

        equivalent = DockerRun(project, cell, host_environment)
        command, notes = equivalent.command, [*notes, *equivalent.notes]
    if args.json:
        about = {"id": cell.id, "path": cell.path, "matrix": cell.matrix}
        settings = {name: _as_data(cell, name, each) for name, each in parts.items()}
        whole = _masked({"format": 1, **about, "settings": settings, "notes": notes}, mask)
        print(data.as_json({**whole, "docker_run": command}))
    else:
        terminal.show(_as_lines(cell, parts, list(map(mask, notes)), command, mask))
    return ExitCode.GREEN


def _one_cell(pattern: str, project: Project) -> str:
    found = sorted(patterns.select([pattern], project.cells))
    if len(found) > 1:
        raise UsageError(
            f"{pattern!r} matches {counted(len(found), 'cell')}", f"name one, such as {found[0]}"
        )
    return found[0]


def _notes(cell: Cell) -> list[str]:
    notes = [f"It fails without starting: {cell.defect}."] if cell.defect else []
    if others := [str(each.runtime) for each in cell.fallbacks]:
        notes.append(f"A run may fall back on {', '.join(others)}; --runtime shows it there.")
    notes += [f"{caveat}." for caveat in cell.settings.caveats]
    if not cell.settings.in_container:
        notes.append("It runs in no container, so there is no docker run.")
    elif cell.settings.backend_options:
        notes.append("The cell runs on another machine, but this command runs it on this one.")
    return notes


def _as_data(cell: Cell, name: str, parts: list[Part]) -> dict[str, Any]:
    def origin(part: Part) -> dict[str, Any]:
        file, line = file_and_line(part.where or "") or (None, None)
        place = {"file": file, "line": line}
        return {"layer": part.layer, **place, "key": part.key, "value": part.value}

    found = {"value": value_of(cell.settings, name), "from": list(map(origin, parts))}
    return dict(msgspec.to_builtins(found))


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, dict):
        return {key: _masked(each, mask) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(each, mask) for each in value]
    return mask(value) if isinstance(value, str) else value


def _as_lines(
    cell: Cell, parts: dict[str, list[Part]], notes: list[str], command: str | None, mask: Mask
) -> Iterator[Text]:
    rows = []
    for name, of_setting in parts.items():
        for part in of_setting:
            if part.layer == DEFAULT and not _is_notable_default(cell, name, part.value):
                continue
            key = mask(f"{name}.{part.key}" if part.key else name)
            value = mask(_as_written(name, part.value, mask))
            origin = mask(_origin(part))
            rows.append((_visible(key), _visible(value).split("\n"), _visible(origin)))
    names = max(len(name) for name, _, _ in rows)
    values = min(44, max(len(lines[0]) for _, lines, _ in rows))
    yield Text(cell.id, "bold")
    for name, lines, origin in rows:
        yield Text.assemble(f"  {name:{names}}  {lines[0]:{values}}  ", (f"# {origin}", "dim"))
        yield from (Text(f"  {'':{names}}  {line}") for line in lines[1:])
    yield Text()
    if command:
        yield from map(Text, command.split("\n"))
        yield Text()
    yield from (Text(_visible(note), "dim") for note in notes)


def _origin(part: Part) -> str:
    where = part.where
    if where and where.startswith("--"):
        # An option's value is already in the row.
        where = where.partition("=")[0]
    return ", ".join(filter(None, (part.layer, where)))


def _is_notable_default(cell: Cell, name: str, default: Any) -> bool:
    return bool(default) and (name != "devices" or cell.settings.accelerator is not None)


def _as_written(name: str, value: Any, mask: Mask) -> str:
    """Format a value much as the config would have it."""
    if name.endswith("timeout"):
        return duration(value) if value else "off"
    if value is None or value in ((), {}):
        return "(none)"
    if name in ("shm_size", "memory"):
        power = next(n for n in (3, 2, 1, 0) if value % 1024**n == 0)
        return f"{value // 1024**power}{'bkmg'[power]}"
    if isinstance(value, Step):
        fields = {
            "inputs": value.inputs,
            "secrets": value.secrets or None,
            "devices": value.devices,
        }
        more = {key: each for key, each in fields.items() if each is not None}
        last_lines = [json.dumps(more, ensure_ascii=False)] if more else []
        return "\n".join([*value.run, *last_lines])
    if isinstance(value, ScriptStep | Service):
        return "\n".join([*value.run, *_other_keys(value)])
    if isinstance(value, Mount):
        return f"{value.source}:{value.target}{':ro' if value.read_only else ''}"
    if isinstance(value, Model) and not value.files:
        return value.pin
    if isinstance(value, str):
        is_unclear = name == "args" or value != value.strip() or not value
        return shlex.quote(mask(value)) if is_unclear else value
    if isinstance(value, tuple):
        return ("\n" if name in ("run", "preflight", "teardown") else ", ").join(value)
    return json.dumps(_masked(msgspec.to_builtins(value), mask), ensure_ascii=False)


def _other_keys(script: ScriptStep | Service) -> Iterator[str]:
    if isinstance(script, Service):
        yield from (f"(ready: {command})" for command in script.ready)
    if script.timeout or isinstance(script, Service):
        yield f"(timeout: {duration(script.timeout) if script.timeout else 'off'})"
    if isinstance(script, ScriptStep) and script.keep_going:
        yield "(keep_going: true)"


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
