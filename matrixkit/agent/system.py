"""All that device probes ask of a machine. Their logic is then the same for any machine."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

_PCI_FILES = ("vendor", "device", "subsystem_device", "class")
_PCI_LINKS = ("driver", "iommu_group")


class System:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def cpus(self) -> int:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    def facts(self) -> dict[str, str]:
        return {
            "system": f"{platform.system()} {platform.release()}",
            "architecture": platform.machine(),
            "python": platform.python_version(),
        }

    def variable(self, name: str) -> str | None:
        return os.environ.get(name)

    def has_program(self, name: str) -> bool:
        return shutil.which(name) is not None

    def run(self, command: list[str], seconds: float) -> tuple[int, str, str] | None:
        """Run a command, and return its status, output and errors. None if it takes too long."""
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            # Not waited for: one that is stuck in a driver outlasts even SIGKILL.
            process.kill()
            return None
        return process.returncode, output, errors

    def absent(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not os.path.exists(self._root / path[1:])]

    def glob(self, pattern: str) -> list[str]:
        return sorted(f"/{path.relative_to(self._root)}" for path in self._root.glob(pattern[1:]))

    def pci_functions(self) -> list[dict[str, str]]:
        """List the PCI functions, each with the values of `_PCI_FILES` and `_PCI_LINKS`."""
        found = []
        for folder in sorted((self._root / "sys/bus/pci/devices").glob("*")):
            function = dict.fromkeys(_PCI_FILES + _PCI_LINKS, "")
            for name in _PCI_FILES:
                with suppress(OSError):
                    function[name] = (folder / name).read_text().strip()
            for name in _PCI_LINKS:
                with suppress(OSError):
                    function[name] = os.path.basename(os.readlink(folder / name))
            found.append(function)
        return found
