"""A package index that allows caching, as public ones do, and counts what it sends."""

import base64
import hashlib
import inspect
import io
import secrets
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.installers import write_wheel

_BACKEND = """
import os

def build_wheel(folder, *_, **__):
    return write_wheel(folder, "compiled", "1.0", {"compiled.py": f"ON = {os.environ['ON']!r}"})
"""


class CachingIndex(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        folder.mkdir()
        self.folder, self.password = folder, secrets.token_hex(12)
        self.sent = []

    @property
    def variables(self):
        """What makes pip and uv use it. pip caches plain HTTP only from a trusted host."""
        url = f"http://me:{self.password}@127.0.0.1:{self.server_port}/simple"
        return {"PIP_INDEX_URL": url, "UV_INDEX_URL": url, "PIP_TRUSTED_HOST": "127.0.0.1"}

    def release(self, name, version="1.0"):
        write_wheel(self.folder, name, version, {f"{name}.py": f"VERSION = {version!r}\n"})

    def release_source(self):
        """Add the package `compiled`, whose `ON` is the variable of that name when it is built."""
        files = {
            "PKG-INFO": "Metadata-Version: 2.2\nName: compiled\nVersion: 1.0\n",
            "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\n'
            'backend-path = ["."]\n',
            "backend.py": inspect.getsource(write_wheel) + _BACKEND,
        }
        with tarfile.open(self.folder / "compiled-1.0.tar.gz", "w:gz") as archive:
            for name, text in files.items():
                entry = tarfile.TarInfo(f"compiled-1.0/{name}")
                entry.size, entry.mtime = len(text), 10**9
                archive.addfile(entry, io.BytesIO(text.encode()))

    def downloads(self):
        """Name the packages whose wheels were sent since the last call."""
        sent, self.sent = self.sent, []
        return sorted({name.partition("-")[0] for name in sent if name.endswith(".whl")})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server
        login = base64.b64encode(f"me:{index.password}".encode()).decode()
        name = self.path.strip("/").rpartition("/")[2]
        status, kind, age = 200, "application/octet-stream", 365000000
        if self.headers.get("Authorization") != f"Basic {login}":
            status, body, age = 401, b"", 0
        elif self.path.startswith("/simple/"):
            kind, age = "text/html", 600
            body = "\n".join(map(_link, index.folder.glob(f"{name}-*"))).encode()
        elif name.endswith(".metadata"):
            with zipfile.ZipFile(index.folder / name.removesuffix(".metadata")) as wheel:
                body = wheel.read(next(n for n in wheel.namelist() if n.endswith("/METADATA")))
        else:
            body = (index.folder / name).read_bytes()
            index.sent.append(name)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", f"max-age={age}, public")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def _link(path):
    metadata = ' data-core-metadata="true"' if path.suffix == ".whl" else ""
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return f'<a href="/files/{path.name}#sha256={digest}"{metadata}>{path.name}</a>'


@contextmanager
def running_caching_index(folder):
    with CachingIndex(folder) as index:
        threading.Thread(target=index.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield index
        finally:
            index.shutdown()


def use_index(checkout, index):
    """Make it the only index that the checkout's runs know."""
    own = {n: v for n, v in checkout.env.items() if not n.startswith(("PIP_", "UV_"))}
    plain = {"PIP_CONFIG_FILE": "/dev/null", "UV_NO_CONFIG": "1", "no_proxy": "127.0.0.1"}
    checkout.env = own | plain | index.variables
