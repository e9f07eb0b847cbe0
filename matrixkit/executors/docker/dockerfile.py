"""The images that a Dockerfile starts from, or copies from."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping

from matrixkit.source.frozen import Files

_COMMENT = re.compile(r"^\ufeff?[ \t]*#.*|\ufeff", re.MULTILINE)
_CONTINUATION = re.compile(r"\\[ \t\r]*\n\s*")
_INSTRUCTION = re.compile(
    r"^ *(?:ARG +(?P<arguments>.*)"
    r"|FROM +(?:--\S+ +)*(?P<image>\S+)(?: +AS +(?P<stage>\S+))?"
    r"|COPY +(?:--\S+ +)*--from=(?P<copied>[^\s$]+)\s)",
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

    for found in _INSTRUCTION.finditer(_one_line_each(text)):
        if found["image"]:
            has_begun = True
            reference = expanded(found["image"]).strip("\"'")
            if reference and reference.lower() not in stages:
                yield reference, found.span("image")
            stages.add((found["stage"] or "").lower())
        elif copied := found["copied"]:
            if not copied.isdigit() and copied.lower() not in stages:
                yield copied, found.span("copied")
        elif not has_begun:
            for name, value in re.findall(r"(\w+)=(\S*)", found["arguments"]):
                arguments[name] = expanded(value.strip("\"'"))


def _one_line_each(text: str) -> str:
    """Blanks take the place of comments and continuations, so that every offset still holds."""
    for pattern in (_COMMENT, _CONTINUATION):
        text = pattern.sub(lambda found: " " * len(found[0]), text)
    return text.replace("\t", " ")
