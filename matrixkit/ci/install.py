"""The commands with which a workflow installs matrixkit. They never ask an index for it by name."""

from __future__ import annotations

import ipaddress
import re
import shlex
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import SplitResult, quote, urlsplit
from urllib.request import url2pathname

import msgspec
import yaml

from matrixkit.config.ci import HOSTED, Workflow
from matrixkit.model.distribution import DISTRIBUTION
from matrixkit.plan.project import Project

_EXTRAS = {"kubernetes": "kubernetes", "tpu_vm": "tpu"}
_URL_TO_FILL_IN = "git+https://HOST/OWNER/REPOSITORY@COMMIT"
_NETWORK_SCHEMES = ("https", "http", "ssh", "git")
_INSTALLER = re.compile(r"\b(pip[\d.]*|pipx|uv|uvx|poetry|pdm|pipenv)\b")
_REQUIREMENT = re.compile(
    r"(?P<name>(nox[-_.]+)?matrixkit)\s*(\[[^\]]*\])?\s*((?P<url>@\s*\w[\w+]*:.*)|[<>=!~;(@].*)?",
    re.IGNORECASE,
)
_OLD_EGG = re.compile(r"[#&]egg=matrixkit(?![\w.-])", re.IGNORECASE)
# After these, `matrixkit` is a folder or the like, and no requirement.
_OPTIONS_WITH_A_PATH = ("-e", "--editable", "-f", "--find-links", "-t", "--target", "--prefix")


class _VcsInfo(msgspec.Struct):
    vcs: str
    commit_id: str


class _ArchiveInfo(msgspec.Struct):
    hashes: dict[str, str] = {}
    # The older form, `sha256=...`.
    hash: str | None = None


class _DirectUrl(msgspec.Struct):
    url: str
    vcs_info: _VcsInfo | None = None
    archive_info: _ArchiveInfo | None = None
    subdirectory: str | None = None


@dataclass(frozen=True)
class _Origin:
    # What follows the `@` of a requirement, without credentials. None if no runner can fetch it.
    url: str | None
    # Completes "this copy of matrixkit ...", where a runner cannot fetch it.
    description: str
    # Set if it is a file or folder of this machine.
    path: Path | None = None
    # Only a machine on the same private network can reach it.
    is_private: bool = False
    needs_login: bool = False


def install_commands(project: Project, workflow: Workflow, top: Path) -> tuple[str, ...]:
    """Return the workflow's own `install`, or else a command for where this copy came from.

    `top` is the top of the repository.
    """
    if workflow.install:
        return workflow.install
    origin = _installed_origin()
    extras = _extras(project, workflow)
    on_hosted_runner = HOSTED in (workflow.runner, workflow.report_runner)
    if origin.url and not (origin.is_private and on_hosted_runner):
        return (_pip_install(f"{DISTRIBUTION}{extras} @ {origin.url}"),)
    command = _pip_install(_suggested_requirement(origin, extras, project.root, top))
    line = yaml.safe_dump({"install": command}, width=1 << 20, allow_unicode=True).strip()
    raise workflow.node.error(
        f"{workflow.name} has no 'install', and a runner cannot fetch this copy of matrixkit:"
        f" it {origin.description}",
        f"say where runners get it, with a line like this under {workflow.name}:\n  {line}",
    )


def install_commands_if_any(project: Project, workflow: Workflow) -> tuple[str, ...]:
    """As `install_commands`, for runners that may be on a private network, or have matrixkit."""
    if workflow.install:
        return workflow.install
    url = _installed_origin().url
    return (_pip_install(f"{DISTRIBUTION}{_extras(project, workflow)} @ {url}"),) if url else ()


def install_warnings(workflow: Workflow) -> Iterator[str]:
    """Say how the workflow's install would take the wrong package, or is likely to fail."""
    if not workflow.install and _installed_origin().needs_login:
        yield (
            "jobs install matrixkit from an address that needs a login, and get none;"
            " unless the runners have one, set 'install' and name its token under 'secrets'"
        )
    script = "\n".join(workflow.install)
    matches = [_REQUIREMENT.fullmatch(word) for word in _installer_arguments(script)]
    by_name = {match["name"].lower() for match in matches if match and not match["url"]}
    by_url = {match["name"].lower() for match in matches if match and match["url"]}
    instead = f"install '{DISTRIBUTION} @ {_URL_TO_FILL_IN}', or a path such as ./tools/matrixkit"
    if "matrixkit" in by_name:
        yield (
            "'install' asks for matrixkit by name, which on the Python package index is an"
            f" unrelated project, in a step that holds the workflow's secrets; {instead}"
        )
    if by_name - {"matrixkit"}:
        yield (
            f"'install' asks for {DISTRIBUTION} by name, which is not published on the Python"
            f" package index; unless your own index is the only one asked, {instead}"
        )
    if "matrixkit" in by_url or _OLD_EGG.search(script):
        yield f"'install' gives a URL the name matrixkit, which pip refuses; call it {DISTRIBUTION}"


