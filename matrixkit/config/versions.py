"""Readers for the settings that name versions: `packages` and `python`."""

from __future__ import annotations

import re

from matrixkit.config import values
from matrixkit.config.document import Node
from matrixkit.model import requirements
from matrixkit.model.python_version import is_version

_LOGIN = re.compile(r"://[^/@\s]*:[^/@\s]*@|https?://[^/@\s]+@")
_PROGRAM = re.compile(r"[A-Za-z][\w.+-]*")
_FULL_PATH = re.compile(r"/|~/|[A-Za-z]:[/\\]")
_FROM_A_FILE = "write NAME @ URL, or install files, folders and lists in a set-up step"


def requirement(node: Node) -> str:
    """An empty one stands for none, so that one value of an axis can leave set-up's version."""
    text = values.text(node).strip()
    if _LOGIN.search(text):
        raise node.error(
            "a requirement's URL holds a login, which every record would keep",
            "leave it out, and install the package in a set-up step that has secrets",
        )
    if not text:
        return text
    try:
        parsed = requirements.parse(text)
        if parsed.marker:
            parsed.marker.evaluate()
    except (ValueError, KeyError):
        raise node.error(f"{text!r} is not a requirement", _fix_for(text)) from None
    is_file = not parsed.url and parsed.name.endswith((".whl", ".tar.gz", ".zip", ".txt"))
    if is_file or (parsed.url and "://" not in parsed.url):
        raise node.error(f"{text!r} names a file", _FROM_A_FILE)
    if is_version(parsed.name):
        raise node.error(f"{text!r} names no package", f"write it like numpy=={text}")
    return text


def _fix_for(text: str) -> str:
    if text.startswith("-"):
        return "put pip's options under env, as in PIP_INDEX_URL, and -r or -e in a set-up step"
    if text.startswith(("<", ">", "=", "!", "~=")):
        return "in [...] a comma ends an item, so put quotes around the whole requirement"
    if re.match(r"[\w+]+://|[./~]", text):
        return _FROM_A_FILE
    if re.search(r"\.[xX]\b", text):
        return "write * for any last part, as in numpy==2.*"
    if re.search(r"[\w*],?\s+[A-Za-z]", text.partition(";")[0]):
        return "give each one its own item of a list"
    return "write it as for pip, such as numpy==1.26.*, ray[default]>=2.9 or NAME @ URL"


def python(node: Node) -> str:
    text = values.label(node).strip()
    if is_version(text) or _PROGRAM.fullmatch(text) or _FULL_PATH.match(text):
        return text
    raise node.error(
        f"{text!r} is not a Python's version or full path",
        "write one such as 3.12, pypy3 or /usr/bin/python3.12",
    )
