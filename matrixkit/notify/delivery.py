"""Posts a message. A webhook's URL is its secret, so no error repeats any part of its path."""

from __future__ import annotations

import json
import os
import re
import time
from dataclasses import replace
from urllib.parse import urlsplit

import requests

from matrixkit.config.notify import Webhook
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.text import one_line
from matrixkit.notify import lark, slack
from matrixkit.notify.message import CHECK_URL, Message, Refusal, Retry, Service

SERVICES: dict[str, Service] = {"lark": lark, "slack": slack}
# Both services count messages by the second, and Lark by the minute too.
_WAITS = (1.0, 2.0, 4.0)
_MAX_WAIT = 65
_TIMEOUT = 20
_MAX_REPLY_BYTES = 8 << 10


def encode(webhook: Webhook, message: Message, key: str | None, *, mentions: bool = True) -> bytes:
    """Return the request's body, with as many entries as the service takes."""
    service = SERVICES[webhook.service]
    while True:
        body = service.body(message, key, mentions=mentions)
        data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
        if len(data) <= service.MAX_BYTES or not message.entries:
            return data
        message = message.shortened()


def credentials(webhook: Webhook) -> tuple[str, str | None]:
    """Return the URL and the signing key."""
    found = {name: os.environ.get(name, "").strip() for name in webhook.variables}
    for name, value in found.items():
        if not value:
            raise UsageError(
                f"{name}, which notify names, is unset or empty",
                f"export {name}; in GitHub Actions, add a secret of that name",
            )
    url = found[webhook.url]
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or not all(value.isprintable() for value in found.values()):
        raise UsageError(f"{' or '.join(found)} holds no usable URL or key", CHECK_URL)
    return url, found.get(webhook.signing_key or "")


def deliver(webhook: Webhook, message: Message) -> None:
    service = SERVICES[webhook.service]
    url, key = credentials(webhook)
    waits = iter(_WAITS)
    mentions = True
    while refusal := _post(service, url, encode(webhook, message, key, mentions=mentions)):
        wait = next(waits, None)
        if refusal.retry is Retry.WITHOUT_MENTIONS and mentions and _has_mentions(service, message):
            mentions = False
        elif refusal.retry is not Retry.LATER or (refusal.wait or 0) > _MAX_WAIT:
            wait = None
        if wait is None:
            reply = one_line(_without_secrets(refusal.problem, url, key), 200)
            problem = f"{service.NAME} ({webhook.url}) did not take the message: {reply}"
            raise MachineError(problem, refusal.fix, cause="webhook")
        time.sleep(max(wait, refusal.wait or 0))


def _has_mentions(service: Service, message: Message) -> bool:
    return service.body(message, None, mentions=True) != service.body(message, None, mentions=False)


def _post(service: Service, url: str, data: bytes) -> Refusal | None:
    """Send once. The text of an exception from requests holds the URL, so it is never used."""
    headers = {"Content-Type": "application/json; charset=utf-8"}
    try:
        with requests.post(
            url, data=data, headers=headers, timeout=_TIMEOUT, allow_redirects=False, stream=True
        ) as reply:
            text = _read_start(reply)
    except requests.ReadTimeout:
        return Refusal(f"no reply in {_TIMEOUT}s", "see whether it arrived before sending again")
    except requests.exceptions.SSLError:
        return Refusal("no trusted TLS connection", "name your CA's file in REQUESTS_CA_BUNDLE")
    except requests.ConnectionError:
        return Refusal("the connection failed", "check the URL, network and proxy", Retry.LATER)
    except (OSError, ValueError) as error:
        return Refusal(type(error).__name__, CHECK_URL)
    refusal = service.refusal(reply.status_code, text)
    if refusal and (reply.status_code == 429 or reply.status_code >= 500):
        retry_after = reply.headers.get("Retry-After", "").strip()
        wait = float(retry_after) if retry_after.isascii() and retry_after.isdigit() else None
        return replace(refusal, fix="try again later", retry=Retry.LATER, wait=wait)
    return refusal


def _without_secrets(text: str, url: str, key: str | None) -> str:
    """Mask the URL and the key, which error pages and proxies may repeat."""
    parts = urlsplit(url)
    pieces = [piece for piece in (*parts.path.split("/"), parts.query) if len(piece) > 5]
    for secret in (url, parts.netloc, parts.path.strip("/"), *pieces, parts.password, key):
        if secret:
            # A very short one would be found inside our own words.
            edge = r"\b" if len(secret) < 4 and secret.isalnum() else ""
            text = re.sub(edge + re.escape(secret) + edge, "***", text)
    return text


def _read_start(reply: requests.Response) -> str:
    data = b""
    for chunk in reply.iter_content(_MAX_REPLY_BYTES):
        data += chunk
        if len(data) >= _MAX_REPLY_BYTES:
            break
    return data.decode(errors="replace")
