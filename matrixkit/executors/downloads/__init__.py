"""The download cache, which pip and uv share across a checkout's jobs, outside its snapshots.

Only what came from an index is shared. A wheel that was built depends on its image and on the
packages around it, and may be the project's own code. Index pages are asked for again, so a step
that runs sees the releases of that moment.

pip keeps downloads and builds in separate folders, so it gets a cache of links to the shared ones.
uv mixes them, and renames between its folders. It keeps its usual cache, to which `wheels.sh` adds
the shared wheels for the time of the job.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

from matrixkit.executors.protocol import Job

# For `--clear-cache`.
NAME = "downloads"
TITLE = "pip's and uv's downloads"
# Before and since pip 23.3.
PIP_FOLDERS = ("http", "http-v2")
# A newer pip would believe an index page for as long as its headers allow.
PIP_VARIABLES = {"PIP_REFRESH_PACKAGE": ":all:"}
# Linked files would be changed in the cache by a job that edits them, or be lost with it.
UV_VARIABLES = {"UV_LINK_MODE": "copy"}
UV_LINK_MODES = ("", "copy", "clone")
# For `grep -E` and `re` alike. It matches a line of a pip.conf.
PIP_CACHE_LINE = "^[ \t]*cache[-_]dir[ \t]*[=:]"
INSTALLER = re.compile(r"\b(?:pip[3x]?|uvx?)\b")
# What shows that a script looks after the tool's cache itself.
_OWN_CACHE = {
    "pip": re.compile(r"XDG_CACHE_HOME|\.cache/pip|\bconfig\b.*cache-dir|\bpip3? +cache +purge"),
    "uv": re.compile(r"(?:link-mode|LINK_MODE)\W+(?:sym|hard)link"),
}
_LARGE_GB = 20


def tools_of(job: Job) -> list[str]:
    """Name the tools whose downloads the job may share, as far as its script and `env` show."""
    # It only lays files on. One with an allocation and no script is for a shell.
    if job.script is None and not job.allocation:
        return []
    text = job.script_text
    if not (job.is_step or job.follows_step or INSTALLER.search(text)):
        return []
    own_variables = {"pip": "PIP_NO_CACHE_DIR", "uv": "UV_NO_CACHE"}
    return [
        tool
        for tool, variable in own_variables.items()
        if variable not in job.env and not _OWN_CACHE[tool].search(text)
    ]


@cache
def shell_functions(*names: str) -> str:
    """Join these files without their comments, as each job is sent a copy."""
    text = "".join((files(__name__) / name).read_text() for name in names)
    return re.sub(r"(?m)^ *#.*\n", "", text)


def size_warning(report: Iterable[str]) -> str | None:
    """Read a step's report, and warn if the cache has grown large."""
    for line in report:
        found = re.fullmatch(r"downloads (\d{1,15})", line)
        if found and (gigabytes := int(found[1]) >> 20) >= _LARGE_GB:
            return (
                f"warning: the cache of {TITLE} has grown to {gigabytes} GB; "
                f"to empty it, run with --clear-cache {NAME}"
            )
    return None
