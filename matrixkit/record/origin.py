"""Where a run took place. It tells shards of one run from others, and gives messages a link."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.files import read_chunks, sha256
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Value
from matrixkit.model.text import digest
from matrixkit.source.git import diff_names, head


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
    commit = head(root)
    return Origin(
        commit=commit,
        edits=_edits(root, commit),
        machine=socket.gethostname(),
        pipeline=_first_set("GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID"),
        url=pipeline_url(),
        in_ci=in_ci(),
    )


def _edits(root: Path, commit: str | None) -> str | None:
    """Digest the edited files' content, since a diff's text depends on git's config."""
    with suppress(UsageError):
        if commit and (names := diff_names(root, commit, ignore_submodules="untracked")):
            return digest([(name, _content(root / name)) for name in sorted(names)])
    return None


def _content(path: Path) -> object:
    if path.is_symlink():
        return os.readlink(path)
    if (path / ".git").exists():
        commit = head(path)
        return commit, _edits(path, commit)
    with suppress(OSError):
        return sha256(read_chunks(path))
    return None


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def pipeline_url() -> str | None:
    """Return the page of this run of GitHub Actions, GitLab, Buildkite or Jenkins."""
    env = os.environ
    if env.get("GITHUB_REPOSITORY") and env.get("GITHUB_RUN_ID"):
        server = env.get("GITHUB_SERVER_URL") or "https://github.com"
        return f"{server}/{env['GITHUB_REPOSITORY']}/actions/runs/{env['GITHUB_RUN_ID']}"
    return _first_set("CI_PIPELINE_URL", "BUILDKITE_BUILD_URL", "BUILD_URL")


def _first_set(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)
