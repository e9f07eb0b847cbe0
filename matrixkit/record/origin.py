"""Where a run took place. It tells shards from strangers, and gives messages their link."""

from __future__ import annotations

import os
import socket
from pathlib import Path

from matrixkit.model.settings import Value
from matrixkit.source.git import head


class Origin(Value, frozen=True, kw_only=True):
    commit: str | None = None
    machine: str | None = None
    # The CI pipeline that all shards of one run are jobs of, and its page.
    pipeline: str | None = None
    url: str | None = None
    in_ci: bool = False


def find_origin(root: Path) -> Origin:
    env = os.environ
    return Origin(
        commit=head(root),
        machine=socket.gethostname(),
        pipeline=env.get("GITHUB_RUN_ID") or env.get("CI_PIPELINE_ID") or None,
        url=pipeline_url(),
        in_ci=in_ci(),
    )


def in_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def pipeline_url() -> str | None:
    """From GitHub Actions, GitLab or Jenkins."""
    env = os.environ
    if env.get("GITHUB_REPOSITORY") and env.get("GITHUB_RUN_ID"):
        server = env.get("GITHUB_SERVER_URL") or "https://github.com"
        return f"{server}/{env['GITHUB_REPOSITORY']}/actions/runs/{env['GITHUB_RUN_ID']}"
    return env.get("CI_PIPELINE_URL") or env.get("BUILD_URL") or None
