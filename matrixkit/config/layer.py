"""The settings that one place in the config, or `--set`, gives."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Items, Node, Scalar, Table, is_empty, parse
from matrixkit.config.settings import SETTINGS, STEP_DATA, UNSUPPORTED, Combine, WrittenStep
from matrixkit.config.templates import axes_named, substitute
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Step

PLACES = ("image", "build", "host")


class Entry:
    """One setting as written. It is checked at once, unless it depends on the matrix."""

    def __init__(self, name: str, node: Node) -> None:
        self.name = name
        self.node = node
        self.clears = is_empty(node)
        self._setting = SETTINGS[name]
        self._steps: tuple[WrittenStep, ...] = ()
        self._axes: tuple[str, ...] = ()
        if name == "setup" and not self.clears:
            self._steps = self._setting.read(node)
            data = tuple(value for step in self._steps for value in step.data.values())
            self._axes = axes_named(Items(node.where, data))
        elif not self._setting.is_script:
            self._axes = axes_named(node)
        self._values: dict[tuple[str | None, ...], Any] = {}
        if not self._axes and not self.clears:
            self.value({})

    def value(self, matrix: Mapping[str, str]) -> Any:
        chosen = tuple(matrix.get(axis) for axis in self._axes)
        if chosen not in self._values:
            self._values[chosen] = self._read(matrix)
        return self._values[chosen]

    def _read(self, matrix: Mapping[str, str]) -> Any:
        if self.name == "setup":
            return tuple(_read_step(step, matrix) for step in self._steps)
        return self._setting.read(substitute(self.node, matrix) if self._axes else self.node)


Layer = dict[str, Entry]


def _read_step(step: WrittenStep, matrix: Mapping[str, str]) -> Step:
    data = {name: STEP_DATA[name](substitute(node, matrix)) for name, node in step.data.items()}
    return Step(run=step.run, **data)


def refuse_unsupported(found: Table, names: Collection[str]) -> None:
    for name, key in found.keys.items():
        if name in names:
            raise key.error(f"this version of matrixkit does not support {name!r}", "remove it")


def read_layer(node: Node, *, beside: Collection[str] = ()) -> Layer:
    """The settings in a mapping. Keys named in `beside` are the caller's to read."""
    example = "{timeout: 10m, args: [--fast]}"
    refuse_unsupported(values.table(node, example), UNSUPPORTED)
    found = values.fields(node, (*SETTINGS, *beside), example)
    layer = {name: Entry(name, value) for name, value in found.items() if name in SETTINGS}
    places = [name for name in PLACES if name in layer and _names_a_place(layer[name])]
    if len(places) > 1:
        raise layer[places[1]].node.error(
            f"{places[0]!r} and {places[1]!r} both say where the cell runs",
            "keep one; a list under runtime gives an order of preference",
        )
    return layer


def _names_a_place(entry: Entry) -> bool:
    switched_off = isinstance(entry.node, Scalar) and entry.node.text.lower() in values.FALSE
    return not entry.clears and not (entry.name == "host" and switched_off)


def read_assignment(assignment: str) -> Layer:
    """`--set KEY=VALUE`, where KEY may reach into a mapping: `env.SEED=1`."""
    where = f"--set {assignment}"
    key, equals, written = assignment.partition("=")
    if not equals:
        raise UsageError(f"{where}: there is no value", "write --set KEY=VALUE")
    name, dot, inner = key.partition(".")
    setting = SETTINGS.get(name)
    if dot and setting and setting.combine is not Combine.MERGE:
        raise UsageError(f"{where}: {name} is not a mapping", f"write --set {name}=VALUE")
    is_text = name in ("run", "preflight", "skip") or (name == "env" and dot)
    node: Node = Scalar(where, written)
    # A regular expression may well start with a bracket.
    is_text = is_text or name in ("expect", "forbid") or key.endswith(".pattern")
    if written.startswith(("[", "{")) and not is_text:
        node = parse(written, where, with_lines=False)
    for part in reversed(inner.rsplit(".", name == "metrics")) if dot else ():
        node = Table(where, {part: node}, {part: Scalar(where, part)})
    return read_layer(Table(where, {name: node}, {name: Scalar(where, name)}))
