"""Finding and reading matrixkit.yaml."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from matrixkit.config import values
from matrixkit.config.ci import Workflow, read_workflows
from matrixkit.config.document import Node, Scalar, Table, is_empty
from matrixkit.config.include import Include, Included, read_includes
from matrixkit.config.kinds import SETTING_KINDS, read_record
from matrixkit.config.layer import Layer, read_layer
from matrixkit.config.notify import Webhook, read_webhooks
from matrixkit.config.parser import parse, read_text
from matrixkit.config.registry import read_registry
from matrixkit.config.suite import Suite, read_suites
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Keep, Pool

FILE_NAMES = ("matrixkit.yaml", "matrixkit.yml")
TOP_LEVEL = (
    *("defaults", "runtimes", "suites", "overrides", "accelerators", "max_parallel", "keep"),
    *("notify", "ci", "check", "include", "registry"),
)
_SMALLEST = "suites: {unit: {run: python -m unittest}}"


class Override(Struct, frozen=True):
    pattern: Scalar
    layer: Layer


class Ignore(Struct, frozen=True):
    """Rules of `check` whose findings are accepted for some cells."""

    pattern: Scalar
    rules: tuple[Node, ...]


class MainFile(Struct, frozen=True):
    """The config's own file, read only as far as to know what it includes."""

    root: Table
    # The top-level keys that are not empty.
    sections: dict[str, Node]
    includes: tuple[Include, ...]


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
    includes: tuple[Include, ...]
    # What those gave. It is empty where only the main file was read.
    included: tuple[Included, ...]
    registry: str | None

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
    """Read the main file alone. It has none of the suites that it includes."""
    return build_config(load_main_file(path))


def parse_config(text: str, name: str = FILE_NAMES[0]) -> Config:
    return build_config(_main_file(text, name))


def load_main_file(path: Path) -> MainFile:
    try:
        text = read_text(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", "check the path") from None
    return _main_file(text, path.name)


def _main_file(text: str, name: str) -> MainFile:
    root = values.table(parse(text, name), _SMALLEST)
    for key in root.keys.values():
        if key.text in SETTING_KINDS:
            raise key.error(f"{key.text!r} is not a top-level key", "move it under defaults")
    found = values.fields(root, TOP_LEVEL, _SMALLEST)
    found = {key: node for key, node in found.items() if not is_empty(node)}
    return MainFile(root, found, read_includes(found["include"]) if "include" in found else ())


def build_config(main: MainFile, included: Sequence[Included] = ()) -> Config:
    found = main.sections
    blank = Scalar(main.root.where, "")

    def named(key: str, example: str) -> list[tuple[Scalar, Node]]:
        tables = [each.sections[key] for each in included if key in each.sections]
        # Last, so that its overrides win.
        tables.append(values.table(found.get(key, blank), example))
        return _joined(tables, key)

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
        registry=read_registry(found.get("registry", blank)),
        max_parallel=values.integer(1)(limit) if limit else None,
        keep=read_record(Keep, found.get("keep", blank)),
        notify=read_webhooks(found.get("notify", blank)),
        ci=read_workflows(found.get("ci", blank)),
        ignores=_ignores(found.get("check", blank)),
        includes=main.includes,
        included=tuple(included),
    )
    is_whole = bool(included) or not main.includes
    if is_whole and not config.suites:
        problem = "there are no suites" + (", here or in what is included" if included else "")
        raise main.root.error(problem, f"add one, such as {_SMALLEST}")
    return config


def _joined(tables: Sequence[Table], section: str) -> list[tuple[Scalar, Node]]:
    """Join the entries as if they were in one file, where no key may be repeated either."""
    entries: dict[str, tuple[Scalar, Node]] = {}
    for table in tables:
        for key, node in table.items():
            if key.text in entries:
                first, _ = entries[key.text]
                raise key.error(
                    f"the {section.removesuffix('s')} {key.text!r} is defined twice "
                    f"(first at {first.where})",
                    "merge the two" if section == "overrides" else "rename or remove one",
                )
            entries[key.text] = key, node
    return list(entries.values())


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
