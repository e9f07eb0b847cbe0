"""However a run ends, its work ends too, and its record tells how far it got."""

import os
import pty
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from support import images
from support.checkout import finished, wait_for
from support.gated_cells import BackgroundRun, on_rpus, pool
from support.leftovers import ProcessMarker, containers_of
from support.relay import engine_over_tcp

from matrixkit.agent.locks import SharedFolder
from matrixkit.run.workers import TICK, Workers

LIMIT = 7
# One process ignores signals, and another has also left the process group and its parent.
STUBBORN = "trap '' INT TERM HUP; (setsid sleep 600 &); echo begun; sleep 600"


@pytest.fixture
def mark():
    return ProcessMarker()


def start_stubborn(checkout, mark, place, *words, **options):
    suites = {"quick": {"run": "true"}, "stubborn": {"run": STUBBORN}, "last": {"run": "true"}}
    checkout.configure(defaults={**place, "env": mark.env}, max_parallel=1, suites=suites)
    process = checkout.start(*words, **options)
    wait_for(lambda: mark.processes().count("sleep 600") == 2, "the stubborn cell")
    return process


def interrupted(process, number=signal.SIGINT):
    sent = time.monotonic()
    process.send_signal(number)
    done = finished(process).exits(130)
    assert time.monotonic() - sent < LIMIT
    return done


def test_nox_ends_a_stubborn_cell_and_summarises(checkout, mark, place):
    process = start_stubborn(checkout, mark, place, "nox", "-s", "examples")

    process.send_signal(signal.SIGINT)
    done = interrupted(process, signal.SIGTERM)

    assert mark.processes() == []
    assert "1 passed, 2 cancelled" in done.out
    assert checkout.cells()["stubborn"]["output"] == "begun\n"
    checkout.matrixkit("report").exits(130)


def test_after_kill_9_the_work_ends_and_the_next_run_clears_up(checkout, mark, place, request):
    process = start_stubborn(checkout, mark, place, "matrixkit", "run")

    os.killpg(process.pid, signal.SIGKILL)

    wait_for(lambda: not mark.processes(), "the work to end", LIMIT)
    assert checkout.statuses() == {"quick": "passed", "stubborn": "missing", "last": "missing"}
    checkout.matrixkit("report").exits(3)
    killed = checkout.report()["run"]
    checkout.run("quick").exits(0)
    if "image" in place:
        assert containers_of(request.getfixturevalue("engine"), killed) == []


def test_a_cell_that_outlives_its_supervisor_keeps_its_locks(checkout, tmp_path):
    pids = tmp_path / "pids"
    suite = {"host": True, "exclusive": "board", "run": f"echo $PPID $$ > {pids}; exec sleep 600"}
    process = checkout.configure(suites={"cell": suite}).start(
        "matrixkit", "run", env={"TMPDIR": str(tmp_path)}
    )
    supervisor, cell = map(int, wait_for(lambda: pids.exists() and pids.read_text().split()))
    leases = SharedFolder(Path(checkout.env["MATRIXKIT_LOCK_DIR"]))

    # Frozen first, so that neither ends the cell on seeing the other go.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (supervisor, process.pid):
            os.kill(pid, number)
    process.wait()
    wait_for(lambda: not os.path.exists(f"/proc/{supervisor}/fd/0"), "the supervisor to end")
    held = any(map(leases.is_locked, leases.names()))
    os.kill(cell, signal.SIGKILL)

    assert held
    wait_for(lambda: not any(map(leases.is_locked, leases.names())), "the lease to end")


def test_what_a_cell_leaves_in_the_background_ends_with_it(checkout, mark, place):
    suite = {"run": "trap '' TERM; (setsid sleep 600 &); sleep 600 &", "env": mark.env, **place}
    checkout.configure(suites={"server": suite}).run().exits(0)

    assert mark.processes() == []


def test_a_signal_during_a_build(checkout, mark, image, engine):
    images.only_on_docker("Podman lets a build's step run to its end")
    variable = "=".join(*mark.env.items())
    checkout.write({"box/Dockerfile": f"FROM {image}\nRUN {variable} sleep 600\n"})
    checkout.configure(suites={"built": {"build": "box", "network": "none", "run": "true"}})
    process = checkout.start("matrixkit", "run")
    wait_for(mark.processes, "the build")

    interrupted(process)

    wait_for(lambda: not mark.processes(), "the build to end", LIMIT)
    assert checkout.statuses() == {"built": "cancelled"}


def test_a_signal_during_a_pull(checkout, engine):
    with socket.create_server(("127.0.0.1", 0)) as silent_registry:
        reference = f"127.0.0.1:{silent_registry.getsockname()[1]}/model:1"
        checkout.configure(suites={"pulled": {"image": reference, "run": "true"}})
        process = checkout.start("matrixkit", "run")
        silent_registry.settimeout(120)
        with silent_registry.accept()[0]:
            interrupted(process, signal.SIGHUP)

    assert checkout.statuses() == {"pulled": "cancelled"}


