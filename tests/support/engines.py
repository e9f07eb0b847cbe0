"""Runs the container contract tests on engines other than this machine's own.

    python tests/support/engines.py [ENGINE...] [PYTEST_ARGUMENT...]

Each engine is unpacked into a cache folder, and runs together with its tests in network, mount
and process namespaces of their own. Ending the first process there ends all that they started.
This needs root, on Debian. The file is also the pytest plugin that picks the tests.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import docker
from docker.errors import DockerException

REPOSITORY = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "matrixkit-engines"
PYTHON_IMAGE = "matrixkit-base:bookworm"
CONTRACT = (
    "tests/executors",
    "tests/prepare",
    "tests/run",
    "tests/judge",
    "tests/doctor",
    "tests/show",
    "tests/cli/test_shell.py",
    "tests/backends/ssh/test_remote_host.py",
)
# Inside, the folders of state start empty, so nothing finds or touches the machine's own
# engine. The engine's folder `etc` lies over /etc.
_FIRST_PROCESS = """
set -e
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /var/lib
mount -t tmpfs -o mode=755 tmpfs /var/cache
mkdir -p /run/sshd etc etc-work
mount -t overlay -o "lowerdir=/etc,upperdir=$PWD/etc,workdir=$PWD/etc-work" overlay /etc
ip link set lo up
"$@" </dev/null >log 2>&1 &
read -r _ || true
"""


def debian_packages(suite, *names):
    """The folder into which they are unpacked. apt gets lists of its own."""
    folder = CACHE / f"{suite}-{names[0]}"
    if folder.is_dir():
        return folder
    with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
        work = Path(temporary)
        (work / "lists/partial").mkdir(parents=True)
        keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
        source = f"deb [signed-by={keys}] {_debian_mirror()} {suite} main\n"
        (work / "sources.list").write_text(source)
        settings = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": work / "lists",
            "Dir::State::Status": os.devnull,
            "Dir::Cache": work,
            "APT::Sandbox::User": "root",
            "Acquire::Languages": "none",
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", *names], cwd=work, check=True)
        for package in work.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, work / "root"], check=True)
        # Another run may have fetched them meanwhile.
        if not folder.is_dir():
            (work / "root").rename(folder)
    return folder


def _debian_mirror():
    """The one from which this machine takes its own packages."""
    asked = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    listed = subprocess.run(asked, capture_output=True, text=True, check=True).stdout.split()
    for address in listed:
        if address.rstrip("/").endswith("/debian"):
            return address
    sys.exit("apt lists no Debian mirror here; run this on Debian")


def conda_package(name, version):
    folder = CACHE / f"conda-{name}-{version}"
    if not (folder / "complete").exists():
        if not shutil.which("micromamba"):
            sys.exit(f"{name} {version} comes from conda-forge; install micromamba to fetch it")
        shutil.rmtree(folder, ignore_errors=True)
        where = ["--prefix", folder, "--root-prefix", CACHE / "micromamba"]
        channel = ["--override-channels", "--channel", "conda-forge"]
        create = ["micromamba", "create", "--quiet", "--yes", *where, *channel]
        subprocess.run([*create, f"{name}={version}"], check=True)
        (folder / "complete").touch()
    return folder


def docker_26(folder, *, containerd_store=False):
    """Like each function in ENGINES, it fetches and configures, and returns the command."""
    unpacked = debian_packages("trixie", "docker.io", "containerd")
    # trixie's runc needs a newer C library than bookworm has.
    runc = debian_packages("bookworm", "runc")
    config = {
        "data-root": str(folder / "data"),
        "hosts": [f"unix://{folder}/socket"],
        "iptables": False,
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "features": {"containerd-snapshotter": containerd_store},
    }
    (folder / "daemon.json").write_text(json.dumps(config))
    path = f"{runc}/usr/sbin:{unpacked}/usr/sbin:{unpacked}/usr/bin:{os.environ['PATH']}"
    return ["env", f"PATH={path}", "dockerd", "--config-file", "daemon.json"]


def docker_26_containerd(folder):
    return docker_26(folder, containerd_store=True)


def podman_4(folder):
    libraries = ("libsubid4", "libgpgme11", "libassuan0", "libdevmapper1.02.1")
    unpacked = debian_packages(
        "bookworm", "podman", "conmon", "containernetworking-plugins", *libraries
    )
    # Not by LD_LIBRARY_PATH, which the podman that clears up after each container does not get.
    (folder / "etc/ld.so.conf.d").mkdir(parents=True)
    found_in = "".join(f"{path}\n" for path in unpacked.glob("**/lib/*-linux-gnu"))
    (folder / "etc/ld.so.conf.d/podman.conf").write_text(found_in)
    network = f"""
        network_backend = "cni"
        cni_plugin_dirs = ["{unpacked}/usr/lib/cni"]
    """
    command = _podman(folder, unpacked / "usr", network)
    return ["sh", "-c", '/sbin/ldconfig -X && exec "$@"', "sh", *command]


def podman_5(folder):
    prefix = conda_package("podman", "5")
    return _podman(folder, prefix, 'firewall_driver = "none"')


def _podman(folder, prefix, network):
    (folder / "networks").mkdir()
    runc = debian_packages("bookworm", "runc") / "usr/sbin/runc"
    # For `docker run --init`.
    init = debian_packages("bookworm", "catatonit") / "usr/bin/catatonit"
    settings = folder / "etc/containers"
    settings.mkdir(parents=True)
    # With no route out there is nothing to masquerade, so the machine needs no iptables.
    addresses = {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}]]}
    bridge = {"type": "bridge", "bridge": "podman0", "isGateway": True, "ipam": addresses}
    default = {"cniVersion": "0.4.0", "name": "podman", "plugins": [bridge]}
    (folder / "networks/podman.conflist").write_text(json.dumps(default))
    (settings / "containers.conf").write_text(f"""
        [containers]
        init_path = "{init}"
        # Podman's own are above the hard limits of many machines.
        default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
        [engine]
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        lock_type = "file"
        conmon_path = ["{prefix}/bin/conmon"]
        helper_binaries_dir = ["{prefix}/lib/podman", "{prefix}/libexec/podman"]
        runtime = "runc"
        runtimes = {{ runc = ["{runc}"] }}
        [network]
        network_config_dir = "{folder}/networks"
        {network}
    """)
    (settings / "storage.conf").write_text(f"""
        [storage]
        driver = "overlay"
        graphroot = "{folder}/data"
        runroot = "/run/containers/storage"
    """)
    # Docker trusts registries on loopback without TLS, and the tests' registry is one.
    (settings / "registries.conf").write_text("""
        [[registry]]
        location = "127.0.0.1"
        insecure = true
    """)
    policy = {"default": [{"type": "insecureAcceptAnything"}]}
    (settings / "policy.json").write_text(json.dumps(policy))
    return [
        "env",
        f"HOME={folder}",
        f"CONTAINERS_CONF={settings}/containers.conf",
        f"CONTAINERS_STORAGE_CONF={settings}/storage.conf",
        f"CONTAINERS_REGISTRIES_CONF={settings}/registries.conf",
        f"{prefix}/bin/podman",
        *("system", "service", "--time=0", f"unix://{folder}/socket"),
    ]


ENGINES = {
    "docker-26": docker_26,
    "docker-26-containerd": docker_26_containerd,
    "podman-4": podman_4,
    "podman-5": podman_5,
}


@contextmanager
def running(name):
    """Yields the engine's address, and the words that start a command beside it."""
    with tempfile.TemporaryDirectory(prefix="matrixkit-engine-") as temporary:
        folder = Path(temporary)
        # Some tests use the engine as another user.
        folder.chmod(0o755)
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*apart, "bash", "-c", _FIRST_PROCESS, name, *ENGINES[name](folder)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, cwd=folder, start_new_session=True
        ) as first:
            address = f"unix://{folder}/socket"
            _wait_until_it_answers(address, first, folder / "log")
            spaces = f"/proc/{first.pid}/ns"
            joined = [f"--net={spaces}/net", f"--mount={spaces}/mnt"]
            joined.append(f"--pid={spaces}/pid_for_children")
            yield address, ["nsenter", *joined, "env", f"--chdir={REPOSITORY}"]


