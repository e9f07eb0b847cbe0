"""The shell program that a container reads from its standard input: the supervisor and the job."""

from __future__ import annotations

import os
import posixpath
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files

from matrixkit.agent.supervise import GRACE_SECONDS
from matrixkit.executors import downloads
from matrixkit.executors.environment import (
    constraint_variables,
    container_defaults,
    container_sets_pip_cache,
    interactive_program,
    job_environment,
    pipefail_startup,
)
from matrixkit.executors.file_times import PROJECT_FILES, FileTimes, has_uv_cache, inside
from matrixkit.executors.protocol import INPUTS_FOLDER, Folder, Job
from matrixkit.executors.python_hooks import PTH_NAME, hook_files, pth_text, python_path
from matrixkit.model.limits import MAX_JUNIT_BYTES
from matrixkit.model.package_notes import PYTHONS
from matrixkit.model.settings import Settings
from matrixkit.model.shell import Script
from matrixkit.source.frozen import MICROSECONDS

ARTIFACTS = "/matrixkit/artifacts"
INPUTS = f"/matrixkit/{INPUTS_FOLDER}"
HUB_CACHE = "/matrixkit/hub"
DOWNLOADS = "/matrixkit/downloads"
# For a user who has no home in the image.
SPARE_HOME = "/matrixkit/home"
# A tmpfs, so that scripts and CA bundles are in no snapshot.
RUN_FOLDER = "/matrixkit/run"
# What we keep in a snapshot about that snapshot.
NOTES = "/matrixkit/notes"
# Loading a locale would take head longer than its work.
BOOTSTRAP = ["sh", "-c", 'read -r size && eval "$(LC_ALL=C head -c "$size")"', "matrixkit"]
SHELL_READY = b"shell-ready\n"
_BASH_ENV = f"{RUN_FOLDER}/bash-env"
_BASH_ENV_AFTER_ENTRYPOINT = f"{RUN_FOLDER}/bash-env-entered"
# In memory, and emptied as soon as it has been read.
_VARIABLES = f"{RUN_FOLDER}/variables"
_WAIT_FOR_SHELL = (
    f"""umask 077; {{ export -p; echo 'cd "$PWD"'; }} >{_VARIABLES} && echo shell-ready; """
    "while command -p sleep 3600 || [ $? -gt 128 ]; do :; done"
)
# Keeps a container running for `shell_command`.
WAIT_FOR_SHELL = ("/bin/sh", "-c", _WAIT_FOR_SHELL)
_FILES_IN_A_CALL = 200
# Apptainer turns an image's ENTRYPOINT into this script.
APPTAINER_RUNSCRIPT = "/.singularity.d/runscript"
# Where `--nv` and `--rocm` put the driver's libraries.
APPTAINER_LIBRARIES = "/.singularity.d/libs"


def folder_path(folder: Folder) -> str:
    return f"/matrixkit/{folder}"


def cache_paths(settings: Settings, home: str) -> dict[str, str]:
    """Return where a container finds each of its caches."""
    paths = {}
    for name, path in settings.caches.items():
        if path.startswith("~/"):
            path = home + path[1:]
        paths[name] = posixpath.join(settings.workspace, path)
    return paths


