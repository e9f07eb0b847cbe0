"""Fetch the programs that tests use into a cache folder. Needs no root, and changes no system file.

Debian's packages are downloaded and unpacked, with the dependencies that this machine lacks.
What Debian does not have comes from conda-forge. Each program gets a small script in `BIN`.

    python tests/support/tools.py NAME...    fetch these, and print where they are

./dev runs this before anything is installed, so it imports only the standard library.
"""

import fcntl
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

INSTALL_ALL = ".ci/install"
# The command from micromamba's own manual.
INSTALL_MICROMAMBA = '"${SHELL}" <(curl -L micro.mamba.pm/install.sh)'
_TIMEOUT = 900


class FetchError(Exception):
    def __init__(self, reason, command=INSTALL_ALL):
        super().__init__(reason)
        # What a person can run to get the program after all.
        self.command = command


@dataclass(frozen=True)
class Package:
    name: str
    # Their paths inside it.
    programs: tuple[str, ...]
    # The Debian packages to unpack. With none, `conda` is what to ask conda-forge for.
    debian: tuple[str, ...] = ()
    conda: str = ""
    # What its programs need to run from another folder. {root} is that folder.
    env: dict[str, str] = field(default_factory=dict)


PACKAGES = (
    Package(
        "git",
        ("usr/bin/git",),
        debian=("git",),
        env={
            "GIT_EXEC_PATH": "{root}/usr/lib/git-core",
            "GIT_TEMPLATE_DIR": "{root}/usr/share/git-core/templates",
        },
    ),
    Package("ssh", ("usr/bin/ssh", "usr/bin/ssh-keygen"), debian=("openssh-client",)),
    Package("sshd", ("usr/sbin/sshd",), debian=("openssh-server", "libnss-wrapper")),
    Package("registry", ("usr/bin/docker-registry",), debian=("docker-registry",)),
    Package("munge", ("usr/sbin/munged",), debian=("munge",)),
    Package(
        "slurm",
        (
            *(f"usr/sbin/{name}" for name in ("slurmctld", "slurmd", "slurmstepd")),
            *(
                f"usr/bin/s{name}"
                for name in ("batch", "cancel", "control", "info", "queue", "run")
            ),
        ),
        debian=("slurmctld", "slurmd", "slurm-client"),
    ),
    Package(
        "chromium",
        ("usr/lib/chromium/chromium",),
        debian=("chromium", "fonts-dejavu-core", "libatomic1"),
        env={"FONTCONFIG_PATH": "{root}/etc/fonts", "XDG_DATA_HOME": "{root}/usr/share"},
    ),
    Package("fish", ("usr/bin/fish",), debian=("fish",)),
    Package("make", ("usr/bin/make",), debian=("make",)),
    Package("shellcheck", ("usr/bin/shellcheck",), debian=("shellcheck",)),
    # Debian's zsh looks for its modules in one fixed folder.
    Package("zsh", ("bin/zsh",), conda="zsh"),
    Package("actionlint", ("bin/actionlint",), conda="actionlint"),
    Package("apptainer", ("bin/apptainer", "bin/mksquashfs"), conda="apptainer"),
    Package("powershell", ("bin/pwsh",), conda="powershell"),
    Package("python3.9", ("bin/python3.9",), conda="python=3.9"),
    Package("python3.13", ("bin/python3.13",), conda="python=3.13"),
)
# For ./dev, where Python comes without pip.
_PIP = Package("pip", (), debian=("python3-pip-whl",))


def _cache_folder():
    """One for each system, since what is unpacked relies on the libraries that the system has."""
    system = [platform.system(), platform.machine()]
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        system[0] = release["ID"] + release.get("VERSION_ID", "")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    nearest = next(each for each in (cache, *cache.parents) if os.path.exists(each))
    if not os.access(nearest, os.W_OK):
        # As for a container's user who has no home.
        cache = Path(__file__).resolve().parents[2] / ".venv/cache"
    return cache / "matrixkit-tests" / "-".join(system)


CACHE = _cache_folder()
BIN = CACHE / "bin"


def find(name):
    """Return the path of an installed program, or of one that was fetched, or None."""
    folders = (os.environ.get("PATH", os.defpath), "/usr/sbin", str(BIN))
    return shutil.which(name, path=os.pathsep.join(folders))


