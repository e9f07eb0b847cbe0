"""A clean-up that fails names what is left, and changes no verdict."""

import secrets
import threading

import pytest
from docker.errors import APIError

from matrixkit.agent.identity import own_identity
from matrixkit.executors.docker import container, options
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.executor import DockerExecutor
from matrixkit.executors.host import trees
from matrixkit.executors.host.executor import HostExecutor
from matrixkit.executors.protocol import Job
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Settings
from matrixkit.model.shell import script


@pytest.fixture
def refusing(engine, image, monkeypatch):
    """A connection on which containers cannot be removed, and the labels for this test's."""
    connection = Engine()
    run_id = secrets.token_hex(8)

    def refuse(*_, **__):
        raise APIError("500", explanation="device or resource busy")

    monkeypatch.setattr(connection.api, "remove_container", refuse)
    yield connection, {"matrixkit": run_id, "matrixkit.owner": own_identity()}
    for each in engine.api.containers(all=True, filters={"label": f"matrixkit={run_id}"}):
        engine.api.remove_container(each, force=True)


def test_a_container_that_cannot_be_removed_is_named(refusing, image, tmp_path):
    engine, labels = refusing
    notes = []
    executor = DockerExecutor(tmp_path, labels["matrixkit"], engine, notes.append)

    with container.created(engine, options.supervised(image, labels)) as left:
        pass

    [note] = notes
    assert note.startswith(f"warning: the container {left.id[:12]} is left")
    assert "device or resource busy" in note
    with pytest.raises(MachineError, match=left.id[:12]):
        executor.clean("this_run")


@pytest.mark.parametrize("is_running", [False, True])
def test_a_dead_run_s_container_stops_a_run_only_if_it_is_still_running(
    refusing, image, tmp_path, monkeypatch, is_running
):
    engine, labels = refusing
    notes = []
    executor = DockerExecutor(tmp_path, "next", engine, notes.append)
    # Only this test takes the owner for dead, so no other run removes the container.
    labels["matrixkit.owner"] = owner = secrets.token_hex(8)
    monkeypatch.setattr(engine, "is_dead", owner.__eq__)
    left = engine.api.create_container(image, ["sleep", "600"], labels=labels)["Id"]

    if is_running:
        engine.api.start(left)
        with pytest.raises(MachineError, match=left[:12]):
            executor.clean("dead_runs")
    else:
        assert executor.clean("dead_runs") == []
        assert left[:12] in str(notes)


@pytest.mark.parametrize("folder", ["$TMPDIR", "$MATRIXKIT_ARTIFACTS", "$HOME/made"])
def test_a_host_job_s_files_that_cannot_be_removed_are_named(tmp_path, monkeypatch, folder):
    notes, stuck = [], threading.Event()
    executor = HostExecutor(
        tmp_path, tmp_path / "caches", make_venv=lambda slot: None, note=notes.append
    )
    [slot] = executor.slots("pool")
    executor.reserve(slot)
    runs = script([f'mkdir -p "{folder}"; printf %s "{folder}"'], "bash", pipefail=False)
    job = Job(executor.empty_environment(fresh=False), Settings(), runs)
    remove = trees.remove

    def remove_unless_stuck(target):
        if stuck.is_set() and str(target) == path:
            raise OSError(16, "Device or resource busy", path)
        remove(target)

    monkeypatch.setattr(trees, "remove", remove_unless_stuck)
    with executor.open(slot, job) as sandbox:
        path = b"".join(iter(sandbox.process.read, b"")).decode()
        assert sandbox.process.wait().code == 0
        stuck.set()
    executor.release(slot)

    [note] = notes
    assert note.startswith("warning: ")
    assert f"Device or resource busy: {path}" in note
