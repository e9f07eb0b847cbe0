"""A stand-in Hugging Face Hub on loopback, which the real client reaches through HF_ENDPOINT."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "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"
_API = re.compile(r"/api/(\w+)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/((?:(?:datasets|spaces)/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    """Repositories are named as in URLs: `org/name`, or `datasets/org/name`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": url, "no_proxy": "127.0.0.1"}
        self.gated = set()
        # Statuses that are given in turn, before any real answer.
        self.scripted = []
        self.requests = []
        # As (repository, commit, file).
        self.downloads = []
        # While it is clear, a download stops before its last byte.
        self.flowing = threading.Event()
        self.flowing.set()
        self._refs = {}
        self._commits = {}

    def publish(self, name, files, branch="main"):
        """Make `files` the whole of the branch. Returns the new commit."""
        commit = hashlib.sha1(f"{name} {len(self._commits)} {files}".encode()).hexdigest()
        self._commits[name, commit] = {
            path: text if isinstance(text, bytes) else text.encode() for path, text in files.items()
        }
        self._refs.setdefault(name, {}).update({branch: commit, commit: commit})
        return commit

    def answer(self, method, path, token):
        self.requests.append(f"{method} {path}")
        if self.scripted and (_API.fullmatch(path) or _FILE.fullmatch(path)):
            return self.scripted.pop(0), {}, b""
        view = file = None
        if asked := _API.fullmatch(path):
            kind, name, view, revision = asked.groups()
            name = name if kind == "models" else f"{kind}/{name}"
        elif asked := _FILE.fullmatch(path):
            name, revision, file = asked.groups()
        if not asked or name not in self._refs:
            return _refusal(401, "RepoNotFound")
        if not (commit := self._refs[name].get(unquote(revision or "main"))):
            return _refusal(404, "RevisionNotFound")
        files = self._commits[name, commit]
        if view == "tree":
            return _json(
                [
                    {"type": "file", "path": each, "size": len(content), "oid": _id(content)}
                    for each, content in files.items()
                ]
            )
        if file is None:
            return _json({"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]})
        # As on the real Hub, all but the files of a gated repository is public.
        if name in self.gated and token != f"Bearer {TOKEN}":
            return _refusal(401, "GatedRepo")
        if (content := files.get(unquote(file))) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if method == "GET":
            self.downloads.append((name, commit, unquote(file)))
        return 200, {"ETag": f'"{_id(content)}"', "X-Repo-Commit": commit}, content


def _id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def _json(value):
    return 200, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _refusal(status, code):
    return status, {"X-Error-Code": code}, b""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, token = urlsplit(self.path).path, self.headers.get("Authorization")
        status, headers, body = self.server.answer(self.command, path, token)
        with suppress(OSError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[:-1])
                if "ETag" in headers:
                    self.server.flowing.wait()
                self.wfile.write(body[-1:])

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    """Add its `env` to a checkout's."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.flowing.set()
            hub.shutdown()
