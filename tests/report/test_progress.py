"""Long work says what it is doing, on a terminal and in a log."""

import sys
import threading
import time

from support import quick
from support.checkout import wait_for
from support.pseudo_terminal import in_terminal

from matrixkit.model import events
from matrixkit.report import live
from matrixkit.report.board import Activity, Board

RUN = [sys.executable, "-m", "matrixkit", "run"]


def test_the_board_follows_set_up_waits_and_steps(checkout, tmp_path):
    def gate(name):
        return f"echo at the $((1+1))nd {name}; until test -e {tmp_path}/{name}; do sleep 0.1; done"

    steps = [{"name": "lint", "run": "true"}, {"name": "export", "run": gate("step")}]
    suite = {"setup": gate("install"), "steps": steps, "exclusive": "board"}
    checkout.configure(suites={"s": {**suite, "matrix": {"n": [1, 2]}}})
    quick.starts_run()

    with in_terminal(RUN, checkout, columns=400) as screen:
        screen.read("at the 2nd install")
        (tmp_path / "install").touch()
        screen.read("step 2 of 2: export")
        screen.read("at the 2nd step")
        (tmp_path / "step").touch()
        assert "2 cells: 2 passed" in screen.read()


def test_a_silent_lone_cell_gets_a_line_under_its_output(checkout):
    checkout.configure(suites={"s": {"steps": [{"name": "train", "run": "echo go; sleep 600"}]}})
    quick.starts_run()
    with in_terminal(RUN, checkout) as screen:
        screen.read("go\r\n")
        assert "running" in screen.read("step 1 of 1: train")


def test_a_lone_cell_whose_output_goes_to_a_file_keeps_the_board(checkout, tmp_path):
    checkout.configure(suites={"s": {"run": "while echo epoch; do sleep 0.1; done"}})
    quick.starts_run()
    command = ["sh", "-c", 'exec "$@" > "$0"', tmp_path / "output", *RUN]
    with in_terminal(command, checkout) as screen:
        assert "running" in screen.read("epoch")
        wait_for(lambda: "epoch" in (tmp_path / "output").read_text())


def test_a_log_is_reminded_of_all_that_goes_on(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.setattr(live, "_FIRST_REMINDER_SECONDS", 0.05)
    (tmp_path / "a").write_text("epoch 1\nepoch 2\n")
    reporter = live.Reporter(["a", "b"], plain_lines=True)
    said = []

    def has_reminded():
        said.append(capfd.readouterr().err)
        return "1 running" in "".join(said)

    reporter.start()
    reporter.emit(events.CellWaiting("b", "for 2 GPUs"))
    reporter.emit(events.CellWaiting("set-up (1)", "for 1 GPU"))
    reporter.emit(events.WaitEnded("set-up (1)"))
    reporter.emit(events.CellStarted("a", 1, (), tmp_path / "a"))
    reporter.emit(events.CellStage("a", "step 1 of 2: train"))
    wait_for(has_reminded)
    said.clear()
    wait_for(has_reminded)
    reporter.stop(threading.Event())

    text = "".join(said)
    assert "s  step 1 of 2: train  epoch 2\n" in text
    assert "s  for 2 GPUs\n" in text
    assert "progress  0 of 2 done, 1 running" in text
    assert "set-up" not in text


def test_a_chore_is_shown_only_once_it_has_lasted():
    board = Board(1)
    board.tasks[0] = Activity("quick", started=time.monotonic() + 600)
    board.tasks[1] = Activity("copy the source", started=time.monotonic() - 5)
    board.tasks[1].say("3 of 9 files")
    [line] = board.reminder()
    assert line.plain.startswith("preparing copy the source  ")
    assert line.plain.endswith("s  3 of 9 files")


def test_a_steps_output_replaces_what_was_said_before_it_began(tmp_path):
    step = Activity("set-up", tmp_path / "log")
    step.say("in Slurm's queue")
    assert step.line("preparing").plain.endswith("in Slurm's queue")
    (tmp_path / "log").write_text("Collecting torch\n")
    assert step.line("preparing").plain.endswith("Collecting torch")
