"""Where engines differ, and where docker-py may change: limits, GPUs, use times, private names."""

import re
import secrets
import shutil
from pathlib import Path

import docker
import pytest
from support import images
from support.checkout import wait_for
from support.hardware import NvidiaSmi, gpu

from matrixkit.executors.docker import container, options
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.executor import SLOT, DockerExecutor
from matrixkit.executors.protocol import Attachment, HostInputs, Job, Snapshot
from matrixkit.model.settings import Settings
from matrixkit.model.shell import script

UNDOCUMENTED = (
    r"\b(_response|PatternMatcher|CancellableStream|ContainerCollection|prepare_model"
    r"|parse_repository_tag|load_config|resolve_authconfig|_auth_configs)\b"
)
# What attach_socket gives is then a file with a descriptor, and nothing more.
PLAIN_FILES = """
import io

def plain(self, *arguments, attach=APIClient.attach_socket, **options):
    given = attach(self, *arguments, **options)
    file = io.FileIO(given.fileno(), closefd=False)
    file.kept = given
    return file

APIClient.attach_socket = plain
"""


def test_a_job_starts_whether_or_not_memory_can_be_locked_without_limit(image, tmp_path):
    notes, limits = [], []
    executor = DockerExecutor(tmp_path, secrets.token_hex(8), note=notes.append)
    runs = script(["ulimit -H -l"], "bash", pipefail=False)
    locking = Attachment(lock_memory=True)
    # Without files of its own, a job has no workspace.
    job = Job(Snapshot(image), Settings(image=image), runs, workdir="..", attachment=locking)
    for _ in range(2):
        with executor.open(SLOT, job) as sandbox:
            limits.append(b"".join(iter(sandbox.process.read, b"")))
            assert sandbox.process.wait().code == 0

    assert limits[0] == limits[1]
    warnings = [note for note in notes if "LimitMEMLOCK" in note]
    assert len(warnings) == (limits[0] != b"unlimited\n")


def test_a_cell_never_runs_without_the_gpu_that_it_asked_for(checkout, image, tmp_path):
    smi = NvidiaSmi(tmp_path, gpu(0))
    checkout.configure(suites={"s": {"image": image, "accelerator": "gpu", "run": "true"}})
    done = checkout.run(env=smi.env).exits(3)
    assert checkout.cells()["s"]["cause"] == "device", done.text


def test_using_a_snapshot_renews_it(checkout, image):
    suites = {name: {"image": image, "setup": f"echo {name} > a", "run": "true"} for name in "ab"}
    checkout.configure(suites=suites)
    executor = DockerExecutor(checkout.root, "test")

    def last_steps_by_use(name):
        checkout.run(name).exits(0)
        stored = sorted(executor.snapshots.entries(), key=lambda each: each.last_used)
        parents = {each.parent for each in stored}
        return [each.id for each in stored if each.id not in parents]

    [a] = last_steps_by_use("a")
    [older, b] = last_steps_by_use("b")
    assert older == a
    assert last_steps_by_use("a") == [b, a]
    checkout.matrixkit("clean", "--all").exits(0)
    assert executor.snapshots.entries() == []


def test_both_ways_of_creating_a_container_ask_for_the_same(image, tmp_path):
    engine = Engine()
    settings = Settings(image=image, memory=1 << 28, network="none")
    job = Job(Snapshot(image), settings, None, attachment=Attachment(lock_memory=True))
    labels = {"matrixkit.owner": engine.owner}
    wanted = options.for_job(
        job, engine, labels, root=tmp_path, uid=0, caches={}, hub_as_volume=False
    )
    requests = []
    engine.api.hooks["response"].append(lambda answer, **_: requests.append(answer.request))

    with container.created(engine, wanted):
        [ours] = requests
    engine.client.containers.create(**wanted).remove()

    assert [each.body for each in requests if each.body] == [ours.body] * 2


@pytest.fixture
def renamed(tmp_path):
    """Variables for a run with a copy of docker-py whose undocumented names have changed."""
    copy = tmp_path / "renamed/docker"
    shutil.copytree(Path(docker.__file__).parent, copy, ignore=shutil.ignore_patterns("*.pyc"))
    for path in copy.rglob("*.py"):
        path.write_text(re.sub(UNDOCUMENTED, r"\1_renamed", path.read_text()))
    with (copy / "__init__.py").open("a") as file:
        file.write(PLAIN_FILES)
    return {"PYTHONPATH": str(copy.parent)}


def test_cells_need_none_of_docker_py_s_undocumented_names(checkout, engine, image, renamed):
    mark = secrets.token_hex(4)
    checkout.write(
        {
            "box/Dockerfile": f"FROM {image}\nCOPY . /{mark}",
            "box/.dockerignore": "*\n!kept",
            "box/kept": "",
            "slow/Dockerfile": f"FROM {image}\nRUN sleep 60; echo {mark}",
        }
    )
    suites = {
        "good": {"build": "box", "setup": "touch made", "run": f"ls made /{mark}/*"},
        "slow": {"build": "slow", "setup_timeout": "3s", "run": "true"},
    }
    done = checkout.configure(suites=suites).run(env=renamed).exits(1)

    cells = checkout.cells()
    images.remove_snapshots_under(checkout.root.parent)
    images.remove_builds([cells["good"]["image"]])
    assert cells["good"]["output"] == f"/{mark}/kept\nmade\n", done.text
    assert "not finished within setup_timeout" in cells["slow"]["reason"]
    wait_for(lambda: mark not in str(engine.api.containers()), "the build to be given up")


def test_a_hub_cache_that_the_engine_cannot_see_is_known_by_its_path(image, tmp_path):
    images.only_on_docker("Podman makes a source that does not exist")
    notes = []
    executor = DockerExecutor(tmp_path, secrets.token_hex(8), note=notes.append)
    # Messages have single spaces.
    unseen = HostInputs(hub_cache=tmp_path / "two  spaces")
    job = Job(Snapshot(image), Settings(image=image), None, host_inputs=unseen)

    with executor.open(SLOT, job):
        assert options.HUB_VOLUME in str(notes)
