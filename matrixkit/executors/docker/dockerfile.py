"""Reading a Dockerfile: its stages, its images, and what in it needs BuildKit."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from matrixkit.executors.docker import dockerfile
from matrixkit.model.errors import BuildError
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
USE_BUILDKIT = "build it with docker buildx, and name it under image"
# Docker's own front end. What it adds to the legacy builder is looked for feature by feature.
_USUAL_SYNTAX = re.compile(r"(?:^|/)docker/dockerfile(?:-upstream)?(?:[:@]|$)")
# An engine that knows --link ignores it, which changes only how layers are cached.
_FLAGS = {"RUN": set(), "COPY": {"from", "chown", "link"}, "ADD": {"chown", "link"}}
_GIT_SOURCE = re.compile(r"""(?:^|[\s"])(?:git@|git://|ssh://|https?://[^\s"]+\.git(?:[#\s"]))""")
_FIRST_PODMAN_WITH_HEREDOCS = (5, 0)
_VARIANTS = {"armv6l": "v6", "armv7l": "v7"}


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


def check_buildable(text: str, podman: tuple[int, ...] | None, where: str = "") -> None:
    """Refuse a Dockerfile that this engine would build wrongly, or fail on halfway.

    `where` names the text in the error, if it is not the Dockerfile itself.
    """
    syntax = dockerfile.directives(text)[0].get("syntax")
    if syntax and not _USUAL_SYNTAX.search(syntax):
        raise _needs_buildkit("the Dockerfile", f"the syntax {syntax}")
    for instruction in dockerfile.instructions(text):
        if feature := _buildkit_feature(instruction, podman):
            line = text.count("\n", 0, instruction.start) + 1
            raise _needs_buildkit(where or f"line {line} of the Dockerfile", feature)


def _needs_buildkit(where: str, feature: str) -> BuildError:
    problem = f"{where} uses {feature}, which needs BuildKit; matrixkit has the legacy builder"
    return BuildError(problem, f"write it without that, or {USE_BUILDKIT}")


def _buildkit_feature(instruction: Instruction, podman: tuple[int, ...] | None) -> str | None:
    name = instruction.name
    if name not in _FLAGS:
        return None
    knows_heredocs = podman and podman >= _FIRST_PODMAN_WITH_HEREDOCS
    if instruction.heredocs and not knows_heredocs:
        return f"a heredoc in {name}"
    if name == "ADD" and _GIT_SOURCE.search(instruction.rest):
        return "a git repository in ADD"
    # Podman honours a flag or refuses it.
    if not podman and (flags := sorted(instruction.flags.keys() - _FLAGS[name])):
        return f"{name} --{flags[0]}"
    return None


def uses_platform(text: str) -> bool:
    return any(name in text for name in PLATFORM_ARGUMENTS)


def platform_values(os_name: str, architecture: str, machine: str) -> dict[str, str]:
    """Compute the platform arguments. `architecture` is in Go's words, `machine` in uname's."""
    variant = _VARIANTS.get(machine, "")
    platform = "/".join(filter(None, (os_name, architecture, variant)))
    parts = (platform, os_name, architecture, variant)
    return dict(zip(PLATFORM_ARGUMENTS, parts * 2, strict=True))


def with_platform(text: str, values: Mapping[str, str]) -> str:
    """Declare the platform arguments before the first stage, as BuildKit does unasked."""
    at = max(dockerfile.directives(text)[1], 1 if text.startswith("\ufeff") else 0)
    declared = "".join(f'ARG {name}="{value}"\n' for name, value in values.items() if name in text)
    return text[:at] + declared + text[at:]


def build_arguments(text: str, values: Mapping[str, str]) -> dict[str, str]:
    """Pick the values that a bare ARG would empty. An ARG with a default keeps that."""
    written = (each.rest for each in dockerfile.instructions(text) if each.name == "ARG")
    words = [word for rest in written for word in rest.split()]
    with_default = {word.partition("=")[0] for word in words if "=" in word}
    return {name: value for name, value in values.items() if name in set(words) - with_default}
