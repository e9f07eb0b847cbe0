"""The package indexes that pip and uv use on this machine, and which of them a cell can reach."""

from __future__ import annotations

import configparser
import netrc
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from matrixkit.executors.downloads import INSTALLER
from matrixkit.model import indexes
from matrixkit.model.settings import Settings
from matrixkit.model.variables import is_passed

_VARIABLES = (*indexes.LOCATION_VARIABLES, *indexes.OPTION_VARIABLES)
_INDEX_VARIABLES = tuple(name for name in indexes.LOCATION_VARIABLES if "INDEX" in name)
# uv adds the lists in its files to those in these variables.
_UV_LISTS = ("UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_INSECURE_HOST")
_TRUE = ("1", "true", "yes", "on", "y", "t")


@dataclass
class IndexSettings:
    variables: dict[str, str] = field(default_factory=dict)
    # The CA bundle that pip's files name.
    pip_cert: str = ""
    # Why a file or a value was left out. They quote no value, as it may hold a password.
    problems: list[str] = field(default_factory=list)


def read_index_settings(environ: Mapping[str, str]) -> IndexSettings:
    """Read the settings from files of every level and from variables, as variables."""
    found = IndexSettings()
    pip = _pip_options(environ, found.problems)
    found.pip_cert = os.path.expanduser(pip.get("PIP_CERT", ""))
    variables = {name: " ".join(pip[name].split()) for name in _VARIABLES if name in pip}
    variables |= _uv_variables(environ, found.problems)
    for name, value in environ.items():
        if not value.strip() or not (name in _VARIABLES or indexes.UV_CREDENTIAL.fullmatch(name)):
            continue
        if name in _UV_LISTS and name in variables:
            value = indexes.join_locations(name, [value, variables[name]])
        if name.isascii():
            variables[name] = value
    for name in (variables.keys() & indexes.LOCATION_VARIABLES) - {"PIP_PROXY"}:
        locations = [_absolute(each) for each in indexes.split_locations(name, variables[name])]
        if name in _INDEX_VARIABLES:
            locations = [_with_netrc_login(each, environ) for each in locations]
        variables[name] = indexes.join_locations(name, locations)
    found.variables = {name: value for name, value in variables.items() if "\0" not in value}
    return found


def after_project_indexes(variables: Mapping[str, str], root: Path) -> dict[str, str]:
    """Put the project's uv indexes first, which is where uv has them when both come from files."""
    if "UV_EXTRA_INDEX_URL" not in variables:
        return dict(variables)
    # What is wrong with the project's own file is for uv to say.
    if (root / "uv.toml").is_file():
        table = _read_toml(root / "uv.toml", [])
    else:
        table = _table(_table(_read_toml(root / "pyproject.toml", []), "tool"), "uv")
    own = [entry["url"] for entry in _searched_indexes(table) if not entry.get("default")]
    own += _strings(table.get("extra-index-url"))
    urls = [url for url in own if "://" in url]
    return {**variables, "UV_EXTRA_INDEX_URL": " ".join([*urls, variables["UV_EXTRA_INDEX_URL"]])}


