"""The variables that a job gets from any executor, and the BASH_ENV that its shells read.

To pip and uv a variable beats every file. So that the machine's index settings are only defaults,
each is left out if the job's own variables, script or files make the same setting.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from matrixkit.executors.downloads import PIP_CACHE_LINE
from matrixkit.executors.protocol import INPUTS_FOLDER, Job
from matrixkit.model import indexes
from matrixkit.model.package_notes import NO_SYNC, has_package_step
from matrixkit.model.shell import Script
from matrixkit.model.variables import OLD_HUB_CACHE_VARIABLES

# Output arrives as it is printed, and a hung Python can show its stacks.
_PYTHON = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
# The last one starts the watch.
_PARTS = ("context", "verdict", "background", "traps", "commands", "watch")
_READ_FILE = r"""case $_mk_file in
/*) ;;
\~*) eval "_mk_file=${_mk_file%%/*}/"'${_mk_file#*/}' ;;
*) _mk_file=./$_mk_file ;;
esac
if [ -r "$_mk_file" ]; then . "$_mk_file"; fi
"""
_CONTAINER_FILES = {
    "PIP": '/etc/pip.conf /etc/xdg/pip/pip.conf "$HOME/.pip/pip.conf" "${PIP_CONFIG_FILE-}" '
    '"${XDG_CONFIG_HOME:-$HOME/.config}/pip/pip.conf" "${VIRTUAL_ENV:-/usr/local}/pip.conf" '
    '"${CONDA_PREFIX:-/opt/conda}/pip.conf" /usr/pip.conf',
    "UV": '/etc/uv/uv.toml "${XDG_CONFIG_HOME:-$HOME/.config}/uv/uv.toml" "${UV_CONFIG_FILE-}" '
    'uv.toml pyproject.toml "$MATRIXKIT_WORKSPACE/uv.toml" "$MATRIXKIT_WORKSPACE/pyproject.toml"',
}
_DATASETS = "HF_DATASETS_CACHE"


def job_environment(
    job: Job, *, workspace: str, artifacts: str, hub_cache: str | None, caches: Mapping[str, str]
) -> dict[str, str]:
    """Return a job's variables. The paths are as the job sees them."""
    env = {**_PYTHON, **job.host_inputs.env}
    if hub_cache:
        env["HF_HUB_CACHE"] = f"{hub_cache}/{job.host_inputs.hub_view}".rstrip("/")
    env |= cache_variables(caches)
    # A job's folders lie side by side.
    beside = artifacts.removesuffix("artifacts")
    folders = {"MATRIXKIT_WORKSPACE": workspace, "MATRIXKIT_ARTIFACTS": artifacts}
    if not job.is_step:
        folders["MATRIXKIT_OUTPUT"] = beside + "output"
    if job.needed_outputs:
        folders["MATRIXKIT_INPUTS"] = beside + INPUTS_FOLDER
    return {**env, **job.env, **job.attachment.env, **folders}


def cache_variables(paths: Mapping[str, str]) -> dict[str, str]:
    return {"MATRIXKIT_CACHE_" + re.sub("[-.]", "_", name.upper()): paths[name] for name in paths}


def constraint_variables(path: str, env: Mapping[str, str]) -> dict[str, str]:
    """Add a constraints file for pip and uv, to any that the job already has."""
    return {
        name: f"{env.get(name, '')} {path}".strip() for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT")
    }


def interactive_program(script: Script) -> tuple[str, ...]:
    """Choose a shell that reads no start-up file, so that its variables are the cell's."""
    if script.program[0] == "pwsh":
        return ("pwsh", "-NoLogo", "-NoProfile")
    start = "export PS1='($MATRIXKIT_CELL) ${PWD##*/}$ '; command -v bash >/dev/null || exec sh"
    return ("/bin/sh", "-c", f"{start}; exec bash --norc")


def pipefail_startup(inherited: str | None) -> str:
    """Read the BASH_ENV that the job would have had, then watch for failures in pipes."""
    return (_reading(inherited) if inherited else "") + _pipe_watch()


