"""From a job's listing of its site folders to the Python packages that it had."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from matrixkit.judge.environments import INFO_FOLDER, Environment
from matrixkit.model.provenance import Package, Packages
from matrixkit.model.requirements import canonical
from matrixkit.source.revision import without_login

_SEED = "package 0 "
_VCS_URL = re.compile(r"git\+(?:https?|ssh|git|file)://\S+@[0-9a-f]{40,64}(?:#subdirectory=\S+)?")


def packages_used(
    report: Sequence[str],
    environments: Sequence[Environment],
    base_created: float,
    *,
    in_container: bool,
) -> Packages:
    """List those of the environments that the job used, or else all that its report has."""
    used = {each.prefix for each in environments if each.was_used}
    if not used:
        return read_packages(report, base_created)
    with_scripts = {each.prefix for each in environments if each.role == "script"}
    by_time = sorted(environments, key=lambda each: each.time)
    latest = {each.prefix: each for each in by_time if each.prefix in used}

    def weight(each: Environment) -> tuple[bool, int]:
        return each.prefix in with_scripts, len(each.package_lines)

    heaviest_first = sorted(latest.values(), key=weight, reverse=True)
    lines = [line for each in heaviest_first for line in each.package_lines]
    # A host's virtual environment has no age, so its report says what came with it.
    seeds = {line.removeprefix(_SEED) for line in report if line.startswith(_SEED)}
    if not in_container:
        # Set-up cannot change the machine's own Pythons, so they are like an image's.
        own = {line for each in latest.values() if each.in_slot for line in each.package_lines}
        seeds |= {posixpath.basename(line) for line in lines if line not in own}
    return read_packages(lines, base_created, seeds)


def read_packages(
    lines: Iterable[str], base_created: float, seeds: Collection[str] = ()
) -> Packages:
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
        if parts := INFO_FOLDER.fullmatch(folder):
            url = _vcs_url(direct_urls.get(folder, ""))
            package = Package(
                version=parts[2],
                preinstalled=installed_at <= base_created or folder in seeds,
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
