"""The ways in which ordinary tools write a secret: escaped, quoted or encoded."""

from __future__ import annotations

import base64
import html
import json
import os
import re
import shlex
from urllib.parse import quote

# Shorter lines of a multi-line secret, such as the braces of a JSON key, give nothing away.
_SHORTEST_LINE = 4
# Encoded, a shorter secret would match innocent text: when whole, and as part of a longer text.
_SHORTEST_ENCODED, _SHORTEST_EMBEDDED = 8, 12
# What each leaves as it is: strict quoting, Python's `quote`, Java, Go's paths, JavaScript's
# `encodeURIComponent` and `encodeURI`, and requests.
_SAFE_IN_URL = ("", "/", "*", "$&+=:@", "!*'()", "!#$&'()*+,/:;=?@", "!#$%&'()*+,/:;=?@[]")


def forms_of(value: str) -> set[bytes]:
    value = value.strip()
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= _SHORTEST_LINE]
    texts = [value, *lines, *_in_url(value), *_in_json(value), *_in_code(value), *_in_markup(value)]
    # As it reads once output that is not UTF-8 has been decoded.
    texts.append(os.fsencode(value).decode(errors="replace"))
    forms = {os.fsencode(text) for text in texts} | _encoded(os.fsencode(value))
    return {form for form in forms if form.strip()}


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
