"""The `notify` key: which webhooks hear of a run, and when."""

from __future__ import annotations

import re

from msgspec import Struct

from matrixkit.config import values
from matrixkit.config.document import Node

SERVICES = ("lark", "slack")
WHEN = ("failure", "change", "always")
_DEFAULT_WHEN = "failure"
_EXAMPLE = "[{slack: SLACK_WEBHOOK_URL, when: failure}]"


class Webhook(Struct, frozen=True):
    service: str
    # Names of environment variables.
    url: str
    signing_key: str | None = None
    when: str = _DEFAULT_WHEN

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.url, self.signing_key) if self.signing_key else (self.url,)


def read_webhooks(node: Node) -> tuple[Webhook, ...]:
    webhooks: dict[str, Webhook] = {}
    for item in values.items(node):
        webhook = _webhook(item)
        if webhooks.setdefault(webhook.url, webhook) is not webhook:
            raise item.error(f"{webhook.url} is listed twice", "keep one entry for each webhook")
    return tuple(webhooks.values())


def _webhook(node: Node) -> Webhook:
    found = values.fields(node, (*SERVICES, "signing_key", "when"), _EXAMPLE)
    services = [name for name in SERVICES if name in found]
    if len(services) != 1:
        raise node.error("an entry needs exactly one of lark and slack", f"write {_EXAMPLE}")
    key = found.get("signing_key")
    if key and services != ["lark"]:
        raise key.error("Slack's webhooks are not signed", "remove signing_key")
    when = found.get("when")
    return Webhook(
        service=services[0],
        url=_variable(found[services[0]], services[0]),
        signing_key=_variable(key, "signing_key") if key else None,
        when=values.one_of(*WHEN)(when) if when else _DEFAULT_WHEN,
    )


def _variable(node: Node, key: str) -> str:
    """Read a variable's name. The error does not repeat the value, which may be the secret."""
    name = values.text(node).strip()
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise node.error(
            f"{key} takes the name of an environment variable, never the URL or key itself",
            "keep the secret in a variable, and write that variable's name here",
        )
    return name
