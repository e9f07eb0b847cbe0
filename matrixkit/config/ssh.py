"""The `ssh` setting."""

from __future__ import annotations

from typing import Any

from matrixkit.config import values
from matrixkit.config.document import Node, Table
from matrixkit.model.settings import Ssh

_EXAMPLE = "{host: board, config: ci/ssh_config, dir: /data/matrixkit}"
# A login can take a few seconds, so any less would leave no time to reconnect.
_SHORTEST_WAIT = 5.0
_NOT_HOSTS = (*values.TRUE, *values.FALSE, "null", "none", "~")
# Never a leading dash, which ssh would read as an option.
_host = values.matching(
    r"[\w\[][\w.@:/%+\[\]-]*",
    "an SSH host",
    "write an alias from your SSH config, or user@host; ports and keys belong in that config",
)


def _reconnect_timeout(node: Node) -> float:
    seconds = values.time_limit(node)
    if seconds is None or seconds < _SHORTEST_WAIT:
        raise node.error(
            "reconnect_timeout takes a limit from 5s up",
            "write how long work may go on there without matrixkit, such as 5m",
        )
    return seconds


_READERS: dict[str, values.Reader[Any]] = {
    "host": _host,
    **dict.fromkeys(("config", "dir", "python"), values.label),
    "reconnect_timeout": _reconnect_timeout,
}


def read_ssh(node: Node) -> dict[str, Any]:
    if not isinstance(node, Table):
        if (word := values.text(node).strip()).lower() in _NOT_HOSTS:
            raise node.error(
                f"ssh takes a host, so 'ssh: {word}' would log in to one called {word}",
                "name the host, or leave the value empty to undo an earlier ssh",
            )
        return {"host": _host(node)}
    return values.parts(node, _READERS, _EXAMPLE)


def whole_ssh(parts: dict[str, Any], origin: Node) -> Ssh:
    if "host" not in parts:
        raise origin.error("'host' is missing", f"write it like {_EXAMPLE}")
    return Ssh(**parts)
