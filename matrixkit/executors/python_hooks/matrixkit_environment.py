"""Describes the environment of the Python that runs it, from 3.7 on, in lines of words.

It imports only modules that are built in or already loaded, so the cell's own imports are as they
would be. `judge/environments.py` reads the lines.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

# They install or start other programs, and have environments of their own.
_TOOLS = (
    *("pip", "pipx", "ensurepip", "venv", "virtualenv", "uv", "build", "poetry", "pdm", "hatch"),
    *("pipenv", "tox", "nox", "conda", "mamba", "pre-commit", "pre_commit"),
    # What they start, to build a package or to ask about a Python.
    *("__pip-runner__", "_in_process", "py_info", "_py_info", "pip_compileall"),
)
_BUILD_HOOKS = (
    *("get_requires_for_build_", "prepare_metadata_for_build_", "<pip-setuptools-caller>"),
    *("backend.build_wheel", "backend.build_editable", "backend.build_sdist"),
)
_OPTIONS_WITH_VALUES = ("-W", "-X", "--check-hash-based-pycs")


def note_use(results: str) -> None:
    """Write this environment down, now and as the process ends, unless that is known already."""
    # Only matrixkit's own probes load the site folders late.
    if sys.flags.no_site:
        return
    folders, role = list(sys.path), _role()
    _write(results, role, folders)
    atexit.register(_write, results, role, folders)


def _write(results: str, role: str, folders: list[str]) -> None:
    try:
        times = [os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)]
        # The hash of text differs from one process to the next.
        state = hash((int.from_bytes(os.fsencode(sys.prefix), "big"), *times))
        path = os.path.join(results, f"python-{role}-{abs(state):x}")
        if not os.path.exists(path):
            draft = os.path.join(results, f"draft-{os.getpid()}")
            with open(draft, "wb") as file:
                file.write(os.fsencode(describe(role, folders)))
            os.replace(draft, path)
    except OSError:
        pass


def _role() -> str:
    """`tool`, `script` for the project's own code, or `other`."""
    option, main = _main(_arguments())
    if option == "-c":
        is_tool = sys.flags.isolated or any(hook in main for hook in _BUILD_HOOKS)
        return "tool" if is_tool else "other"
    name = os.path.basename(main).partition(".")[0].rstrip("0123456789")
    workspace = os.path.realpath(os.environ.get("MATRIXKIT_WORKSPACE", os.devnull))
    *_, folder, _ = parts = os.path.realpath(main).split(os.sep)
    is_installed = folder in ("bin", "Scripts") or "site-packages" in parts
    if not option and not is_installed and os.sep.join(parts).startswith(workspace + os.sep):
        return "script"
    if name in _TOOLS:
        return "tool"
    return "script" if option == "-m" or name == "pytest" else "other"


def _arguments() -> list[str]:
    if hasattr(sys, "orig_argv"):
        return sys.orig_argv[1:]
    try:
        with open("/proc/self/cmdline", "rb") as file:
            return os.fsdecode(file.read()).split("\0")[1:-1]
    except OSError:
        return []


def _main(words: list[str]) -> tuple[str, str]:
    """Return `-c` and the code, `-m` and the module, or nothing and the script."""
    for at, word in enumerate(words):
        if at and words[at - 1] in _OPTIONS_WITH_VALUES:
            continue
        if word == "-":
            break
        if not word.startswith("-"):
            return "", word
        rest = word[1:].lstrip("bBdEiIOPqRsSuv")
        if rest.startswith(("c", "m")):
            return f"-{rest[0]}", rest[1:] or "".join(words[at + 1 : at + 2])
    return "-c", ""


def describe(role: str, folders: list[str]) -> str:
    lines = [f"role {role}", f"prefix {sys.prefix}", f"time {time.time()}"]
    lines += [f"marker {name} {value}" for name, value in _markers().items()]
    lines.append(f"threads {'t' if 't' in getattr(sys, 'abiflags', '') else ''}")
    for folder in folders:
        try:
            names = sorted(os.listdir(folder))
        except OSError:
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                lines += _package(os.path.join(folder, name))
    return "".join(line.replace("\n", " ") + "\n" for line in lines)


def _package(path: str) -> list[str]:
    lines = []
    try:
        lines.append(f"package {int(os.stat(path).st_mtime)} {path.replace(os.sep, '/')}")
        with open(os.path.join(path, "direct_url.json"), "rb") as file:
            lines.append(f"direct {os.path.basename(path)} {os.fsdecode(file.read())}")
    except OSError:
        pass
    return lines


def _markers() -> dict[str, str]:
    """The values for a requirement's marker."""
    version, name = sys.version.split()[0].rstrip("+"), sys.implementation.name
    if sys.platform == "win32":
        system, machine = "Windows", os.environ.get("PROCESSOR_ARCHITECTURE", "")
    else:
        system, machine = os.uname().sysname, os.uname().machine
    return {
        "python_full_version": version,
        "python_version": "{}.{}".format(*sys.version_info),
        "implementation_name": name,
        "implementation_version": "{}.{}.{}".format(*sys.implementation.version),
        "platform_python_implementation": {"cpython": "CPython", "pypy": "PyPy"}.get(name, name),
        "os_name": os.name,
        "sys_platform": sys.platform,
        "platform_system": system,
        "platform_machine": machine,
    }
