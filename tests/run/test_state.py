"""The state machine of a cell: single stories, and whole runs in seeded random orders of events."""

import itertools
import random
from collections import Counter

import pytest

from matrixkit.agent.granting import Lease, Request, grants
from matrixkit.model.result import Attempt, Outcome, Status
from matrixkit.run import state
from matrixkit.run.state import State

PASSED = Outcome(status=Status.PASSED)
FAILED = Outcome(status=Status.FAILED, cause="test", reason="assert 1 == 2")
TIMEOUT = Outcome(status=Status.TIMEOUT, cause="timeout")
LOST = Outcome(status=Status.ERROR, cause="daemon", transient=True)
BROKEN = Outcome(status=Status.ERROR, cause="device")
MISSING = Outcome(status=Status.MISSING)
STOPPED = Outcome.cancelled("the run was interrupted")
UNHEALTHY = Outcome.cancelled("stopped by the device error of another")


def attempt(outcome):
    return Attempt(outcome=outcome, started=0.0, seconds=1.0, log="attempt.log")


class Story:
    """One cell, and a clock that only the test moves."""

    def __init__(self, retries=0, infra_retries=0):
        self.cell, _ = state.begin(state.CellRun(retries, infra_retries))
        self.now = 0.0

    def send(self, event):
        self.cell, actions = state.transition(self.cell, event, self.now)
        return actions

    def start(self):
        self.send(state.Prepared())
        assert self.send(state.Allocated(attempt(MISSING))) == [state.Withdraw(), state.Start()]
        return self

    def end_attempt(self, outcome):
        self.send(state.Judged(attempt(outcome)))
        return self.send(state.Closed(attempt(outcome)))

    def await_timer(self):
        self.now = self.cell.deadline
        return self.send(state.TimerDue())


def test_a_pass_releases_its_devices_before_its_artifacts_are_collected():
    story = Story().start()
    story.send(state.Judged(attempt(PASSED), may_release_early=True))

    assert story.await_timer() == [state.Release(True), state.AnnounceFinishing()]
    assert story.send(state.Closed(attempt(PASSED))) == [state.Finish(PASSED)]


def test_a_failure_keeps_its_devices_until_its_sandbox_is_closed():
    story = Story().start()

    assert story.send(state.Judged(attempt(FAILED), may_release_early=True)) == []
    assert story.send(state.Closed(attempt(FAILED))) == [state.Release(False), state.Finish(FAILED)]


@pytest.mark.parametrize("when", ["backoff", "queued", "running"])
def test_a_cancelled_retry_keeps_the_earlier_failure(when):
    story = Story(retries=1).start()
    story.end_attempt(FAILED)
    if when != "backoff":
        story.await_timer()
    if when == "running":
        story.start()

    actions = story.send(state.Cancelled(STOPPED))
    if when == "running":
        actions = story.send(state.Closed(attempt(Outcome.cancelled("stopped"))))

    assert actions[-1] == state.Finish(FAILED)


@pytest.mark.parametrize("before", [FAILED, LOST])
def test_a_retry_whose_tests_all_skip_keeps_the_earlier_outcome(before):
    story = Story(retries=1, infra_retries=1).start()
    story.end_attempt(before)
    story.await_timer()

    *_, finish = story.start().end_attempt(Outcome(status=Status.SKIPPED, cause="no-tests"))

    assert finish == state.Finish(before)


def test_each_kind_of_retry_has_its_own_count_and_a_late_pass_is_flaky():
    story = Story(retries=1, infra_retries=2)
    pauses = []
    for outcome in (LOST, FAILED, LOST):
        story.start().end_attempt(outcome)
        pauses.append(story.cell.deadline - story.now)
        assert story.await_timer() == [state.Enqueue()]

    finish = story.start().end_attempt(PASSED)[-1]

    assert pauses == [2, 0, 4]
    assert (finish.outcome.status, finish.outcome.cause) == (Status.FLAKY, "daemon")


