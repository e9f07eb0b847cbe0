"""Running `check` in this process, and stand-ins for the programs that scripts launch."""

import os

from matrixkit.check.review import review

_LAUNCHERS = ("python", "python3", "torchrun", "colossalai", "pytest", "ctest", "trainer")
_HELPERS = ("pip", "pip3", "conda", "wget", "nvidia-smi")


def findings(project, today="2030-01-01"):
    result = review(project, project.cells, today)
    assert result.unread == ()
    return result.findings


def stand_ins(folder, launcher):
    """An environment in which launchers run the given shell text, and bash has pipefail."""
    programs = folder / "stand-ins"
    programs.mkdir(exist_ok=True)
    for name in (*_LAUNCHERS, *_HELPERS):
        (programs / name).write_text(f"#!/bin/sh\n{launcher if name in _LAUNCHERS else ''}\n")
        (programs / name).chmod(0o755)
    (folder / "pipefail.sh").write_text("set -o pipefail\n")
    return {"PATH": f"{programs}:{os.defpath}", "BASH_ENV": str(folder / "pipefail.sh")}
