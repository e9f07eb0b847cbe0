"""The images that a Dockerfile starts from."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping

from matrixkit.source.frozen import Files

_INSTRUCTION = re.compile(
    r"^[ \t]*(?:ARG[ \t]+(?P<arg>\w+)=(?P<value>\S*)"
    r"|FROM(?:\s|\\\s)+(?:--\S+(?:\s|\\\s)+)*(?P<image>[^\s\\]+)(?:[ \t]+AS[ \t]+(?P<stage>\S+))?)",
    re.IGNORECASE | re.MULTILINE,
)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")


def path_in(folder: str) -> str:
    return posixpath.normpath(f"{folder}/Dockerfile")


def text_in(source: Files, folder: str) -> str:
    files = source.only([path_in(folder)]).files
    return b"".join(source.content(files[0])).decode(errors="surrogateescape") if files else ""


def bases(text: str) -> list[str]:
    return list(dict.fromkeys(reference for reference, _ in _bases(text)))


def pinned(text: str, digests: Mapping[str, str]) -> str:
    for reference, (start, end) in reversed(list(_bases(text))):
        if reference in digests:
            text = f"{text[:start]}{reference}@{digests[reference]}{text[end:]}"
    return text


def _bases(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    arguments: dict[str, str] = {}
    stages = {"scratch"}
    has_begun = False

    def expanded(written: str) -> str:
        return _VARIABLE.sub(lambda v: arguments.get(v[1] or v[2]) or v[3] or "", written)

    for found in _INSTRUCTION.finditer(text):
        # A continued line of another instruction, such as a script's `from x import y`.
        if text[: found.start()].rstrip().endswith("\\"):
            continue
        if found["image"]:
            has_begun = True
            reference = expanded(found["image"]).strip("\"'")
            if reference and reference.lower() not in stages:
                yield reference, found.span("image")
            stages.add((found["stage"] or "").lower())
        elif not has_begun:
            arguments[found["arg"]] = expanded(found["value"].strip("\"'"))