@pytest.mark.parametrize("verdict", [None, FAILED])
def test_past_the_deadline_the_allocation_and_any_verdict_are_kept(verdict):
    story = Story().start()
    story.send(state.Cancelled(STOPPED))
    if verdict:
        story.send(state.Judged(attempt(verdict)))

    assert story.await_timer() == [state.Finish(verdict or STOPPED)]
    assert story.send(state.Closed(attempt(FAILED))) == []
    assert story.cell.attempts[0].warnings == ((state.CUT_SHORT,) if verdict else ())


DEVICES = ("d0", "d1", "d2", "d3")


class SimulatedRun:
    """Stands where the scheduler and a back end do, and lets a die choose what happens next.

    Devices are granted by the real `grants`. A job is on its devices until its processes are gone,
    whatever the state machine believes.
    """

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.now = 0.0
        self.may_cancel = dice.random() < 0.5
        self.cells, self.sizes = {}, {}
        self.preparing, self.queued = set(), set()
        self.blocked, self.staging = set(), set()
        self.timers = []
        self.leases, self.on_devices = {}, {}
        # For each attempt under way: None until it is judged, and then its outcome.
        self.workers = {}
        self.granted, self.released = Counter(), Counter()
        self.results, self.abandoned = {}, set()
        self.moves = set()
        for name in map(str, range(dice.randint(1, 8))):
            self.sizes[name] = dice.randint(0, 4)
            has_needs = dice.random() < 0.3
            retries = (dice.randint(0, 2), dice.randint(0, 2))
            new = state.CellRun(*retries, has_inputs=has_needs, waits_for_needs=has_needs)
            self.cells[name], actions = state.begin(new, prepares_early=dice.random() < 0.5)
            if has_needs:
                self.blocked.add(name)
            self.perform(name, actions)

    def run(self):
        for _ in range(10_000):
            if len(self.results) == len(self.cells):
                return self
            happenings = self.possible()
            assert happenings, f"stuck: {self.cells}"
            self.dice.choice(happenings)()
            self.disturb()
        raise AssertionError("the run does not end")

    def possible(self):
        found = [lambda name=name: self.prepare(name) for name in sorted(self.preparing)]
        found += [lambda name=name: self.work(name) for name in self.workers]
        found += [lambda name=name: self.unblock(name) for name in sorted(self.blocked)]
        found += [lambda name=name: self.stage(name) for name in sorted(self.staging)]
        requests = [Request(name, DEVICES, self.sizes[name]) for name in sorted(self.queued)]
        self.dice.shuffle(requests)
        for request, devices in itertools.islice(grants(requests, self.leases.values(), 0), 1):
            found.append(lambda: self.allocate(request.name, devices))  # noqa: B023
        if self.timers:
            found.append(self.fire_timer)
        return found

    def disturb(self):
        """Now and then, something happens that no cell waits for, in whichever state it is."""
        name = self.dice.choice(list(self.cells))
        chance = self.dice.random()
        if chance < 0.02 and self.may_cancel:
            for each in self.cells:
                self.send(each, state.Cancelled(STOPPED))
        elif 0.02 <= chance < 0.15:
            events = [
                state.Unhealthy(UNHEALTHY),
                state.CannotStart(BROKEN),
                *[state.MachineReplaced(), state.TimerDue(), state.Prepared()] * 2,
            ]
            self.send(name, self.dice.choice(events))

    def prepare(self, name):
        failed = self.dice.random() < 0.1
        self.send(name, state.CannotStart(FAILED, "setup.log") if failed else state.Prepared())

    def unblock(self, name):
        self.blocked.remove(name)
        self.send(name, state.NeedsPassed())

    def stage(self, name):
        self.staging.remove(name)
        self.send(name, state.Staged())

    def allocate(self, name, devices):
        assert name not in self.leases
        self.leases[name] = Lease(name, devices)
        self.granted[name] += 1
        self.send(name, state.Allocated(attempt(MISSING)))
        assert name in self.workers

    def work(self, name):
        self.on_devices.pop(name, None)
        verdict = self.workers[name]
        if verdict is None and self.dice.random() < 0.8:
            self.workers[name] = verdict = self.dice.choice([PASSED, PASSED, FAILED, TIMEOUT])
            self.send(name, state.Judged(attempt(verdict), self.dice.random() < 0.7))
            return
        endings = [LOST, BROKEN] if verdict is None else [verdict] * 9 + [LOST]
        if verdict is None and self.cells[name].cancelled:
            endings.append(Outcome.cancelled("stopped"))
        del self.workers[name]
        self.send(name, state.Closed(attempt(self.dice.choice(endings))))

    def fire_timer(self):
        self.timers.sort()
        deadline, name = self.timers.pop(0)
        self.now = max(self.now, deadline)
        self.send(name, state.TimerDue())

    def send(self, name, event):
        before = self.cells[name].state
        self.cells[name], actions = state.transition(self.cells[name], event, self.now)
        after = self.cells[name].state
        if after is not before:
            self.moves.add((before, after))
        if (before, after, type(event)) == (State.STOPPING, State.DONE, state.TimerDue):
            self.abandoned.add(name)
        self.perform(name, actions)

    def perform(self, name, actions):
        for action in actions:
            assert name not in self.results, f"{action} after the result"
            match action:
                case state.Prepare():
                    self.preparing.add(name)
                case state.Stage():
                    self.staging.add(name)
                case state.Enqueue():
                    assert name not in self.blocked
                    assert name not in self.queued
                    self.preparing.discard(name)
                    self.queued.add(name)
                case state.Withdraw():
                    self.preparing.discard(name)
                    self.queued.discard(name)
                case state.Start():
                    devices = set(self.leases[name].resources)
                    assert name not in self.workers
                    assert all(devices.isdisjoint(each) for each in self.on_devices.values())
                    self.on_devices[name] = devices
                    self.workers[name] = None
                case state.Release():
                    assert name not in self.on_devices, "released under a running job"
                    del self.leases[name]
                    self.released[name] += 1
                case state.SetTimer(deadline):
                    self.timers.append((deadline, name))
                case state.Finish(outcome):
                    self.results[name] = outcome


