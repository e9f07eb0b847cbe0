"""JSON as YAML, so that one parser gives the lines of both. Nearly all JSON is YAML already."""

from __future__ import annotations

import json
import re

# A backslash that is itself escaped, or the two escapes that stand for one character.
_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w")
# A JSON string may hold these as they are. YAML refuses them, or takes them for a line's end.
_RAW = re.compile("[\x7f-\x9f\u2028\u2029\ufffe\uffff]")


def is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def as_yaml(text: str) -> str:
    """Rewrite what YAML would refuse or misread in valid JSON. Each line stays where it is."""
    text = _ESCAPE.sub(_joined_surrogates, text)
    text = _RAW.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    # In JSON, a tab is never part of a string.
    return text.replace("\t", " ")


def _joined_surrogates(found: re.Match[str]) -> str:
    if found[0] == "\\\\":
        return found[0]
    character = json.loads(f'"{found[0]}"')
    return f"\\U{ord(character):08x}"
