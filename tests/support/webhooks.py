"""Stand-ins for Lark and Slack on loopback. They check and answer as the services document."""

import base64
import hashlib
import hmac
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "t0ken-in-the-url"
KEY = "the-signing-key"
HANG_UP = "hang up"


class Server:
    """Subclasses answer with `(status, body, headers)`."""

    def __init__(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if (reply := answer(self.path, self.headers, data)) == HANG_UP:
                    return
                status, body, headers = reply
                body = body.encode() if isinstance(body, str) else body
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Chat(Server):
    def __init__(self):
        super().__init__()
        self.taken = {"lark": [], "slack": []}
        self.requests = 0
        # Given in turn, before any real answer.
        self.scripted = []
        self.env = {name.upper(): f"{self.url}/{name}/{TOKEN}" for name in self.taken}
        self.env |= {"LARK_KEY": KEY, "no_proxy": "127.0.0.1"}

    def answer(self, path, headers, data):
        self.requests += 1
        if self.scripted:
            return self.scripted.pop(0)
        service, body = path.split("/")[1], json.loads(data)
        if service == "lark":
            code = _lark_code(body, data)
            reply = (200, json.dumps({"code": code, "msg": "refused" if code else "success"}), {})
        else:
            code = not _slack_takes(body)
            reply = (400, "invalid_blocks", {}) if code else (200, "ok", {})
        if not code:
            self.taken[service].append(body)
        return reply

    def text(self, service):
        """Of the one message that it has taken since it was last asked."""
        [body] = self.taken[service]
        self.taken[service].clear()
        return json.dumps(body, ensure_ascii=False)


def _lark_code(body, data):
    if (
        len(data) > 20_000
        or ("card" if body["msg_type"] == "interactive" else "content") not in body
    ):
        return 9499
    stamp = body.get("timestamp", "0")
    sign = base64.b64encode(hmac.new(f"{stamp}\n{KEY}".encode(), digestmod=hashlib.sha256).digest())
    is_recent = isinstance(stamp, str) and abs(time.time() - int(stamp)) < 3600
    return 0 if is_recent and body.get("sign") == sign.decode() else 19021


def _slack_takes(body):
    most = {"header": 150, "section": 3000}
    blocks = body.get("blocks", [])
    fits = (0 < len(b["text"]["text"]) <= most[b["type"]] for b in blocks if b["type"] in most)
    return 0 < len(body["text"]) <= 40_000 and len(blocks) <= 50 and all(fits)
