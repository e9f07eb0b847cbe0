"""The real scheduler and ledger, over a made-up executor whose jobs end at once and at random."""

import random
import threading
import time
from collections import Counter
from contextlib import contextmanager

import pytest
from support.gated_cells import on_rpus, pool
from support.planning import planned

from matrixkit.backends.local import LocalBackend, LocalMachine
from matrixkit.executors.protocol import Executor, Exit, Sandbox, Slot, Snapshot
from matrixkit.model.errors import MachineError
from matrixkit.model.events import CellFinished
from matrixkit.plan.selection import Criteria, select
from matrixkit.run import attempt, state
from matrixkit.run.options import RunOptions
from matrixkit.run.run import Run


class RandomJob(Sandbox):
    def __init__(self, world, job):
        self.world, self.job = world, job
        self.devices = set(job.attachment.env["RPU"].split(",")) - {""}
        self.ending = world.dice.choice([0, 0, 0, 0, 1, "lost"])
        world.take(self.devices)

    @property
    def process(self):
        return self

    def read(self):
        time.sleep(self.world.dice.random() / 100)
        return b""

    def stop(self):
        pass

    def wait(self):
        self.world.give_back(self.devices)
        self.world.last_ending[self.job.env.get("MATRIXKIT_CELL")] = self.ending
        if self.ending == "lost":
            raise MachineError("the job was lost", cause="transport", transient=True)
        return Exit(self.ending)

    def collect(self, writer, folder="artifacts"):
        time.sleep(self.world.dice.random() / 100)

    def commit(self, key, seconds):
        return Snapshot(key, self.job.snapshot.id)


class World(Executor):
    """The executor and its snapshots, and the truth about what runs on which device."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.busy, self.shared = set(), set()
        self.last_ending = {}
        self.unreleased = Counter()
        self.lock = threading.Lock()

    def take(self, devices):
        with self.lock:
            self.shared |= self.busy & devices
            self.busy |= devices

    def give_back(self, devices):
        with self.lock:
            self.busy -= devices
            devices.clear()

    @property
    def snapshots(self):
        return self

    def find(self, slot, key, parent):
        return None

    def touch(self, snapshot):
        pass

    def entries(self):
        return []

    def base(self, settings, source, start, *, fresh):
        return Snapshot("base")

    def slots(self, pool_key):
        return [Slot("only")]

    @contextmanager
    def open(self, slot, job):
        sandbox = RandomJob(self, job)
        try:
            yield sandbox
        finally:
            self.give_back(sandbox.devices)


class CountingMachine(LocalMachine):
    def __init__(self, context, world):
        super().__init__(context)
        self.world = world

    def executor(self, *, containers):
        return self.world

    def poll(self, requests):
        answers = super().poll(requests)
        self.world.unreleased.update(each.name for each in answers if hasattr(each, "devices"))
        return answers

    def release(self, name, orphans=()):
        super().release(name, orphans)
        if self.world.unreleased[name]:
            self.world.unreleased[name] -= 1


@pytest.mark.parametrize("seed", range(12))
def test_each_cell_gets_one_true_result_and_all_devices_come_back(checkout, monkeypatch, seed):
    world, dice = World(seed), random.Random(seed)
    monkeypatch.setattr(
        LocalBackend, "make_machine", lambda self, _: CountingMachine(self.context, world)
    )
    monkeypatch.setattr(state, "backoff", lambda _: 0.01)
    monkeypatch.setattr(state, "EARLY_RELEASE_SECONDS", 0)
    monkeypatch.setattr(attempt, "GRACE_SECONDS", -1)
    monkeypatch.setenv("MATRIXKIT_LOCK_DIR", checkout.env["MATRIXKIT_LOCK_DIR"])
    monkeypatch.setenv("HF_HOME", checkout.env["HF_HOME"])
    suites = {}
    for number in range(10):
        setup = dice.choice([[], ["a"], [{"run": "b", "devices": 2}]])
        retries = {"retries": dice.randint(0, 1), "infra_retries": 0 if setup else 1}
        suites[f"c{number}"] = on_rpus(dice.randint(1, 4), setup=setup, **retries)
    defaults = {"host": True, "run": "true"}
    project = planned(checkout, accelerators=pool(), defaults=defaults, suites=suites)
    finished, interrupt_after = [], dice.choice([None, dice.randint(1, 9)])

    def emit(event):
        if isinstance(event, CellFinished):
            finished.append(event.result)
            if len(finished) == interrupt_after:
                run.interrupt()

    options = RunOptions(fail_fast=dice.random() < 0.2)
    run = Run(project.context, select(project, Criteria()), options, emit)
    run.execute(list(suites))
    run.finish()

    assert sorted(result.id for result in finished) == sorted(suites)
    assert not world.shared
    assert not +world.unreleased
    assert not list(checkout.root.parent.glob("machine/locks/leases/*.json"))
    for result in finished:
        assert result.outcome.cause != "internal"
        if result.status.is_pass:
            assert world.last_ending[result.id] == 0
