"""The little that can be said for certain about a Python script."""

from __future__ import annotations

import ast
import sys
import warnings
from functools import lru_cache

_READERS = {"argparse", "optparse", "getopt", "fileinput", "unittest", "doctest", "runpy"}
_INDIRECT = {"argv", "orig_argv", "exec", "eval", "__import__", "import_module"}


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def only_prints(text: str) -> bool:
    """Whether it holds nothing but comments, `pass`, and prints of fixed text."""
    module = _parsed(text)
    return module is not None and all(map(_does_nothing, module.body))


def _does_nothing(statement: ast.stmt) -> bool:
    match statement:
        case ast.Pass() | ast.Expr(ast.Constant()):
            return True
        case ast.Expr(ast.Call(ast.Name("print"), args)):
            return all(isinstance(each, ast.Constant) for each in args)
    return False


@lru_cache(maxsize=1024)
def ignores_arguments(text: str) -> bool:
    """Whether it surely reads no arguments. A third-party import might read them."""
    module = _parsed(text)
    if module is None:
        return False
    imported, names = set(), set()
    for node in ast.walk(module):
        match node:
            case ast.Import(aliases):
                imported |= {alias.name.partition(".")[0] for alias in aliases}
            case ast.ImportFrom(name, aliases, level):
                imported.add("." if level else (name or "").partition(".")[0])
                names |= {alias.name for alias in aliases}
            case ast.Name(name) | ast.Attribute(_, name):
                names.add(name)
    return imported <= sys.stdlib_module_names - _READERS and not names & _INDIRECT
