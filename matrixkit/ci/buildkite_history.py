"""Finds the Buildkite build that last kept its results. An agent's own token cannot list builds."""

from __future__ import annotations

import os
from typing import Any
from uuid import UUID

import msgspec
import requests

_TOKEN = "BUILDKITE_API_TOKEN"
_BUILD_VARIABLES = (
    "BUILDKITE_ORGANIZATION_SLUG",
    "BUILDKITE_PIPELINE_SLUG",
    "BUILDKITE_BUILD_NUMBER",
)
_TIMEOUT = 60


class NoHistory(Exception):
    """Says why. It never stops a run."""


class _Build(msgspec.Struct):
    id: UUID
    number: int
    pull_request: dict[str, Any] | None = None


def last_build(name: str, branch: str) -> str:
    """Return the id of the branch's latest earlier build that has `name` in its meta-data."""
    env = os.environ
    if not env.get(_TOKEN, "").strip():
        raise NoHistory(f"give this job a token with the scope read_builds, as {_TOKEN}")
    if unset := [each for each in _BUILD_VARIABLES if not env.get(each)]:
        raise NoHistory(f"{unset[0]} is unset")
    organization, pipeline, number = (env[each] for each in _BUILD_VARIABLES)
    # Buildkite's own command line reads this variable too.
    server = (env.get("BUILDKITE_REST_API_ENDPOINT") or "https://api.buildkite.com").rstrip("/")
    query = {"branch": branch, f"meta_data[{name}]": "true", "per_page": "100"}
    try:
        reply = requests.get(
            f"{server}/v2/organizations/{organization}/pipelines/{pipeline}/builds",
            params={**query, "exclude_jobs": "true", "exclude_pipeline": "true"},
            headers={"Authorization": f"Bearer {env[_TOKEN].strip()}"},
            timeout=_TIMEOUT,
        )
        if not reply.ok:
            raise NoHistory(f"Buildkite refused to list the builds: {reply.status_code}")
        builds = msgspec.json.decode(reply.content, type=list[_Build])
        # A fork's pull request can set any meta-data, from a branch of any name.
        earlier = [each for each in builds if each.number < int(number) and not each.pull_request]
    except (requests.RequestException, ValueError, msgspec.DecodeError) as error:
        # Its text may hold the token.
        raise NoHistory(f"the builds could not be listed ({type(error).__name__})") from None
    if not earlier:
        raise NoHistory("no earlier build of this branch has left any")
    return str(max(earlier, key=lambda each: each.number).id)
