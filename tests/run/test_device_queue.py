"""Several runs on one machine, on a made-up clock."""

import fcntl
import json
import os
import random
from types import SimpleNamespace

import pytest
from support.checkout import wait_for
from support.simulation import DEVICES, GPUS, Machine, at_once

from matrixkit.agent import ledger
from matrixkit.agent.system import System
from matrixkit.backends import ledger_machine
from matrixkit.backends.devices import foreign_processes
from matrixkit.backends.devices.hardware import Hardware
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Pool, Settings

LONGEST = 5


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path / "locks")
    clock = SimpleNamespace(time=lambda: made.now, monotonic=lambda: made.now)
    for module in (ledger, foreign_processes, ledger_machine):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(foreign_processes, "in_thread", at_once)
    yield made
    for run in made.runs:
        run.ledger.close()
        run.folder.close()


def add_at_random(machine, run, count, dice):
    """Its recorded duration may be right, wrong or absent."""
    takes = dice.randint(1, LONGEST)
    return machine.add(
        run,
        count,
        takes,
        expected=dice.choice([None, takes, dice.uniform(0.1, LONGEST)]),
        required=dice.choice([(), (), (), ("exclusive/a",)]),
        aligned=count != 3 and dice.random() < 0.2,
        port=dice.random() < 0.2,
    )


@pytest.mark.parametrize("seed", range(20))
def test_cells_share_the_machine_but_never_a_device(machine, seed):
    dice = random.Random(seed)
    runs = [machine.run() for _ in range(dice.randint(1, 3))]
    jobs = [add_at_random(machine, run, n, dice) for run in runs for n in (1, 1, 2, 2, 2, 4)]

    idle = 0
    while len(machine.started) < len(jobs):
        machine.tick(dice.sample(runs, len(runs)))
        # It takes one tick for a run to hear of another's release.
        idle = 0 if machine.working else idle + 1
        assert idle < 2

    assert machine.most_at_once > 1


@pytest.mark.parametrize("seed", range(30))
def test_endless_streams_of_small_cells_cannot_starve_a_big_one(machine, seed):
    dice = random.Random(seed)
    machine.devices = dice.choice([DEVICES, GPUS])
    streams = [machine.run() for _ in range(dice.randint(1, 3))]

    def tick():
        for run in streams:
            while len(run.queue.jobs) < 4:
                add_at_random(machine, run, dice.choice([1, 1, 1, 2]), dice)
        machine.tick(dice.sample(machine.runs, len(machine.runs)))

    for _ in range(dice.randint(3, 10)):
        tick()
    big = add_at_random(machine, machine.run(), dice.choice([3, 4, 4]), dice)
    # A stream holds two tickets at most. Each turn waits for holders, borrowers and probes.
    for _ in range((2 * len(streams) + 1) * 2 * (LONGEST + 3)):
        if big in machine.started:
            break
        tick()

    assert big in machine.started


def test_the_most_device_time_goes_first_and_short_cells_fill_in(machine):
    run = machine.run()
    shapes = {"short": (1, 2), "wide": (4, 3), "long": (2, 8), "late": (1, 10)}
    jobs = {name: machine.add(run, n, takes, takes) for name, (n, takes) in shapes.items()}

    for _ in range(13):
        machine.tick()

    starts = {name: machine.started[job] - 1001 for name, job in jobs.items()}
    assert starts == {"long": 0, "short": 0, "wide": 8, "late": 11}


@pytest.mark.parametrize("accelerator", ["rpu", None])
def test_a_privileged_container_has_every_device_to_itself(machine, accelerator):
    local = Hardware({"rpu": Pool(ids=tuple(device.id for device in DEVICES))}, System())
    privileged = local.resolve(Settings(image="any", privileged=True, accelerator=accelerator))
    first, second = machine.run(), machine.run()
    before = machine.add(first, 1, takes=3)
    alone = machine.ask(second, privileged, takes=3)
    machine.tick()
    after = machine.add(first, 1)

    for _ in range(9):
        machine.tick()

    assert machine.started[before] + 3 <= machine.started[alone] <= machine.started[after] - 3


def test_a_suspended_run_keeps_its_devices_but_loses_its_place(machine):
    suspended, other = machine.run(), machine.run()
    machine.add(suspended, 2, takes=99)
    machine.tick()
    machine.add(suspended, 4)
    machine.tick()
    fits, too_big = machine.add(other, 2, expected=9), machine.add(other, 3)

    machine.tick([other])
    assert fits not in machine.started
    for _ in range(20):
        machine.tick([other])

    assert fits in machine.started
    assert too_big not in machine.started
    assert machine.told[-1].reason == "for job0 (run 0)"


def test_a_run_suspended_while_deciding_is_named_and_stops_only_cells_that_lease(machine):
    suspended, other = machine.run(), machine.run()
    fcntl.flock(suspended.folder.descriptor, fcntl.LOCK_EX)
    leasing, plain = machine.add(other, 1), machine.add(other, 0, port=True)

    for _ in range(5):
        machine.tick([other])
    assert list(machine.started) == [plain]
    assert "a suspended matrixkit process" in machine.told[-1].reason

    fcntl.flock(suspended.folder.descriptor, fcntl.LOCK_UN)
    machine.tick([other])
    assert leasing in machine.started