def fetch(name):
    """Fetch the package that has this program, and return the program's path."""
    for package in PACKAGES:
        if name in map(os.path.basename, package.programs):
            _provide(package)
            return str(BIN / name)
    raise FetchError("the tests cannot fetch it")


def root_of(package_name):
    """Return the folder into which a package was unpacked, or None if it was not."""
    root = CACHE / package_name
    return root if (root / ".complete").exists() else None


def _provide(package):
    root = CACHE / package.name
    try:
        BIN.mkdir(parents=True, exist_ok=True)
        with open(CACHE / f"{package.name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not root_of(package.name):
                shutil.rmtree(root, ignore_errors=True)
                if package.debian:
                    _unpack_from_debian(package.debian, root)
                else:
                    _install_from_conda_forge(package.conda, root)
                (root / ".complete").touch()
            for program in package.programs:
                _write_launcher(package, root, _unpacked(root / program))
    except OSError as error:
        raise FetchError(f"fetching it failed: {error}") from None
    return root


def _unpacked(program):
    """Return the program's path, once it is known to be there."""
    # Debian's Slurm daemons get their usual names only when the package is configured.
    with_suffix = program.with_name(f"{program.name}-wlm")
    if with_suffix.exists() and not program.exists():
        program.symlink_to(with_suffix.name)
    if not program.exists():
        raise FetchError(f"the package that was fetched has no {program.name}")
    return program


def _run(*command):
    command = list(map(str, command))
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise FetchError(f"fetching it failed: {command[0]} did not finish") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise FetchError(f"fetching it failed: {os.path.basename(command[0])}: {last_line}")


def _unpack_from_debian(names, root):
    if not shutil.which("apt-get"):
        raise FetchError("fetching it needs apt-get", command=None)
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        for folder in ("lists/partial", "archives/partial"):
            Path(work, folder).mkdir(parents=True)
        # Read after the system's settings, whose hooks would clean or update the system's files.
        Path(work, "apt.conf").write_text(
            "#clear APT::Update;\n#clear DPkg::Post-Invoke;\n"
            'Debug::NoLocking "true";\nAPT::Sandbox::User "root";\nAcquire::Languages "none";\n'
        )
        private = (f"-oDir::State::Lists={work}/lists", f"-oDir::Cache={work}")
        apt = ("apt-get", "-qq", "-c", f"{work}/apt.conf", *private)
        # One unreachable source is no reason to stop: the download says whether the rest sufficed.
        with suppress(FetchError):
            _run(*apt, "update")
        _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *names)
        for archive in Path(work).glob("archives/*.deb"):
            _run("dpkg-deb", "--extract", archive, root)


def _install_from_conda_forge(spec, root):
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if installer is None:
        raise FetchError("fetching it needs micromamba", INSTALL_MICROMAMBA)
    _run(installer, "create", "-qy", "-p", root, "--override-channels", "-c", "conda-forge", spec)


def libraries_of(root):
    """Return the folder that has an unpacked Debian package's libraries."""
    return root / "usr/lib" / sysconfig.get_config_var("MULTIARCH")


def _write_launcher(package, root, program):
    lines = ["#!/bin/sh"]
    if package.debian:
        shared = libraries_of(root)
        private = (shared / "slurm-wlm", shared / "pulseaudio")
        folders = (shared, root / "lib" / shared.name, root / "usr/lib", *private)
        path = os.pathsep.join(str(folder) for folder in folders if folder.is_dir())
        if path:
            lines.append(f"export LD_LIBRARY_PATH={shlex.quote(path)}")
    else:
        lines.append(f'PATH="$PATH":{shlex.quote(str(root / "bin"))}')
    for name, value in package.env.items():
        lines.append(f"export {name}={shlex.quote(value.format(root=root))}")
    lines.append(f'exec {shlex.quote(str(program))} "$@"')
    # Renamed into place, so that no other test runs half of it.
    draft = CACHE / f"{program.name}.draft"
    draft.write_text("\n".join(lines) + "\n")
    draft.chmod(0o755)
    draft.replace(BIN / program.name)


def main(names):
    for name in names:
        try:
            if name == "pip.whl":
                print(next(_provide(_PIP).glob("usr/share/python-wheels/pip-*.whl")))
            else:
                print(find(name) or fetch(name))
        except FetchError as error:
            advice = f"; run: {error.command}" if error.command else ""
            sys.exit(f"{name} is not installed, and {error}{advice}")


if __name__ == "__main__":
    main(sys.argv[1:])
