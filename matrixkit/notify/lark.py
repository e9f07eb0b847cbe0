"""The custom bots of Lark and Feishu."""

from __future__ import annotations

import base64
import hmac
import json
import re
import time
from collections.abc import Iterator

from matrixkit.model.errors import ExitCode
from matrixkit.notify.message import CHECK_URL, Body, Entry, Message, Refusal, Retry

NAME = "Lark"
MAX_BYTES = 19_500
_ID = re.compile(r"@?ou_[0-9A-Za-z]+")
_COLOURS = {ExitCode.GREEN: "green", ExitCode.FAILED: "red"}
_THROTTLED = 11232
_FIXES = {
    19021: "check signing_key against the bot's key, and this machine's clock",
    19022: "add this machine's address to the bot's list of allowed ones",
    19024: "make 'matrixkit' one of the bot's keywords",
}


def signature(timestamp: str, key: str) -> str:
    """Sign as Lark does: an empty message, with the time as part of the key."""
    return base64.b64encode(hmac.digest(f"{timestamp}\n{key}".encode(), b"", "sha256")).decode()


def body(message: Message, signing_key: str | None, *, mentions: bool) -> Body:
    elements = [_paragraph("\n".join(message.summary))]
    for entry in message.shown:
        elements += _entry(entry, mentions=mentions)
    if message.link:
        elements.append(_markdown(f"[Open the run]({message.link})"))
    card = {
        "schema": "2.0",
        "header": {
            "title": _plain(message.title),
            "template": _COLOURS.get(message.verdict, "orange"),
        },
        "body": {"elements": [*elements, _paragraph(message.source)]},
    }
    now = str(int(time.time()))
    signed = {"timestamp": now, "sign": signature(now, signing_key)} if signing_key else {}
    return {**signed, "msg_type": "interactive", "card": card}


def refusal(status: int, reply: str) -> Refusal | None:
    """Read the code in the reply, since Lark refuses with HTTP 200 too."""
    try:
        answer = json.loads(reply)
    except (ValueError, RecursionError):
        answer = None
    code = answer.get("code", answer.get("StatusCode")) if isinstance(answer, dict) else None
    if type(code) is not int:
        return Refusal(f"HTTP {status}, and not a reply of Lark's: {reply}", CHECK_URL)
    if code == 0 and status == 200:
        return None
    problem = f"code {code}, {answer.get('msg', 'no message')}"
    if code in _FIXES:
        return Refusal(problem, _FIXES[code])
    if code == _THROTTLED:
        return Refusal(problem, "try again later", Retry.LATER)
    # An owner who has left the group must not cost everyone the message.
    return Refusal(problem, CHECK_URL, Retry.WITHOUT_MENTIONS)


def _entry(entry: Entry, *, mentions: bool) -> Iterator[Body]:
    mentioned = [owner for owner in entry.owners if mentions and _ID.fullmatch(owner)]
    others = ", ".join(owner for owner in entry.owners if owner not in mentioned)
    facts = " · ".join(filter(None, (entry.facts, others)))
    yield _paragraph("\n".join(filter(None, (f"{entry.names}: {facts}", entry.reason))))
    if mentioned:
        yield _markdown(" ".join(f"<at id={each.lstrip('@')}></at>" for each in mentioned))


def _paragraph(text: str) -> Body:
    return {"tag": "div", "text": _plain(text)}


def _plain(text: str) -> Body:
    # Plain text is not parsed; this keeps a mention harmless wherever the text is quoted.
    return {"tag": "plain_text", "content": re.sub(r"(?i)<(?=\s*/?at\b)", "\u2039", text)}


def _markdown(text: str) -> Body:
    return {"tag": "markdown", "content": text}
