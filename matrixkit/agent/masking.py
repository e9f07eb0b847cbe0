"""Replacing secrets in output, wherever the chunk boundaries fall."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote

MASK = b"***"
# Shorter lines of a multi-line secret, such as the braces of a JSON key, give nothing away.
_SHORTEST_LINE = 4
# Encoded, a shorter secret would match innocent text.
_SHORTEST_ENCODED = 12


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        forms = {os.fsencode(form) for value in values for form in _forms(value) if form.strip()}
        self._forms = sorted(forms, key=len, reverse=True)
        self._any = re.compile(b"|".join(map(re.escape, self._forms)))

    def __bool__(self) -> bool:
        return bool(self._forms)

    def mask_text(self, text: str) -> str:
        return os.fsdecode(self.split(os.fsencode(text), final=True)[0]) if self else text

    def split(self, data: bytes, *, final: bool) -> tuple[bytes, bytes]:
        """The data that is safe to show, masked, and the end that may be a secret's start."""
        cut = len(data) if final else self._undecided_from(data)
        if not any(form in data for form in self._forms):
            return data[:cut], data[cut:]
        parts, shown = [], 0
        for match in self._any.finditer(data):
            if match.start() >= cut:
                break
            parts += [data[shown : match.start()], MASK]
            shown = match.end()
        cut = max(cut, shown)
        return b"".join([*parts, data[shown:cut]]), data[cut:]

    def _undecided_from(self, data: bytes) -> int:
        cut = len(data)
        for form in self._forms:
            at = data.find(form[:1], max(0, len(data) - len(form) + 1))
            while 0 <= at < cut and not form.startswith(data[at:]):
                at = data.find(form[:1], at + 1)
            if 0 <= at < cut:
                cut = at
        return cut


class Masker:
    """Masks one stream."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        shown, self._held = self._secrets.split(self._held + data, final=False)
        return shown

    def flush(self) -> bytes:
        shown, self._held = self._secrets.split(self._held, final=True)
        return shown


def _forms(value: str) -> list[str]:
    """A secret as it appears in plain output, a URL, JSON, base64, or a shell trace."""
    value = value.strip()
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_LINE]
    in_url = quote(os.fsencode(value), safe="")
    quoted = (json.dumps(value)[1:-1], value.replace("'", "'\\''"))
    return [value, *lines, in_url, *quoted, *_in_base64(os.fsencode(value))]


def _in_base64(value: bytes) -> list[str]:
    """What stays the same whatever surrounds it, as in the header for `user:token`."""
    parts = (value[skip:] for skip in range(3) if len(value) >= _SHORTEST_ENCODED)
    return [base64.b64encode(part[: len(part) // 3 * 3]).decode() for part in parts]
