"""Says that a workflow has no result. It needs only Python, as matrixkit may not have installed."""

import base64
import hmac
import json
import os
import sys
import time
import urllib.request


def announce(text: str, service: str, url_name: str, key_name: str = "") -> bool:
    body: dict[str, object] = {"text": text}
    if service == "lark":
        body = {"msg_type": "text", "content": {"text": text}}
    if key_name:
        body["timestamp"] = now = str(int(time.time()))
        key = f"{now}\n{os.environ[key_name].strip()}".encode()
        body["sign"] = base64.b64encode(hmac.digest(key, b"", "sha256")).decode()
    url, data = os.environ[url_name].strip(), json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=20) as reply:
        answer = reply.read()
    return bool(json.loads(answer)["code"] == 0 if service == "lark" else answer.strip() == b"ok")


def main(name: str, *webhooks: str) -> None:
    env = os.environ
    link = "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}".format_map(env)
    text = f"NO VERDICT: the workflow matrixkit {name} itself broke, and has no result. {link}"
    for wait in (0, 2, 8):
        time.sleep(wait)
        failed = []
        for webhook in webhooks:
            try:
                failed += [] if announce(text, *webhook.split(":")) else [webhook]
            except Exception:  # Its text may hold the URL.
                failed.append(webhook)
        if not (webhooks := tuple(failed)):
            return
    sys.exit(f"not delivered to {', '.join(webhooks)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
