"""Running the commands under `include`."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from matrixkit.agent.capture import Captured, capture
from matrixkit.config.document import ConfigError
from matrixkit.config.include import MAX_INCLUDED_BYTES, Generator
from matrixkit.model import shell
from matrixkit.model.possible_secrets import mask_possible_secrets
from matrixkit.model.text import duration, plain

_log = logging.getLogger(__name__)
# Set for a command, so that it cannot start itself without end.
_RUNNING_FOR = "_MATRIXKIT_GENERATING"
_SHOWN_CHARACTERS = 3000
# pipx and uv leave these in an environment that holds one tool, and none of a project's packages.
_TOOL_MARKS = ("pipx_metadata.json", "uv-receipt.toml")


class Output(Struct, frozen=True):
    data: bytes
    warnings: tuple[str, ...] = ()


GeneratorRunner = Callable[[Generator, Path], Output]
# What this invocation's commands have printed, by project root and script.
OUTPUTS: dict[tuple[bytes, str], Output] = {}


def run_once(generator: Generator, root: Path) -> Output:
    """Return the command's output. However often the project is loaded, it runs only once."""
    key = (bytes(root), generator.script)
    if key not in OUTPUTS:
        OUTPUTS[key] = run_generator(generator, root, generator.command.timeout)
    return OUTPUTS[key]


def run_generator(generator: Generator, root: Path, seconds: float | None) -> Output:
    if os.environ.get(_RUNNING_FOR) == str(root):
        raise generator.node.error(
            "a command under include has loaded this config, which would start it again",
            "do not call matrixkit or Nox from it",
        )
    try:
        done = _capture(generator, root, seconds)
    except (OSError, subprocess.SubprocessError) as error:
        raise generator.node.error(
            f"cannot start {generator.title}: {error}",
            "see that bash is on PATH, and keep a long script in a file",
        ) from None
    if len(done.output) > MAX_INCLUDED_BYTES:
        raise generator.node.error(
            f"{generator.title} prints over the limit of {MAX_INCLUDED_BYTES >> 20} MiB",
            "print only the config, and use matrix in place of long lists",
        )
    if done.status is None:
        problem = f"did not end within {duration(seconds or 0)}, and was killed"
        fix = "if it is only slow, write a longer timeout beside its run, as in timeout: 5m"
        raise _failure(generator, problem, done, fix)
    if done.status:
        ending = f"exit status {done.status}" if done.status > 0 else f"signal {-done.status}"
        raise _failure(generator, f"failed with {ending}", done, _fix_for(done))
    if not done.output.strip():
        fix = "have it print YAML or JSON to standard output, such as suites: {unit: {run: pytest}}"
        raise _failure(generator, "printed no config", done, fix)
    if done.errors:
        _log.debug("%s wrote to standard error:\n%s", generator.title, _excerpt(done.errors))
    if not done.is_cut_off:
        return Output(done.output)
    warning = (
        f"{generator.node.where}: {generator.title} left a process that held its output open, so "
        "suites may be missing; end the script with wait, or send that process's output elsewhere"
    )
    return Output(done.output, (warning,))


def _capture(generator: Generator, root: Path, seconds: float | None) -> Captured:
    script = shell.script(generator.command.run, "bash", pipefail=True)
    with _path_with_python() as path:
        # Or a set would be in another order on each shard's machine.
        env = {"PYTHONHASHSEED": "0", **os.environ, "PATH": path, _RUNNING_FOR: str(root)}
        command = [_bash(), *script.program[1:], "-c", script.text]
        return capture(
            command, folder=root, env=env, seconds=seconds, most_bytes=MAX_INCLUDED_BYTES
        )


def _bash() -> str:
    if sys.platform == "win32" and (git := shutil.which("git")):
        # The bash in System32 starts a Linux machine.
        return shutil.which("bash", path=Path(git).parent.parent / "bin") or "bash"
    return "bash"


@contextmanager
def _path_with_python() -> Iterator[str]:
    """Give a PATH on which there is a `python`."""
    folders = os.get_exec_path()
    own_folder = os.path.dirname(sys.executable)
    folders.insert(0 if _own_environment_goes_first() else len(folders), own_folder)
    path = os.pathsep.join(folders)
    if shutil.which("python", path=path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="matrixkit-") as folder:
        Path(folder, "python").symlink_to(sys.executable)
        yield path + os.pathsep + folder


def _own_environment_goes_first() -> bool:
    """Whether matrixkit is in what may be the project's environment, and no other is active."""
    # Many shells start in conda's base, which the user has not chosen.
    in_conda = os.environ.get("CONDA_DEFAULT_ENV", "base") != "base"
    if os.environ.get("VIRTUAL_ENV") or in_conda or sys.prefix == sys.base_prefix:
        return False
    return not any(Path(sys.prefix, mark).exists() for mark in _TOOL_MARKS)


def _fix_for(done: Captured) -> str:
    if b"ModuleNotFoundError" in done.errors:
        return "install the module where matrixkit is, or activate the environment that has it"
    if done.status == 141:
        return "a command in a pipe was cut off, as by head; have the last one read all its input"
    return "make it succeed under bash -eo pipefail in the project root"


def _failure(generator: Generator, problem: str, done: Captured, fix: str) -> ConfigError:
    lines = [f"{generator.title} {problem}"]
    for name, data in (("output", done.output), ("error", done.errors)):
        if data.strip():
            lines += [f"  its standard {name}:", textwrap.indent(_excerpt(data), "    ")]
    return generator.node.error("\n".join(lines), fix)


def _excerpt(data: bytes) -> str:
    """Return the end of what was printed. It is masked first, as a part of a secret is not."""
    text = plain(mask_possible_secrets(data.decode(errors="replace"))).strip("\n")
    return text if len(text) <= _SHOWN_CHARACTERS else "…" + text[-_SHOWN_CHARACTERS:]