@pytest.mark.parametrize("containers", [False, True])
def test_a_dead_runs_lease_stands_for_the_grace_and_until_its_containers_go(machine, containers):
    dead, other = machine.run(), machine.run()
    machine.in_containers = containers
    machine.add(dead, 4, takes=ledger.ORPHAN_SECONDS)
    machine.tick()
    machine.kill(dead)
    machine.working.clear()
    machine.in_containers = False
    job = machine.add(other, 1)

    for _ in range(20):
        machine.tick()
    if containers:
        assert job not in machine.started
        other.machine.engine_answers.set()
        wait_for(lambda: machine.tick() or job in machine.started)

    assert machine.started[job] > 1001 + ledger.ORPHAN_SECONDS
    assert len(list(machine.path.glob("leases/*.alive"))) == 1


def test_work_that_inherited_the_lock_keeps_a_dead_runs_lease(machine):
    dead, other = machine.run(), machine.run()
    machine.add(dead, 4)
    machine.tick()
    inherited = os.dup(dead.ledger.lock_descriptor)
    machine.kill(dead)
    machine.working.clear()
    job = machine.add(other, 1)

    for _ in range(20):
        machine.tick()
    assert job not in machine.started
    os.close(inherited)
    for _ in range(10):
        machine.tick()

    assert job in machine.started


def test_a_foreign_process_that_came_during_one_cell_is_seen_before_the_next(machine):
    machine.devices, in_use = GPUS[:1], {}
    run = machine.run(in_use.copy)
    first, second = machine.add(run, 1, takes=3), machine.add(run, 1)
    while first not in machine.started:
        machine.tick()
    in_use[GPUS[0].resource] = "process 7"

    machine.tick()
    assert machine.told == []
    for _ in range(10):
        machine.tick()
    assert second not in machine.started
    assert [event.reason for event in machine.told] == ["GPU 0 is used by process 7"]
    in_use.clear()
    for _ in range(3):
        machine.tick()

    assert second in machine.started


@pytest.mark.parametrize(("failures", "starts"), [(2, True), (3, False)])
def test_only_a_probe_that_keeps_failing_ends_the_waiting_cells(machine, failures, starts):
    faults = [MachineError("nvidia-smi does not work", cause="device")] * failures

    def probe():
        if faults:
            raise faults.pop()
        return {}

    machine.devices = GPUS
    job = machine.add(machine.run(probe), 1)
    for _ in range(10):
        machine.tick()

    assert (job in machine.started, not machine.given_up) == (starts, starts)


def test_a_file_cut_short_by_a_power_failure_is_cleared_away(machine):
    run = machine.run()
    for suffix in ("alive", "json"):
        (machine.path / f"leases/{'0' * 32}.{suffix}").write_text('{"leases": [')
    job = machine.add(run, 4)

    machine.tick()

    assert job in machine.started
    assert not list(machine.path.glob(f"leases/{'0' * 32}.*"))


def edited(**fields):
    return lambda path: path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))


def linked_elsewhere(path):
    path.symlink_to(path.rename(path.with_suffix(".moved")))


DAMAGE = {
    "cut short": lambda path: path.write_text(path.read_text()[:40]),
    "empty": lambda path: path.write_text(""),
    "not UTF-8": lambda path: path.write_bytes(b'{"who": "\xff"}'),
    "deeply nested": lambda path: path.write_text("[" * 100_000),
    "a list": lambda path: path.write_text("[]"),
    "oversized": edited(who="x" * (5 << 20)),
    "cannot be opened": linked_elsewhere,
    "a newer format": edited(format=2, leases=[]),
    "leases as a mapping": edited(leases={}),
    "resources as text": edited(
        leases=[{"name": "a", "resources": "rpu:0", "expected_end": None, "port": None}]
    ),
    "a time as text": edited(updated="now"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_device_is_granted_while_a_live_run_s_entry_cannot_be_read(machine, damage):
    owner = machine.run()
    machine.add(owner, 4, takes=3)
    machine.tick()
    [path] = machine.path.glob("leases/*.json")
    DAMAGE[damage](path)
    other = machine.run()
    on_device, without = machine.add(other, 1), machine.add(other, 0)

    machine.tick([other])

    assert on_device not in machine.started
    assert without in machine.started
    assert str(path) in str(machine.told)
    with pytest.raises(OSError, match=path.name):
        other.ledger.snapshots_in_use()
    for _ in range(3):
        machine.tick()
    assert on_device in machine.started


def test_a_killed_run_whose_entry_cannot_be_read_keeps_the_devices_while_its_work_ends(machine):
    owner, other = machine.run(), machine.run()
    machine.add(owner, 4, takes=ledger.ORPHAN_SECONDS)
    machine.tick([owner])
    [path] = machine.path.glob("leases/*.json")
    path.write_text("{")
    job = machine.add(other, 1)
    machine.tick([other])
    machine.kill(owner)

    for _ in range(10):
        machine.tick()

    assert job in machine.started
    assert not path.exists()


def test_a_run_that_has_published_nothing_holds_nothing(machine):
    machine.run()
    other = machine.run()
    job = machine.add(other, 4)

    machine.tick([other])

    assert job in machine.started
    assert other.ledger.snapshots_in_use() == set()
