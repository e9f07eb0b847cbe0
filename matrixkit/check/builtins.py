"""Assignments, and the shell's own commands that change only its state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tree_sitter import Node

from matrixkit.check.state import UNKNOWN, Context, Jump, State, Text, number
from matrixkit.check.words import Words, holds
from matrixkit.model.syntax import descendants, text_of
from matrixkit.source.listing import Listing

_FOLDERS = "folder stack"


def assigned(node: Node, state: State, context: Context, files: Listing) -> dict[str, Text]:
    """Return the variables that a statement, or the start of a command, sets."""
    found: dict[str, Text] = {}
    for each in [node] if node.type == "variable_assignment" else node.named_children:
        if each.type != "variable_assignment":
            continue
        words = Words(state.with_variables(found), context, files)
        target, written = each.children[0], each.child_by_field_name("value")
        name = text_of(target.child_by_field_name("name") or target)
        is_array = written is not None and written.type == "array"
        items = [n for n in written.named_children if n.type != "comment"] if written else []
        value: Text = tuple(words.fields(items)) if is_array else words.text(written)
        if each.children[1].type == "+=":
            old = state.variable(name, (UNKNOWN,))
            value = (*old, *value) if isinstance(old, tuple) and is_array else UNKNOWN
        found[name] = UNKNOWN if target.type == "subscript" else value
    return found


def declare(node: Node, state: State, context: Context, files: Listing) -> State:
    values = assigned(node, state, context, files)
    bare = [text_of(child) for child in node.named_children if child.type == "variable_name"]
    if node.children[0].type == "export":
        context.process.exported.update(values, bare)
    elif node.type == "unset_command":
        values = {text_of(name): UNKNOWN for name in descendants(node, "variable_name", "word")}
    return state.with_variables(values)


def local_names(function: Node) -> list[str]:
    return [
        text_of(each.child_by_field_name("name") or each)
        for declaration in descendants(function, "declaration_command")
        if declaration.children[0].type in ("local", "declare")
        and " -g" not in text_of(declaration)
        for each in declaration.named_children
    ]


def with_options(state: State, words: Sequence[str]) -> tuple[State, list[str]]:
    """Apply the options of `set` or `bash`, and give the words after them."""
    rest = list(words)
    while rest and rest[0].startswith(("-", "+")) and rest[0] != "--":
        option = rest.pop(0)
        letters = "" if option.startswith("--") else option
        name = rest.pop(0) if "o" in letters.lower() and rest else None
        if "e" in letters or name == "errexit":
            state = replace(state, errexit=option[0] == "-")
        if name == "pipefail":
            state = replace(state, pipefail=option[0] == "-")
    return state, rest


def builtin(
    words: Sequence[str], state: State, context: Context, files: Listing
) -> list[State] | None:
    """Follow a built-in command. None if the command is not one."""
    name, *rest = words
    done = state.with_status(0)
    match name:
        case ":" | "true" | "false":
            return [state.with_status(int(name == "false"))]
        case "exit" | "return" | "break" | "continue":
            return _jump(name, rest, state)
        case "test":
            return state.with_truth(holds(rest, state, files))
        case "set":
            done, args = with_options(done, rest)
            if args and UNKNOWN in args[0]:
                return [replace(done, errexit=True, pipefail=True)]
            return [replace(done, args=tuple(args[args[0] == "--" :])) if args else done]
        case "shopt":
            context.process.inherits_errexit |= "inherit_errexit" in rest
            return [done]
        case "shift":
            count = number(rest[0]) if rest else 1
            unsure = count is None or UNKNOWN in state.args
            return [replace(done, args=(UNKNOWN,) if unsure else state.args[count:])]
        case "cd" | "pushd" | "popd":
            return [_move(name, [w for w in rest if w not in ("--", "-P", "-L")], done)]
        case "read" | "mapfile" | "readarray" | "getopts" | "let":
            context.process.reads_args |= name == "getopts"
            names = [word.partition("=")[0].strip("+-") for word in rest]
            unknown = state.with_variables(dict.fromkeys([*names, "OPTARG"], UNKNOWN))
            may_fail = name in ("getopts", "read")
            return unknown.either_status() if may_fail else [unknown.with_status(0)]
    return None


def _jump(name: Jump, rest: Sequence[str], state: State) -> list[State]:
    jumping = replace(state, jump=name)
    if name in ("break", "continue"):
        return [jumping.with_status(0)]
    status = number(rest[0]) if rest else state.status
    return jumping.either_status() if status is None else [jumping.with_status(status % 256)]


def _move(name: str, rest: Sequence[str], state: State) -> State:
    stack = tuple(state.variable(_FOLDERS, ()))
    if name == "popd":
        target = stack[-1] if stack else UNKNOWN
        stack = stack[:-1]
    elif rest[:1] == ["-"]:
        target = str(state.variable("OLDPWD", UNKNOWN))
    else:
        target = rest[0] if rest else UNKNOWN
    if name == "pushd":
        stack += (state.folder,)
    moved = state.with_variables({_FOLDERS: stack, "OLDPWD": state.folder})
    return replace(moved, folder=state.absolute(target))
