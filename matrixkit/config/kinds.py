"""The kinds of value that declarations name. Each has one reader and one form in the schema."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from types import UnionType
from typing import Any, NamedTuple, TypeVar, Union, get_args, get_origin

from msgspec import structs

from matrixkit.config import forms, manifest, readers, scripts, values, versions
from matrixkit.config.document import Items, Node, Scalar, Table, is_blank, is_empty
from matrixkit.config.forms import Schema, either, ref
from matrixkit.model.declaration import Pattern, declared_fields
from matrixkit.model.errors import SettingError
from matrixkit.model.settings import (
    SETTINGS,
    Block,
    Build,
    Metric,
    Model,
    ScriptStep,
    Service,
    Settings,
    Ssh,
    Step,
)

B = TypeVar("B", bound=Block)


class Kind(NamedTuple):
    read: values.Reader[Any]
    schema: Schema = ref("text")
    # It reads a whole list, where other kinds read one item of a tuple.
    reads_list: bool = False
    # `${{ matrix.NAME }}` is never pasted into it.
    is_script: bool = False
    # It may start with a bracket, so `--set` does not take it for YAML.
    is_free_text: bool = False
    # For a mapping of which each layer may give some keys: makes the value once all are merged.
    complete: Callable[[dict[str, Any], Node], Any] | None = None
    # For data that holds scripts: rewrites the node, before any axis is replaced in it.
    prepare: Callable[[Node], Node] | None = None


class WrittenStep(NamedTuple):
    """A set-up step whose other keys may still name matrix axes."""

    run: tuple[str, ...]
    data: dict[str, Node]


def _kind_of(field_type: Any, declared: Kind | Pattern | str) -> Kind:
    if get_origin(field_type) in (Union, UnionType):
        field_type = get_args(field_type)[0]
    is_tuple = get_origin(field_type) is tuple
    item_type = get_args(field_type)[0] if is_tuple else field_type
    if isinstance(declared, Kind):
        kind = declared
    elif isinstance(declared, Pattern):
        kind = Kind(values.matching(declared.regex, declared.what, declared.fix))
    elif declared in _GENERIC_KINDS:
        kind = _GENERIC_KINDS[declared](item_type)
    else:
        kind = KINDS[declared]
    if is_tuple and not kind.reads_list:
        return kind._replace(read=values.list_of(kind.read), schema=forms.list_of(kind.schema))
    return kind


@cache
def keys_of(block: type) -> dict[str, Kind]:
    """Return the kind of each key that the class declares."""
    return {name: _kind_of(*field) for name, field in declared_fields(block).items()}


@cache
def _required_keys(block: type[Block]) -> list[str]:
    return [field.name for field in structs.fields(block) if field.required]


def read_record(block: type[B], node: Node) -> B:
    """Read a mapping that is written whole, in one place."""
    keys = keys_of(block)
    found = values.fields(node, keys, block.EXAMPLE)
    for name in _required_keys(block):
        values.required(found, name, node, block.EXAMPLE)
    given = {name: keys[name].read(value) for name, value in found.items()}
    return _checked(block(**given), node, found)


def _checked(block: B, origin: Node, nodes: dict[str, Node]) -> B:
    """Check that the keys fit together. An error points at its key's node, or else at `origin`."""
    try:
        block.check()
    except SettingError as error:
        raise nodes.get(error.key, origin).error(error.problem, error.fix) from None
    return block


def _read_part(block: type[Block], node: Node) -> dict[str, Any]:
    """Read one layer's keys of a mapping. An empty one is None, which removes an earlier value."""
    is_true = isinstance(node, Scalar) and node.text.lower() in values.TRUE
    if is_true and not _required_keys(block):
        return {}
    keys = keys_of(block)
    found = values.fields(node, keys, block.EXAMPLE)
    return {name: None if is_empty(part) else keys[name].read(part) for name, part in found.items()}


def _complete(block: type[B], given: dict[str, Any], origin: Node) -> B | None:
    missing = [name for name in _required_keys(block) if name not in given]
    if missing and not given:
        return None
    if missing:
        raise origin.error(f"{missing[0]!r} is missing", f"write it like {block.EXAMPLE}")
    return _checked(block(**given), origin, {})


def record_schema(block: type[Block], *, is_partial: bool = False) -> Schema:
    """Describe a mapping. With `is_partial`, another layer may give its required keys."""
    required = _required_keys(block)
    properties = {
        name: kind.schema if name in required else forms.optional(kind.schema)
        for name, kind in keys_of(block).items()
    }
    return forms.fields(properties, () if is_partial else required)


