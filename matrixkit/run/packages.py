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
    """Read the lines of `Sandbox.report`. Of packages with one name, Python imports the first."""
    direct_urls: dict[str, str] = {}
    installed = []
    for line in lines:
        match line.split(" ", 2):
            case "direct", folder, text:
                direct_urls.setdefault(folder, text)
            case "package", mtime, path if mtime.isdigit():
                installed.append((posixpath.basename(path), int(mtime)))
    found: Packages = {}
    for folder, installed_at in installed:
        if parts := _NAME.fullmatch(folder):
            url = _vcs_url(direct_urls.get(folder, ""))
            package = Package(
                version=parts[2],
                preinstalled=installed_at <= base_created,
                url=url,
                local=url is None and (folder in direct_urls or folder.endswith(".egg-info")),
            )
            found.setdefault(canonical(parts[1]), package)
    return dict(sorted(found.items()))


def _vcs_url(direct_url: str) -> str | None:
    with suppress(ValueError, KeyError, TypeError):
        about = json.loads(direct_url)
        url = about["url"] if about["url"].startswith("ssh:") else without_login(about["url"])
        url = f"{about['vcs_info']['vcs']}+{url}@{about['vcs_info']['commit_id']}"
        if "subdirectory" in about:
            url += f"#subdirectory={about['subdirectory']}"
        return url if _VCS_URL.fullmatch(url) else None
    return None
