"""All that differs between two runs of a cell."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.state import State, comparable
from matrixkit.model.provenance import Packages
from matrixkit.source.revision import without_login

Kind = Literal["commit", "package", "image", "model", "setting", "host"]
_Values = Mapping[str, str | None]


@dataclass(frozen=True)
class Change:
    kind: Kind
    name: str
    # None where it was absent.
    before: str | None
    after: str | None


def changes(good: RecordedCell, bad: RecordedCell) -> list[Change]:
    kinds: list[Kind] = ["commit", "image", "package", "model", "setting"]
    # A cell that never started lists no packages, which does not mean that it had none.
    if good.packages is None or bad.packages is None:
        kinds.remove("package")
    before, after = State.of(good), State.of(bad)
    found = [change for kind in kinds for change in of_kind(kind, before, after)]
    return found + _differing_in_both("host", good.host, bad.host)


def of_kind(kind: Kind, before: State, after: State) -> list[Change]:
    if kind == "commit" and before.code != after.code:
        repo = after.settings["repo"]
        name = without_login(repo) if repo else "source"
        return [Change(kind, name, before.code.label, after.code.label)]
    if kind == "image" and not before.image.is_same(after.image):
        return [Change(kind, after.image.name, before.image.label, after.image.label)]
    if kind == "package":
        return of_packages(before.packages, after.packages)
    if kind == "model":
        return _differing_in_both(kind, before.models, after.models)
    if kind == "setting":
        return _differing(kind, _settings_as_text(before), _settings_as_text(after))
    return []


def of_packages(before: Packages, after: Packages) -> list[Change]:
    old = {name: package.label for name, package in before.items()}
    new = {name: package.label for name, package in after.items()}
    return _differing("package", old, new)


def _differing_in_both(kind: Kind, before: _Values, after: _Values) -> list[Change]:
    both = before.keys() & after.keys()
    return [change for change in _differing(kind, before, after) if change.name in both]


def _differing(kind: Kind, before: _Values, after: _Values) -> list[Change]:
    names = [name for name in sorted({*before, *after}) if before.get(name) != after.get(name)]
    return [Change(kind, name, before.get(name), after.get(name)) for name in names]


def _settings_as_text(state: State) -> _Values:
    return {name: _as_text(comparable(name, value)) for name, value in state.settings.items()}


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