def _wait_until_it_answers(address, first, log):
    deadline = time.monotonic() + 120
    while first.poll() is None and time.monotonic() < deadline:
        with suppress(DockerException):
            docker.DockerClient(address).close()
            return
        time.sleep(0.2)
    sys.exit(f"the engine did not start:\n{log.read_text()[-3000:] if log.exists() else ''}")


def load_python_image(client, address):
    """From outside the namespaces, as making it takes the network. It is made only once."""
    saved = CACHE / "python-image.tar"
    if not saved.exists():
        try:
            chunks = docker.from_env(timeout=600).api.get_image(PYTHON_IMAGE)
        except DockerException:
            script = REPOSITORY / "containers/make-base-image.sh"
            subprocess.run([script], env={**os.environ, "DOCKER_HOST": address}, check=True)
            chunks = client.api.get_image(PYTHON_IMAGE)
        with tempfile.NamedTemporaryFile(dir=CACHE, delete=False) as draft:
            draft.writelines(chunks)
        os.rename(draft.name, saved)
    with saved.open("rb") as file:
        client.images.load(file)


def with_buildx(folder):
    """Returns the variables that give Docker 26's own command, with its plugin."""
    unpacked = debian_packages("trixie", "docker-buildx", "docker-cli")
    (folder / "cli-plugins").symlink_to(unpacked / "usr/libexec/docker/cli-plugins")
    variables = [f"DOCKER_CONFIG={folder}", f"PATH={unpacked}/usr/bin:{os.environ['PATH']}"]
    # Or its tests would be skipped, unnoticed.
    subprocess.run(["env", *variables, "docker", "buildx", "version"], check=True)
    return variables


