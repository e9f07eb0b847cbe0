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
from matrixkit.model.distribution import DISTRIBUTION
from matrixkit.plan.patterns import SESSION

# It runs where matrixkit is absent, so it uses only what every release of Nox has. A stand-in
# exists only when it is asked for by name, as the default sessions would otherwise include it.
_REGISTERING = r'''def add_matrixkit_sessions() -> None:
    """Add a session for each cell. Without matrixkit those fail, and all others still work."""
    try:
        from matrixkit import register_sessions
    except ImportError:
        import os
        import re
        import sys

        import nox

        fix = (
            "this Nox cannot import matrixkit. Use 'matrixkit run', or install matrixkit's "
            "folder or URL where Nox is: with 'pipx inject nox', 'uv tool install nox --with', "
            "or as a script dependency of this file"
        )
        asked = " ".join([os.environ.get("NOXSESSION", ""), *sys.argv[1:]]).split(" -- ")[0]
        for name in re.findall(r"(?<![\w/-])examples(?:\(.*?\)|(?![\w/-]))", asked):
            nox.session(name=name, python=False)(lambda session: session.error(fix))
    else:
        register_sessions(ARGUMENT)


add_matrixkit_sessions()
'''


@dataclass(frozen=True)
class NoxfileChange:
    message: str
    # Whether Nox can run the cells now.
    is_ready: bool = True


def register_in_noxfile(config: Path) -> NoxfileChange:
    path = config.parent / "noxfile.py"
    argument = "" if config.name in FILE_NAMES else json.dumps(config.name)
    call = f"matrixkit.register_sessions({argument})"
    registering = _REGISTERING.replace("ARGUMENT", argument)
    if not os.path.lexists(path):
        with path.open("x", encoding="utf-8") as file:
            file.write(registering)
        return NoxfileChange("wrote noxfile.py")
    data = path.read_bytes()
    try:
        module = ast.parse(data)
    except (SyntaxError, ValueError):
        return _left_alone(f"it is not valid Python; once it is, add {call}")
    calls = [ast.unparse(node.func) for node in ast.walk(module) if isinstance(node, ast.Call)]
    if any(name.rpartition(".")[2] == "register_sessions" for name in calls):
        return NoxfileChange("kept noxfile.py, which already registers the sessions")
    if any(map(_defines_our_session, ast.walk(module))):
        return _left_alone(f"it has a session named {SESSION}; rename that, and run init again")
    _replace(path.resolve(), _with_call(data, module, registering))
    added = "added the sessions to noxfile.py"
    if re.search(rb"^# /// script", data, re.MULTILINE) and b"matrixkit" not in data:
        fix = f"'{DISTRIBUTION} @ URL' among its script dependencies"
        return NoxfileChange(f"{added}; they need {fix}", is_ready=False)
    return NoxfileChange(added)


def _left_alone(why: str) -> NoxfileChange:
    return NoxfileChange(f"left noxfile.py alone: {why}", is_ready=False)


def _defines_our_session(statement: ast.AST) -> bool:
    if not isinstance(statement, ast.FunctionDef):
        return False
    for decorator in map(ast.unparse, statement.decorator_list):
        if re.match(r"(?:\w+\.)?session\b", decorator):
            named = re.search(r"\bname='([^']*)'", decorator)
            return (named[1] if named else statement.name) == SESSION
    return False


def _with_call(data: bytes, module: ast.Module, registering: str) -> bytes:
    newline = b"\r\n" if b"\r\n" in data else b"\n"
    lines = data.splitlines(keepends=True)
    if lines and not lines[-1].endswith((b"\n", b"\r")):
        lines[-1] += newline
    # `nox.main()` under this guard does not return.
    guards = [s for s in module.body if isinstance(s, ast.If) and "__name__" in ast.unparse(s.test)]
    call_at = guards[0].lineno - 1 if guards else len(lines)
    spaced = f"{registering}\n" if guards else f"\n\n{registering}"
    lines.insert(call_at, spaced.encode().replace(b"\n", newline))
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
