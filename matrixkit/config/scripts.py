"""Reading `steps` and `services`, which hold scripts beside data that may name a matrix axis."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from msgspec.structs import asdict, replace

from matrixkit.config import readers, values
from matrixkit.config.document import Items, Node, Scalar, Table, is_blank, is_empty, is_null
from matrixkit.config.templates import Verbatim
from matrixkit.model.settings import SETTINGS, ScriptStep, Service

# The reader of each key.
Keys = Mapping[str, values.Reader[Any]]

_NAME_WIDTH = 40
# Lines that many scripts start with, so that they would tell no step from another.
_PREAMBLE = re.compile(r"|#.*|(?:set|cd|export|source|\.|import|from)\s[^;&|]*")
# With room for what is added to make a file's name of it.
_LONGEST_SERVICE_NAME = 100
# Merging takes None for "remove this key", so `timeout: off` passes through it as this.
_NO_LIMIT = math.inf
# What other tools take as a check of health, and no shell can run.
_ADDRESS = re.compile(r"(?:https?|tcp)://\S+|(?:[\w.]*:)?\d+|CMD(?:-SHELL)?")

_OTHER_WORDS_FOR_RUN = ("command", "commands", "cmd", "script")
_PER_SCRIPT_KEYS = {
    **{name: f"put {name} on the cell" for name in SETTINGS},
    **dict.fromkeys(_OTHER_WORDS_FOR_RUN, "write run"),
    **dict.fromkeys(
        ("env", "environment"), "put env on the cell, or write 'export NAME=value' in run"
    ),
    **dict.fromkeys(
        ("working-directory", "working_dir", "workdir"),
        "put workdir on the cell, or start run with 'cd FOLDER'",
    ),
    "shell": "put shell on the cell; all of its scripts use it",
}
# Keys that other tools have, GitHub Actions and Compose above all.
_MISTAKEN_IN_STEP = {
    **_PER_SCRIPT_KEYS,
    **dict.fromkeys(
        ("continue-on-error", "continue_on_error", "allow_failure"),
        "write keep_going: true, though the cell still fails; to ignore a failure, add '|| true'",
    ),
    "background": "put a server under services",
    **dict.fromkeys(("timeout-minutes", "timeout_minutes"), "write timeout, as in timeout: 10m"),
    **dict.fromkeys(
        ("uses", "with"), "a step is a script: write run, and install tools under setup"
    ),
    "if": "test the condition in run; what must always run belongs under teardown",
    "id": "write name",
    "args": 'put args on the cell, and write "$@" in run',
    "inputs": "only a step under setup has inputs",
}
_MISTAKEN_IN_SERVICE = {
    **_PER_SCRIPT_KEYS,
    **dict.fromkeys(
        ("image", "build"), "a service runs inside the cell: install it under setup, and write run"
    ),
    "entrypoint": "write run",
    **dict.fromkeys(
        ("healthcheck", "options"), "write ready, a script that passes once the service answers"
    ),
    **dict.fromkeys(
        ("ports", "expose"), "remove it; the cell's scripts reach the service at localhost"
    ),
    "restart": "remove it; a service that exits fails the cell, and retries runs the cell again",
    "volumes": "put mounts on the cell; a service shares the cell's files",
    "depends_on": "remove it, and write the services in the order in which they should start",
}


def prepare_steps(step_keys: Keys, node: Node) -> Node:
    """Make each step a mapping whose script is safe from `substitute`."""
    steps = []
    for item in values.items(node):
        _refuse_name_as_key(item, step_keys)
        step = _prepare(item, step_keys, _MISTAKEN_IN_STEP, ScriptStep.EXAMPLE)
        if is_empty(values.required(step.entries, "run", item, ScriptStep.EXAMPLE)):
            raise item.error("this step runs nothing", f"write it like {ScriptStep.EXAMPLE}")
        steps.append(step)
    return Items(node.where, tuple(steps))


def _refuse_name_as_key(step: Node, step_keys: Keys) -> None:
    """Refuse `lint: ruff check .`, in which no key is a step's, or near to one."""
    if not isinstance(step, Table) or not step.keys:
        return
    known = (*step_keys, *_OTHER_WORDS_FOR_RUN, "uses")
    if not any(" " in name or get_close_matches(name, known, cutoff=0.8) for name in step.keys):
        name, key = next(iter(step.keys.items()))
        raise key.error(f"unknown key {name!r}", f"write a list: [{{name: {name}, run: ...}}]")


def read_steps(step_keys: Keys, node: Node) -> tuple[ScriptStep, ...]:
    steps = []
    names: set[str] = set()
    for item in values.items(node):
        written = values.table(item, ScriptStep.EXAMPLE).entries
        given = {key: step_keys[key](part) for key, part in written.items() if not is_empty(part)}
        name = given.pop("name", "").strip()
        if name in names:
            raise written["name"].error(f"two steps have the name {name!r}", "rename one of them")
        if name:
            names.add(name)
        steps.append(ScriptStep(name=name, **given))
    for index, step in enumerate(steps):
        if not step.name:
            steps[index] = replace(step, name=_unique(_name_from(step.run), names))
            names.add(steps[index].name)
    return tuple(steps)


