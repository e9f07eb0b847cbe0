"""A cell that can no longer pass gives up its devices, and one that still can is left alone."""

import signal
import sys

from support.checkout import finished, wait_for

RANKS = """
    import multiprocessing, time

    def work(rank, barrier):
        print(f"step 1 on rank {rank}", flush=True)
        if rank == 1:
            {}["labels"]
        barrier.wait()

    if __name__ == "__main__":
        barrier = multiprocessing.Barrier(2)
        for rank in range(2):
            multiprocessing.Process(target=work, args=(rank, barrier)).start()
"""
RECOVERS = """
    import time, traceback

    try:
        open("cache.bin")
    except OSError:
        traceback.print_exc()
    for step in range(3):
        print(f"step {step} loss 1.0", flush=True)
    time.sleep(4)
"""
LOSS = {"loss": {"pattern": r"step (?P<step>\d+) loss (\S+)", "max": 3, "every": True}}
NEVER_PRINTED = {"accuracy": {"pattern": r"accuracy (\S+)"}}
# A cell that is not stopped ends as a timeout.
LOST = "sleep 600"


def test_lost_cells_are_stopped(checkout, python_image):
    suites = {
        "forbid": {"run": f"printf 'loss nan'; {LOST}", "forbid": "nan", "expect": "done"},
        "secret": {"run": f'echo "x $TOKEN"; {LOST}', "forbid": "x hunter", "secrets": "TOKEN"},
        "bound": {
            "run": f"echo step 1 loss 2; echo step 2 loss 7; {LOST}",
            "metrics": {**NEVER_PRINTED, **LOSS},
        },
        "steps": {
            "steps": [{"name": "train", "run": f"echo step 3 loss nan; {LOST}"}, "echo later"],
            "teardown": "echo tidied",
            "metrics": LOSS,
        },
        "nodes": {"run": f"echo step 1 loss $((MATRIXKIT_WORKER * 9)); {LOST}", "metrics": LOSS},
        "dying": {"run": "echo nan; python -c '{}[1]'", "forbid": "nan"},
        "rank": {"run": "python ranks.py", "crash_timeout": "1s"},
        "worker": {
            "run": f"test $MATRIXKIT_WORKER = 0 || python -c '{{}}[1]' || true; {LOST}",
            "crash_timeout": "1s",
        },
        "goes-on": {
            "steps": [{"run": "python ranks.py", "keep_going": True}, "sleep 2; echo later"],
            "crash_timeout": "1s",
        },
        "recovers": {"run": "python recovers.py", "crash_timeout": "1s", "metrics": LOSS},
        "teardown": {"run": "sleep 1", "teardown": "echo nan; sleep 3", "forbid": "nan|teardown"},
    }
    for name in ("nodes", "worker"):
        suites[name]["nodes"] = 2
    checkout.write({"ranks.py": RANKS, "recovers.py": RECOVERS})
    defaults = {"image": python_image, "timeout": "2m"}
    checkout.configure(defaults=defaults, suites=suites, max_parallel=6)
    done = checkout.run(env={"TOKEN": "hunter2hunter2"}).exits(1)

    cells = checkout.cells()
    causes = {name: cell["cause"] for name, cell in cells.items() if cell["status"] == "failed"}
    assert causes == {
        **dict.fromkeys(["forbid", "secret"], "forbid"),
        **dict.fromkeys(["bound", "steps", "nodes"], "metric"),
        **dict.fromkeys(["rank", "worker", "goes-on"], "crash"),
        "dying": "test",
    }
    assert {cells[name]["status"] for name in ("recovers", "teardown")} == {"passed"}
    reason = "the output matches forbid 'nan': loss nan; it was stopped early"
    assert (cells["forbid"]["reason"], cells["forbid"]["exit_code"]) == (reason, None)
    assert "hunter2" not in done.text
    assert "point 2 of 2 (step 2) is 7, above its max of 3" in cells["bound"]["reason"]
    assert cells["bound"]["metrics"] == {"loss": 7}
    assert [step["status"] for step in cells["steps"]["steps"]] == ["failed", "skipped"]
    assert cells["steps"]["teardown"]["status"] == "passed"
    assert [step["status"] for step in cells["goes-on"]["steps"]] == ["failed", "passed"]
    crash = "KeyError: 'labels' (ranks.py:6 in work); then no output for 1"
    assert cells["rank"]["reason"].startswith(crash)
    assert "at ranks.py:7 in work" in cells["rank"]["reason"]
    assert (cells["nodes"]["worker"], cells["worker"]["worker"]) == (1, 1)
    assert cells["worker"]["reason"].startswith("worker 1: KeyError: 1")


def test_a_stopped_pytest_is_not_blamed(checkout):
    tests = "import time\n\ndef test_train():\n    print('loss nan')\n    time.sleep(600)\n"
    suite = {"host": True, "run": f"{sys.executable} -um pytest -s", "forbid": "loss nan"}
    checkout.write({"test_it.py": tests}).configure(suites={"s": {**suite, "timeout": "2m"}})
    checkout.run().exits(1)

    cell = checkout.cells()["s"]
    assert (cell["status"], cell["cause"]) == ("failed", "forbid")
    assert cell["reason"].endswith("it was stopped early; pytest was in test_it.py::test_train")


def test_a_stop_during_teardown_keeps_a_failure(checkout, place):
    waits = {"teardown": "echo tidying; sleep 600"}
    service = {"server": {"run": "echo serving; sleep 600", "ready": "true"}}
    suites = {"bad": {"run": "exit 7", "services": service, **waits}, "good": waits}
    checkout.configure(defaults={**place, "run": "true"}, suites=suites, max_parallel=2)

    run = checkout.start("matrixkit", "run")
    logs = checkout.root / ".matrixkit/runs"
    is_tidying = lambda log: "tidying" in log.read_text()  # noqa: E731
    wait_for(lambda: sum(map(is_tidying, logs.glob("*/cells/*/attempt-1.log"))) == 2)
    run.send_signal(signal.SIGINT)
    finished(run).exits(130)

    assert checkout.statuses() == {"bad": "failed", "good": "cancelled"}
    assert checkout.cells()["bad"]["exit_code"] == 7
