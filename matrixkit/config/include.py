"""The `include` key: the files and commands that add to the config."""

from __future__ import annotations

from typing import Annotated

from msgspec import Struct

from matrixkit.config import values
from matrixkit.config.document import Node, Table
from matrixkit.config.kinds import read_record
from matrixkit.model.settings import Block
from matrixkit.model.text import one_line

SECTIONS = ("suites", "runtimes", "overrides")
MAX_FILES = 5_000
# Of all files and outputs together.
MAX_INCLUDED_BYTES = 16 << 20


class Command(Block, frozen=True, kw_only=True):
    EXAMPLE = "{run: python ci/list_suites.py}"

    run: Annotated[tuple[str, ...], "script"]
    """A bash script that prints YAML or JSON. It runs in the project root with your variables and
    no input, and a failure in a pipe counts. `python` is that of the active environment, or else
    of matrixkit's own. Its standard error is shown if it fails, or with `-v`."""
    timeout: Annotated[float | None, "duration"] = 60.0
    """When it is killed, with all that it has started."""
    inputs: Annotated[tuple[str, ...] | None, "path"] = None
    """For `--changed`: the files, folders or globs that it reads, besides the files that `run`
    names. A change to one selects every cell. Without this key, any change selects the cells that
    it prints."""


class Generator(Struct, frozen=True):
    """A command whose output is included."""

    node: Node
    command: Command

    @property
    def script(self) -> str:
        return "\n".join(self.command.run)

    @property
    def title(self) -> str:
        return f"`{one_line(self.script, 70)}`"


class FilePattern(Struct, frozen=True):
    node: Node
    # A path or a glob, from the project root.
    text: str


Include = Generator | FilePattern


class Included(Struct, frozen=True):
    """A file or a command's output, once it has been read."""

    # A file's path from the project root.
    origin: str | Generator
    text: str
    # Those of `SECTIONS` that are not empty.
    sections: dict[str, Table]
    warnings: tuple[str, ...] = ()

    @property
    def holds_only_suites(self) -> bool:
        return self.sections.keys() <= {"suites"}

    @property
    def suite_names(self) -> list[str]:
        return list(self.sections["suites"].keys) if "suites" in self.sections else []


def read_includes(node: Node) -> tuple[Include, ...]:
    return tuple(map(_include, values.items(node)))


def _include(node: Node) -> Include:
    if not isinstance(node, Table):
        return FilePattern(node, values.project_path(node))
    for name in node.keys.keys() & {"file", "files", "local", "path", "glob"}:
        raise node.keys[name].error(f"unknown key {name!r}", "write the path alone, with no key")
    command = read_record(Command, node)
    if not command.run:
        raise node.error("this runs nothing", f"write it like {Command.EXAMPLE}")
    return Generator(node, command)
