"""A container that outlives its engine keeps its device, from its own run and from others."""

import json
import signal

import pytest
from support.checkout import wait_for
from support.gated_cells import BackgroundRun, on_rpus, pool
from support.leftovers import ProcessMarker
from support.own_engine import OwnEngine

from matrixkit.agent import identity
from matrixkit.agent.granting import Request
from matrixkit.agent.ledger import Ledger, Update
from matrixkit.agent.locks import SharedFolder

WAITS = "for lost container 1 of holder"
WAITS_FOR_DEAD_RUN = "its container may still be running"


@pytest.fixture(scope="module")
def own_engine():
    engine = OwnEngine()
    yield engine
    engine.close()


@pytest.fixture
def mark():
    return ProcessMarker()


@pytest.fixture
def cells(checkout, own_engine, mark):
    """All need the one device. `heir` fails if it starts while `holder` is at work."""
    checkout.env["DOCKER_HOST"] = own_engine.address
    at_work = f"grep -qs {mark.env['TEST_MARK']} /proc/[0-9]*/environ"
    heir = f"if {at_work}; then exit 1; fi"
    holder = {"image": own_engine.image, "run": "sleep 600", "env": mark.env, "infra_retries": 0}
    suites = {
        "holder": on_rpus(1, **holder),
        "heir": on_rpus(1, host=True, run=heir),
        "later": on_rpus(1, host=True, run=heir, setup=f"until {at_work}; do sleep 0.1; done"),
        "hasty": on_rpus(1, host=True, run="true", busy_timeout="1s"),
    }
    checkout.configure(accelerators=pool(1), suites=suites)


@pytest.mark.usefixtures("cells")
def test_the_device_comes_free_when_the_engine_is_back(checkout, own_engine, mark):
    own = BackgroundRun(checkout, "holder", "later")
    own.wait_for_text("prepared  set-up")
    own_engine.stop("KILL")
    try:
        own.wait_for_text(WAITS)
        other = BackgroundRun(checkout, "heir")
        other.wait_for_text(WAITS)
        assert mark.processes()
    finally:
        own_engine.start()

    own.exits(3)
    other.exits(0)
    assert "passed    later" in own.progress
    assert own_engine.containers() == []


@pytest.mark.usefixtures("cells")
def test_it_stays_withheld_after_its_run_has_ended(checkout, own_engine, mark):
    first = BackgroundRun(checkout, "holder")
    wait_for(mark.processes, "the cell")
    [container] = own_engine.client.containers.list()
    own_engine.stop("KILL")
    try:
        first.exits(3)
        heir = BackgroundRun(checkout, "heir")
        heir.wait_for_text(WAITS_FOR_DEAD_RUN)
        assert "start the engine again" in checkout.run("hasty").exits(3).text
        assert "running   heir" not in heir.progress
        if identity.sees_every_process():
            # No engine is needed to see that it has ended.
            own_engine.kill_process(container.attrs["State"]["Pid"])
            heir.exits(0)
    finally:
        own_engine.start()
    if heir.process.returncode is None:
        heir.exits(0)
    checkout.matrixkit("clean").exits(0)


@pytest.mark.usefixtures("cells")
def test_a_run_with_another_engine_waits_too(checkout, own_engine, mark):
    first = BackgroundRun(checkout, "holder")
    wait_for(mark.processes, "the cell")
    other_engine = OwnEngine()
    own_engine.send("STOP")
    try:
        first.process.send_signal(signal.SIGKILL)
        heir = BackgroundRun(checkout, "heir", env={"DOCKER_HOST": other_engine.address})
        heir.wait_for_text(WAITS_FOR_DEAD_RUN)
    finally:
        own_engine.send("CONT")
    try:
        heir.exits(0)
    finally:
        other_engine.close()
    checkout.matrixkit("clean").exits(0)


def test_entries_stay_as_the_first_release_reads_and_writes_them(tmp_path):
    folder = SharedFolder(tmp_path)
    ours, theirs = Ledger(folder, "ours"), Ledger(folder, "theirs")
    ours.exchange(Update((Request("job", required=("gpu",)),), containers=True))
    ours.exchange(Update(withheld=(("job", "kept"),), released=("job",), containers=True))

    [path] = tmp_path.glob("leases/*.json")
    entry = json.loads(path.read_text())
    assert entry["format"] == 1
    assert entry["leases"] == [
        {"name": "kept", "resources": ["gpu"], "expected_end": None, "port": None}
    ]
    first_fields = ("who", "updated", "leases", "waiting", "last_ticket", "using", "containers")
    path.write_text(json.dumps({name: entry[name] for name in first_fields}))
    view = theirs.exchange(Update((Request("next", required=("gpu",)),)))
    assert (view.granted, view.others) == (None, {"gpu": "kept (ours)"})
    ours.close()
    theirs.close()
