"""Finding and reading matrixkit.yaml."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec import Struct

from matrixkit.config import values
from matrixkit.config.ci import Workflow, read_workflows
from matrixkit.config.document import Node, Scalar, is_empty
from matrixkit.config.kinds import SETTING_KINDS, read_record
from matrixkit.config.layer import Layer, read_layer
from matrixkit.config.notify import Webhook, read_webhooks
from matrixkit.config.parser import parse, read_text
from matrixkit.config.suite import Suite, read_suites
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Keep, Pool

FILE_NAMES = ("matrixkit.yaml", "matrixkit.yml")
TOP_LEVEL = (
    *("defaults", "runtimes", "suites", "overrides", "accelerators", "max_parallel", "keep"),
    *("notify", "ci", "check"),
)
_SMALLEST = "suites: {unit: {run: python -m unittest}}"


class Override(Struct, frozen=True):
    pattern: Scalar
    layer: Layer


class Ignore(Struct, frozen=True):
    """Rules of `check` whose findings are accepted for some cells."""

    pattern: Scalar
    rules: tuple[Node, ...]


class Config(Struct, frozen=True):
    defaults: Layer
    runtimes: dict[str, Layer]
    suites: tuple[Suite, ...]
    overrides: tuple[Override, ...]
    accelerators: dict[str, Pool]
    max_parallel: int | None
    keep: Keep
    notify: tuple[Webhook, ...]
    ci: tuple[Workflow, ...]
    ignores: tuple[Ignore, ...]

    @property
    def layers(self) -> list[Layer]:
        matrices = [matrix for suite in self.suites for matrix in suite.matrices]
        axes = [axis for matrix in matrices for axis in matrix.axes.values()]
        return [
            self.defaults,
            *self.runtimes.values(),
            *(suite.layer for suite in self.suites),
            *(value.layer for axis in axes for value in axis),
            *(override.layer for override in self.overrides),
        ]


def find_config(start: Path) -> Path:
    """Find the config in `start` or the nearest folder above it."""
    for folder in (start, *start.parents):
        found = [folder / name for name in FILE_NAMES if os.path.lexists(folder / name)]
        if len(found) > 1:
            raise UsageError(f"{folder} holds both {' and '.join(FILE_NAMES)}", "remove one")
        if found:
            return found[0]
    raise UsageError(
        f"there is no {FILE_NAMES[0]} in {start} or above it",
        f"create one with 'matrixkit init'; the smallest is: {_SMALLEST}",
    )


def load_config(path: Path) -> Config:
    try:
        text = read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "check the path") from None
    return parse_config(text, path.name)


def parse_config(text: str, name: str = FILE_NAMES[0]) -> Config:
    root = values.table(parse(text, name), _SMALLEST)
    for key in root.keys.values():
        if key.text in SETTING_KINDS:
            raise key.error(f"{key.text!r} is not a top-level key", "move it under defaults")
    found = values.fields(root, TOP_LEVEL, _SMALLEST)
    found = {key: node for key, node in found.items() if not is_empty(node)}
    blank = Scalar(root.where, "")

    def named(key: str, example: str) -> list[tuple[Scalar, Node]]:
        return values.table(found.get(key, blank), example).items()

    limit = found.get("max_parallel")
    config = Config(
        defaults=read_layer(found.get("defaults", blank)),
        runtimes={
            values.label(key): _runtime(node)
            for key, node in named("runtimes", "{cpu: {image: python:3.12-slim}}")
        },
        suites=read_suites(named("suites", "{unit: {run: pytest}}")),
        overrides=tuple(
            Override(key, read_layer(node))
            for key, node in named("overrides", '{"suite/*": {timeout: 2h}}')
        ),
        accelerators={
            _pool_name(key): read_record(Pool, node)
            for key, node in named("accelerators", "{rpu: {ids: [0, 1], env: RPU_VISIBLE}}")
        },
        max_parallel=values.integer(1)(limit) if limit else None,
        keep=read_record(Keep, found.get("keep", blank)),
        notify=read_webhooks(found.get("notify", blank)),
        ci=read_workflows(found.get("ci", blank)),
        ignores=_ignores(found.get("check", blank)),
    )
    if not config.suites:
        raise root.error("there are no suites", f"add one, such as {_SMALLEST}")
    return config


def _runtime(node: Node) -> Layer:
    layer = read_layer(node)
    if "runtime" in layer:
        raise layer["runtime"].node.error(
            "a runtime cannot name another", "share settings with an anchor and <<"
        )
    return layer


def _pool_name(key: Scalar) -> str:
    if key.text == "none":
        raise key.error("'none' means no accelerator", "give this pool another name")
    return values.word(key)


def _ignores(node: Node) -> tuple[Ignore, ...]:
    example = '{ignore: {"examples/resnet": [only-installs]}}'
    found = values.fields(node, ("ignore",), example)
    entries = values.table(found["ignore"], example).items() if found else []
    return tuple(Ignore(pattern, values.items(rules)) for pattern, rules in entries)