def _pip_options(environ: Mapping[str, str], problems: list[str]) -> dict[str, str]:
    """What `pip install` takes from its files, by the names of the equivalent variables."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for path in filter(os.path.isfile, _pip_files(environ)):
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:
            problems.append(f"{path} is not a valid pip configuration file{_line_of(error)}")
            continue
        for section in sections.keys() & parser.sections():
            for key, value in parser.items(section):
                name = "PIP_" + key.removeprefix("--").upper().replace("-", "_")
                if name in _VARIABLES and value.startswith(("'", '"')):
                    problems.append(f"{path} has {key} in quotes, which pip takes literally")
                else:
                    sections[section][name] = value
    # [install] beats [global] whichever file has it, and an empty value counts as none.
    return {name: value for each in sections.values() for name, value in each.items() if value}


def _line_of(error: Exception) -> str:
    if errors := getattr(error, "errors", None):
        return f" (line {errors[0][0]})"
    line = getattr(error, "lineno", None)
    return f" (line {line})" if line else ""


def _pip_files(environ: Mapping[str, str]) -> list[Path]:
    """List pip's config files in its order, in which a later file wins."""
    named = environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    home, name = Path(os.path.expanduser("~")), "pip.conf"
    if sys.platform == "win32":
        name = "pip.ini"
        system = [Path(environ.get("PROGRAMDATA", "C:/ProgramData"), "pip")]
        user = [home / "pip", Path(environ.get("APPDATA", home), "pip")]
    elif sys.platform == "darwin":
        system = [Path("/Library/Application Support/pip")]
        support = home / "Library/Application Support/pip"
        user = [home / ".pip", support if support.is_dir() else home / ".config/pip"]
    else:
        system = [*(folder / "pip" for folder in _xdg_system_folders(environ)), Path("/etc")]
        user = [home / ".pip", _xdg_user_folder(environ) / "pip"]
    if named and os.path.exists(named):
        user = []
    # The environment whose pip the user would run, which need not be the one that has matrixkit.
    site = Path(environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX") or sys.prefix)
    files = [folder / name for folder in (*system, *user, site)]
    return [*files, Path(named)] if named else files


def _xdg_user_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


def _xdg_system_folders(environ: Mapping[str, str]) -> list[Path]:
    return [Path(folder) for folder in (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]


def _uv_files(environ: Mapping[str, str]) -> list[Path]:
    """List uv's config files that exist, in uv's order, in which an earlier file wins."""
    if named := environ.get("UV_CONFIG_FILE"):
        return [Path(named)] if os.path.isfile(named) else []
    if environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        return []
    if sys.platform == "win32":
        user = [Path(environ.get("APPDATA", ""))]
        system = [Path(environ.get("PROGRAMDATA", "C:/ProgramData"))]
    else:
        user, system = [_xdg_user_folder(environ)], [*_xdg_system_folders(environ), Path("/etc")]
    files = []
    for level in (user, system):
        candidates = (folder / "uv/uv.toml" for folder in level)
        files += list(filter(os.path.isfile, candidates))[:1]
    return files


def _uv_variables(environ: Mapping[str, str], problems: list[str]) -> dict[str, str]:
    """UV_INDEX_URL is used, as UV_DEFAULT_INDEX would beat a step's own --index-url."""
    lists: dict[str, list[str]] = {}

    def add(name: str, values: list[str], folder: Path | None = None) -> None:
        located = [_absolute(value, folder) for value in values] if folder else values
        lists.setdefault(name, []).extend(located)

    for path in _uv_files(environ):
        top, folder = _read_toml(path, problems), path.absolute().parent
        for entry in _searched_indexes(top):
            name = "UV_INDEX_URL" if entry.get("default") else "UV_EXTRA_INDEX_URL"
            if entry.get("format") == "flat":
                name = "UV_FIND_LINKS"
            add(name, [_with_uv_login(entry, environ)], folder)
        for table in (top, _table(top, "pip")):
            add("UV_INDEX_URL", _strings(table.get("index-url")), folder)
            add("UV_EXTRA_INDEX_URL", _strings(table.get("extra-index-url")), folder)
            add("UV_FIND_LINKS", _strings(table.get("find-links")), folder)
            add("UV_INDEX_STRATEGY", _strings(table.get("index-strategy")))
            add("UV_INSECURE_HOST", _strings(table.get("allow-insecure-host")))
    for name in lists.keys() & {"UV_INDEX_URL", "UV_INDEX_STRATEGY"}:
        del lists[name][1:]
    return {name: indexes.join_locations(name, values) for name, values in lists.items() if values}


def _read_toml(path: Path, problems: list[str]) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        problems.append(f"{path} cannot be read ({error.strerror})")
    except ValueError as error:
        line = re.search(r"\bline \d+", str(error))
        problems.append(f"{path} is not valid TOML" + (f" ({line[0]})" if line else ""))
    return {}


def _table(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _strings(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each.strip() for each in values if isinstance(each, str) and each.strip()]


def _searched_indexes(table: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The `[[index]]` entries, less those that serve only the packages that name them."""
    entries = table.get("index")
    if not isinstance(entries, list):
        return []
    tables = [each for each in entries if isinstance(each, dict)]
    return [
        each for each in tables if isinstance(each.get("url"), str) and not each.get("explicit")
    ]


def _absolute(location: str, folder: Path | None = None) -> str:
    """Make a path absolute, as a job has another home. One with a space becomes a URL."""
    if indexes.folder_of(location) != location or not location:
        return location
    path = Path(folder or "", os.path.expanduser(location)).absolute()
    return path.as_uri() if " " in str(path) else str(path)


def _with_uv_login(entry: Mapping[str, Any], environ: Mapping[str, str]) -> str:
    """uv finds a login by the index's name, for which these variables have no place."""
    prefix = "UV_INDEX_" + re.sub(r"\W", "_", str(entry.get("name", ""))).upper()
    user, password = (environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD"))
    return _with_login(entry["url"], user, password)


def _with_netrc_login(location: str, environ: Mapping[str, str]) -> str:
    """A job has no .netrc. It gets the entry of the index's own host, and never the default one."""
    path = os.path.expanduser(environ.get("NETRC") or "~/.netrc")
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        if entry := netrc.netrc(path).hosts.get(indexes.host_of(location)):
            user, _, password = entry
            return _with_login(location, user, password or "")
    return location


def _with_login(url: str, user: str, password: str) -> str:
    """Add the login, unless the URL has a password already, or another user."""
    parts = re.fullmatch(r"(.*?https?://)(?:([^/]*)@)?(.*)", url)
    user = quote(user, safe="")
    if not parts or not password or parts[2] not in (None, user):
        return url
    return f"{parts[1]}{user}:{quote(password, safe='')}@{parts[3]}"


def index_warnings(index: IndexSettings, settings: Settings) -> list[str]:
    """Name the settings that the cell goes without, if it shows any sign of installing."""
    text = "\n".join(command for script in settings.scripts for command in script)
    if not (settings.setup or settings.packages) and not INSTALLER.search(text):
        return []
    warnings = [f"{problem}, so cells go without it" for problem in index.problems]
    for name, value in indexes.without_passwords(index.variables).items():
        is_own = name in settings.env or is_passed(name, settings.pass_env)
        if name not in indexes.LOCATION_VARIABLES or name == "PIP_PROXY" or is_own:
            continue
        for location in indexes.split_locations(name, value):
            if fix := _fix_for(location, name, settings):
                who = "other machines" if settings.ssh or settings.tpu_vm else "containers"
                warnings.append(f"{who} cannot reach {location}, so they go without it; {fix}")
    return warnings


def _fix_for(location: str, name: str, settings: Settings) -> str | None:
    """Say how to fix it. None if the cell reaches the location, or loses nothing by it."""
    folder = indexes.folder_of(location)
    if not (indexes.is_loopback(location) if folder is None else _has_content(folder)):
        return None
    if settings.ssh or settings.tpu_vm:
        return f"set {name} under env"
    if not settings.in_container:
        return None
    if folder is not None:
        return f"add it to mounts, and set {name} under env"
    networks = (settings.network, *map(settings.docker.get, ("network", "network_mode")))
    return None if "host" in networks or settings.slurm else "set network: host"


def _has_content(path: str) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return any(entries)
    return os.path.isfile(path)
