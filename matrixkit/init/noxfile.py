"""Making a noxfile register matrixkit's sessions, and losing none of what it holds."""

from __future__ import annotations

import ast
import json
import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from matrixkit.config.file import FILE_NAMES
from matrixkit.plan.patterns import SESSION


@dataclass(frozen=True)
class NoxfileChange:
    message: str
    # Whether Nox can run the cells now.
    is_ready: bool = True


def register_in_noxfile(config: Path) -> NoxfileChange:
    path = config.parent / "noxfile.py"
    argument = "" if config.name in FILE_NAMES else json.dumps(config.name)
    call = f"matrixkit.register_sessions({argument})"
    if not os.path.lexists(path):
        with path.open("x", encoding="utf-8") as file:
            file.write(f"import matrixkit\n\n{call}\n")
        return NoxfileChange("wrote noxfile.py")
    data = path.read_bytes()
    try:
        module = ast.parse(data)
    except (SyntaxError, ValueError):
        return _left_alone(f"it is not valid Python; once it is, add {call}")
    calls = [ast.unparse(node.func) for node in ast.walk(module) if isinstance(node, ast.Call)]
    if any(name.rpartition(".")[2] == "register_sessions" for name in calls):
        return NoxfileChange("kept noxfile.py, which already registers the sessions")
    if any(map(_defines_our_session, module.body)):
        return _left_alone(f"it has a session named {SESSION}; rename that, and run init again")
    if re.search(rb"^# /// script", data, re.MULTILINE) and b"matrixkit" not in data:
        return _left_alone("add matrixkit to its script dependencies, and run init again")
    _replace(path.resolve(), _with_call(data, module, call))
    return NoxfileChange(f"added {call} to noxfile.py")


def _left_alone(why: str) -> NoxfileChange:
    return NoxfileChange(f"left noxfile.py alone: {why}", is_ready=False)


def _defines_our_session(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.FunctionDef):
        return False
    for decorator in map(ast.unparse, statement.decorator_list):
        if re.match(r"(?:\w+\.)?session\b", decorator):
            named = re.search(r"\bname='([^']*)'", decorator)
            return (named[1] if named else statement.name) == SESSION
    return False


def _with_call(data: bytes, module: ast.Module, call: str) -> bytes:
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    lines = data.splitlines(keepends=True)
    if lines and not lines[-1].endswith((b"\n", b"\r")):
        lines[-1] += newline
    # `nox.main()` under this guard does not return.
    guards = [s for s in module.body if isinstance(s, ast.If) and "__name__" in ast.unparse(s.test)]
    call_at = guards[0].lineno - 1 if guards else len(lines)
    imports = [s for s in module.body if isinstance(s, ast.Import | ast.ImportFrom)]
    ends = [s.end_lineno or 0 for s in imports if s.lineno <= call_at]
    import_at = max(ends, default=call_at)
    registering = f"{call}\n\n" if guards else f"\n\n{call}\n"
    lines.insert(call_at, registering.encode().replace(b"\n", newline))
    if not any(ast.unparse(statement) == "import matrixkit" for statement in imports):
        lines.insert(import_at, newline + b"import matrixkit" + newline)
    return b"".join(lines)


def _replace(path: Path, data: bytes) -> None:
    """Replace a file whole or not at all, even on a full disk."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        new = Path(folder, path.name)
        new.write_bytes(data)
        shutil.copymode(path, new)
        if sys.platform != "win32" and os.geteuid() == 0:
            os.chown(new, path.stat().st_uid, path.stat().st_gid)
        new.replace(path)