def test_an_interrupted_step_is_not_kept(checkout, mark, place):
    setup = f'if [ -n "$HANG" ]; then {STUBBORN}; fi; echo whole > made'
    step = {"run": setup, "secrets": "HANG", "env": mark.env}
    checkout.configure(suites={"cell": {"setup": [step], "run": "cat made", **place}})
    process = checkout.start("matrixkit", "run", env={"HANG": "for-a-long-time"})
    wait_for(lambda: mark.processes().count("sleep 600") == 2, "the step")

    interrupted(process, signal.SIGTERM)

    assert mark.processes() == []
    assert checkout.statuses() == {"cell": "cancelled"}
    process = checkout.start("matrixkit", "run", env={"HANG": "for-a-long-time"})
    wait_for(mark.processes, "the step to run again")


def test_closing_the_terminal_ends_the_run(checkout, mark):
    ours, theirs = pty.openpty()
    options = {"stdout": theirs, "stderr": theirs, "env": {"TERM": "xterm"}}
    process = start_stubborn(checkout, mark, {"host": True}, "matrixkit", "run", **options)

    os.close(theirs)
    os.close(ours)
    process.send_signal(signal.SIGHUP)

    assert process.wait(LIMIT) == 130
    assert mark.processes() == []
    assert checkout.statuses() == {"quick": "passed", "stubborn": "cancelled", "last": "cancelled"}


def test_a_reader_that_has_stopped_reading_cannot_delay_an_ending(checkout, mark):
    suite = {"host": True, "run": "seq 200000; sleep 600", "env": mark.env}
    checkout.configure(suites={"loud": suite})
    process = checkout.start("nox", "-s", "examples", stderr=subprocess.STDOUT)
    wait_for(lambda: "sleep 600" in mark.processes(), "the cell")

    process.terminate()

    assert process.wait(LIMIT) == 130
    assert checkout.statuses() == {"loud": "cancelled"}


@pytest.mark.parametrize("output", ["2>&1 | true", ">&- 2>&- <&-", ">/dev/full 2>&1"])
def test_output_that_goes_nowhere_does_not_change_the_verdict(checkout, output):
    checkout.configure(suites={"loud": {"host": True, "run": "seq 50000"}})
    command = ["bash", "-o", "pipefail", "-c", f'"$0" -m matrixkit run {output}', sys.executable]

    assert subprocess.run(command, cwd=checkout.root, env=checkout.env).returncode == 0
    assert checkout.cells()["loud"]["output"].count("\n") == 50000


def test_under_nohup_a_run_outlives_its_terminal(checkout, mark, tmp_path):
    suite = {
        "host": True,
        "env": mark.env,
        "run": f"until [ -e {tmp_path}/go ]; do sleep 0.1; done",
    }
    checkout.configure(suites={"long": suite})
    process = checkout.start(
        "matrixkit", "run", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    wait_for(mark.processes, "the cell")

    process.send_signal(signal.SIGHUP)
    (tmp_path / "go").touch()

    finished(process).exits(0)


def test_a_slow_signal_handler_does_not_leave_the_scheduler_waiting_for_messages():
    workers, rescued = Workers(), []
    rescue = threading.Timer(5, workers.post, [lambda: rescued.append(True)])
    earlier = signal.signal(signal.SIGALRM, lambda *_: time.sleep(2 * TICK))
    try:
        rescue.start()
        signal.setitimer(signal.ITIMER_REAL, TICK / 2)
        workers.handle_messages()
    finally:
        rescue.cancel()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)

    assert not rescued


def test_a_stop_cuts_the_copying_of_artifacts_short_and_keeps_verdicts(checkout, image, engine):
    large = "cd $MATRIXKIT_ARTIFACTS; echo kept > a; dd of=b seek=8G bs=1 count=0"
    suites = {"green": on_rpus(1, run=large), "red": on_rpus(1, run=f"{large}; exit 7")}
    checkout.configure(accelerators=pool(), defaults={"image": image}, suites=suites)
    run = BackgroundRun(checkout)
    copies = ".matrixkit/runs/*/cells/*/*-artifacts/b"
    wait_for(lambda: len(list(checkout.root.glob(copies))) == 2, "both copies")

    interrupted(run.process)

    report = checkout.report()
    assert containers_of(engine, report["run"]) == []
    assert checkout.statuses() == {"green": "passed", "red": "failed"}
    for cell in report["cells"]:
        assert os.listdir(Path(report["path"], cell["artifacts"])) == ["a"]
        assert cell["warnings"] == ["its artifacts are incomplete: the run was stopped"]


def test_a_failure_is_kept_when_the_engine_hangs_after_it(checkout, image):
    checkout.configure(
        suites={"s": {"image": image, "run": "touch $MATRIXKIT_ARTIFACTS/a; exit 7"}}
    )
    with engine_over_tcp() as relay:
        relay.holding = b"/archive?path=%2Fmatrixkit%2Fartifacts"
        run = BackgroundRun(checkout, env={"DOCKER_HOST": relay.address})
        wait_for(lambda: relay.holding in relay.sent, "the request for its artifacts")
        interrupted(run.process)

    cell = checkout.cells()["s"]
    assert (cell["status"], cell["exit_code"]) == ("failed", 7)