def _reading(written: str) -> str:
    """Read the file as bash would: expanded as in double quotes, then `~`, and with no PATH."""
    assignment = '_mk_file="{}"'.format(written.replace('"', '\\"'))
    return f"eval {shlex.quote(assignment)}\n{_READ_FILE}"


@cache
def _pipe_watch() -> str:
    """Join the parts without their comments, as every job is sent a copy for every bash."""
    folder = files("matrixkit.executors") / "pipes"
    parts = [(folder / f"{name}.bash").read_text() for name in _PARTS]
    return re.sub(r"(?m)^ *#.*\n", "", "".join(parts))


@dataclass(frozen=True)
class _Setting:
    """How a job would make for itself the setting that one variable makes."""

    tool: str
    variables: tuple[str, ...]
    # For `grep -E` and `re` alike. It matches a line of the tool's configuration file.
    line: str


def _setting(name: str) -> _Setting:
    tool, _, option = name.partition("_")
    if name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL"):
        line = "^[ \t]*(index-url[ \t]*=|([^#]*[{,] *)?default[ \t]*=[ \t]*true)"
        return _Setting(tool, ("UV_DEFAULT_INDEX", "UV_INDEX_URL"), line)
    key = option.lower().replace("_", "[-_]")
    if name == "PIP_NO_INDEX":
        # A job that names an index means to use it.
        variables = (name, "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL")
        return _Setting(tool, variables, f"^[ \t]*({key}|(extra[-_])?index[-_]url)[ \t]*[=:]")
    # uv adds the lists in its files to those in its variables, so only pip's can be lost.
    is_single = tool == "PIP" or name == "UV_INDEX_STRATEGY"
    return _Setting(tool, (name,), f"^[ \t]*{key}[ \t]*[=:]" if is_single else "")


def usable_index(
    index: Mapping[str, str], *, has_folder: Callable[[str], bool], has_loopback: bool
) -> dict[str, str]:
    """Return the index settings, less the locations that a job cannot reach."""

    def is_reachable(name: str, location: str) -> bool:
        if name == "PIP_PROXY" and "://" not in location:
            location = f"http://{location}"
        if (folder := indexes.folder_of(location)) is not None:
            return has_folder(folder)
        return has_loopback or not indexes.is_loopback(location)

    usable = dict(index)
    for name in usable.keys() & indexes.LOCATION_VARIABLES:
        locations = indexes.split_locations(name, usable.pop(name))
        if reachable := [location for location in locations if is_reachable(name, location)]:
            usable[name] = indexes.join_locations(name, reachable)
    if "PIP_FIND_LINKS" in index and "PIP_FIND_LINKS" not in usable:
        usable.pop("PIP_NO_INDEX", None)
    return usable


def _wanted_index(job: Job, *, has_folder: Callable[[str], bool], loopback: bool) -> dict[str, str]:
    """Return the usable settings, less what the script configures, as with `pip config set`."""
    text = job.script_text
    index = usable_index(job.host_inputs.index, has_folder=has_folder, has_loopback=loopback)
    if re.search(r"pip3?\s+config\b.*\bset\b|pip\.(?:conf|ini)|PIP_CONFIG_FILE", text):
        index = {name: value for name, value in index.items() if not name.startswith("PIP_")}
    if re.search(r"uv\.toml|UV_CONFIG_FILE", text):
        index = {name: value for name, value in index.items() if not name.startswith("UV_")}
    if re.search(r"--(?:extra-)?index-url|\s-i\s", text):
        index.pop("PIP_NO_INDEX", None)
        # The older variable yields to the option, and the newer one does not.
        if default := index.pop("UV_DEFAULT_INDEX", None):
            index["UV_INDEX_URL"] = indexes.address_of(default)
    return index


def _moves_datasets(job: Job) -> bool:
    return bool(re.search(r"\b(?:HF_HOME|XDG_CACHE_HOME)\b", job.script_text))


