"""Warnings for spellings that are valid, but were meant as a shell or another tool reads them."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

from matrixkit.config import values
from matrixkit.config.document import ConfigError, Node, Scalar, Table
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.layer import Entry, Layer, entries_in
from matrixkit.config.suite import Suite
from matrixkit.config.templates import scalars
from matrixkit.model.settings import BACKEND_SETTINGS

_SHELL_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::?-([^{}']*))?\})")
# Where a `$` is nearly always meant as a variable. In a pattern or a reason it is not.
_TAKE_NO_VARIABLES = ("env", "mounts", "args", "image", "build", "docker", "ref", *BACKEND_SETTINGS)
# The shell, the loader and libraries expand these themselves.
_EXPANDED_LATER = re.compile(r"BASH_ENV|ENV|PS[0-4]|PROMPT_COMMAND|.*FLAGS|.*RPATH|.*_COMMAND")
_SET_BY_LEASE = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS")
# Lists of names, in which nothing else would refuse a comma.
_NAME_LISTS = ("owners", "exclusive", "only_if_changed", "junit")
_NUMBERS = re.compile(r"\d[\d.e-]*(?: +\d[\d.e-]*)+")


def misread(layers: Iterable[Layer], suites: Iterable[Suite] = ()) -> tuple[str, ...]:
    """Describe each such spelling on one line, with the right one."""
    found = [each for entry in entries_in(layers) for each in _in_entry(entry)]
    found += [each for suite in suites for each in _in_axes(suite)]
    return tuple(dict.fromkeys(f"{each.problem}; {each.fix}" for each in found))


def _in_axes(suite: Suite) -> Iterator[ConfigError]:
    for matrix in suite.matrices:
        for axis, chosen in matrix.axes.items():
            if len(chosen) == 1 and isinstance(node := chosen[0].node, Scalar):
                yield from _one_for_several(axis, node)


def _one_for_several(name: str, node: Scalar) -> Iterator[ConfigError]:
    if node.quoted or "{" in node.text:
        return
    several = node.text.split() if _NUMBERS.fullmatch(node.text) else node.text.split(",")
    if len(several) > 1:
        listed = ", ".join(each.strip() for each in several)
        fix = f"write {name}: [{listed}], or put it in quotes if it is one"
        yield node.error(f"{name} has the one value {node.text!r}", fix)


def _in_entry(entry: Entry) -> Iterator[ConfigError]:
    if entry.clears:
        return
    node = entry.node
    if entry.name == "env":
        yield from _in_environment(node)
    elif entry.name in _TAKE_NO_VARIABLES:
        for scalar in scalars(node):
            yield from _unexpanded(scalar)
    if entry.name == "args":
        yield from _unsplit_arguments(node)
    elif entry.name in _NAME_LISTS and isinstance(node, Scalar):
        yield from _one_for_several(entry.name, node)
    elif entry.name == "setup":
        for step in values.items(node):
            if isinstance(step, Table) and "env" in step.entries:
                yield from _in_environment(step.entries["env"])
    if SETTING_KINDS[entry.name].is_script or entry.name in ("steps", "services"):
        yield from _path_in_scripts(node)


def _in_environment(node: Node) -> Iterator[ConfigError]:
    for key, value in node.items() if isinstance(node, Table) else ():
        if not isinstance(value, Scalar):
            continue
        if key.text in _SET_BY_LEASE and value.text not in ("", "-1", "void", "none", "all"):
            count = len(value.text.split(","))
            yield key.error(
                f"{key.text} under env does not choose devices: a cell gets those that it leases",
                f"write devices: {count}"
                + ("" if "TPU" in key.text else f", and {_choosing_gpus(value.text)}"),
            )
        elif not _EXPANDED_LATER.fullmatch(key.text):
            yield from _unexpanded(value, key.text)


def _choosing_gpus(ids: str) -> str:
    return f"to choose the cards run: CUDA_VISIBLE_DEVICES={shlex.quote(ids)} matrixkit run"


def _unexpanded(node: Scalar, variable: str | None = None) -> Iterator[ConfigError]:
    # Single quotes say, as in a shell, that the text is meant.
    found = _SHELL_VARIABLE.search(node.text)
    if not found or node.is_single_quoted or (name := found[1] or found[2]) == "ORIGIN":
        return
    is_the_cells = name.startswith(("MATRIXKIT_", "MASTER_")) and name != "MATRIXKIT_PATH"
    if variable and (is_the_cells or name == variable):
        fix = f'write export {variable}="{node.text}" in the script'
    elif is_the_cells:
        fix = "use it in the script"
    else:
        fix = f"write {_SHELL_VARIABLE.sub(_as_expression, node.text)}"
    yield node.error(
        f"{found[0]} is not replaced here, and stays text",
        f"{fix}, or use single quotes if the text is meant",
    )


def _as_expression(found: re.Match[str]) -> str:
    name = found[1] or found[2]
    if name == "MATRIXKIT_PATH":
        return "${{ path }}"
    if name.startswith("MATRIX_"):
        return f"${{{{ matrix.{name.removeprefix('MATRIX_').lower()} }}}}"
    default = "" if found[3] is None else f" || '{found[3]}'"
    return f"${{{{ env.{name}{default} }}}}"


def _unsplit_arguments(node: Node) -> Iterator[ConfigError]:
    for item in values.items(node):
        if not isinstance(item, Scalar):
            continue
        # The spaces inside an expression part no words.
        text = re.sub(r"\$\{\{.*?\}\}", lambda found: found[0].replace(" ", "\0"), item.text)
        # In a list, only an option with its value is suspect. A prompt has spaces too.
        if item is node or re.match(r"--?[A-Za-z][\w.-]* ", text):
            with suppress(ValueError):
                words = [word.replace("\0", " ") for word in shlex.split(text)]
                if len(words) > 1:
                    listed = ", ".join(map(_as_list_item, words))
                    fix = f"write a list with one word to an item: [{listed}]"
                    yield item.error(f"{item.text!r} is passed as one argument", fix)


def _as_list_item(word: str) -> str:
    return word if re.fullmatch(r"-{0,2}\w[\w./=+-]*", word) else json.dumps(word)


def _path_in_scripts(node: Node) -> Iterator[ConfigError]:
    """It is no error, as a script may have those characters for a reason of its own."""
    if isinstance(node, Scalar):
        if "${{ path }}" in node.text:
            yield node.error("${{ path }} is never pasted into a script", 'write "$MATRIXKIT_PATH"')
    elif isinstance(node, Table):
        for name, value in node.entries.items():
            if name not in ("inputs", "env", "name"):
                yield from _path_in_scripts(value)
    else:
        for item in values.items(node):
            yield from _path_in_scripts(item)
