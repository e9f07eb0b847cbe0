"""Reading Nox's own command line, for when Nox cannot be asked or would misread `-k`."""

from __future__ import annotations

import argparse
import ast
import os
import sys
from collections.abc import Sequence
from functools import cache
from itertools import takewhile

from matrixkit.plan.expressions import parse_expression

_parse = cache(parse_expression)
_LOGIC = (
    *(ast.Expression, ast.Name, ast.Load, ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not),
    *(ast.BinOp, ast.BitOr, ast.BitAnd, ast.BitXor, ast.Compare, ast.Eq, ast.NotEq, ast.IfExp),
)


def read_command_line() -> argparse.Namespace:
    """Read the documented options of Nox that bear on cells, with their variables."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-s", "-e", "--sessions", "--session", nargs="*")
    parser.add_argument("-t", "--tags", nargs="*")
    parser.add_argument("-k", "--keywords")
    forced = ("-P", "--force-pythons", "--force-python")
    parser.add_argument("--pythons", "-p", "--python", *forced, nargs="*")
    parser.add_argument("-j", "--parallel", default=os.environ.get("NOX_PARALLEL"))
    parser.add_argument("-f", "--noxfile", default="noxfile.py")
    parser.add_argument("-x", "--stop-on-first-error", action="store_true")
    parser.add_argument("--list", "-l", "--list-sessions", action="store_true")
    parser.add_argument("--usage")
    for flag in ("--install-only", "--parallel-worker"):
        parser.add_argument(flag, action="store_true")
    # Only so that it is not read as `-t s`.
    parser.add_argument("-ts", action="store_true")
    words = list(takewhile(lambda word: word != "--", sys.argv[1:]))
    args, _ = parser.parse_known_args(words)
    args.posargs = sys.argv[len(words) + 2 :]
    args.runs_nothing = bool(args.list or args.usage or args.install_only)
    if args.sessions is None and os.environ.get("NOXSESSION"):
        args.sessions = os.environ["NOXSESSION"].split(",")
    pythons = os.environ.get("NOXFORCEPYTHON") or os.environ.get("NOXPYTHON")
    if args.pythons is None and pythons:
        args.pythons = pythons.split(",")
    return args


def nox_can_parse(expression: str) -> bool:
    """Whether Nox reads it as meant. As Python, `3-way` is a number, and so always true."""
    try:
        tree = ast.parse(expression, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return all(
        isinstance(node.value, bool) if isinstance(node, ast.Constant) else isinstance(node, _LOGIC)
        for node in ast.walk(tree)
    )


def matches_keywords(expression: str, names: Sequence[str]) -> bool:
    return _parse(expression, "-k").holds(lambda word: any(word in name for name in names))
