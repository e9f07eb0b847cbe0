"""Where a run took place. It tells shards from strangers, and gives messages their link."""

from __future__ import annotations

import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path

from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Value
from matrixkit.model.text import digest
from matrixkit.source.git import git, head


class Origin(Value, frozen=True, kw_only=True):
    commit: str | None = None
    # Tells one set of uncommitted edits to tracked files from another.
    edits: str | None = None
    machine: str | None = None
    # The CI pipeline that all shards of one run are jobs of, and its page.
    pipeline: str | None = None
    url: str | None = None
    in_ci: bool = False


def find_origin(root: Path) -> Origin:
    env, commit = os.environ, head(root)
    return Origin(
        commit=commit,
        edits=_edits(root, commit),
        machine=socket.gethostname(),
        pipeline=env.get("GITHUB_RUN_ID") or env.get("CI_PIPELINE_ID") or None,
        url=pipeline_url(),
        in_ci=in_ci(),
    )


def _edits(root: Path, commit: str | None) -> str | None:
    """By content, as the text of a diff depends on each machine's git config."""
    options = ("-z", "--name-only", "--no-renames", "--relative", "--ignore-submodules=untracked")
    with suppress(UsageError):
        if commit and (names := git(root, "diff", *options, commit, "--").split("\0")[:-1]):
            return digest([(name, _content(root / name)) for name in sorted(names)])
    return None


def _content(path: Path) -> object:
    if path.is_symlink():
        return os.readlink(path)
    if (path / ".git").exists():
        return (commit := head(path)), _edits(path, commit)
    with suppress(OSError), path.open("rb") as file:
        content = hashlib.sha256()
        while chunk := file.read(1 << 20):
            content.update(chunk)
        return content.hexdigest()
    return None


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def pipeline_url() -> str | None:
    """From GitHub Actions, GitLab or Jenkins."""
    env = os.environ
    if env.get("GITHUB_REPOSITORY") and env.get("GITHUB_RUN_ID"):
        server = env.get("GITHUB_SERVER_URL") or "https://github.com"
        return f"{server}/{env['GITHUB_REPOSITORY']}/actions/runs/{env['GITHUB_RUN_ID']}"
    return env.get("CI_PIPELINE_URL") or env.get("BUILD_URL") or None
