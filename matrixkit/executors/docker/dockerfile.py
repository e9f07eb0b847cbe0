"""Reading a Dockerfile: its instructions, its stages, and the images that it starts from."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from matrixkit.source.frozen import Files

# BuildKit defines these by itself, from the engine's platform.
PLATFORM_ARGUMENTS = tuple(
    side + part for side in ("BUILD", "TARGET") for part in ("PLATFORM", "OS", "ARCH", "VARIANT")
)
_DIRECTIVE = re.compile(
    r"\ufeff?[ \t]*#[ \t]*(syntax|escape|check)[ \t]*=[ \t]*(\S.*?)[ \t\r]*\n", re.IGNORECASE
)
_COMMENT = re.compile(r"^\ufeff?[ \t]*#.*|\ufeff", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ *(?:ONBUILD +)?(\w+) +((?:--\S+ +)*)(.*)", re.IGNORECASE | re.M)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^}]*))?\})")
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_HEREDOC = re.compile(r"\d*<<-?([^<]*)")
_ARITHMETIC = re.compile(r"\(\(.*?\)\)")
_MOST_LINKS = 40
# The value of a platform argument while the engine is not known.
_UNKNOWN = "\0"


@dataclass(frozen=True)
class Instruction:
    """Less any ONBUILD before it. `start` and `rest_start` are offsets in the Dockerfile."""

    name: str
    flags: dict[str, str]
    rest: str
    start: int
    rest_start: int
    # The word that ends each of its heredocs.
    heredocs: list[str]


@dataclass(frozen=True)
class Source:
    """An image or an earlier stage, which a stage starts from or copies from."""

    reference: str
    span: tuple[int, int]
    # Its position, if it is a stage.
    stage: int | None

    @property
    def is_image(self) -> bool:
        return self.stage is None and self.reference.lower() not in ("", "scratch")


@dataclass
class Stage:
    base: Source
    copied: list[Source] = field(default_factory=list)


def path_in(folder: str) -> str:
    return posixpath.normpath(f"{folder}/Dockerfile")


def text_in(source: Files, folder: str) -> str:
    return read(source, path_in(folder))


def read(source: Files, path: str) -> str:
    """Read a file's text, through any links. Empty if the source does not hold it."""
    for _ in range(_MOST_LINKS):
        if not (files := source.only([path]).files):
            break
        if files[0].link is None:
            return b"".join(source.content(files[0])).decode(errors="surrogateescape")
        path = posixpath.normpath(posixpath.join(posixpath.dirname(path), files[0].link))
    return ""


def bases(text: str) -> list[str]:
    """List the images that it uses, less those whose names depend on the engine's platform."""
    return list(dict.fromkeys(image.reference for image in _images(text)))


def pinned(text: str, digests: Mapping[str, str]) -> str:
    for image in reversed(list(_images(text))):
        if image.reference in digests:
            start, end = image.span
            text = f"{text[:start]}{image.reference}@{digests[image.reference]}{text[end:]}"
    return text


def directives(text: str) -> tuple[dict[str, str], int]:
    """Return the parser directives at the top, and the offset at which they end."""
    found, end = {}, 0
    while directive := _DIRECTIVE.match(text, end):
        found[directive[1].lower()] = directive[2]
        end = directive.end()
    return found, end


def instructions(text: str) -> Iterator[Instruction]:
    lines, at = _one_line_each(text), 0
    while found := _INSTRUCTION.search(lines, at):
        name, rest, at = found[1].upper(), found[3].strip(), found.end()
        flags = dict(flag[2:].partition("=")[::2] for flag in found[2].split())
        heredocs = _heredocs(rest) if name in ("RUN", "COPY", "ADD") else []
        yield Instruction(name, flags, rest, found.start(1), found.start(3), heredocs)
        for word in heredocs:
            last_line = re.compile(rf"^\t*{re.escape(word)}\r?$", re.MULTILINE).search(text, at)
            at = last_line.end() if last_line else at


def stages(text: str) -> list[Stage]:
    arguments = dict.fromkeys(PLATFORM_ARGUMENTS, _UNKNOWN)
    found: list[Stage] = []
    names: dict[str, int] = {}

    def expanded(written: str) -> str:
        value = _VARIABLE.sub(lambda v: arguments.get(v[1] or v[2]) or v[3] or "", written)
        return value.strip("\"'")

    for each in instructions(text):
        words = each.rest.split()
        if each.name == "ARG" and not found:
            for name, value in re.findall(r"(\w+)=(\S*)", each.rest):
                arguments[name] = expanded(value)
        elif each.name == "FROM" and words:
            reference = expanded(words[0])
            span = (each.rest_start, each.rest_start + len(words[0]))
            found.append(Stage(Source(reference, span, names.get(reference.lower()))))
            if len(words) == 3:
                names[words[2].lower()] = len(found) - 1
        elif each.name == "COPY" and found and "$" not in (each.flags.get("from") or "$"):
            reference = each.flags["from"]
            start = text.index(f"--from={reference}", each.start) + len("--from=")
            stage = int(reference) if reference.isdecimal() else names.get(reference.lower())
            found[-1].copied.append(Source(reference, (start, start + len(reference)), stage))
    return found


def needed_stages(all_stages: list[Stage]) -> set[int]:
    """Return the positions of the last stage, and of those that it is made from."""
    needed = {len(all_stages) - 1}
    for position, stage in reversed(list(enumerate(all_stages))):
        if position in needed:
            needed.update(s.stage for s in (stage.base, *stage.copied) if s.stage is not None)
    return needed


def _heredocs(command: str) -> list[str]:
    if _is_json_list(command):
        return []
    words = _WORD.findall(_ARITHMETIC.sub("", command))
    ends = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if opened := _HEREDOC.fullmatch(word):
            ends.append((opened[1] or following).strip("\"'"))
    return ends


def _is_json_list(command: str) -> bool:
    try:
        return command.startswith("[") and isinstance(json.loads(command), list)
    except ValueError:
        return False


def _images(text: str) -> Iterator[Source]:
    for stage in stages(text):
        for source in (stage.base, *stage.copied):
            if source.is_image and _UNKNOWN not in source.reference:
                yield source


def _one_line_each(text: str) -> str:
    """Blank out comments and continuations, so that every offset still holds."""
    escape = directives(text)[0].get("escape", "\\")
    continuation = re.compile(re.escape(escape) + r"[ \t\r]*\n\s*")
    for pattern in (_COMMENT, continuation):
        text = pattern.sub(lambda found: " " * len(found[0]), text)
    return text.replace("\t", " ")
