"""Where the builder that docker-py drives differs from BuildKit, which `docker build` uses."""

from __future__ import annotations

import re
from collections.abc import Mapping

from matrixkit.executors.docker import dockerfile
from matrixkit.executors.docker.dockerfile import PLATFORM_ARGUMENTS, Instruction
from matrixkit.model.errors import BuildError

USE_BUILDKIT = "build it with docker buildx, and name it under image"
# Docker's own front end. What it adds to the legacy builder is looked for feature by feature.
_USUAL_SYNTAX = re.compile(r"(?:^|/)docker/dockerfile(?:-upstream)?(?:[:@]|$)")
# An engine that knows --link ignores it, which changes only how layers are cached.
_FLAGS = {"RUN": set(), "COPY": {"from", "chown", "link"}, "ADD": {"chown", "link"}}
_GIT_SOURCE = re.compile(r"""(?:^|[\s"])(?:git@|git://|ssh://|https?://[^\s"]+\.git(?:[#\s"]))""")
_FIRST_PODMAN_WITH_HEREDOCS = (5, 0)
_VARIANTS = {"armv6l": "v6", "armv7l": "v7"}


def check(text: str, podman: tuple[int, ...] | None, where: str = "") -> None:
    """Refuse a Dockerfile that this engine would build wrongly, or fail on halfway.

    `where` names the text in the error, if it is not the Dockerfile itself.
    """
    syntax = dockerfile.directives(text)[0].get("syntax")
    if syntax and not _USUAL_SYNTAX.search(syntax):
        raise _refusal("the Dockerfile", f"the syntax {syntax}")
    for instruction in dockerfile.instructions(text):
        if feature := _buildkit_feature(instruction, podman):
            line = text.count("\n", 0, instruction.start) + 1
            raise _refusal(where or f"line {line} of the Dockerfile", feature)


def _refusal(where: str, feature: str) -> BuildError:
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