@pytest.mark.parametrize("first_seed", range(0, 1000, 100))
def test_in_any_order_of_events_each_cell_ends_once_and_no_device_is_shared(first_seed):
    for seed in range(first_seed, first_seed + 100):
        run = SimulatedRun(seed).run()

        assert not run.queued, seed
        assert not run.preparing, seed
        for name, cell in run.cells.items():
            result = run.results[name]
            assert cell.state is State.DONE, seed
            assert len(cell.attempts) == run.granted[name], seed
            assert len(cell.failures) <= cell.retries + 1, seed
            kept = run.granted[name] - run.released[name]
            assert kept == 0 or (kept == 1 and name in run.abandoned), seed
            assert result.status is not Status.MISSING, seed
            last = cell.attempts[-1].outcome if cell.attempts else None
            assert result.status.is_pass == (last == PASSED), seed
            if result.status.is_pass:
                assert (result.status is Status.FLAKY) == (len(cell.attempts) > 1), seed
            elif cell.failures:
                assert result.status.is_failure, seed


def test_the_random_runs_take_every_edge_of_the_diagram_and_no_other():
    edges = {
        State.BLOCKED: "PREPARING DONE",
        State.PREPARING: "BLOCKED STAGING QUEUED DONE",
        State.STAGING: "QUEUED PREPARING DONE",
        State.QUEUED: "RUNNING PREPARING DONE",
        State.RUNNING: "COLLECTING BACKOFF STOPPING DONE",
        State.COLLECTING: "BACKOFF STOPPING DONE",
        State.BACKOFF: "QUEUED PREPARING DONE",
        State.STOPPING: "DONE",
    }
    taken = set().union(*(SimulatedRun(seed).run().moves for seed in range(200)))

    assert taken == {(start, State[end]) for start, ends in edges.items() for end in ends.split()}