def _choice_kind(literal: Any) -> Kind:
    choices = get_args(literal)
    return Kind(values.one_of(*choices), forms.templated({"enum": sorted(choices)}))


def _record_kind(block: type[Block]) -> Kind:
    return Kind(partial(read_record, block), record_schema(block))


def _block_kind(block: type[Block]) -> Kind:
    schema = record_schema(block, is_partial=True)
    if not _required_keys(block):
        schema = either({"enum": [True, "yes", "on"]}, schema)
    return Kind(partial(_read_part, block), schema, complete=partial(_complete, block))


# These depend on the field's type.
_GENERIC_KINDS: dict[str, Callable[[Any], Kind]] = {
    # One word of a Literal.
    "choice": _choice_kind,
    # A Block that is written whole.
    "record": _record_kind,
    # A Block whose keys merge across layers. If none is required, `true` will do.
    "block": _block_kind,
}

_COUNT = forms.templated(forms.integer(0))
KINDS: dict[str, Kind] = {
    "text": Kind(values.text),
    # Printable text that is not empty.
    "label": Kind(values.label),
    # Letters, digits, `_`, `.` and `-`.
    "word": Kind(values.word),
    "variable": Kind(values.variable_name, ref("variable")),
    "path": Kind(values.project_path),
    "project_glob": Kind(values.project_glob),
    "boolean": Kind(values.boolean, ref("boolean")),
    "count": Kind(values.integer(0), _COUNT),
    "positive_count": Kind(values.integer(1), forms.templated(forms.integer(1))),
    "number": Kind(values.number, {"type": ["number", "string", "null"]}),
    # Seconds, or None for `off`.
    "duration": Kind(values.time_limit, ref("duration")),
    "size": Kind(values.size, ref("size")),
    "date": Kind(values.date),
    "regex": Kind(values.regular_expression, is_free_text=True),
    "labels": Kind(values.list_of(values.label), forms.TEXTS, reads_list=True),
    "ignore_patterns": Kind(values.ignore_patterns, forms.TEXTS, reads_list=True),
    "script": Kind(
        readers.script, ref("script"), reads_list=True, is_script=True, is_free_text=True
    ),
    "environment": Kind(readers.environment, forms.mapping_of(ref("text"), ref("variable"))),
    "string_map": Kind(manifest.string_map, forms.mapping_of(ref("text"))),
    # A part of a Kubernetes object.
    "manifest": Kind(manifest.fragment, {"type": ["object", "null"]}),
    "devices": Kind(readers.device_count, ref("devices")),
    # The rest each serve one key.
    "accelerator": Kind(readers.accelerator, either({"enum": ["gpu", "tpu", "none"]}, ref("text"))),
    "build_arguments": Kind(readers.build_arguments, forms.mapping_of(ref("text"))),
    "caches": Kind(readers.caches, forms.mapping_of(ref("text"))),
    "capturing_regex": Kind(readers.capturing_regex),
    "docker": Kind(readers.docker, forms.fields({name: {} for name in readers.DOCKER_ARGUMENTS})),
    "dockerfile": Kind(readers.dockerfile),
    "golden_file": Kind(readers.golden_file),
    "mount": Kind(
        readers.mount, forms.templated(forms.matching(".+:/.*", "Write host:/container."))
    ),
    "python": Kind(versions.python),
    "requirement": Kind(versions.requirement),
    "reconnect_timeout": Kind(readers.reconnect_timeout, ref("duration")),
    "runner": Kind(readers.runner, forms.TEXTS),
    "sbatch_option": Kind(readers.sbatch_option),
    "skip_reason": Kind(
        readers.skip_reason, {**forms.TEXT, "not": {"enum": [False, 0]}}, is_free_text=True
    ),
    "tag": Kind(readers.tag),
    "tolerance": Kind(readers.tolerance, forms.templated(forms.TOLERANCE)),
    "tpu_type": Kind(readers.tpu_type),
    "tpu_wait": Kind(readers.tpu_wait, ref("duration")),
    "workspace": Kind(readers.workspace),
}


