"""All that differs between two runs of a cell."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.state import State, comparable
from matrixkit.model.provenance import Packages
from matrixkit.source.revision import shown_url

Kind = Literal["commit", "package", "image", "model", "setting", "host"]


@dataclass(frozen=True)
class Change:
    kind: Kind
    name: str
    # None where it was absent.
    before: str | None
    after: str | None


def changes(good: RecordedCell, bad: RecordedCell) -> list[Change]:
    before, after = State.of(good), State.of(bad)
    found = [*of_code(before, after), *of_image(before, after)]
    # A cell that never started lists no packages, which does not mean that it had none.
    if good.packages is not None and bad.packages is not None:
        found += of_packages(before.packages, after.packages)
    found += [*of_models(before, after), *of_settings(before, after)]
    known = good.host.keys() & bad.host.keys()
    return [*found, *(c for c in _differing("host", good.host, bad.host) if c.name in known)]


def of_code(before: State, after: State) -> Iterator[Change]:
    if before.code != after.code:
        repo = after.settings["repo"]
        name = shown_url(repo) if repo else "source"
        yield Change("commit", name, before.code.label, after.code.label)


def of_image(before: State, after: State) -> Iterator[Change]:
    if not before.image.is_same(after.image):
        yield Change("image", after.image.name, before.image.label, after.image.label)


def of_packages(before: Packages, after: Packages) -> Iterator[Change]:
    old, new = ({name: each.label for name, each in end.items()} for end in (before, after))
    return _differing("package", old, new)


def of_models(before: State, after: State) -> Iterator[Change]:
    both = before.models.keys() & after.models.keys()
    return (each for each in _differing("model", before.models, after.models) if each.name in both)


def of_settings(before: State, after: State) -> Iterator[Change]:
    old, new = (
        {name: _as_text(comparable(name, value)) for name, value in state.settings.items()}
        for state in (before, after)
    )
    return _differing("setting", old, new)


def _differing(
    kind: Kind, before: Mapping[str, str | None], after: Mapping[str, str | None]
) -> Iterator[Change]:
    for name in sorted({*before, *after}):
        if before.get(name) != after.get(name):
            yield Change(kind, name, before.get(name), after.get(name))


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