def for_job(
    job: Job,
    image_env: Mapping[str, str],
    caches: Mapping[str, str],
    host_folders: Collection[str],
    *,
    entrypoint: Sequence[str] = (),
    times: FileTimes | None = None,
    instead: Sequence[str] = (),
    end_mark: bytes = b"",
    preamble: Sequence[str] = (),
) -> bytes:
    """Write a job's program. What the job adds to the `host_folders` goes to their owners.

    With an `entrypoint`, the script is started through that.
    With `instead`, the script is only written, and that command runs in its place.
    With an `end_mark`, the output ends in that, and the container then waits for a line.
    The `preamble` runs first, and may replace functions of the supervisor.
    """
    assert job.script is not None
    workspace = job.settings.workspace
    hub_cache = HUB_CACHE if job.host_inputs.hub_cache else ""
    env = job_environment(
        job, workspace=workspace, artifacts=ARTIFACTS, hub_cache=hub_cache, caches=caches
    )
    beside = {**job.script.all_files, **hook_files(job.python_hooks)}
    written = {f"{RUN_FOLDER}/{name}": text for name, text in beside.items()}
    ca_paths = sorted({str(path) for path in job.host_inputs.ca_files.values()})
    bundles = {path: f"{RUN_FOLDER}/ca-{n}.pem" for n, path in enumerate(ca_paths)}
    written |= {target: _bundle(path) for path, target in bundles.items()}
    for name, path in job.host_inputs.ca_files.items():
        env.setdefault(name, bundles[str(path)])
    inherited = env.get("BASH_ENV", image_env.get("BASH_ENV"))
    bash_env_lines = []
    if job.script.pipefail:
        written[_BASH_ENV] = pipefail_startup(inherited)
        if entrypoint:
            written[_BASH_ENV_AFTER_ENTRYPOINT] = pipefail_startup("$MATRIXKIT_BASH_ENV")
            bash_env_lines = _setting_bash_env(inherited)
        else:
            env["BASH_ENV"] = _BASH_ENV
    if job.settings.constraints:
        pins = f"{RUN_FOLDER}/constraints.txt"
        written[pins] = "\n".join(job.settings.constraints)
        env |= constraint_variables(pins, {**image_env, **env})
    if job.python_hooks and not job.keeps_python_path:
        own_path = env.get("PYTHONPATH", image_env.get("PYTHONPATH"))
        env["PYTHONPATH"] = python_path(RUN_FOLDER, own_path, ":")
    exports = " ".join(shlex.quote(f"{name}={value}") for name, value in env.items())
    workdir = posixpath.normpath(f"{workspace}/{job.workdir}")
    command, clock_interval = script_command(job.script), _clock_interval(job)
    if instead:
        command, clock_interval = tuple(instead), ""
    additions = list(preamble)
    if job.new_folders:
        additions.append(shlex.join(["mkdir", "-p", *job.new_folders]))
    if entrypoint:
        inner = _inner_program(command, workdir, bash_env_lines, job.epilogue)
        additions += [_shell_file("entrypoint.sh"), f"mk_inner={shlex.quote(inner)}"]
    elif job.epilogue:
        additions.append(f"mk_epilogue() {{ {_epilogue_call(job.epilogue)}; }}")
    calls = list(_file_time_calls(times or FileTimes(), job.settings, caches))
    if calls:
        enter = f"mk_folder={RUN_FOLDER}; cd {shlex.quote(workspace)}"
        additions += [_shell_file("times.sh"), enter, *calls]
    if job.needed_outputs:
        additions.append(f"mk_require_inputs {INPUTS}")
    additions += _gathering_results(job)
    additions += _sharing_downloads(job)
    grace = str(round(GRACE_SECONDS * 10))
    arguments = (grace, RUN_FOLDER, ARTIFACTS, workdir, *(entrypoint or command))
    return _framed(
        f"mk_report_warnings {NOTES}",
        *additions,
        *(
            f"printf %s {shlex.quote(text)} >{path} || mk_problem 'cannot write {path}'"
            for path, text in written.items()
        ),
        # A device's visibility variable in the image would hide the devices that were attached.
        f"mk_exports() {{ unset CUDA_VISIBLE_DEVICES; export {exports}; }}",
        f"mk_defaults() {{ {container_defaults(job)}; }}",
        *(f"mk_note_earlier_files {shlex.quote(folder)}" for folder in host_folders),
        _define_restore(host_folders, ""),
        f"mk_clock_interval={clock_interval}",
        f"mk_end_mark={shlex.quote(end_mark.decode())}",
        f"mk_run {shlex.join(arguments)}",
    )


