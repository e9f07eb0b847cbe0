"""Slack's incoming webhooks."""

from __future__ import annotations

import html
import re

from matrixkit.notify.message import CHECK_URL, Body, Entry, Message, Refusal

NAME = "Slack"
MAX_BYTES = 38_000
_MAX_IN_SECTION = 3000
_ID = re.compile(r"<@([UW][A-Z0-9]+)>|@?(?=\D*\d)([UWS][A-Z0-9]{8,})")


def body(message: Message, signing_key: str | None, *, mentions: bool) -> Body:
    footer = _escaped(message.source)
    if message.link:
        footer = f"<{_escaped(message.link)}|Open the run> · {footer}"
    blocks = [
        {"type": "header", "text": {"type": "plain_text", "text": _escaped(message.title)[:150]}},
        _section(_escaped("\n".join(message.summary))),
        *(_section(_entry(entry, mentions=mentions)) for entry in message.shown),
        {"type": "context", "elements": [_markup(footer)]},
    ]
    # What a phone's notification shows.
    preview = [message.title, message.summary[0], *(entry.names for entry in message.entries[:3])]
    return {"text": _escaped(" · ".join(preview)), "parse": "none", "blocks": blocks}


def refusal(status: int, reply: str) -> Refusal | None:
    if status == 200 and reply.strip() == "ok":
        return None
    return Refusal(f"HTTP {status}, {reply}", CHECK_URL)


def _entry(entry: Entry, *, mentions: bool) -> str:
    owners = ", ".join(_owner(each) if mentions else _escaped(each) for each in entry.owners)
    facts = " · ".join(filter(None, (_escaped(entry.facts), owners)))
    quote = f"\n> {_code(entry.reason)}" if entry.reason else ""
    return f"{_code(entry.names)}  {facts}{quote}"


def _owner(owner: str) -> str:
    match = _ID.fullmatch(owner)
    if not match:
        return _escaped(owner)
    known = match[1] or match[2]
    return f"<!subteam^{known}>" if known.startswith("S") else f"<@{known}>"


def _section(text: str) -> Body:
    return {"type": "section", "text": _markup(text[:_MAX_IN_SECTION])}


def _markup(text: str) -> Body:
    # Without verbatim, Slack would turn a bare @here into a mention.
    return {"type": "mrkdwn", "text": text, "verbatim": True}


def _code(text: str) -> str:
    return "`" + _escaped(text.replace("`", "'")) + "`"


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)
