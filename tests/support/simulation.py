"""Runs that are each a real queue and ledger over one real lock folder, with made-up jobs."""

import itertools
import os
import threading
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

from matrixkit.agent import ledger
from matrixkit.agent.locks import SharedFolder
from matrixkit.backends.ledger_machine import LedgerMachine
from matrixkit.backends.protocol import AllocationRequest
from matrixkit.backends.resources import Resources
from matrixkit.model.errors import MachineError
from matrixkit.model.result import Device
from matrixkit.run.device_queue import DeviceQueue, QueuedJob

DEVICES = tuple(Device(pool="rpu", id=str(n)) for n in range(4))
GPUS = tuple(Device(pool="gpu", id=str(n), uuid=f"GPU-{n}") for n in range(4))


class RunsMachine(LedgerMachine):
    """One run's view of the machine. Its engine answers once the test lets it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.engine_answers = threading.Event()

    def executor(self, *, containers):
        return SimpleNamespace(clean=lambda what: self.engine_answers.wait())


class Machine:
    def __init__(self, path):
        self.path = path
        self.now = 1000.0
        self.devices = DEVICES
        self.in_containers = False
        self.given_up = []
        self.runs = []
        self.working = []
        self.started = {}
        self.told = []
        self.most_at_once = 0
        self._numbers = itertools.count()

    def run(self, probe=dict):
        folder = SharedFolder(self.path)
        book = ledger.Ledger(folder, f"run {len(self.runs)}")
        machine = RunsMachine(SimpleNamespace(foreign_processes=probe), book.exchange, print)
        queue = DeviceQueue(machine, self.told.append)
        self.runs.append(SimpleNamespace(folder=folder, ledger=book, machine=machine, queue=queue))
        return self.runs[-1]

    def add(self, run, count, takes=1, expected=None, **resources):
        return self.ask(
            run, Resources(self.devices if count else (), count or 1, **resources), takes, expected
        )

    def ask(self, run, resources, takes=1, expected=None):
        number = next(self._numbers)
        name = f"job{number}"
        request = AllocationRequest(
            name, resources, resources, expected, in_container=self.in_containers
        )
        job = QueuedJob(
            request,
            rank=(-(expected or 1) * resources.leased_count, number),
            can_start=lambda: True,
            start=partial(self._start, run, name, resources, takes),
            refuse=self.given_up.append,
        )
        run.queue.add(job)
        return name

    def _start(self, run, name, resources, takes, held):
        assert name not in self.started
        assert len(set(held.devices)) == resources.leased_count
        if resources.aligned:
            ids = [int(device.id) for device in held.devices]
            assert len({each // resources.count for each in ids}) == 1
        assert bool(held.port) == resources.port
        uses = {*held.devices, *resources.required, held.port} - {None}
        assert all(uses.isdisjoint(job.uses) for job in self.working)
        self.working.append(SimpleNamespace(run=run, name=name, uses=uses, end=self.now + takes))
        self.started[name] = self.now
        self.most_at_once = max(self.most_at_once, len(self.working))

    def tick(self, order=None):
        self.now += 1
        for job in [job for job in self.working if job.end <= self.now]:
            self.working.remove(job)
            job.run.queue.release(job.name)
        for run in self.runs if order is None else order:
            run.queue.grant()

    def kill(self, run):
        self.runs.remove(run)
        os.close(run.ledger.lock_descriptor)
        run.folder.close()


def at_once(work):
    future = Future()
    try:
        future.set_result(work())
    except MachineError as error:
        future.set_exception(error)
    return future