def container_defaults(job: Job) -> str:
    """Write the shell commands that follow the job's own exports, in its workdir."""
    settings = job.settings
    networks = (settings.network, *map(settings.docker.get, ("network", "network_mode")))
    shares_network = job.attachment.host_network or settings.slurm is not None
    # Under Slurm, a container shares the node's network.
    loopback = "host" in networks or (shares_network and not any(networks))
    checks, exports = [], []
    index = _wanted_index(job, has_folder=lambda _: False, loopback=loopback)
    for number, (name, value) in enumerate(index.items()):
        setting = _setting(name)
        own = "".join(f"${{{variable}+set}}" for variable in setting.variables)
        is_own = f'[ -n "{own}" ]'
        if setting.line:
            is_own += f" || grep -Eqs {shlex.quote(setting.line)} {_CONTAINER_FILES[setting.tool]}"
        # All are checked first, so that none is taken for the job's own.
        checks.append(f"mk_own_{number}=; if {is_own}; then mk_own_{number}=1; fi")
        exports.append(f'[ -n "$mk_own_{number}" ] || export {name}={shlex.quote(value)}')
    lines = [*checks, *exports]
    if job.host_inputs.hub_cache:
        # Only where the image sets them, since each one makes transformers print a warning.
        names = [name for name in OLD_HUB_CACHE_VARIABLES if name not in job.env]
        lines += [f'[ -z "${{{name}+set}}" ] || export {name}="$HF_HUB_CACHE"' for name in names]
    if not _moves_datasets(job):
        home = "${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"
        lines.append(f'export {_DATASETS}="${{{_DATASETS}:-{home}/datasets}}"')
    if has_package_step(settings):
        lines.append(f'[ ! -f "$HOME/{NO_SYNC}" ] || export UV_NO_SYNC=1')
    return "; ".join([*lines, ":"])


def host_defaults(job: Job, env: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to `env`, the variables of a job on the host."""
    index = _wanted_index(job, has_folder=os.path.exists, loopback=True)
    files = _host_files(job, env) if index else {}
    added = {}
    for name, value in index.items():
        setting = _setting(name)
        is_own = any(variable in env for variable in setting.variables)
        if setting.line:
            is_own = is_own or any(_has_line(path, setting.line) for path in files[setting.tool])
        if not is_own:
            added[name] = value
    if _DATASETS not in env and not _moves_datasets(job):
        caches = env.get("XDG_CACHE_HOME") or os.path.join(env["HOME"], ".cache")
        home = env.get("HF_HOME") or os.path.join(caches, "huggingface")
        added[_DATASETS] = os.path.join(home, "datasets")
    return added


def sets_pip_cache(job: Job, env: Mapping[str, str]) -> bool:
    """Whether a pip.conf of a job on the host names a cache."""
    return any(_has_line(path, PIP_CACHE_LINE) for path in _host_files(job, env)["PIP"])


def container_sets_pip_cache() -> str:
    """Write the shell command that tests the same in a container."""
    return f"grep -Eqs {shlex.quote(PIP_CACHE_LINE)} {_CONTAINER_FILES['PIP']}"


def _host_files(job: Job, env: Mapping[str, str]) -> dict[str, list[Path]]:
    home, workspace = Path(env["HOME"]), Path(env["MATRIXKIT_WORKSPACE"])
    workdir = workspace / job.workdir
    config = Path(env.get("XDG_CONFIG_HOME") or env.get("APPDATA") or home / ".config")
    pip_file = "pip.ini" if os.name == "nt" else "pip.conf"
    # A uv project's job has the slot's environment only on PATH.
    venv = Path(env.get("VIRTUAL_ENV") or workspace.parent / "venv")
    pip = [folder / pip_file for folder in (home / ".pip", config / "pip", venv)]
    uv = [config / "uv/uv.toml"]
    uv += [
        folder / name for folder in (workdir, workspace) for name in ("uv.toml", "pyproject.toml")
    ]
    # This machine's are part of the settings that we carry. Another machine's are like an image's.
    if job.host_inputs.is_from_elsewhere:
        pip += [Path("/etc/pip.conf"), Path("/etc/xdg/pip/pip.conf")]
        uv += [Path("/etc/uv/uv.toml")]
    return {
        "PIP": [*pip, workdir / env.get("PIP_CONFIG_FILE", "")],
        "UV": [*uv, workdir / env.get("UV_CONFIG_FILE", "")],
    }


def _has_line(path: Path, pattern: str) -> bool:
    with suppress(OSError):
        return any(re.match(pattern, line) for line in path.read_text("latin-1").splitlines())
    return False