def _gathering_results(job: Job) -> list[str]:
    """Write the definitions through which the supervisor calls `results.sh`."""
    before, after = [], []
    if job.python_hooks in ("cell", "environments"):
        before.append(shlex.join(["mk_add_pth", PTH_NAME, pth_text(RUN_FOLDER)]))
    if job.junit:
        before.append(shlex.join(["mk_note_junit", *job.junit]))
        target = f"{folder_path('results')}/junit"
        after.append(shlex.join(["mk_copy_junit", target, str(MAX_JUNIT_BYTES + 1), *job.junit]))
    if not before:
        return []
    return [
        _shell_file("results.sh"),
        f"mk_before_job() {{ {'; '.join(before)}; }}",
        f"mk_after_job() {{ {'; '.join([*after, ':'])}; }}",
    ]


def _sharing_downloads(job: Job) -> list[str]:
    """Write the definitions through which the supervisor calls `downloads/container.sh`."""
    tools = downloads.tools_of(job)
    if not tools:
        return []
    before, after = [], ["mk_keep_downloads"]
    if "pip" in tools:
        share = shlex.join(["mk_share_pip", *downloads.PIP_FOLDERS])
        exports = _export(downloads.PIP_VARIABLES)
        before.append(f"! {container_sets_pip_cache()} && {share} && {exports}")
    if "uv" in tools:
        before.append(f"mk_share_uv && {_export(downloads.UV_VARIABLES)}")
    if job.is_step:
        after.append(f"mk_report_downloads {DOWNLOADS} >&4")
    return [
        downloads.shell_functions("wheels.sh", "container.sh"),
        f"mk_downloads={DOWNLOADS}",
        f"mk_before_installing() {{ {'; '.join(before)}; }}",
        f"mk_after_installing() {{ {'; '.join(after)}; }}",
    ]


def _export(env: Mapping[str, str]) -> str:
    return shlex.join(["export", *(f"{name}={value}" for name, value in env.items())])


def _setting_bash_env(inherited: str | None) -> list[str]:
    """Write lines that make BASH_ENV ours after the entry point, and keep one that it set."""
    return [
        f'if [ "${{BASH_ENV-}}" = {shlex.quote(inherited or "")} ]',
        f"then export BASH_ENV={_BASH_ENV}",
        'else export MATRIXKIT_BASH_ENV="${BASH_ENV:-/dev/null}"',
        f"export BASH_ENV={_BASH_ENV_AFTER_ENTRYPOINT}",
        "fi",
    ]


def _clock_interval(job: Job) -> str:
    """Choose the seconds between timestamps. They take a process, so long limits get none."""
    limit = min(job.settings.timeout or 3600, job.settings.silence_timeout or 3600)
    return f"{min(10, max(0.25, limit / 10)):g}" if limit < 3600 else ""


def script_command(script: Script) -> tuple[str, ...]:
    return (*script.program, f"{RUN_FOLDER}/{script.file_name}", *script.args)


def shell_command(script: Script) -> list[str]:
    """Return a command that reads a line, then starts a shell with the job's variables."""
    enter = f'read -r _; . {_VARIABLES}; : >{_VARIABLES}; exec "$@" 2>&1'
    return ["sh", "-c", enter, "sh", *interactive_program(script)]


def restore_ownership(host_folders: Iterable[str], uid: int, earlier: Iterable[int]) -> bytes:
    """Write a program that gives a user's files, less the `earlier` inodes, to each owner."""
    return _framed(
        *(f"mk_earlier_{inode}=1" for inode in earlier),
        _define_restore(host_folders, str(uid)),
        "mk_restore_all_owners",
        "echo exit 0 >&4",
    )


def _define_restore(host_folders: Iterable[str], uid: str) -> str:
    """Define the function that restores ownership. No `uid` means the container's own."""
    calls = "".join(f"mk_restore_owner {shlex.quote(folder)} {uid}; " for folder in host_folders)
    return f"mk_restore_all_owners() {{ {calls}:; }}"


def idle() -> bytes:
    """Write a program that prints a line, and ends when it is told to stop."""
    return _framed("echo idle", "read -r _ <&3", "echo exit 0 >&4")


def print_user() -> bytes:
    """Write a program that prints uid, gid, name and home. The last two may be empty."""
    return _framed(
        'mk_name=$(id -un) || mk_name=; [ -w "$HOME" ] && [ "$HOME" != / ] || HOME=',
        'printf "%s\\n" "$(id -u)" "$(id -g)" "$mk_name" "$HOME"',
        "echo exit 0 >&4",
    )


