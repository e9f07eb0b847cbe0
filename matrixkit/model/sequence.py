"""A cell with `steps`, `services` or `teardown`: its scripts, and the driver that starts them."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import takewhile
from typing import Literal

from msgspec import Struct

from matrixkit.model.limits import MAX_JUNIT_BYTES
from matrixkit.model.settings import Settings
from matrixkit.model.shell import Script, script, step_arguments

DRIVER_FILE = "matrixkit-sequence.sh"
_PLAIN_NAME = re.compile(r"[^*?\[]+")
# A teardown gets the cell's `timeout` once more, within these bounds.
_LEAST_TEARDOWN_SECONDS, _MOST_TEARDOWN_SECONDS = 10.0, 600.0


class ScriptPart(Struct, frozen=True):
    """One script of the sequence."""

    kind: Literal["service", "ready", "step", "teardown"]
    # From 1, within its kind. A service and its `ready` have the same.
    number: int
    # Empty for a `run`, which is a cell's only step.
    name: str
    commands: tuple[str, ...]
    args: tuple[str, ...] = ()
    timeout: float | None = None
    keep_going: bool = False

    @property
    def key(self) -> str:
        return f"{self.kind}-{self.number}"

    @property
    def file_name(self) -> str:
        return f"script-{self.key}"


def is_sequence(settings: Settings) -> bool:
    return bool(settings.steps or settings.services or settings.teardown)


def teardown_seconds(settings: Settings) -> float:
    """Return the time limit of the cell's teardown, or 0 if it has none."""
    if not settings.teardown:
        return 0.0
    seconds = settings.timeout or _MOST_TEARDOWN_SECONDS
    return max(_LEAST_TEARDOWN_SECONDS, min(seconds, _MOST_TEARDOWN_SECONDS))


def script_parts(settings: Settings) -> list[ScriptPart]:
    """List them in the order in which they start."""
    services = list(enumerate(settings.services.items(), 1))
    parts = [ScriptPart("service", number, name, each.run) for number, (name, each) in services]
    parts += [
        ScriptPart("ready", number, name, each.ready, timeout=each.timeout)
        for number, (name, each) in services
        if each.ready
    ]
    arguments = step_arguments(settings.steps, settings.shell, settings.args)
    for number, (step, args) in enumerate(zip(settings.steps, arguments, strict=True), 1):
        parts.append(
            ScriptPart("step", number, step.name, step.run, args, step.timeout, step.keep_going)
        )
    if not settings.steps:
        parts.append(ScriptPart("step", 1, "", settings.run, settings.args))
    if settings.teardown:
        limit = teardown_seconds(settings)
        parts.append(ScriptPart("teardown", 1, "teardown", settings.teardown, timeout=limit))
    return parts


def cell_script(settings: Settings, mark: str = "") -> Script:
    """Make the script of a cell's job. With a `mark`, a driver reports each part in its output."""
    if not is_sequence(settings):
        return script(settings.run, settings.shell, pipefail=settings.pipefail, args=settings.args)
    beside = {}
    calls = defaultdict(list)
    for part in script_parts(settings):
        own = _script_of(part, settings)
        beside[own.file_name] = own.text
        command = f'{shlex.join(own.program)} "$mk_folder"/{own.file_name} {shlex.join(own.args)}'
        function = "mk_keep_going" if part.keep_going else f"mk_{part.kind}"
        calls[part.kind].append(f"{function} {part.key} {command}")
    is_unchecked = any(not service.ready for service in settings.services.values())
    lines = [
        f"mk_token={shlex.quote(mark)}",
        _driver(),
        *(_saving_junit(settings.junit) if settings.junit and mark else []),
        *calls["service"],
        *calls["ready"],
        *(["mk_let_services_start"] if is_unchecked else []),
        *calls["step"],
        "mk_end_script",
        *calls["teardown"],
        "mk_finish",
    ]
    # dash would drop the functions that an entry point exports. With --posix, bash is not watched.
    program = ("bash", "--posix") if settings.shell == "bash" else ("sh",)
    return Script(program, "\n".join(lines) + "\n", (), settings.pipefail, DRIVER_FILE, beside)


def _saving_junit(globs: Sequence[str]) -> list[str]:
    """The search may find more than the globs match, as matrixkit checks each path again."""
    searches = []
    for pattern in globs:
        *folders, name = pattern.split("/")
        top = "/".join([".", *takewhile(_PLAIN_NAME.fullmatch, folders)])
        searches.append(f'find {shlex.join([f"{top}/.", "-name", name])} -type f "$@"')
    in_workspace = f'cd "$MATRIXKIT_WORKSPACE" && {{ {"; ".join(searches)}; }}'
    return [
        f"mk_most_junit={MAX_JUNIT_BYTES + 1}",
        f"mk_find_junit() ( {in_workspace} )",
        "mk_note_junit",
    ]


def _script_of(part: ScriptPart, settings: Settings) -> Script:
    own = script(part.commands, settings.shell, pipefail=settings.pipefail, args=part.args)
    return replace(own, file_name=own.file_name.replace("script", part.file_name))


@cache
def _driver() -> str:
    return files("matrixkit.model").joinpath("sequence.sh").read_text()
