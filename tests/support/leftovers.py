"""Finding what a run has left behind, on the host or in a container."""

import secrets
from contextlib import suppress
from pathlib import Path


class ProcessMarker:
    """A variable for cells' `env`, by which all of their processes can be found."""

    def __init__(self):
        self.env = {"TEST_MARK": secrets.token_hex(8)}

    def processes(self):
        """The command lines of those that are alive."""
        found = []
        for pid in self.pids():
            with suppress(OSError):
                found.append(Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip())
        return found

    def pids(self):
        wanted = f"TEST_MARK={self.env['TEST_MARK']}".encode()
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if wanted in (folder / "environ").read_bytes():
                    found.append(int(folder.name))
        return found


def containers_of(client, run_id):
    return client.api.containers(all=True, filters={"label": f"matrixkit={run_id}"})


def files_holding(text, *folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    files = (path for path in paths if path.is_file() and not path.is_symlink())
    return [path for path in files if text.encode() in path.read_bytes()]
