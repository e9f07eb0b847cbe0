"""Reading an included file, or a command's output."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from matrixkit.config import json_text, values
from matrixkit.config.document import ConfigError, Node, Table, is_empty
from matrixkit.config.file import TOP_LEVEL
from matrixkit.config.generator import Output
from matrixkit.config.include import SECTIONS, Generator, Include, Included
from matrixkit.config.parser import Locate, YamlSyntaxError, lines_of, parse_with, to_text
from matrixkit.model.possible_secrets import mask_possible_secrets, possible_secrets
from matrixkit.model.text import one_line

_EXAMPLE = "suites: {unit: {run: pytest}}"
_HOLDS = "suites, runtimes and overrides"
_STARTS_A_CONFIG = re.compile(rf"""\s*(?:\{{|---|%YAML|["']?(?:x-|(?:{"|".join(TOP_LEVEL)})\b))""")
# On each side of a mistake in a long line.
_SHOWN_COLUMNS = 60


def read_file(data: bytes, path: str) -> Included:
    def by_line(line: int, keys: Sequence[str]) -> str:
        return f"{path}:{line}"

    def by_keys(line: int, keys: Sequence[str]) -> str:
        return f"{path}:{line} (under {'.'.join(keys)})" if keys else f"{path}:{line}"

    text = to_text(data, by_line)
    is_json = json_text.is_json(text)
    is_one_line = is_json and "\n" not in text.strip()
    yaml_text = json_text.as_yaml(text) if is_json else text
    root = parse_with(yaml_text, by_keys if is_one_line else by_line, has_nulls=is_json)
    sections = _sections(root)
    warnings = () if sections else (f"{path} is included, but defines nothing",)
    return Included(path, text, sections, warnings)


def read_output(output: Output, generator: Generator) -> Included:
    locate = _locate_in_output(generator)
    text = to_text(output.data, locate)
    yaml_text = json_text.as_yaml(text) if json_text.is_json(text) else text
    try:
        # A program writes null for "no value", and would have put the word in quotes.
        root = parse_with(yaml_text, locate, has_nulls=True)
        sections = _sections(root)
    except ConfigError as error:
        raise _with_context(error, lines_of(yaml_text), generator) from None
    written = values.table(root, _EXAMPLE)
    # As when it has looked for tests in the wrong place.
    if "suites" not in sections and ("suites" in written.keys or not sections):
        raise generator.node.error(
            f"{generator.title} printed no suites, so a run would test less than it seems to",
            "where none is right, have it print one that says why: "
            "suites: {models: {skip: no model has changed}}",
        )
    return Included(generator, text, sections, output.warnings)


@contextmanager
def masking_outputs(includes: Iterable[Include]) -> Iterator[None]:
    """Mask errors about what a command printed. They quote it, and it may hold a secret."""
    try:
        yield
    except ConfigError as error:
        generators = [each for each in includes if isinstance(each, Generator)]
        if not any(error.where.startswith(f"{each.node.where} (") for each in generators):
            raise
        fix = error.fix and mask_possible_secrets(error.fix)
        raise ConfigError(error.where, mask_possible_secrets(error.mistake), fix) from None


def _locate_in_output(generator: Generator) -> Locate:
    """Name the keys too, as the user cannot open the output, which may be one line."""
    title = generator.title

    def locate(line: int, keys: Sequence[str]) -> str:
        under = f", under {'.'.join(keys)}" if keys else ""
        return f"{generator.node.where} (line {line} of the output of {title}{under})"

    return locate


def _sections(root: Node) -> dict[str, Table]:
    for name, key in values.table(root, _EXAMPLE).keys.items():
        if name == "include":
            raise key.error(
                "what is included cannot include more", "list it under the main config's include"
            )
        if name in TOP_LEVEL and name not in SECTIONS:
            raise key.error(
                f"{name!r} cannot be included, as only {_HOLDS} can", "move it to the main config"
            )
    found = values.fields(root, SECTIONS, _EXAMPLE)
    tables = {
        name: values.table(node, "{NAME: {timeout: 10m}}")
        for name, node in found.items()
        if not is_empty(node)
    }
    return {name: table for name, table in tables.items() if table.entries}


def _with_context(error: ConfigError, lines: list[str], generator: Generator) -> ConfigError:
    """Quote the output at an error that keeps it from being read at all."""
    written = (n for n, line in enumerate(lines) if line.strip() and line.lstrip()[0] != "#")
    first = next(written, 0)
    if not _STARTS_A_CONFIG.match(lines[first]):
        return ConfigError(
            _locate_in_output(generator)(first + 1, ()),
            f"it starts with {_quoted(lines[first], 0)}, which is none of {_HOLDS}",
            f"print only a config, such as {_EXAMPLE}; send log lines to standard error, "
            "as with print(..., file=sys.stderr)",
        )
    if isinstance(error, YamlSyntaxError) and error.line < len(lines) and lines[error.line].strip():
        mistake = f"{error.mistake}, in {_quoted(lines[error.line], error.column)}"
        fix = f"{error.fix}; if it is a log line, send it to standard error"
        return ConfigError(error.where, mistake, fix)
    return error


def _quoted(line: str, column: int) -> str:
    start = max(0, column - _SHOWN_COLUMNS)
    end = start + 2 * _SHOWN_COLUMNS
    part = one_line(possible_secrets().mask_part(line, start, end))
    before = "…" if start else ""
    after = "…" if end < len(line) else ""
    return repr(before + part + after)
