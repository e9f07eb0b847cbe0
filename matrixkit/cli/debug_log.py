"""What matrixkit says about itself for a bug report, with secrets masked."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress

from matrixkit.agent.masking import Secrets

_SHORTEST_SECRET = 6
_URL = re.compile(r"\w+://[^/]+(/.+)")
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/\s]+@")
_secrets: Secrets | None = None


def use_secrets(secrets: Secrets) -> None:
    global _secrets
    _secrets = secrets


def mask(text: str) -> str:
    """Mask the run's secrets. Until a run names them, mask whatever could be one."""
    secrets = possible_secrets() if _secrets is None else _secrets
    return _URL_PASSWORD.sub(r"\1***@", secrets.mask_text(text))


def possible_secrets() -> Secrets:
    """Every variable's value but paths, as a broken config cannot say which are secret."""
    values = [value for value in os.environ.values() if not os.path.exists(value)]
    # A webhook's secret is the path of its URL, which HTTP libraries quote by itself.
    urls = filter(None, map(_URL.fullmatch, values))
    values += [url[1] for url in urls]
    return Secrets(value for value in values if len(value) >= _SHORTEST_SECRET)


def versions() -> str:
    import platform
    from importlib.metadata import PackageNotFoundError, version

    from matrixkit.model.distribution import DISTRIBUTION

    own = "(not installed)"
    with suppress(PackageNotFoundError):
        own = version(DISTRIBUTION)
    parts = [f"matrixkit {own}", f"Python {platform.python_version()}", platform.platform()]
    if "nox" in sys.modules:
        parts.append(f"Nox {version('nox')}")
    return ", ".join(parts)
