"""Cells with `steps`, `services` and `teardown`, on the host and in a container."""

import secrets
import signal
from pathlib import Path

from support.checkout import finished, wait_for
from support.leftovers import ProcessMarker, files_holding

KEEP = 'touch "$MATRIXKIT_ARTIFACTS/down"'


def run_cells(checkout, place, suites, status=1, **options):
    """Run them side by side, and see that none leaves a process."""
    marker = ProcessMarker()
    defaults = {**place, "accelerator": "none", "env": marker.env, "infra_retries": 0}
    checkout.configure(defaults=defaults, suites=suites, max_parallel=4)
    checkout.run(**options).exits(status)
    assert marker.processes() == []
    return checkout.cells()


def statuses(cell):
    return {step["name"]: step["status"] for step in cell["steps"]}


def output_of(cell, name):
    (step,) = [step for step in cell["steps"] if step["name"] == name]
    return cell["output"].encode()[step["log_start"] : step["log_end"]].decode()


def was_torn_down(checkout, cell):
    return Path(checkout.report()["path"], cell["artifacts"] or "none", "down").exists()


def test_steps_share_files_and_a_red_one_skips_the_rest(checkout, place):
    steps = [
        {"name": "lint", "run": "echo bad style; exit 3", "keep_going": True},
        {"name": "make", "run": "printf made > file; export SET=1; cd /; printf 'no newline'"},
        {"name": "use", "run": 'echo "$(cat file) [$SET]"; exit 4'},
        {"name": "late", "run": "echo never"},
    ]
    cells = run_cells(
        checkout,
        place,
        {
            "red": {"steps": steps},
            "kept-going": {"steps": steps[:2]},
            "green": {"steps": steps[1:2]},
            "pipe": {"steps": [{"name": "piped", "run": "false | cat"}, steps[3]]},
            "plain": {"run": "true", "teardown": "true"},
        },
    )
    red = cells["red"]
    assert statuses(red) == {"lint": "failed", "make": "passed", "use": "failed", "late": "skipped"}
    assert [step["exit_code"] for step in red["steps"]] == [3, 0, 4, None]
    assert (output_of(red, "make"), output_of(red, "use")) == ("no newline", "made []\n")
    assert red["reason"].startswith("step lint: bad style")
    assert (red["status"], red["exit_code"]) == ("failed", 3)
    assert (cells["kept-going"]["status"], cells["green"]["status"]) == ("failed", "passed")
    assert statuses(cells["pipe"]) == {"piped": "failed", "late": "skipped"}
    assert (cells["plain"]["status"], cells["plain"]["steps"]) == ("passed", [])


def test_a_step_has_its_own_time_limit_inside_the_cells(checkout, place):
    slow = {"name": "slow", "run": "trap '' TERM; echo waiting; sleep 600"}
    after = {"name": "after", "run": "true"}
    cells = run_cells(
        checkout,
        place,
        {
            "own": {"steps": [{**slow, "timeout": "1s"}, after]},
            "goes-on": {"steps": [{**slow, "timeout": "1s", "keep_going": True}, after]},
            "whole": {"steps": [{**slow, "keep_going": True}, after], "timeout": "3s"},
            "silent": {"steps": [slow, after], "silence_timeout": "3s"},
            "exits-0": {"steps": [{**slow, "run": "trap 'exit 0' TERM; sleep 600 & wait"}]}
            | {"timeout": "3s"},
        },
    )
    assert {cell["status"] for cell in cells.values()} == {"timeout"}
    assert cells["own"]["reason"] == "step slow: still running after 1s; its last line was: waiting"
    assert statuses(cells["goes-on"]) == {"slow": "timeout", "after": "passed"}
    for name in ("own", "whole", "silent"):
        assert statuses(cells[name]) == {"slow": "timeout", "after": "skipped"}
    assert cells["silent"]["cause"] == "hang"


def test_the_teardown_follows_every_ending_and_decides_nothing(checkout, place):
    suites = {
        "passes": {"run": "true"},
        "fails": {"run": "echo wrong; exit 2"},
        "times-out": {"run": "sleep 600", "timeout": "3s"},
        "no-service": {"run": "true", "services": {"api": {"run": "exit 1"}}},
        "forbidden": {"run": "true", "forbid": "Traceback|teardown"},
        "expected": {"run": "true", "expect": "Traceback"},
    }
    teardown = f"{KEEP}; echo 'Traceback: Address already in use'; exit 9"
    cells = run_cells(
        checkout, place, {name: {**each, "teardown": teardown} for name, each in suites.items()}
    )
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        "passes": ("passed", None),
        "fails": ("failed", "test"),
        "times-out": ("timeout", "timeout"),
        "no-service": ("failed", "service"),
        "forbidden": ("passed", None),
        "expected": ("failed", "expect"),
    }
    assert cells["fails"]["exit_code"] == 2
    for cell in cells.values():
        assert was_torn_down(checkout, cell)
        assert (cell["teardown"]["status"], cell["teardown"]["exit_code"]) == ("failed", 9)
        assert any("its teardown failed" in warning for warning in cell["warnings"])


