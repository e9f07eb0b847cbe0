"""Faults at random moments. Each must leave nothing, lose no result and never look green.

MATRIXKIT_DRILL_ROUNDS raises the number of rounds, and MATRIXKIT_DRILL_SEED changes them.
"""

import json
import os
import random
import signal
import subprocess
import time

import pytest
from support import needs
from support.checkout import finished, wait_for
from support.leftovers import ProcessMarker
from support.own_engine import OwnEngine

ROUNDS = int(os.environ.get("MATRIXKIT_DRILL_ROUNDS", "1"))
SEED = os.environ.get("MATRIXKIT_DRILL_SEED", "0")
LIMIT = 7
STUBBORN = "trap '' INT TERM HUP; setsid sleep 600 & sleep 600"
ANSWERS = {"good": "passed", "bad": "failed"}

each_round = pytest.mark.parametrize("number", range(ROUNDS))


@pytest.fixture(scope="module")
def own_engine():
    engine = OwnEngine()
    yield engine
    engine.close()


class Drill:
    def __init__(self, checkout, engine, seed):
        self.checkout, self.engine = checkout, engine
        self.random = random.Random(seed)
        self.mark = ProcessMarker()
        self.scratch = checkout.root.parent / "tmp"
        self.scratch.mkdir()
        checkout.env |= {"DOCKER_HOST": engine.address, "TMPDIR": str(self.scratch)}

    def configure(self, suites, **defaults):
        runtimes = {"box": {"image": self.engine.image}, "bare": {"host": True}}
        defaults = {"runtime": "box", "env": self.mark.env, **defaults}
        self.checkout.configure(runtimes=runtimes, defaults=defaults, suites=suites)

    def start(self, *words):
        self.process = self.checkout.start(*words)
        wait_for(lambda: self.files("matrixkit-plan.json"), "the plan")

    def files(self, pattern):
        return list(self.checkout.root.glob(f".matrixkit/runs/*/{pattern}"))

    def results(self):
        stored = (
            json.loads(path.read_text())["result"] for path in self.files("cells/*/result.json")
        )
        return {result["id"]: result["outcome"]["status"] for result in stored}

    def check(self, earlier_results):
        """Cells are named for the only answer that they may give."""
        report = self.checkout.report()
        statuses = {cell["id"]: cell["status"] for cell in report["cells"]}
        assert not report["ok"]
        assert earlier_results.items() <= statuses.items()
        for name, status in statuses.items():
            answer = ANSWERS.get(name.partition("/")[0])
            assert status.replace("flaky", "passed") in (answer, "cancelled", "missing", "error")
        assert "internal" not in [cell["cause"] for cell in report["cells"]]
        assert self.mark.processes() == []
        assert self.engine.containers() == []
        return statuses


@pytest.fixture
def drill(checkout, own_engine, request):
    yield Drill(checkout, own_engine, f"{SEED} {request.node.name}")
    checkout.matrixkit("clean", "--all").exits(0)


@each_round
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_at_any_moment(drill, name, number):
    matrix = {"where": {"box": {"runtime": "box"}, "bare": {"runtime": "bare"}}}
    drill.configure(
        {
            "good": {"run": "echo fine", "matrix": {**matrix, "n": [1, 2]}},
            "bad": {"run": "exit 1", "matrix": matrix},
            "stubborn": {"run": STUBBORN, "matrix": matrix, "exclusive": "port"},
            "built": {"setup": ["echo a > a", "sleep 0.3"], "run": STUBBORN, "matrix": matrix},
        }
    )
    under_nox = drill.random.random() < 0.5
    drill.start(*(("nox", "-s", "examples", "--") if under_nox else ("matrixkit", "run")), "-j", 5)
    # By logs begun, not by time, so that a slow machine reaches the same stages.
    logs = drill.random.randrange(10)
    wait_for(lambda: len(drill.files("**/*.log")) >= logs, f"{logs} logs")
    time.sleep(drill.random.random() * 0.4)

    earlier, sent = drill.results(), time.monotonic()
    drill.random.choice([os.kill, os.killpg])(drill.process.pid, signal.Signals[name])
    done = finished(drill.process)

    if name == "SIGKILL":
        wait_for(lambda: not drill.mark.processes(), "the work to end", LIMIT)
        # The engine may still be creating what was asked of it.
        wait_for(lambda: drill.checkout.matrixkit("clean") and not drill.engine.containers())
    else:
        assert time.monotonic() - sent < LIMIT
        assert "INTERRUPTED" in done.exits(130).out
        assert "Traceback" not in done.err
        assert list(drill.scratch.iterdir()) == []
    assert "error" not in drill.check(earlier).values()


