"""Applying layers, in order, to get one cell's settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from matrixkit.config.document import Node
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.layer import PLACES, Entry, Layer
from matrixkit.model.declaration import Merge
from matrixkit.model.settings import Step
from matrixkit.model.variables import is_passed, variables_used


class Resolved:
    """The values that the layers add up to, and where each was last written."""

    def __init__(
        self,
        layers: Sequence[Layer],
        matrix: Mapping[str, str],
        start: Mapping[str, Any] | None = None,
    ) -> None:
        self._start = start or {}
        self.values: dict[str, Any] = dict(self._start)
        self._origins: dict[str, Node] = {}
        # Where each of `values["setup"]` was written.
        self.step_origins: list[Node] = []
        # Read at the end: a value that is replaced may name an axis that this cell lacks.
        self._pending: dict[str, Entry] = {}
        for layer in layers:
            for entry in layer.values():
                if entry.name not in ("setup", "runtime"):
                    self._apply(entry, matrix)
            # Last, so that steps see the `env` that is written below them in their own layer.
            if "setup" in layer:
                self._add_steps(layer["setup"], matrix)
        recorded_steps = len(self.values.get("setup", ())) - len(self.step_origins)
        self.step_origins[:0] = [self.origin("setup") for _ in range(recorded_steps)]
        for name, entry in self._pending.items():
            self.values[name] = entry.value(matrix)
        if "setup" in self.values:
            self.values["setup"] = tuple(map(self._with_final_values, self.values["setup"]))

    def origin(self, name: str) -> Node:
        """Say where the setting was last written or, if a record gave it, the last `--set`."""
        return self._origins.get(name) or list(self._origins.values())[-1]

    def completed(self) -> dict[str, Any]:
        """Return the values, with the merged keys of each mapping made into its type."""
        values = dict(self.values)
        for name, given in self.values.items():
            kind = SETTING_KINDS.get(name)
            if kind and kind.complete:
                values[name] = kind.complete(given, self.origin(name))
        return values

    def _with_final_values(self, step: Step) -> Step:
        """Give the step the cell's value of each variable that its text uses.

        It gets no other variable of a later layer, so that cells go on sharing its snapshot.
        """
        env, pass_env = dict(step.env), list(step.pass_env)
        cell_env, cell_pass_env = self.values.get("env", {}), self.values.get("pass_env", ())
        for name in sorted(variables_used(step.run).difference(step.own_env)):
            # A step from a record stays as it ran, but for what these layers change.
            if self._start and _source_of(name, self._start) == _source_of(name, self.values):
                continue
            if name in cell_env:
                env[name] = cell_env[name]
                continue
            env.pop(name, None)
            if not is_passed(name, cell_pass_env):
                pass_env = [pattern for pattern in pass_env if pattern != name]
            elif not is_passed(name, pass_env):
                pass_env.append(name)
        return replace(step, env=env, pass_env=tuple(pass_env))

    def _apply(self, entry: Entry, matrix: Mapping[str, str]) -> None:
        name = entry.name
        self._origins[name] = entry.node
        if entry.clears:
            self.values.pop(name, None)
            self._pending.pop(name, None)
        elif entry.merge is Merge.APPEND:
            self.values[name] = self.values.get(name, ()) + entry.value(matrix)
        elif entry.merge is Merge.UNION:
            items = self.values.get(name, ()) + entry.value(matrix)
            self.values[name] = tuple(dict.fromkeys(items))
        elif entry.merge is Merge.KEYS:
            self.values[name] = _merged(self.values.get(name, {}), entry.value(matrix))
        else:
            if name in PLACES and (name != "host" or entry.value(matrix)):
                for place in PLACES:
                    self._pending.pop(place, None)
                    self.values.pop(place, None)
            self._pending[name] = entry

    def _add_steps(self, entry: Entry, matrix: Mapping[str, str]) -> None:
        self._origins["setup"] = entry.node
        if entry.clears:
            self.values.pop("setup", None)
            self.step_origins = []
            return
        steps: tuple[Step, ...] = entry.value(matrix)
        with_context = (
            replace(
                step,
                env=_merged(self.values.get("env", {}), step.env),
                own_env=tuple(step.env),
                pass_env=self.values.get("pass_env", ()),
                mounts=self.values.get("mounts", ()),
            )
            for step in steps
        )
        self.values["setup"] = (*self.values.get("setup", ()), *with_context)
        self.step_origins += [entry.node] * len(steps)


def _source_of(name: str, values: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Return a variable's value under `env`, and whether `pass_env` carries it."""
    return values.get("env", {}).get(name), is_passed(name, values.get("pass_env", ()))


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(earlier)
    for name, value in later.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict) and isinstance(result.get(name), dict) and value:
            result[name] = _merged(result[name], value)
        else:
            result[name] = value
    return result
