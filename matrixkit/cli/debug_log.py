"""The debug log that `-v` turns on, and the masking that it shares with the crash log."""

from __future__ import annotations

import logging
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.masking import Secrets
from matrixkit.model.distribution import DISTRIBUTION
from matrixkit.model.possible_secrets import mask_url_passwords, possible_secrets
from matrixkit.model.text import plain

_log = logging.getLogger("matrixkit")
_FORMAT = "%(asctime)s.%(msecs)03d %(name)s [%(threadName)s] %(message)s"
_secrets: Secrets | None = None


class _MaskingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(mask(super().format(record)))


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop the line. The default is to print its arguments, unmasked."""


_handler = _Handler()
_handler.setFormatter(_MaskingFormatter(_FORMAT, "%H:%M:%S"))


def configure(*, verbose: bool) -> None:
    """Send what matrixkit logs to standard error if `verbose`, and otherwise nowhere."""
    # Nox prints all that reaches the root logger.
    _log.propagate = False
    _log.handlers = [_handler if verbose else logging.NullHandler()]
    _log.setLevel(logging.DEBUG if verbose else logging.WARNING)
    if verbose:
        _handler.stream = sys.stderr
        _log_invocation()


def is_on() -> bool:
    return _handler in _log.handlers


def move_to(path: Path) -> None:
    """Continue the log in a new file."""
    if not is_on():
        return
    _log.debug("the debug log continues in %s", path)
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        _handler.setStream(path.open("w", encoding="utf-8"))
        _log_invocation()


def move_to_stderr() -> None:
    """Close the file that `move_to` opened, if any."""
    if not is_on():
        return
    file, _handler.stream = _handler.stream, sys.stderr
    if file is not sys.stderr:
        with suppress(OSError):
            file.close()


def _log_invocation() -> None:
    _log.debug("%s", versions())
    _log.debug("started as: %s", shlex.join(sys.argv))


def use_secrets(secrets: Secrets) -> None:
    global _secrets
    _secrets = secrets


def mask(text: str) -> str:
    """Mask the run's secrets. Until a run names them, mask whatever could be one."""
    secrets = possible_secrets() if _secrets is None else _secrets
    return mask_url_passwords(secrets.mask_text(text))


def own_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(DISTRIBUTION)
    except PackageNotFoundError:
        return "(not installed)"


def versions() -> str:
    import platform
    from importlib.metadata import version

    parts = [f"matrixkit {own_version()}", f"Python {platform.python_version()}"]
    parts.append(platform.platform())
    if "nox" in sys.modules:
        parts.append(f"Nox {version('nox')}")
    return ", ".join(parts)
