"""Replacing secrets in output, wherever the chunk boundaries fall."""

from __future__ import annotations

import base64
import html
import json
import os
import re
import shlex
from collections.abc import Iterable
from urllib.parse import quote

from matrixkit.agent.secret_search import Search, Span

MASK = b"***"
# Around a part of some text, this much is enough to recognise a secret that reaches into it.
CONTEXT = 64 << 10
# Many a line ends in the first letter of some secret. It is not held back for fewer than this.
_LEAST_HELD_AT_LINE_END = 4
_LINE = re.compile(rb"[^\r\n]+")
# Shorter lines of a multi-line secret, such as the braces of a JSON key, give nothing away.
_SHORTEST_LINE = 4
# Encoded, a shorter secret would match innocent text: when whole, and as part of a longer text.
_SHORTEST_ENCODED, _SHORTEST_EMBEDDED = 8, 12
# What each leaves as it is: strict quoting, Python's `quote`, Java, Go's paths, JavaScript's
# `encodeURIComponent` and `encodeURI`, and requests.
_SAFE_IN_URL = ("", "/", "*", "$&+=:@", "!*'()", "!#$&'()*+,/:;=?@", "!#$%&'()*+,/:;=?@[]")


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = tuple(values)
        self._search = Search(form for value in self.values for form in forms_of(value))

    def __bool__(self) -> bool:
        return self._search.longest > 0

    def mask_text(self, text: str, *, shortest: int = 1) -> str:
        """Mask the secrets in a text. Matches of fewer than `shortest` bytes are left."""
        if not self:
            return text
        data = _encode(text)
        spans = self.spans(data, shortest)
        return os.fsdecode(_masked(data, spans, 0, len(data))) if spans else text

    def mask_part(self, text: str, start: int, end: int, *, shortest: int = 1) -> str:
        """Mask `text[start:end]`, also for secrets that lie only partly inside it."""
        if not self:
            return text[start:end]
        before = _encode(text[max(0, start - CONTEXT) : start])
        part = _encode(text[start:end])
        data = before + part + _encode(text[end : end + CONTEXT])
        spans = self.spans(data, shortest)
        return os.fsdecode(_masked(data, spans, len(before), len(before) + len(part)))

    def spans(self, data: bytes, shortest: int = 1) -> list[Span]:
        """Find where the secrets lie, in order, with overlapping ones joined."""
        if len(data) < self._search.shortest:
            return []
        joined: list[Span] = []
        for start, end in sorted(self._search.spans(data)):
            if joined and start < joined[-1][1]:
                joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
            else:
                joined.append((start, end))
        return [(start, end) for start, end in joined if end - start >= shortest]

    def undecided_from(self, data: bytes) -> int:
        """Find where the end of the data begins to look like the start of a secret."""
        # Enough for the longest secret, wrapped in a narrow column of a wide table.
        offset = max(0, len(data) - 4096 - 20 * self._search.longest)
        return offset + self._search.undecided_from(data[offset:])


class Masker:
    """Masks one stream."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        # The end of the stream so far, which may start a secret, and how much of it is out already.
        self._kept = b""
        self._shown = 0
        self.has_masked = False

    @property
    def held(self) -> bytes:
        """What has been fed and has not come out yet."""
        return self._kept[self._shown :]

    def feed(self, data: bytes) -> bytes:
        if not self._secrets:
            return data
        data = self._kept + data
        keep_from = show_until = self._secrets.undecided_from(data)
        if _is_harmless_line_end(data[keep_from:]):
            show_until = len(data)
        return self._show(data, show_until, keep_from)

    def flush(self) -> bytes:
        return self._show(self._kept, len(self._kept), len(self._kept))

    def _show(self, data: bytes, until: int, keep_from: int) -> bytes:
        spans = [span for span in self._secrets.spans(data) if span[0] < until]
        until = max(until, self._shown, spans[-1][1] if spans else 0)
        self.has_masked = self.has_masked or bool(spans)
        shown = _masked(data, spans, self._shown, until)
        self._kept, self._shown = data[keep_from:], until - keep_from
        return shown


def _is_harmless_line_end(held: bytes) -> bool:
    if b"\n" not in held and b"\r" not in held:
        return False
    letters = re.sub(rb"\x1b\[[0-9;]*\w|[\s|'\"]|\xe2\x94[\x82\x83]", b"", held)
    return len(letters) < _LEAST_HELD_AT_LINE_END


def _masked(data: bytes, spans: list[Span], start: int, end: int) -> bytes:
    """Mask the spans in `data[start:end]`. A secret on several lines leaves as many."""
    parts = []
    for span_start, span_end in spans:
        if span_end > start and span_start < end:
            hidden = data[max(start, span_start) : min(end, span_end)]
            parts += [data[start:span_start], _LINE.sub(MASK, hidden)]
            start = span_end
    return b"".join([*parts, data[start:end]])


def _encode(text: str) -> bytes:
    """Encode as the environment's values were decoded, where the text allows it."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace")


