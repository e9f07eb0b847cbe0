"""From a job's listing of its site folders to the Python packages that it had."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress

from matrixkit.model.provenance import Package, Packages
from matrixkit.source.revision import without_login

_NAME = re.compile(r"([A-Za-z0-9][\w.]*)-(\d[\w.!+]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")
_VCS_URL = re.compile(r"git\+(?:https?|ssh|git|file)://\S+@[0-9a-f]{40,64}(?:#subdirectory=\S+)?")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def read_packages(lines: Iterable[str], base_created: float) -> Packages:
    """Lines are `package MTIME PATH` and `direct NAME JSON`. The first of a name is imported."""
    split = [line.split(" ", 2) for line in lines if line.count(" ") >= 2]
    direct = {name: text for kind, name, text in reversed(split) if kind == "direct"}
    found: Packages = {}
    for kind, mtime, path in split:
        folder = posixpath.basename(path)
        if kind == "package" and mtime.isdigit() and (parts := _NAME.fullmatch(folder)):
            url = _vcs_url(direct.get(folder, ""))
            package = Package(
                version=parts[2],
                preinstalled=int(mtime) <= base_created,
                url=url,
                local=url is None and (folder in direct or folder.endswith(".egg-info")),
            )
            found.setdefault(canonical(parts[1]), package)
    return dict(sorted(found.items()))


def _vcs_url(direct_url: str) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        about = json.loads(direct_url)
        url = about["url"] if about["url"].startswith("ssh:") else without_login(about["url"])
        url = f"{about['vcs_info']['vcs']}+{url}@{about['vcs_info']['commit_id']}"
        url += f"#subdirectory={about['subdirectory']}" if "subdirectory" in about else ""
        return url if _VCS_URL.fullmatch(url) else None
    return None
