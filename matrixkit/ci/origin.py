"""Where this copy of matrixkit was installed from, as a requirement that a CI runner can install.

Installers record that in `direct_url.json` (PEP 610). They write no such file for an index.
"""

from __future__ import annotations

import ipaddress
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import SplitResult, quote, urlsplit
from urllib.request import url2pathname

import msgspec

from matrixkit.model.distribution import DISTRIBUTION

_NETWORK_SCHEMES = ("https", "http", "ssh", "git")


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
class Origin:
    # What follows the `@` of a requirement, without credentials. None if no runner can fetch it.
    url: str | None
    # Completes "this copy of matrixkit ...", where a runner cannot fetch it.
    description: str
    # Set if it is a file or folder of this machine.
    path: Path | None = None
    # Only a machine on the same private network can reach it.
    is_private: bool = False
    needs_login: bool = False


def installed_origin() -> Origin:
    """Read the origin from the installed distribution's metadata."""
    try:
        text = distribution(DISTRIBUTION).read_text("direct_url.json")
    except PackageNotFoundError:
        return Origin(None, f"is not installed as {DISTRIBUTION}")
    if text is None:
        return Origin(None, "came from an index or a folder of wheels that pip did not record")
    return parse_origin(text)


def parse_origin(text: str) -> Origin:
    """Interpret the text of a `direct_url.json`."""
    try:
        record = msgspec.json.decode(text, type=_DirectUrl)
        parts = urlsplit(record.url)
    except (msgspec.DecodeError, ValueError):
        return Origin(None, "has an unreadable record of where it came from")
    if parts.scheme == "file":
        path = Path(url2pathname(parts.path), record.subdirectory or "")
        return Origin(None, f"came from {path}, on this machine", path)

    address = _without_credentials(parts)
    url = _pinned(address, record)
    if not parts.hostname or parts.scheme not in _NETWORK_SCHEMES or not _is_plain(url):
        return Origin(None, "came from an address that a workflow cannot use")
    if _is_this_machine(parts.hostname):
        return Origin(None, f"came from {address}, on this machine")
    if parts.query:
        # A signed link keeps its credentials there, and does not work without them.
        return Origin(None, f"came from {address} with a query, which may hold credentials")
    return Origin(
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