def _read_step(node: Node) -> WrittenStep:
    if not isinstance(node, Table):
        # A blank item is an empty command, not an empty list.
        return WrittenStep(
            readers.script(Items(node.where, (node,)) if is_blank(node) else node), {}
        )
    data = values.fields(node, keys_of(Step), Step.EXAMPLE)
    run = readers.script(values.required(data, "run", node, Step.EXAMPLE))
    if not run:
        raise node.error("this step runs nothing", f"write it like {Step.EXAMPLE}")
    del data["run"]
    return WrittenStep(run, data)


def _read_ssh(node: Node) -> dict[str, Any]:
    if isinstance(node, Table):
        return _read_part(Ssh, node)
    host = values.text(node).strip()
    if host.lower() in (*values.TRUE, *values.FALSE, *values.NOTHING):
        raise node.error(
            f"ssh takes a host, so 'ssh: {host}' would log in to one called {host}",
            "name the host, or leave the value empty to undo an earlier ssh",
        )
    return {"host": keys_of(Ssh)["host"].read(node)}


def _read_build(node: Node) -> Build:
    if not isinstance(node, Table):
        return Build(dir=values.project_path(node))
    # An axis may leave `target` empty for some cells.
    given = _read_part(Build, node)
    return Build(**{name: value for name, value in given.items() if value is not None})


def _read_model(node: Node) -> Model:
    if isinstance(node, Table):
        return read_record(Model, node)
    repo, at, revision = values.text(node).partition("@")
    written = {"repo": repo, "revision": revision} if at else {"repo": repo}
    keys = keys_of(Model)
    return Model(**{key: keys[key].read(Scalar(node.where, text)) for key, text in written.items()})


def _read_metrics(node: Node) -> dict[str, dict[str, Any] | None]:
    table = values.table(node, Metric.EXAMPLE)
    metrics: dict[str, dict[str, Any] | None] = {}
    for key, written in table.items():
        name = values.label(key)
        if is_empty(written):
            metrics[name] = None
        elif isinstance(written, Scalar):
            metrics[name] = {"pattern": readers.capturing_regex(written)}
        else:
            metrics[name] = _read_part(Metric, written)
    return metrics


def _complete_metrics(given: dict[str, dict[str, Any]], origin: Node) -> dict[str, Metric]:
    for name, keys in given.items():
        if not keys.get("pattern"):
            fix = f"write it like {Metric.EXAMPLE}"
            raise origin.error(f"the metric {name!r} has no pattern", fix)
        low, high = keys.get("min"), keys.get("max")
        if low is not None and high is not None and low > high:
            raise origin.error(f"the metric {name!r} has its min above its max", "swap them")
    return {name: Metric(**keys) for name, keys in given.items()}


# Blocks that also have a short form. Their keys are of the kinds above.
_STEP = forms.fields({name: kind.schema for name, kind in keys_of(Step).items()}, ["run"])
_METRIC = forms.optional(either(ref("text"), record_schema(Metric, is_partial=True)))
_STEP_KEYS = {name: kind.read for name, kind in keys_of(ScriptStep).items()}
_SCRIPT_STEP = forms.fields(
    {name: forms.optional(kind.schema) for name, kind in keys_of(ScriptStep).items()}, ["run"]
)
_SERVICE_KEYS = {name: kind.read for name, kind in keys_of(Service).items()}
_SERVICE = forms.optional(either(ref("script"), record_schema(Service, is_partial=True)))
KINDS |= {
    "steps": Kind(
        partial(scripts.read_steps, _STEP_KEYS),
        forms.list_of(either(ref("script"), _SCRIPT_STEP)),
        reads_list=True,
        prepare=partial(scripts.prepare_steps, _STEP_KEYS),
    ),
    "services": Kind(
        partial(scripts.read_services, _SERVICE_KEYS),
        forms.mapping_of(_SERVICE),
        complete=scripts.complete_services,
        prepare=partial(scripts.prepare_services, _SERVICE_KEYS),
    ),
    "step": Kind(_read_step, either(ref("script"), _STEP), is_script=True),
    "ssh": Kind(
        _read_ssh,
        either(ref("text"), record_schema(Ssh, is_partial=True)),
        complete=partial(_complete, Ssh),
    ),
    "build": Kind(_read_build, either(ref("text"), record_schema(Build))),
    "model": Kind(_read_model, either(ref("text"), record_schema(Model))),
    "metrics": Kind(_read_metrics, forms.mapping_of(_METRIC), complete=_complete_metrics),
}

# The settings that a config can give.
SETTING_KINDS = {
    name: _kind_of(declared_fields(Settings)[name][0], setting.kind)
    for name, setting in SETTINGS.items()
    if setting.kind is not None
}
