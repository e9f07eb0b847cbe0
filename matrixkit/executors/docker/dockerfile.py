"""Reading a Dockerfile: its stages, its images, and what in it needs BuildKit."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Build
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
_MOUNT = re.compile(r"--mount=(\S+)")
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_HEREDOC = re.compile(r"\d*<<-?([^<]*)")
_ARITHMETIC = re.compile(r"\(\(.*?\)\)")
_MOST_LINKS = 40
# The value of a platform argument while the engine is not known.
_UNKNOWN = "\0"
# A name with one of these depends on such a value, or on an expression that is not read here.
_UNRESOLVED = re.compile(r"[\0${}]")
# Builders take these without an ARG.
_PREDEFINED = re.compile(r"(?i:(?:https?|ftp|no|all)_proxy)|BUILDKIT_\w+|SOURCE_DATE_EPOCH")
# Docker's own front end. What it adds to the legacy builder is looked for feature by feature.
_USUAL_SYNTAX = re.compile(r"(?:^|/)docker/dockerfile(?:-upstream)?(?:[:@]|$)")
# An engine that knows --link ignores it, which changes only how layers are cached.
_FLAGS = {"RUN": set(), "COPY": {"from", "chown", "link"}, "ADD": {"chown", "link"}}
_GIT_SOURCE = re.compile(r"""(?:^|[\s"])(?:git@|git://|ssh://|https?://[^\s"]+\.git(?:[#\s"]))""")
_FIRST_PODMAN_WITH_HEREDOCS = (5, 0)
_VARIANTS = {"armv6l": "v6", "armv7l": "v7"}


class Instruction(Struct, frozen=True):
    """Less any ONBUILD before it. `start` and `rest_start` are offsets in the Dockerfile."""

    name: str
    flags: dict[str, str]
    rest: str
    start: int
    rest_start: int
    # The word that ends each of its heredocs.
    heredocs: list[str]
    # The keys of each --mount.
    mounts: list[dict[str, str]]


@dataclass(frozen=True)
class Source:
    """An image or an earlier stage, which a stage starts from or copies from."""

    reference: str
    span: tuple[int, int]
    # Its position, if it is a stage.
    stage: int | None
    # From `FROM --platform`.
    platform: str = ""

    @property
    def is_resolved(self) -> bool:
        return not _UNRESOLVED.search(self.reference)

    @property
    def is_image(self) -> bool:
        return self.stage is None and self.reference.lower() not in ("", "scratch")


@dataclass
class Stage:
    base: Source
    name: str | None = None
    # What it copies or mounts.
    copied: list[Source] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)

    @property
    def sources(self) -> list[Source]:
        return [self.base, *self.copied]


class Obstacle(NamedTuple):
    """Why there is no BuildKit to build with, or only one that is too old."""

    why: str
    fix: str

    def error(self, what: str) -> MachineError:
        return MachineError(f"{what}, which needs BuildKit; {self.why}", self.fix, cause="buildkit")


def in_checkout(root: Path, build: Build) -> str:
    """Read the Dockerfile where no source is frozen. Empty if it cannot be read."""
    try:
        return (root / build.dockerfile).read_bytes().decode(errors="replace")
    except OSError:
        return ""


def read(source: Files, path: str) -> str:
    """Read a file's text, through any links. Empty if the source does not hold it."""
    for _ in range(_MOST_LINKS):
        if not (files := source.only([path]).files):
            break
        if files[0].link is None:
            return b"".join(source.content(files[0])).decode(errors="surrogateescape")
        path = posixpath.normpath(posixpath.join(posixpath.dirname(path), files[0].link))
    return ""


def bases(text: str, args: Mapping[str, str] | None = None) -> list[str]:
    """List the images of all stages, less those whose names depend on the engine's platform."""
    return _references(stages(text, args))


def needed_bases(text: str, build: Build, platform: Mapping[str, str] | None = None) -> list[str]:
    """List only those that the image is made from."""
    return _references(stages_for(text, build, platform))


def bases_to_pin(text: str, build: Build) -> list[str]:
    """Other targets are other builds. With none, the legacy builder runs every stage."""
    return needed_bases(text, build) if build.target else bases(text, build.args)


def pinned(text: str, digests: Mapping[str, str], args: Mapping[str, str] | None = None) -> str:
    for image in sorted(images_in(stages(text, args)), key=lambda each: each.span, reverse=True):
        if image.reference in digests:
            start, end = image.span
            text = f"{text[:start]}{image.reference}@{digests[image.reference]}{text[end:]}"
    return text


def undeclared_args(text: str, build: Build) -> list[str]:
    """Name the args that the build would ignore."""
    if other_syntax(text):
        return []
    declared = {word.partition("=")[0] for word in _arg_words(text)}
    declared.update(PLATFORM_ARGUMENTS)
    return [name for name in build.args if name not in declared and not _PREDEFINED.fullmatch(name)]


def _arg_words(text: str) -> list[str]:
    """List each `NAME` and `NAME=default` of its ARG instructions."""
    written = (each.rest for each in instructions(text) if each.name == "ARG")
    return [word for rest in written for word in rest.split()]


def other_syntax(text: str) -> str | None:
    """Name its front end, unless that is Docker's own. Another may read any language."""
    syntax = directives(text)[0].get("syntax")
    return syntax if syntax and not _USUAL_SYNTAX.search(syntax) else None


def without_syntax(text: str) -> str:
    """Turn the `# syntax` line into a comment, below the directives that it would else end."""
    found, end = directives(text)
    others = "".join(f"# {name}={value}\n" for name, value in found.items() if name != "syntax")
    return f"{others}#\n{text[end:]}"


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
        mounts = list(map(_mount_keys, _MOUNT.findall(found[2])))
        yield Instruction(name, flags, rest, found.start(1), found.start(3), heredocs, mounts)
        for word in heredocs:
            last_line = re.compile(rf"^\t*{re.escape(word)}\r?$", re.MULTILINE).search(text, at)
            at = last_line.end() if last_line else at


def stages(text: str, args: Mapping[str, str] | None = None) -> list[Stage]:
    """`args` are the build's own, and may hold the platform's."""
    given = args or {}
    arguments = {name: given.get(name, _UNKNOWN) for name in PLATFORM_ARGUMENTS}
    found: list[Stage] = []
    names: dict[str, int] = {}

    def expanded(written: str) -> str:
        value = _VARIABLE.sub(lambda v: arguments.get(v[1] or v[2]) or v[3] or "", written)
        return value.strip("\"'")

    for each in instructions(text):
        words = each.rest.split()
        if each.name == "ARG" and not found:
            for name, equals, default in (word.partition("=") for word in _WORD.findall(each.rest)):
                if name in given or equals:
                    arguments[name] = given.get(name, expanded(default))
        elif each.name == "FROM" and words:
            reference = expanded(words[0])
            span = (each.rest_start, each.rest_start + len(words[0]))
            platform = expanded(each.flags.get("platform", ""))
            found.append(Stage(Source(reference, span, names.get(reference.lower()), platform)))
            if len(words) == 3:
                found[-1].name = words[2].lower()
                names[words[2].lower()] = len(found) - 1
        elif found:
            found[-1].instructions.append(each)
            found[-1].copied += _copied_by(each, text)
    # BuildKit lets a stage copy from a later one.
    for stage in found:
        stage.copied = [_with_stage(source, names) for source in stage.copied]
    return found


def _copied_by(instruction: Instruction, text: str) -> Iterator[Source]:
    at = instruction.start
    for keys in (instruction.flags, *instruction.mounts):
        if reference := keys.get("from", "").strip("\"'"):
            flag = re.compile(f"(?i:from)=[\"']*({re.escape(reference)})")
            found = flag.search(text, at) or flag.search(text, instruction.start)
            assert found
            at = found.end()
            yield Source(reference, found.span(1), None)


def _with_stage(source: Source, names: Mapping[str, int]) -> Source:
    name = source.reference.lower()
    return replace(source, stage=int(name) if name.isdecimal() else names.get(name))


def _mount_keys(written: str) -> dict[str, str]:
    fields = (field.partition("=") for field in written.split(","))
    return {key.lower(): value for key, _, value in fields}


def needed_stages(all_stages: list[Stage], target: str | None = None) -> set[int]:
    """Return the positions of the target or last stage, and of those that it may be made from."""
    positions = range(len(all_stages))
    waiting = list(positions[-1:])
    if target:
        waiting = [at for at in positions if all_stages[at].name == target.lower()]
    needed = set()
    while waiting:
        if (position := waiting.pop()) in needed or position not in positions:
            continue
        needed.add(position)
        for source in all_stages[position].sources:
            if source.stage is not None:
                waiting.append(source.stage)
            elif not source.is_resolved:
                waiting += range(position)
    return needed


def stages_for(text: str, build: Build, platform: Mapping[str, str] | None = None) -> list[Stage]:
    """List the stages that the image may be made from."""
    all_stages = stages(text, {**(platform or {}), **build.args})
    return [all_stages[at] for at in sorted(needed_stages(all_stages, build.target))]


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


def images_in(some_stages: list[Stage]) -> list[Source]:
    sources = (source for stage in some_stages for source in stage.sources)
    return [source for source in sources if source.is_image and source.is_resolved]


def _references(some_stages: list[Stage]) -> list[str]:
    return list(dict.fromkeys(image.reference for image in images_in(some_stages)))


def _one_line_each(text: str) -> str:
    """Blank out comments and continuations, so that every offset still holds."""
    escape = directives(text)[0].get("escape", "\\")
    continuation = re.compile(re.escape(escape) + r"[ \t\r]*\n\s*")
    for pattern in (_COMMENT, continuation):
        text = pattern.sub(lambda found: " " * len(found[0]), text)
    return text.replace("\t", " ")


def check_buildable(
    text: str, podman: tuple[int, ...] | None, obstacle: Obstacle, where: str = ""
) -> None:
    """Refuse a Dockerfile that the engine's older builder would build wrongly, or fail on halfway.

    `where` names the text in the error, if it is not the Dockerfile itself.
    """
    if syntax := other_syntax(text):
        raise obstacle.error(f"the Dockerfile uses the syntax {syntax}")
    for instruction in instructions(text):
        if feature := _buildkit_feature(instruction, podman):
            line = text.count("\n", 0, instruction.start) + 1
            raise obstacle.error(f"{where or f'line {line} of the Dockerfile'} uses {feature}")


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
    at = max(directives(text)[1], 1 if text.startswith("\ufeff") else 0)
    declared = "".join(f'ARG {name}="{value}"\n' for name, value in values.items() if name in text)
    return text[:at] + declared + text[at:]


def build_arguments(text: str, values: Mapping[str, str]) -> dict[str, str]:
    """Pick the values that a bare ARG would empty. An ARG with a default keeps that."""
    words = _arg_words(text)
    with_default = {word.partition("=")[0] for word in words if "=" in word}
    return {name: value for name, value in values.items() if name in set(words) - with_default}
