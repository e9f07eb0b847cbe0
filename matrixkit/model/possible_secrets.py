"""Masking for when no config has yet said which variables are secrets."""

from __future__ import annotations

import os
import re
from functools import cache

from matrixkit.agent.masking import Secrets

_SHORTEST_SECRET = 6
_URL = re.compile(r"\w+://[^/]+(/.+)")
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/\s]+@")


@cache
def possible_secrets() -> Secrets:
    """Every variable's value but paths, as a broken config cannot say which are secret."""
    values = [value for value in os.environ.values() if not os.path.exists(value)]
    # A webhook's secret is the path of its URL, which HTTP libraries quote by itself.
    urls = filter(None, map(_URL.fullmatch, values))
    values += [url[1] for url in urls]
    return Secrets(value for value in values if len(value) >= _SHORTEST_SECRET)


def mask_url_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text)


def mask_possible_secrets(text: str) -> str:
    return mask_url_passwords(possible_secrets().mask_text(text))