def _framed(*lines: str) -> bytes:
    # In braces, a program that was cut short is a syntax error rather than half a job.
    program = os.fsencode("\n".join(["{", _shell_file("supervisor.sh"), *lines, "}"]))
    return b"%d\n%s" % (len(program), program)


@cache
def _shell_file(name: str) -> str:
    return files("matrixkit.executors.docker").joinpath(name).read_text()


@cache
def _bundle(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read().replace("\0", "")


def _file_time_calls(
    times: FileTimes, settings: Settings, caches: Mapping[str, str]
) -> Iterator[str]:
    """Write the calls of `times.sh` that set the files' times. They run in the workspace."""
    for time in sorted({*times.exactly, *times.at_least}):
        yield "mk_use_time {} {:06}".format(*divmod(time, MICROSECONDS))
        yield from _calls("mk_set_time_exactly", times.exactly.get(time, []))
        yield from _calls("mk_set_time_at_least", times.at_least.get(time, []))
    for folder in inside(settings.workspace, caches.values()):
        if times.has_changes:
            yield shlex.join(["mk_age_files_from_the_future", f"./{folder}"])
        for start in range(0, len(times.leftovers), _FILES_IN_A_CALL):
            patterns = times.leftovers[start : start + _FILES_IN_A_CALL]
            tests = [word for pattern in patterns for word in ("-o", "-path", pattern)]
            yield shlex.join(["mk_remove_leftovers", f"./{folder}", *tests[1:]])
    if has_uv_cache(settings.caches):
        yield shlex.join(["mk_renew", *PROJECT_FILES])


def _calls(function: str, paths: list[str]) -> Iterator[str]:
    for start in range(0, len(paths), _FILES_IN_A_CALL):
        yield shlex.join([function, *(f"./{p}" for p in paths[start : start + _FILES_IN_A_CALL])])


def _epilogue_call(epilogue: Sequence[str]) -> str:
    """Write the commands that run it. An image may have no Python but one that uv got."""
    return (
        f'mk_any=$mk_python; [ -n "$mk_any" ] || read -r mk_any <"$HOME/{PYTHONS}"; '
        f'"${{mk_any:-$MATRIXKIT_WORKSPACE/.venv/bin/python}}" {shlex.join(epilogue)}'
    )


def _inner_program(
    command: Sequence[str], workdir: str, bash_env_lines: Sequence[str], epilogue: Sequence[str]
) -> str:
    """Write the program that the image's ENTRYPOINT is given, less its first line.

    It runs the job and writes down its status, so the verdict does not rest on the entry point's.
    """
    notes, libraries = f"{RUN_FOLDER}/entered", APPTAINER_LIBRARIES
    lines = [
        f"echo started >>{notes}",
        f"cd {shlex.quote(workdir)} || exit",
        *bash_env_lines,
        f'if [ -d {libraries} ]; then case ":$LD_LIBRARY_PATH:" in',
        f"  *:{libraries}:*) ;;",
        f'  *) export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{libraries}"',
        "esac; fi",
        "if ! mk_python=$(command -v python) && mk_python=$(command -v python3); then",
        f'  ln -sf "$mk_python" {RUN_FOLDER}/python && PATH=$PATH:{RUN_FOLDER}',
        "fi",
        f'echo "python $mk_python" >>{notes}',
        # It outlasts a job that is being stopped, and adds no message of its own to the output.
        "mk_stopping=; trap mk_stopping=1 TERM; exec 5>&2 2>/dev/null",
        f"(exec {shlex.join(command)} 2>&5 5>&-)",
        "mk_status=$?",
        f'echo "ended $mk_status" >>{notes}',
    ]
    if epilogue:
        # Here, because it must see the environment that the script had.
        call = f"{{ {_epilogue_call(epilogue)}; }} >{RUN_FOLDER}/epilogue"
        lines.append(f'[ -n "$mk_stopping" ] || {call}')
    return "\n".join([*lines, 'exit "$mk_status"', ""])
