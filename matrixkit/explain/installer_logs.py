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
    """Return the packages whose pins were refused, as something asked for another version."""
    result = record.rows[0][1]
    log = record.file(result.log) if result.status.is_failure else None
    text = tail(log, _LOG_BYTES) if log else ""
    names = _PIP_CONFLICT.findall(text)
    if conflict := _UV_CONFLICT.search(text):
        names += _PIN.findall(conflict[1])
    return set(map(canonical, names))


def fetched_versions(record: Record) -> dict[str, str]:
    """Read package versions from the logs of a set-up that failed before it listed them."""
    logs = sorted((record.folder / SETUP_FOLDER).glob("*.log"), key=lambda log: log.stat().st_mtime)
    versions: dict[str, str] = {}
    for log in logs:
        for line in filter(_FETCHING.match, tail(log, _LOG_BYTES).splitlines()):
            versions |= {canonical(name): version for name, version in _FETCHED.findall(line)}
    return versions