def run_tests(name, arguments):
    """Returns pytest's exit status, and the version that the engine gives."""
    with running(name) as (address, beside_it), tempfile.TemporaryDirectory() as client_folder:
        client = docker.DockerClient(address, timeout=600)
        load_python_image(client, address)
        version = client.version()["Version"]
        print(f"{name}: version {version}", flush=True)
        pytest = [sys.executable, "-m", "pytest", "-p", "support.engines", "--numprocesses=4"]
        pytest += ["--dist=worksteal", f"--override-ini=testpaths={' '.join(CONTRACT)}"]
        # Or it would end by removing the files of an earlier run of all tests, which takes minutes.
        pytest += ["--override-ini=tmp_path_retention_count=100"]
        variables = [f"DOCKER_HOST={address}", f"PYTHONPATH={REPOSITORY}/tests"]
        if name.startswith("docker"):
            variables += with_buildx(Path(client_folder))
        return subprocess.run([*beside_it, *variables, *pytest, *arguments]).returncode, version


def pytest_collection_modifyitems(config, items):
    """Keep the tests that use the engine."""

    def uses_it(item):
        place = item.callspec.params.get("place", "") if hasattr(item, "callspec") else ""
        return "engine" in item.fixturenames or place.endswith("container")

    config.hook.pytest_deselected(items=[item for item in items if not uses_it(item)])
    items[:] = filter(uses_it, items)


def main(words):
    names = list(itertools.takewhile(ENGINES.__contains__, words))
    arguments = words[len(names) :]
    if arguments and not arguments[0].startswith(("-", "tests")):
        sys.exit(f"there is no engine {arguments[0]!r}; choose from {', '.join(ENGINES)}")
    if os.geteuid() != 0:
        sys.exit("only root can start these engines")
    needed = ("apt-get", "dpkg-deb", "unshare", "nsenter", "ip")
    if missing := [program for program in needed if not shutil.which(program)]:
        sys.exit(f"not installed: {', '.join(missing)}; use Debian, with iproute2")
    CACHE.mkdir(parents=True, exist_ok=True)
    endings = {name: run_tests(name, arguments) for name in names or ENGINES}
    for name, (status, version) in endings.items():
        print(f"{name} ({version}): {'FAILED' if status else 'passed'}")
    return int(any(status for status, _ in endings.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