def _name_from(script: tuple[str, ...]) -> str:
    lines = [line.strip() for command in script for line in command.strip().split("\n")]
    telling = (line for line in lines if not _PREAMBLE.fullmatch(line))
    first_line = next(telling, lines[0]).removesuffix("\\")
    printable = "".join(char if char.isprintable() else " " for char in first_line)
    # Cut only between words, as a part of a secret would not be masked.
    name, *words = printable.split() or ["step"]
    for word in words:
        if len(f"{name} {word}") > _NAME_WIDTH:
            return f"{name} …"
        name += f" {word}"
    return name


def _unique(name: str, taken: set[str]) -> str:
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name} ({count})"
    return candidate


def prepare_services(service_keys: Keys, node: Node) -> Node:
    """Make each service a mapping whose scripts are safe from `substitute`."""
    if isinstance(node, Items):
        raise node.error("expected a mapping", f"write it like {Service.EXAMPLE}")
    table = values.table(node, Service.EXAMPLE)
    services: dict[str, Node] = {}
    for key, written in table.items():
        _check_service_name(key, service_keys)
        services[key.text] = _prepare_service(written, service_keys)
    return replace(table, entries=services)


def _check_service_name(key: Scalar, service_keys: Keys) -> None:
    if key.text in service_keys:
        problem = f"{key.text!r} stands where a service's name belongs"
        raise key.error(problem, f"write it like {Service.EXAMPLE}")
    if values.word(key) != key.text:
        raise key.error(f"{key.text!r} is not a name", "remove the spaces around it")
    if len(key.text) > _LONGEST_SERVICE_NAME:
        problem = f"a service's name has over {_LONGEST_SERVICE_NAME} characters"
        raise key.error(problem, "shorten it, as it names a file")


def _prepare_service(node: Node, service_keys: Keys) -> Node:
    if is_empty(node) or is_null(node):
        return Scalar(node.where, "")
    if isinstance(node, Scalar) and node.text.lower() in (*values.TRUE, *values.FALSE):
        raise node.error(
            f"a service is a script, so {node.text!r} would be run",
            "write its command, or leave the value empty to remove an earlier layer's service",
        )
    service = _prepare(node, service_keys, _MISTAKEN_IN_SERVICE, Service.EXAMPLE)
    # Else it would be tried in vain until the time limit.
    for command in values.items(service.entries["ready"]) if "ready" in service.entries else ():
        if _ADDRESS.fullmatch(text := values.text(command).strip()):
            raise command.error(
                f"ready is a script, and {text!r} is no command",
                "write one such as curl -fs localhost:8000/health",
            )
    return service


def read_services(service_keys: Keys, node: Node) -> dict[str, dict[str, Any] | None]:
    """Read one layer's keys of each service. An empty key goes back to its default."""
    defaults = asdict(Service(run=()))
    services: dict[str, dict[str, Any] | None] = {}
    for name, written in values.table(node, Service.EXAMPLE).items():
        if not isinstance(written, Table):
            services[values.word(name)] = None
            continue
        given = {
            key: defaults[key] if is_empty(part) else service_keys[key](part)
            for key, part in written.entries.items()
        }
        if "timeout" in given and given["timeout"] is None:
            given["timeout"] = _NO_LIMIT
        services[values.word(name)] = given
    return services


def complete_services(given: dict[str, dict[str, Any]], origin: Node) -> dict[str, Service]:
    services = {}
    for name, keys in given.items():
        if not keys.get("run"):
            fix = f"write it like {Service.EXAMPLE}"
            raise origin.error(f"the service {name!r} has no run", fix)
        service = Service(**keys)
        services[name] = replace(service, timeout=None) if service.timeout == _NO_LIMIT else service
    return services


def _prepare(node: Node, keys: Keys, mistaken: Mapping[str, str], example: str) -> Table:
    if not isinstance(node, Table):
        node = Table(node.where, {"run": node}, {"run": Scalar(node.where, "run")})
    for name, key in node.keys.items():
        if name in mistaken and name not in keys:
            raise key.error(f"unknown key {name!r}", mistaken[name])
        if re.search(r"\s", name):
            raise key.error(f"unknown key {name!r}", 'put quotes around a script that holds ": "')
    entries = values.fields(node, keys, example)
    for name, part in entries.items():
        if keys[name] is readers.script and not is_blank(part):
            entries[name] = _verbatim(part)
    return Table(node.where, entries, {name: node.keys[name] for name in entries})


def _verbatim(script: Node) -> Node:
    if is_empty(script):
        return script
    commands = zip(values.items(script), readers.script(script), strict=True)
    return Items(script.where, tuple(Verbatim(item.where, text) for item, text in commands))
