"""Running matrixkit as a user who is not root. No account is made: the user is only a number."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import docker

import matrixkit
from support import images, needs
from support.checkout import Checkout

FIRST_UID = 61001


def _as_user(uid, groups=()):
    return {"user": uid, "group": uid, "extra_groups": list(groups)}


def _engine_groups():
    """What lets a user reach the engine, as membership of `docker` does."""
    address = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    socket = Path(address.removeprefix("unix://"))
    return [socket.stat().st_gid] if socket.exists() else []


class UserCheckout(Checkout):
    """A checkout that belongs to `uid`, who also runs every command in it."""

    def __init__(self, home, machine, uid, python):
        super().__init__(home / "project", machine)
        self.home, self.uid, self._python = home, uid, python
        self.env = {k: v for k, v in self.env.items() if not k.startswith(("XDG_", "PYTHON"))}
        self.env |= {
            "HOME": str(home),
            "HF_HOME": str(home / "hf"),
            "USER": f"user{uid}",
            "LOGNAME": f"user{uid}",
            "PATH": f"{python.parent}:/usr/local/bin:/usr/bin:/bin",
        }
        self.write({})

    def write(self, files):
        """Only what the test wrote changes owner, so that a run's leftovers stay as they are."""
        super().write(files)
        for path in (self.root, *(self.root / name for name in files)):
            for each in (path, *path.parents):
                if each.is_relative_to(self.home):
                    os.chown(each, self.uid, self.uid)
        return self

    def start(self, module, *words, env=None, **popen):
        return self.spawn([self._python, "-m", module, *words], env=env, **popen)

    def spawn(self, command, env=None, **popen):
        process = subprocess.Popen(
            list(map(str, command)),
            env={**self.env, **(env or {})},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **{"cwd": self.root, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **popen},
            **_as_user(self.uid, _engine_groups()),
        )
        self._started.append(process)
        return process


class Users:
    def __init__(self, folder):
        # All users can write here. `machine` holds the leases that they share.
        self.folder = folder
        self.machine = folder / "machine"
        self.machine.mkdir()
        self.machine.chmod(0o1777)
        self.made = []
        self._python = _usable_python(folder)

    def checkout(self):
        """Each call gives another user."""
        uid = FIRST_UID + len(self.made)
        self.made.append(UserCheckout(self.folder / f"user{uid}", self.machine, uid, self._python))
        return self.made[-1]


@contextmanager
def other_users():
    needs.root("act as another user")
    # Not under pytest's own folder, which only its owner can enter.
    folder = Path(tempfile.mkdtemp(prefix="matrixkit-users-", dir="/tmp"))
    folder.chmod(0o1777)
    made = []
    try:
        users = Users(folder)
        made = users.made
        yield users
    finally:
        for each in made:
            each.close()
        images.remove_snapshots_under(folder)
        shutil.rmtree(folder)


def _succeeds(*command):
    try:
        done = subprocess.run(command, cwd="/", capture_output=True, **_as_user(FIRST_UID))
    except OSError:
        return False
    return done.returncode == 0


def _usable_python(folder):
    """An environment with this one's packages. Root's own Python may lie in its closed home."""
    name = "python{}.{}".format(*sys.version_info)
    candidates = (os.path.realpath(sys.executable), f"/usr/bin/{name}", f"/usr/local/bin/{name}")
    base = next((path for path in candidates if _succeeds(path, "-Ic", "import venv")), None)
    if base is None:
        needs.lacking(f"no {name} here can be run by other users")
    subprocess.run([base, "-Im", "venv", "--without-pip", folder / "venv"], check=True)
    packages = folder / f"venv/lib/{name}/site-packages"
    shutil.copytree(Path(matrixkit.__file__).parent, packages / "matrixkit")
    libraries = Path(docker.__file__).parents[1]
    if not _succeeds("test", "-r", libraries):
        libraries = shutil.copytree(libraries, folder / "libraries")
    (packages / "libraries.pth").write_text(f"{libraries}\n")
    return folder / "venv/bin/python"