@each_round
@pytest.mark.parametrize("name", ["TERM", "KILL"])
def test_the_engine_stops_in_the_middle_of_a_cell(drill, name, number):
    suites = {
        "good": {"run": "true", "matrix": {"n": [1]}},
        # Told to stop, it exits 0.
        "polite": {"run": "trap 'exit 0' TERM; sleep 600 & wait"},
        "stubborn": {"run": STUBBORN},
        "later": {"run": "sleep 600", "matrix": {"n": [1, 2, 3]}},
    }
    drill.configure(suites, infra_retries=0)
    drill.start("matrixkit", "run", "-j", 2)
    wait_for(lambda: drill.mark.processes().count("sleep 600") == 3, "the cells")
    time.sleep(drill.random.random() * 0.4)
    earlier = drill.results()

    drill.engine.stop(name)
    try:
        finished(drill.process).exits(3)
        # A killed engine leaves its containers out of anyone's reach until it is back.
        assert name == "KILL" or drill.mark.processes() == []
    finally:
        drill.engine.start()

    drill.checkout.matrixkit("clean").exits(0)
    statuses = list(drill.check(earlier).values())
    assert earlier == {"good/1": "passed"}
    assert (statuses.count("error"), statuses.count("cancelled")) == (1, 4)


def test_a_retry_never_runs_beside_a_container_that_outlived_the_engine(drill):
    script = f'[ "$MATRIXKIT_ATTEMPT" = 1 ] || exec sleep 700; {STUBBORN}'
    drill.configure({"stubborn": {"run": script}}, infra_retries=6)
    drill.start("matrixkit", "run")
    wait_for(lambda: "sleep 600" in drill.mark.processes(), "the cell")

    drill.engine.stop("KILL")
    try:
        assert any(line.startswith(b"retrying") for line in drill.process.stderr)
    finally:
        drill.engine.start("--live-restore")
    try:
        wait_for(lambda: "sleep 700" in drill.mark.processes(), "the retry")
        assert "sleep 600" not in drill.mark.processes()
        drill.process.terminate()
        finished(drill.process).exits(130)
        drill.check({})
    finally:
        drill.engine.stop("TERM")
        drill.engine.start()


def test_a_signal_while_the_engine_hangs(drill):
    drill.configure({"stubborn": {"run": STUBBORN}})
    drill.start("matrixkit", "run")
    wait_for(lambda: "sleep 600" in drill.mark.processes(), "the cell")

    drill.engine.send("STOP")
    try:
        sent = time.monotonic()
        drill.process.terminate()
        finished(drill.process).exits(130)
        assert time.monotonic() - sent < LIMIT
    finally:
        drill.engine.send("CONT")

    wait_for(lambda: not drill.mark.processes(), "the work to end", LIMIT)
    drill.checkout.matrixkit("clean").exits(0)
    assert drill.check({}) == {"stubborn": "cancelled"}


@pytest.fixture
def small_disk(checkout):
    needs.root("mount a file system")
    state = checkout.root / ".matrixkit"
    state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", state], check=True)
    yield
    subprocess.run(["umount", "--lazy", state], check=True)


@each_round
def test_a_log_fills_the_disk_of_the_record(small_disk, drill, number):
    before = drill.random.randint(1, 3)
    suites = {
        "good/before": {"run": "echo fine", "matrix": {"n": list(range(before))}},
        "flood": {"run": f"head -c {drill.random.randint(3, 30)}M /dev/zero"},
        "good/after": {"run": "echo fine", "matrix": {"n": [1, 2]}},
    }
    drill.configure(suites)

    done = drill.checkout.run("-j", 1).exits(3)

    assert "No space left on device" in done.out
    statuses = drill.check({f"good/before/{n}": "passed" for n in range(before)})
    assert statuses["flood"] == "error"
    assert "missing" not in statuses.values()


def test_the_disk_of_the_engine_is_full(drill):
    drill.configure({"good": {"run": "true", "matrix": {"n": [1, 2]}}})
    drill.engine.fill_disk()
    try:
        drill.checkout.run().exits(3)
    finally:
        drill.engine.free_disk()

    assert {cell["cause"] for cell in drill.checkout.cells().values()} == {"disk"}
    drill.check({})


@each_round
def test_200_cells(drill, number):
    half = {"n": list(range(100))}
    drill.configure(
        {"good": {"run": "true", "matrix": half}, "bad": {"run": "false", "matrix": half}}
    )
    drill.start("matrixkit", "run", "-j", 4)
    # All 200 containers take long, so the first round stops early and the second not at all.
    enough = {0: 20, 1: 200}.get(number) or drill.random.randint(1, 190)
    wait_for(lambda: len(drill.files("cells/*/result.json")) >= enough, "results")

    earlier, sent = drill.results(), time.monotonic()
    if enough < 200:
        drill.process.terminate()
    finished(drill.process).exits(130 if enough < 200 else 1)

    assert enough == 200 or time.monotonic() - sent < LIMIT
    statuses = drill.check(earlier)
    assert len(statuses) == 200
    assert not {"missing", "error"} & set(statuses.values())
