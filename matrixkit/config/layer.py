"""The settings that one place in the config, or `--set`, gives."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Items, Node, Scalar, Table, is_empty, is_null
from matrixkit.config.kinds import SETTING_KINDS, WrittenStep, keys_of
from matrixkit.config.parser import parse
from matrixkit.config.templates import (
    Variable,
    axes_named,
    has_expression,
    substitute,
    variables_named,
)
from matrixkit.model.declaration import Merge
from matrixkit.model.errors import UsageError, suggest
from matrixkit.model.settings import SETTINGS, Build, Step

PLACES = ("image", "build", "host")
SCRIPTS = ("run", "steps")
_GLOBS = ("inputs", "junit", "only_if_changed")
# Inside a mapping, these may start with a bracket, so `--set` does not take them for YAML.
_TEXT_KEYS = (".pattern", ".reason", ".run", ".ready")
# Keys whose nearest spelling would be the wrong advice.
_MISTAKEN = {
    **dict.fromkeys(("matrix", "discover"), "it belongs directly under a suite"),
    **dict.fromkeys(("command", "commands", "cmd"), "did you mean 'run'?"),
    **dict.fromkeys(("gpus", "tpus"), "write accelerator: gpu (or tpu) and devices: N"),
    "exclude": "it belongs under matrix or discover",
    "include": "for more cells, write a list of matrices; for more settings, write overrides",
    "script": "write run, or put script under discover",
    **dict.fromkeys(("after_script", "cleanup", "finally", "post"), "did you mean 'teardown'?"),
    **dict.fromkeys(("keep_going", "continue-on-error"), "write keep_going in a step under steps"),
    "timeout-minutes": "write timeout, as in timeout: 10m",
    "ready": "it belongs in a service under services",
    "container": "did you mean 'image'?",
    **dict.fromkeys(("environment", "variables"), "did you mean 'env'?"),
    **dict.fromkeys(("cwd", "dir", "working-directory"), "did you mean 'workdir'?"),
    **dict.fromkeys(("install", "before_script"), "did you mean 'setup'?"),
    **dict.fromkeys(("retry", "attempts"), "did you mean 'retries'?"),
    "volumes": "did you mean 'mounts'?",
}


class Entry:
    """One setting as written. It is checked at once, unless it holds an expression."""

    def __init__(self, name: str, node: Node) -> None:
        self.name = name
        self.node = node
        self._kind = SETTING_KINDS[name]
        self.merge = SETTINGS[name].merge
        self.clears = is_empty(node) or (self.merge is Merge.KEYS and is_null(node))
        # What `value` reads, with any short forms of steps and services written out.
        self.template = node
        if self._kind.prepare and not self.clears:
            self.template = self._kind.prepare(node)
        self._steps: tuple[WrittenStep, ...] = ()
        data: tuple[Node, ...] = () if self._kind.is_script else (self.template,)
        if name == "setup" and not self.clears:
            self._steps = self._kind.read(node)
            data = tuple(value for step in self._steps for value in step.data.values())
        self.axes: tuple[str, ...] = ()
        self.variables: tuple[Variable, ...] = ()
        if data and has_expression(whole := Items(node.where, data)):
            self.axes = axes_named(whole)
            self.variables = variables_named(whole)
        self.is_constant = not (self.axes or self.variables)
        self._values: dict[tuple[str | None, ...], Any] = {}
        if self.is_constant and not self.clears:
            self.value({})

    @property
    def has_value_without_cell(self) -> bool:
        """Whether it names no axis, and no variable that is absent here."""
        lacks_variable = any(each.is_absent for each in self.variables)
        return not (lacks_variable or self.axes or self.clears)

    def value(self, matrix: Mapping[str, str]) -> Any:
        """`matrix` is as `templates.cell_values` gives it."""
        chosen = tuple(map(matrix.get, self.axes))
        if chosen not in self._values:
            self._values[chosen] = self._read(matrix)
        return self._values[chosen]

    def _read(self, matrix: Mapping[str, str]) -> Any:
        if self.name == "setup":
            return tuple(_read_step(step, matrix) for step in self._steps)
        if self.is_constant:
            return self._kind.read(self.template)
        return self._kind.read(substitute(self.template, matrix, is_glob=self.name in _GLOBS))


Layer = dict[str, Entry]


def entries_in(layers: Iterable[Layer]) -> list[Entry]:
    return [entry for layer in layers for entry in layer.values()]


def variables_in(layers: Iterable[Layer]) -> list[Variable]:
    return [variable for entry in entries_in(layers) for variable in entry.variables]


def _read_step(step: WrittenStep, matrix: Mapping[str, str]) -> Step:
    keys = keys_of(Step)
    data = {
        name: keys[name].read(substitute(node, matrix, is_glob=name in _GLOBS))
        for name, node in step.data.items()
    }
    return Step(run=step.run, **data)


def read_layer(node: Node, *, beside: Collection[str] = ()) -> Layer:
    """Read the settings in a mapping. Keys named in `beside` are the caller's to read."""
    example = "{timeout: 10m, args: [--fast]}"
    for name, key in values.table(node, example).keys.items():
        if name in _MISTAKEN and name not in beside:
            raise key.error(f"unknown key {name!r}", _MISTAKEN[name])
    found = values.fields(node, (*SETTING_KINDS, *beside), example)
    layer = {name: Entry(name, value) for name, value in found.items() if name in SETTING_KINDS}
    places = [name for name in PLACES if name in layer and _names_a_place(layer[name])]
    if len(places) > 1:
        raise layer[places[1]].node.error(
            f"{places[0]!r} and {places[1]!r} both say where the cell runs",
            "keep one; a list under runtime gives an order of preference",
        )
    if all(name in layer and not layer[name].clears for name in SCRIPTS):
        raise layer["steps"].node.error(
            "'run' and 'steps' both say what the cell runs", "keep one; run can become a step"
        )
    return layer


