"""What the logs of pip and uv say about a restored cell."""

from __future__ import annotations

import re

from matrixkit.agent.log import tail
from matrixkit.record.format import SETUP_FOLDER
from matrixkit.record.record import Record
from matrixkit.run.packages import canonical

_LOG_BYTES = 256 << 10
_PIP_CONFLICT = re.compile(r"The user requested \(constraint\) ([\w.-]+)==")
_UV_CONFLICT = re.compile(r"No solution found when resolving(.*)", re.DOTALL)
_PIN = re.compile(r"([\w.-]+)==")
_FETCHED = re.compile(r"([A-Za-z][\w.-]*?)(?:-|==)(\d+(?:\.\d+)+(?:\.?(?:a|b|rc|post|dev)\d+)*)")
_FETCHING = re.compile(r"\s*(?:Downloading|Using cached|Processing|Successfully installed|\+) ")


def refused_pins(record: Record) -> set[str]:
    """The packages that could not be held to a version, as something else asked for another."""
    result = record.rows[0][1]
    log = record.file(result.log) if result.status.is_failure else None
    text = tail(log, _LOG_BYTES) if log else ""
    names = _PIP_CONFLICT.findall(text)
    names += _PIN.findall(found[1]) if (found := _UV_CONFLICT.search(text)) else []
    return set(map(canonical, names))


def fetched_versions(record: Record) -> dict[str, str]:
    """For a run whose set-up failed, so that it never listed its packages."""
    logs = sorted((record.folder / SETUP_FOLDER).glob("*.log"), key=lambda log: log.stat().st_mtime)
    lines = (line for log in logs for line in tail(log, _LOG_BYTES).splitlines())
    return {
        canonical(name): version
        for line in filter(_FETCHING.match, lines)
        for name, version in _FETCHED.findall(line)
    }