def _pip_install(requirement: str) -> str:
    return shlex.join(["pip", "install", requirement])


def _extras(project: Project, workflow: Workflow) -> str:
    """Installers do not record extras, so take those that the cells need."""
    cells = project.altered(project.cells, (), workflow.runtime)
    backends = {settings.backend for cell in cells for settings in cell.variants}
    extras = [extra for backend, extra in _EXTRAS.items() if backend in backends]
    return f"[{','.join(extras)}]" if extras else ""


def _suggested_requirement(origin: _Origin, extras: str, root: Path, top: Path) -> str:
    if origin.path and origin.path.is_relative_to(top):
        steps_up = [".."] * len(root.relative_to(top).parts)
        return "/".join([*(steps_up or ["."]), *origin.path.relative_to(top).parts]) + extras
    return f"{DISTRIBUTION}{extras} @ {_URL_TO_FILL_IN}"


def _installer_arguments(script: str) -> Iterator[str]:
    """Yield the words that follow pip or its like, in each command of the script."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|()")
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:
            # A quotation that goes on in the next line.
            words = line.split()
        in_installer = False
        for previous, word in zip(["", *words], words, strict=False):
            if not word.strip(";&|()"):
                in_installer = False
            elif in_installer and previous not in _OPTIONS_WITH_A_PATH:
                yield word
            elif _INSTALLER.fullmatch(word.rpartition("/")[2]):
                in_installer = True


def _installed_origin() -> _Origin:
    """Read where this copy came from, in `direct_url.json` (PEP 610). An index leaves none."""
    try:
        text = distribution(DISTRIBUTION).read_text("direct_url.json")
    except PackageNotFoundError:
        return _Origin(None, f"is not installed as {DISTRIBUTION}")
    if text is None:
        return _Origin(None, "came from an index or a folder of wheels that pip did not record")
    try:
        record = msgspec.json.decode(text, type=_DirectUrl)
        parts = urlsplit(record.url)
    except (msgspec.DecodeError, ValueError):
        return _Origin(None, "has an unreadable record of where it came from")
    if parts.scheme == "file":
        path = Path(url2pathname(parts.path), record.subdirectory or "")
        return _Origin(None, f"came from {path}, on this machine", path)

    address = _without_credentials(parts)
    url = _pinned(address, record)
    if not parts.hostname or parts.scheme not in _NETWORK_SCHEMES or not _is_plain(url):
        return _Origin(None, "came from an address that a workflow cannot use")
    if _is_this_machine(parts.hostname):
        return _Origin(None, f"came from {address}, on this machine")
    if parts.query:
        # A signed link keeps its credentials there, and does not work without them.
        return _Origin(None, f"came from {address} with a query, which may hold credentials")
    return _Origin(
        url,
        f"came from {address}, on a private network",
        is_private=_is_private(parts.hostname),
        needs_login=parts.scheme == "ssh" or "@" in parts.netloc,
    )


def _without_credentials(parts: SplitResult) -> str:
    host = parts.netloc.rpartition("@")[2]
    # Over SSH the user, usually `git`, is part of the address. Over HTTP it can be a token.
    if parts.scheme == "ssh" and parts.username:
        host = f"{parts.username}@{host}"
    return f"{parts.scheme}://{host}{parts.path}"


def _pinned(address: str, record: _DirectUrl) -> str:
    """Add the commit or the hash, so that a runner installs these very files."""
    fragments = []
    if record.vcs_info:
        address = f"{record.vcs_info.vcs}+{address}@{record.vcs_info.commit_id}"
    elif archive := record.archive_info:
        if "sha256" in archive.hashes:
            fragments.append(f"sha256={archive.hashes['sha256']}")
        elif archive.hash:
            fragments.append(archive.hash)
    if record.subdirectory:
        fragments.append(f"subdirectory={quote(record.subdirectory)}")
    if fragments:
        return f"{address}#{'&'.join(fragments)}"
    return address


def _is_plain(url: str) -> bool:
    """GitHub would expand `${{ }}`, and a space would end the URL."""
    return url.isprintable() and not re.search(r"\s|\$\{", url)


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(OSError):
        # This also reads short forms, such as 127.1.
        return ipaddress.IPv4Address(socket.inet_aton(host))
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        return address.ipv4_mapped or address
    return None


def _is_this_machine(host: str) -> bool:
    if address := _ip_address(host):
        return address.is_loopback or address.is_unspecified or address.is_link_local
    name = host.rstrip(".")
    return name in ("localhost", "localhost.localdomain") or name.endswith(".localhost")


def _is_private(host: str) -> bool:
    if address := _ip_address(host):
        return not address.is_global
    name = host.rstrip(".")
    return "." not in name or name.endswith((".local", ".internal"))
