"""Where each of a cell's settings was written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from matrixkit.config import values
from matrixkit.config.document import Table
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.layer import PLACES, SCRIPTS, Entry, Layer
from matrixkit.config.templates import cell_values
from matrixkit.model.cell import Cell
from matrixkit.model.declaration import Merge
from matrixkit.model.settings import SETTINGS, Settings
from matrixkit.plan.project import Project

DEFAULT = "default"
_Written = Sequence[tuple[str, Entry]]


@dataclass(frozen=True)
class Part:
    """A setting's value, or one item or key of a setting that several layers can add to."""

    value: Any
    layer: str
    # `file:line`, or an option. None for a default.
    where: str | None = None
    key: str | None = None


def value_of(settings: Settings, name: str) -> Any:
    if name == "build" and settings.build_options and (build := settings.image_build):
        return {key: value for key, value in asdict(build).items() if value}
    return not settings.in_container if name == "host" else getattr(settings, name)


def origins(project: Project, cell: Cell, last_layers: Sequence[Layer]) -> dict[str, list[Part]]:
    layers = [*project.planner.named_layers(cell), *(("command line", x) for x in last_layers)]
    found = {}
    for name in SETTING_KINDS:
        merge = SETTINGS[name].merge
        written = _written(name, layers)
        value = value_of(cell.settings, name)
        cleared = [n for n, (_, entry) in enumerate(written) if entry.clears]
        in_force = written[cleared[-1] + 1 :] if cleared else written
        if merge in (Merge.APPEND, Merge.UNION) and value:
            found[name] = list(_items(in_force, cell, value, repeats=merge is Merge.APPEND))
        elif merge is Merge.KEYS and value:
            whole = Part(value, in_force[-1][0], in_force[-1][1].node.where)
            found[name] = list(_keys(in_force, cell, value)) or [whole]
        elif name == "build" and isinstance(value, dict):
            title, entry = written[-1]
            found[name] = [Part(each, title, entry.node.where, key) for key, each in value.items()]
        elif name == "steps" and value:
            title, entry = written[-1]
            steps = zip(value, values.items(entry.node), strict=True)
            found[name] = [Part(step, title, node.where, step.name) for step, node in steps]
        elif not in_force and (discovery := _discovery(project, cell, name)):
            found[name] = [Part(value, "discover", discovery)]
        elif written and not _is_replaced_place(name, value, written[-1][1]):
            found[name] = [Part(value, written[-1][0], written[-1][1].node.where)]
        else:
            found[name] = [Part(value, DEFAULT)]
    return found


def _value(entry: Entry, cell: Cell) -> Any:
    return entry.value(cell_values(cell.matrix, cell.path))


def _written(name: str, layers: Sequence[tuple[str, Layer]]) -> _Written:
    """List the layers' entries for a setting. `run` and `steps` each wipe out the other's."""
    written: list[tuple[str, Entry]] = []
    for title, layer in layers:
        if name in SCRIPTS and any(each in layer and not layer[each].clears for each in SCRIPTS):
            written = []
        if name in layer:
            written.append((title, layer[name]))
    return written


def _items(written: _Written, cell: Cell, final: Sequence[Any], *, repeats: bool) -> Iterator[Part]:
    given = [
        Part(item, title, node.where)
        for title, entry in written
        for item, node in zip(_value(entry, cell), values.items(entry.node), strict=True)
    ]
    if repeats:
        yield from (Part(item, p.layer, p.where) for item, p in zip(final, given, strict=True))
    else:
        yield from (next(part for part in given if part.value == item) for item in final)


def _keys(written: _Written, cell: Cell, final: Any) -> Iterator[Part]:
    whole = final if isinstance(final, dict) else asdict(final)
    for key, value in whole.items():
        for title, entry in reversed(written):
            if key in _value(entry, cell):
                table = entry.node
                node = table.keys.get(key, table) if isinstance(table, Table) else table
                yield Part(value, title, node.where, key)
                break


def _discovery(project: Project, cell: Cell, name: str) -> str | None:
    suite = next(each for each in project.config.suites if each.name == cell.suite)
    supplies = name == "workdir" or (name == "run" and cell.settings.run)
    return suite.discovery.node.where if suite.discovery and supplies else None


def _is_replaced_place(name: str, value: Any, entry: Entry) -> bool:
    """Whether a later layer's image, build or host has taken the place of this one."""
    return name in PLACES and not value and not entry.clears
