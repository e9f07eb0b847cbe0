"""A clean-up that fails is a warning that names what is left. It never changes the verdict."""

import pytest
from support.checkout import finished, wait_for

from matrixkit.backends.withholding import Withholding
from matrixkit.model.errors import MachineError

# Has the function that FAULT names fail as a machine's part does, once it has done its work.
FAULT = """
    import os, pkgutil, runpy, time
    from contextlib import contextmanager
    from matrixkit.model.errors import LeftoverError, MachineError

    owner_name, _, name = os.environ["FAULT"].rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, name)

    def fail():
        if os.environ["KIND"] == "hang":
            time.sleep(600)
        if os.environ["KIND"] == "bug":
            raise KeyError("planted")
        if os.environ["KIND"] == "file":
            raise PermissionError(13, "Permission denied", "/the/leftover")
        raise MachineError("cannot remove /the/leftover", cause="host")

    def failing(*arguments, **named):
        result = original(*arguments, **named)
        if os.environ["KIND"] == "dead run" and "dead_runs" in arguments:
            raise LeftoverError("could not end container 0123", cause="daemon")
        return result if "dead_runs" in arguments else fail()

    @contextmanager
    def failing_at_exit(*arguments):
        with original(*arguments) as value:
            yield value
        fail()

    setattr(owner, name, failing_at_exit if name in ("attach", "open") else failing)
    runpy.run_module("matrixkit", run_name="__main__")
"""
DETACH = "matrixkit.backends.local.LocalMachine.attach"
CLOSE_SANDBOX = "matrixkit.executors.host.executor.HostExecutor.open"
AT_THE_END = [
    "matrixkit.executors.host.executor.HostExecutor.clean",
    "matrixkit.run.clean.Retention.prune_runs",
    "matrixkit.run.clean.Retention.prune_snapshots",
    "matrixkit.backends.local.LocalBackend.close",
]


def run_with_fault(checkout, where, kind, script, command="run"):
    suites = {"cell": {"host": True, "run": script}}
    checkout.write({"fault.py": FAULT}).configure(suites=suites)
    return finished(checkout.start("fault", command, env={"FAULT": where, "KIND": kind}))


@pytest.mark.parametrize("where", [DETACH, CLOSE_SANDBOX])
@pytest.mark.parametrize(("code", "status"), [(0, "passed"), (1, "failed")])
def test_an_attempt_keeps_its_outcome_and_log(checkout, where, code, status):
    run_with_fault(checkout, where, "file", f"echo its own words; exit {code}").exits(code)

    cell = checkout.cells()["cell"]
    assert (cell["status"], cell["output"]) == (status, "its own words\n")
    assert any("/the/leftover" in warning for warning in cell["warnings"])


@pytest.mark.parametrize("where", AT_THE_END)
@pytest.mark.parametrize("kind", ["file", "machine"])
def test_the_end_of_a_run_names_what_it_could_not_remove(checkout, where, kind):
    done = run_with_fault(checkout, where, kind, "true").exits(0)

    assert "/the/leftover" in next(line for line in done.out.splitlines() if "warning" in line)


def test_prepare_names_what_it_could_not_remove(checkout):
    done = run_with_fault(checkout, AT_THE_END[-1], "file", "true", "prepare").exits(0)

    assert "warning: could not remove this run's leases" in done.text


def test_a_clean_up_that_hangs_is_named_in_the_record(checkout):
    run_with_fault(checkout, AT_THE_END[0], "hang", "true").exits(0)

    assert "did not end in time" in checkout.matrixkit("report").exits(0).out


def test_a_dead_runs_containers_that_cannot_be_removed_are_named():
    def clean():
        raise MachineError("no engine answers", cause="daemon")

    notes = []
    withholding = Withholding(clean, notes.append)
    wait_for(lambda: withholding.advance(["dead"]) or withholding.unanswered)

    assert notes[0] == "warning: could not remove the containers of a dead run: no engine answers"
    assert not withholding.cleaned


def test_a_crash_in_a_clean_up_still_finishes_the_record(checkout):
    assert run_with_fault(checkout, AT_THE_END[0], "bug", "true").status == 3

    [end] = checkout.root.glob(".matrixkit/runs/*/end.json")
    assert "crash" in end.read_text()


def test_a_dead_runs_container_that_will_not_end_stops_no_cell(checkout):
    done = run_with_fault(checkout, AT_THE_END[0], "dead run", "true").exits(0)

    assert "warning: could not end container 0123" in done.err
