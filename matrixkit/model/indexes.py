"""The variables that tell pip and uv where packages are, and the passwords in them."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote, urlsplit

UV_CREDENTIAL = re.compile(r"UV_INDEX_\w+_(?:USERNAME|PASSWORD)")
# Their values are lists of URLs and folders.
LOCATION_VARIABLES = (
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "PIP_PROXY"),
    *("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"),
)
OPTION_VARIABLES = ("PIP_NO_INDEX", "PIP_TRUSTED_HOST", "UV_INDEX_STRATEGY", "UV_INSECURE_HOST")

_CREDENTIALS = re.compile(r"(?<=://)([^/\s]+)@")
# A user name this long, if it is no mail address, is a token.
_SHORTEST_TOKEN = 20


def passwords_in(variables: Mapping[str, str]) -> list[str]:
    """List what to mask, as written and as decoded."""
    found = [value for name, value in variables.items() if _is_password(name)]
    for name in LOCATION_VARIABLES:
        for credentials in _CREDENTIALS.findall(variables.get(name, "")):
            user, _, password = credentials.partition(":")
            found.append(password)
            if len(user) >= _SHORTEST_TOKEN and "@" not in unquote(user):
                found.append(user)
    return [form for secret in found if secret for form in (secret, unquote(secret))]


def without_passwords(variables: Mapping[str, str]) -> dict[str, str]:
    """Remove the passwords, as a new one must not change a snapshot's key."""
    return {
        name: _CREDENTIALS.sub("", value) if name in LOCATION_VARIABLES else value
        for name, value in variables.items()
        if not _is_password(name)
    }


def _is_password(name: str) -> bool:
    return name.endswith("_PASSWORD") and bool(UV_CREDENTIAL.fullmatch(name))


def split_locations(name: str, value: str) -> list[str]:
    if name == "UV_FIND_LINKS":
        return [location.strip() for location in value.split(",")]
    return value.split()


def join_locations(name: str, locations: list[str]) -> str:
    return ("," if name == "UV_FIND_LINKS" else " ").join(locations)


def folder_of(location: str) -> str | None:
    """Return the path, if the location is on the file system."""
    address = address_of(location)
    if address.startswith("file:"):
        # Windows writes file:///C:/wheels.
        return re.sub(r"^/(?=[A-Za-z]:)", "", unquote(re.sub(r"^file:(//[^/]*)?", "", address)))
    return None if "://" in address else address


def host_of(location: str) -> str:
    with suppress(ValueError):
        return urlsplit(address_of(location)).hostname or ""
    return ""


def is_loopback(location: str) -> bool:
    host = host_of(location)
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def address_of(location: str) -> str:
    """Remove the `name=` that uv lets come first."""
    return re.sub(r"^[\w.-]+=", "", location)
