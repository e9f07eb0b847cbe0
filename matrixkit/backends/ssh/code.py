"""The part of matrixkit that is sent to the SSH host, which has nothing installed."""

from __future__ import annotations

import io
import zipfile
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_PARTS = (
    *("__init__.py", "agent/*.py", "model/*.py", "source/*.py"),
    *("executors/*.py", "executors/host/*.py", "executors/pipes/*.bash"),
    *("backends/__init__.py", "backends/hub_cache.py", "backends/lock_folder.py"),
    *("backends/remote/__init__.py", "backends/remote/server.py", "backends/remote/wire.py"),
    *("backends/ssh/__init__.py", "backends/ssh/remote_host/*.py"),
)


@cache
def agent_code() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (path for pattern in _PARTS for path in _PACKAGE.glob(pattern)):
            archive.writestr(path.relative_to(_PACKAGE.parent).as_posix(), path.read_bytes())
    return packed.getvalue()
