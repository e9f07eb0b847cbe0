"""Wheels, a project to build them from, an index that wants a password, and the real uv."""

import base64
import inspect
import os
import shutil
import sysconfig
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

from support import needs


def write_wheel(folder, name, version, files, requires=()):
    import os
    import zipfile

    stem = f"{name.replace('-', '_')}-{version}"
    about = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    about += [f"Requires-Dist: {each}" for each in requires]
    files = {
        **files,
        f"{stem}.dist-info/METADATA": "\n".join(about) + "\n",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{path},,\n" for path in (*files, record))
    os.makedirs(folder, exist_ok=True)
    with zipfile.ZipFile(os.path.join(folder, f"{stem}-py3-none-any.whl"), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{stem}-py3-none-any.whl"


_BACKEND = """
from pathlib import Path

def build_wheel(folder, *_, **__):
    found = [p for p in Path({top!r}, {package!r}).rglob("*.py") if "tests" not in p.parts]
    files = {{p.relative_to({top!r}).as_posix(): p.read_text() for p in found}}
    files["{package}/_version.py"] = "WRITTEN_BY_THE_BUILD = True"
    return write_wheel(folder, {name!r}, "2.0", files)

def build_editable(folder, *_, **__):
    return write_wheel(folder, {name!r}, "2.0", {{"{package}.pth": str(Path({top!r}).resolve())}})
"""


def package_project(name, package, top="."):
    """Files of a project that installs with no index. Its package has `WHO = "source"`."""
    backend = _BACKEND.format(name=name, package=package, top=top)
    return {
        "pyproject.toml": f'[project]\nname = "{name}"\nversion = "2.0"\n'
        'requires-python = ">=3.8"\n'
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": inspect.getsource(write_wheel) + backend,
        f"{top}/{package}/__init__.py": 'WHO = "source"\n',
        f"{top}/{package}/core.py": "",
        f"{top}/{package}/_version.py": "",
        f"{top}/{package}/tests/test_core.py": "",
    }


def with_uv(checkout, place):
    """The place's settings, with uv on the cell's PATH."""
    beside_python = shutil.which("uv", path=sysconfig.get_path("scripts"))
    uv = os.path.realpath(beside_python or needs.program("uv"))
    if "image" in place:
        return {**place, "mounts": f"{uv}:/usr/local/bin/uv:ro"}
    tools = checkout.root.parent / "tools"
    tools.mkdir()
    (tools / "uv").symlink_to(uv)
    checkout.env["PATH"] += f"{os.pathsep}{tools}"
    return place


class Index(ThreadingHTTPServer):
    """Each of its folders is an index, which has the package `probe` with `WHO` = that name.

    One whose name is a number answers with that status.
    """

    daemon_threads = True

    def __init__(self, folder, password):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.password = folder, password

    def url(self, name, login=True):
        credentials = f"me:{quote(self.password, safe='')}@" if login else ""
        return f"http://{credentials}127.0.0.1:{self.server_port}/{name}/simple"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        login = base64.b64encode(f"me:{self.server.password}".encode()).decode()
        name, _, package, *file = self.path.strip("/").split("/")
        status, body = 200, b""
        if self.headers.get("Authorization") != f"Basic {login}":
            status = 401
        elif name.isdigit():
            status = int(name)
        elif package != "probe":
            status = 404
        else:
            folder = Path(self.server.folder, name)
            wheel = "probe-1.0-py3-none-any.whl"
            if not (folder / wheel).exists():
                write_wheel(folder, "probe", "1.0", {"probe.py": f"WHO = {name!r}"})
            link = f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>'
            body = (folder / wheel).read_bytes() if file else link.encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/zip" if file else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def running_index(folder, password):
    with Index(folder, password) as index:
        threading.Thread(target=index.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield index
        finally:
            index.shutdown()