def _names_a_place(entry: Entry) -> bool:
    switched_off = isinstance(entry.node, Scalar) and entry.node.text.lower() in values.FALSE
    return not entry.clears and not (entry.name == "host" and switched_off)


def read_assignment(assignment: str) -> Layer:
    """Read `--set KEY=VALUE`, where KEY may reach into a mapping: `env.SEED=1`."""
    where = f"--set {assignment}"
    key, equals, written = assignment.partition("=")
    if not equals:
        raise UsageError(f"{where}: there is no value", "write --set KEY=VALUE")
    if re.search("[\ud800-\udfff]", assignment):
        raise UsageError(f"--set {assignment!a} is not valid text", "write it in UTF-8")
    name, dot, inner = key.partition(".")
    kind = SETTING_KINDS.get(name)
    if name.startswith("x-"):
        raise UsageError(f"{where}: unknown key {name!r}", suggest(name, SETTING_KINDS))
    if dot and name == "build":
        fix = f"write all of it, as in --set 'build={Build.EXAMPLE}'"
        raise UsageError(f"{where}: a later build replaces the whole mapping", fix)
    if dot and kind and SETTINGS[name].merge is not Merge.KEYS:
        raise UsageError(f"{where}: {name} is not a mapping", f"write --set {name}=VALUE")
    is_text_key = key.startswith("env.") or key.endswith(_TEXT_KEYS)
    is_text = is_text_key or (kind is not None and kind.is_free_text)
    node: Node = Scalar(where, written)
    if written.startswith(("[", "{")) and not is_text:
        node = parse(written, where, with_lines=False)
    for part in reversed(_inner_keys(name, inner)) if dot else ():
        node = Table(where, {part: node}, {part: Scalar(where, part)})
    return read_layer(Table(where, {name: node}, {name: Scalar(where, name)}))


def _inner_keys(setting: str, dotted: str) -> list[str]:
    """Split at dots, but not inside a metric's name, a cache's name or a Docker label."""
    if setting in ("metrics", "services"):
        return dotted.rsplit(".", 1)
    return dotted.split(".", 1) if setting == "docker" else [dotted]
