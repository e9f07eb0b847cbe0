"""Starting a job through its image's ENTRYPOINT.

The supervisor stays process 1. It runs the entry point with a small program as the command, which
runs the job and writes down its status. So the verdict does not rest on the entry point's own.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence

# Apptainer turns an image's ENTRYPOINT into this script.
APPTAINER_RUNSCRIPT = "/.singularity.d/runscript"
# Where `--nv` and `--rocm` put the driver's libraries.
APPTAINER_LIBRARIES = "/.singularity.d/libs"


def inner_program(
    command: Sequence[str],
    *,
    workdir: str,
    run_folder: str,
    bash_env_lines: Sequence[str],
    epilogue: Sequence[str],
) -> str:
    """The program that the entry point is given, less its first line."""
    notes, libraries = f"{run_folder}/entered", APPTAINER_LIBRARIES
    python = '"${mk_python:-$MATRIXKIT_WORKSPACE/.venv/bin/python}"'
    lines = [
        f"echo started >>{notes}",
        f"cd {shlex.quote(workdir)} || exit",
        *bash_env_lines,
        f'if [ -d {libraries} ]; then case ":$LD_LIBRARY_PATH:" in',
        f"  *:{libraries}:*) ;;",
        f'  *) export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{libraries}"',
        "esac; fi",
        "if ! mk_python=$(command -v python) && mk_python=$(command -v python3); then",
        f'  ln -sf "$mk_python" {run_folder}/python && PATH=$PATH:{run_folder}',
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
        call = f"{python} {shlex.join(epilogue)} >{run_folder}/epilogue"
        lines.append(f'[ -n "$mk_stopping" ] || {call}')
    return "\n".join([*lines, 'exit "$mk_status"', ""])