def forms_of(value: str) -> set[bytes]:
    value = value.strip()
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_LINE]
    texts = [value, *lines, *_in_url(value), *_in_json(value), *_in_code(value), *_in_markup(value)]
    texts += _shortened(value)
    # As it reads once output that is not UTF-8 has been decoded.
    texts.append(os.fsencode(value).decode(errors="replace"))
    forms = {os.fsencode(text) for text in texts} | _encoded(os.fsencode(value))
    return {form for form in forms if form.strip()}


def _shortened(value: str) -> list[str]:
    """As pytest shows a long text in a failed comparison, and once more cut in its summary."""
    if len(value) <= 28 or "\n" in value:
        return []
    start = f"{value[:12]}..."
    return [start + value[-13:][:length] for length in range(14)]


def _in_url(value: str) -> set[str]:
    forms = {quote(os.fsencode(value), safe=safe) for safe in _SAFE_IN_URL}
    forms |= {form.replace("%20", "+") for form in forms}
    forms |= {form.replace("~", "%7E") for form in forms}
    forms |= {re.sub("%..", lambda escape: escape[0].lower(), form) for form in forms}
    # A URL that is itself a parameter of another.
    return forms | {quote(quote(os.fsencode(value), safe=""))}


def _in_json(value: str) -> list[str]:
    in_ascii = json.dumps(value)[1:-1]
    in_unicode = json.dumps(value, ensure_ascii=False)[1:-1]
    return [
        in_ascii,
        in_unicode,
        # As PHP, Go and .NET write it.
        in_ascii.replace("/", "\\/"),
        re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", in_unicode),
        re.sub("[<>&+'`]", lambda found: f"\\u{ord(found[0]):04X}", in_ascii),
        # JSON inside a JSON string.
        json.dumps(in_ascii)[1:-1],
    ]


def _in_code(value: str) -> list[str]:
    quoted = shlex.quote(value)
    return [
        repr(value)[1:-1],
        ascii(value)[1:-1],
        repr(os.fsencode(value))[2:-1],
        value if quoted == value else quoted[1:-1],
        # As bash writes it for `set -x`, `printf %q` and `export -p`.
        value.replace("'", "'\\''"),
        re.sub(r"""([ !"$&'()*,;<>?\[\\\]^`{|}])""", r"\\\1", value),
        re.sub(r'(["$\\`])', r"\\\1", value),
    ]


def _in_markup(value: str) -> list[str]:
    in_text = html.escape(value, quote=False)
    in_attribute = in_text.replace('"', "&quot;")
    apostrophes = [in_attribute.replace("'", each) for each in ("&#x27;", "&#39;", "&apos;")]
    return [in_text, in_attribute, *apostrophes]


def _encoded(value: bytes) -> set[bytes]:
    if len(value) < _SHORTEST_ENCODED:
        return set()
    # With the line feed that `echo` adds.
    forms = {base64.b64encode(whole).rstrip(b"=") for whole in (value, value + b"\n")}
    if len(value) >= _SHORTEST_EMBEDDED:
        # What stays the same whatever surrounds it, as in the header for `user:token`.
        for skip in range(3):
            part = value[skip:]
            forms.add(base64.b64encode(part[: len(part) // 3 * 3]))
    url_safe = {form.replace(b"+", b"-").replace(b"/", b"_") for form in forms}
    in_url = {quote(form, safe="").encode() for form in forms}
    return forms | url_safe | in_url | {value.hex().encode()}