def test_a_service_is_ready_before_the_script_and_has_its_own_log(checkout, place):
    key = secrets.token_hex(8)
    services = {
        "api": {"run": 'sleep 1; echo "key $KEY"; touch up; sleep 600', "ready": "test -e up"},
        "stubborn": {"run": "trap '' TERM; setsid sleep 600 & sleep 600"},
    }
    suite = {"services": services, "run": "test -e up", "secrets": "KEY", "forbid": "key"}
    cell = run_cells(checkout, place, {"x": suite}, status=0, env={"KEY": key})["x"]

    api, stubborn = cell["services"]
    assert (api["status"], stubborn["status"], cell["output"]) == ("passed", "passed", "")
    assert api["ready_seconds"] > 0
    record = Path(checkout.report()["path"])
    assert "key ***" in (record / api["log"]).read_text()
    assert files_holding(key, record) == []


def test_a_service_that_exits_or_is_never_ready_fails_the_cell_at_once(checkout, place):
    loads = "trap 'echo shutting down' TERM; echo loading; sleep 600"
    services = {
        "at-start": {"run": "echo no model; exit 4", "ready": "false"},
        "later": {"run": "until [ -e go ]; do sleep 0.1; done; echo no model; exit 4"},
        "daemon": {"run": "sleep 600 &"},
        "never": {"run": loads, "ready": "echo no; false", "timeout": "2s"},
        "ready-hangs": {"run": "sleep 600", "ready": "sleep 600", "timeout": "2s"},
    }
    steps = [{"name": "client", "run": "touch go; sleep 600"}, {"name": "late", "run": "true"}]
    suites = {name: {"services": {"api": each}, "steps": steps} for name, each in services.items()}
    suites["unnoticed"] = {"services": {"api": services["later"]}, "run": "touch go; sleep 1"}
    cells = run_cells(checkout, place, suites)

    for cell in cells.values():
        assert (cell["status"], cell["cause"]) == ("failed", "service")
        assert cell["services"][0]["status"] == "failed"
    assert cells["at-start"]["reason"].startswith("service api: no model")
    assert statuses(cells["at-start"]) == {"client": "skipped", "late": "skipped"}
    assert statuses(cells["later"]) == {"client": "failed", "late": "skipped"}
    assert "foreground" in cells["daemon"]["fix"]
    assert cells["never"]["reason"] == (
        "service api: not ready after 2s; its last line was: loading; ready said: no"
    )


def test_a_step_that_ends_the_whole_job_is_never_green(checkout, place):
    steps = [{"name": "kills", "run": "kill -KILL $PPID"}, {"name": "late", "run": "true"}]
    cell = run_cells(checkout, place, {"x": {"steps": steps, "teardown": "true"}})["x"]
    assert (cell["status"], statuses(cell)["late"]) == ("failed", "skipped")
    assert "its teardown did not run, as the job had ended" in cell["warnings"]


def test_stopping_the_run_ends_steps_and_services(checkout, place):
    marker = ProcessMarker()
    suite = {"services": {"api": {"run": "sleep 601"}}, "steps": ["sleep 602", "sleep 603"]}
    checkout.configure(suites={"x": {**place, **suite, "accelerator": "none", "env": marker.env}})
    run = checkout.start("matrixkit", "run")
    wait_for(lambda: {"sleep 601", "sleep 602"} <= set(marker.processes()))
    run.send_signal(signal.SIGINT)
    finished(run).exits(130)
    assert (checkout.statuses(), marker.processes()) == ({"x": "cancelled"}, [])


def test_a_step_that_ends_its_process_group_spares_the_others(checkout, place):
    steps = [
        "sleep 600 & trap '' TERM; kill 0",
        {"run": "kill -INT $$", "keep_going": True},
        "true",
    ]
    suite = {"services": {"api": {"run": "sleep 600"}}, "steps": steps, "teardown": KEEP}
    cell = run_cells(checkout, place, {"x": suite})["x"]
    assert list(statuses(cell).values()) == ["passed", "failed", "passed"]
    assert was_torn_down(checkout, cell)


def test_a_junit_file_counts_though_a_later_script_replaces_or_moves_it(checkout, place):
    def writes(name, inside=""):
        case = f'<testsuite><testcase name="{name}">{inside}</testcase></testsuite>'
        return f"sleep 0.1; mkdir -p out; echo '{case}' > out/r.xml"

    fails = writes("a", "<failure/>")
    suites = {
        "moved": {"run": fails, "teardown": 'mv out "$MATRIXKIT_ARTIFACTS"', "junit": "out/*.xml"},
        "replaced": {"steps": [fails, writes("b"), "true"], "junit": "**/r.xml"},
        "run-again": {"steps": [fails, writes("a")], "junit": "out/r.xml"},
    }
    cells = run_cells(checkout, place, suites)
    found = {
        name: (c["status"], c["tests"]["passed"], c["tests"]["failed"]) for name, c in cells.items()
    }
    assert found == {
        "moved": ("failed", 0, 1),
        "replaced": ("failed", 1, 1),
        "run-again": ("passed", 1, 0),
    }
