"""What one run starts, in which order, and what it does when a cell goes wrong."""

import json
import os
from pathlib import Path

import pytest
from support.checkout import wait_for
from support.gated_cells import BackgroundRun, GatedCells, on_rpus, pool
from support.relay import engine_over_tcp

HOST = {"host": True}


@pytest.fixture
def gates(tmp_path):
    return GatedCells(tmp_path)


def test_recorded_device_time_decides_the_order(checkout, gates):
    note = f'echo "$MATRIXKIT_CELL" >> {gates.folder}/order'
    suites = {"wide": on_rpus(2, run=note), "long": on_rpus(1, run=note)}
    gates.configure(checkout, HOST, suites)
    checkout.run("-j", "1").exits(0)
    path = checkout.root / ".matrixkit/history.json"
    history = json.loads(path.read_text())
    for name, seconds in (("wide", 100.0), ("long", 201.0)):
        history["cells"][name][-1]["seconds"] = seconds
    path.write_text(json.dumps(history))

    checkout.run("-j", "1").exits(0)

    assert gates.order == ["wide", "long", "long", "wide"]


def test_recorded_durations_close_the_gaps_between_cells(checkout, gates):
    # The most device-time first would end after 700 s.
    seconds = {"a": 300, "b": 300, "c": 200, "d": 200, "e": 200}
    gates.configure(checkout, HOST, {name: on_rpus(1) for name in seconds}, size=2)
    history = {
        name: [{"run_id": "0", "status": "passed", "runtime": "host", "seconds": each}]
        for name, each in seconds.items()
    }
    stored = {"format": 1, "runs": [], "cells": history}
    checkout.write({".matrixkit/history.json": json.dumps(stored)})

    run = BackgroundRun(checkout)
    wait_for(lambda: len(gates.running) == 2, "two cells")
    assert {seconds[name] for name in gates.running} == {200, 300}
    gates.end_all()

    run.exits(0)


def test_a_passed_cell_frees_its_devices_while_its_artifacts_are_copied(checkout, gates, image):
    suites = {"first": on_rpus(4, run="echo kept > $MATRIXKIT_ARTIFACTS/file"), "next": on_rpus(3)}
    gates.configure(checkout, {"image": image}, suites)

    with engine_over_tcp() as engine:
        engine.holding = b"/archive?path=%2Fmatrixkit%2Fartifacts"
        run = BackgroundRun(checkout, env={"DOCKER_HOST": engine.address})
        gates.wait_until_running("next")
        run.wait_for_text("finishing first")
        engine.let_through.set()
        gates.end_all()
        run.exits(0)

    record = Path(checkout.report()["path"])
    assert (record / checkout.cells()["first"]["artifacts"] / "file").read_text() == "kept\n"
    first, second = (
        json.loads(path.read_text())["result"]["attempts"][0]
        for path in sorted(record.glob("cells/*/result.json"))
    )
    assert first["started"] + first["seconds"] < second["started"]


def test_the_limit_counts_all_cells_but_not_one_that_waits(new_checkout, gates):
    holder = BackgroundRun(gates.configure(new_checkout("a"), HOST, {"holder": on_rpus(4)}))
    gates.wait_until_running("holder")
    suites = {"waits": on_rpus(4), **{name: {} for name in ("a", "b", "c", "d")}}
    checkout = gates.configure(new_checkout("b"), HOST, suites, max_parallel=1)

    run = BackgroundRun(checkout, "-j", "3")
    gates.wait_until_running("holder", "a", "b", "c")
    gates.end("holder")
    holder.exits(0)
    gates.end("a")
    gates.wait_until_running("waits", "b", "c")
    gates.end_all()

    run.exits(0)


def test_by_default_devices_limit_their_cells_and_cpus_the_rest(checkout, gates):
    suites = {"a": {}, "b": {}, **{f"r{n}": on_rpus(1) for n in range(3)}}
    gates.configure(checkout, HOST, suites)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        run = BackgroundRun(checkout)
    finally:
        os.sched_setaffinity(0, allowed)

    gates.wait_until_running("a", "r0", "r1", "r2")
    gates.end("a")
    gates.wait_until_running("b", "r0", "r1", "r2")
    gates.end_all()

    run.exits(0)


@pytest.mark.smoke
def test_x_stops_running_and_waiting_cells_but_only_after_the_last_retry(checkout, gates):
    failing = 'until [ -e "$GATES/on-slow" ]; do sleep 0.05; done; exit 5'
    suites = {"bad": {"run": failing, "retries": 1}, "slow": {}, "never": {"run": "true"}}
    gates.configure(checkout, HOST, suites, max_parallel=2)

    checkout.run("-x").exits(1)

    cells = checkout.cells()
    assert (cells["bad"]["status"], cells["bad"]["attempts"]) == ("failed", 2)
    assert cells["slow"]["reason"] == "stopped by -x after bad"
    assert (cells["never"]["status"], cells["never"]["attempts"]) == ("cancelled", 0)


def test_set_up_holds_no_device_unless_a_step_asks_and_other_cells_run_meanwhile(
    checkout, gates, place
):
    def gated(name):
        return (
            f'echo "[$RPU]" > {gates.folder}/saw-{name}; touch {gates.folder}/on-{name}; '
            f"until [ -e {gates.folder}/go-{name} ]; do sleep 0.05; done; "
            f"rm {gates.folder}/on-{name}"
        )

    steps = [gated("install"), {"run": gated("compile"), "devices": 2}]
    suites = {"built": on_rpus(1, setup=steps), "ready": on_rpus(4)}
    run = BackgroundRun(gates.configure(checkout, place, suites))

    gates.wait_until_running("install", "ready")
    gates.end("install")
    run.wait_for_text("prepared")
    gates.wait_until_running("ready")
    gates.end("ready")
    gates.wait_until_running("compile")
    gates.end("compile")
    gates.wait_until_running("built")
    gates.end_all()

    run.exits(0)
    saw = [(gates.folder / f"saw-{name}").read_text() for name in ("install", "compile")]
    assert saw == ["[]\n", "[0,1]\n"]


def test_a_sick_machine_is_one_error_that_stops_only_its_cells(checkout, place):
    sick = on_rpus(1, preflight='echo "no answer from $RPU"; exit 1', matrix={"n": list(range(8))})
    well = {"preflight": "echo checked", "expect": "ran"}
    suites = {"sick": sick, "well": well, "unproven": {**well, "expect": "checked"}}
    defaults = {**place, "run": "echo ran", "retries": 0}
    checkout.configure(accelerators=pool(2), defaults=defaults, suites=suites)

    checkout.run().exits(1)

    cells = checkout.cells()
    assert cells.pop("well")["output"] == "checked\nran\n"
    assert cells.pop("unproven")["status"] == "failed"
    [error] = [cell for cell in cells.values() if cell["status"] != "cancelled"]
    assert (error["status"], error["cause"]) == ("error", "preflight")
    assert error["output"] == f"no answer from {error['device_ids'][0]}\n"
    assert sum(cell["attempts"] for cell in cells.values()) <= 2
    assert cells["sick/7"]["reason"] == f"stopped by the preflight error of {error['id']}"


def test_failures_and_transient_faults_have_their_own_retries(checkout, gates):
    def until_attempt(number, fault):
        return f'echo "try $MATRIXKIT_ATTEMPT"; [ $MATRIXKIT_ATTEMPT = {number} ] || {{ {fault}; }}'

    outage, failure = "echo the mirror is down; exit 1", "exit 4"
    suites = {
        "flaky": {"run": until_attempt(3, failure), "retries": 2},
        "failed": {"run": until_attempt(3, failure), "retries": 1},
        "unasked": {"run": until_attempt(2, failure)},
        "recovers": on_rpus(
            1, run=f"date +%s >> {gates.folder}/order; " + until_attempt(2, outage)
        ),
        "down": {"run": outage, "retries": 5, "infra_retries": 1},
        "both": {"run": f"[ $MATRIXKIT_ATTEMPT != 1 ] || {{ {outage}; }}; exit 4", "retries": 1},
    }
    rule = {"pattern": "mirror is down", "cause": "mirror", "fault": "transient"}
    defaults = {**HOST, "log_rules": [rule]}
    checkout.configure(accelerators=pool(), defaults=defaults, suites=suites)

    checkout.run().exits(1)

    report = checkout.report()
    assert {cell["id"]: (cell["status"], cell["attempts"]) for cell in report["cells"]} == {
        "flaky": ("flaky", 3),
        "failed": ("failed", 2),
        "unasked": ("failed", 1),
        "recovers": ("flaky", 2),
        "down": ("error", 2),
        "both": ("failed", 3),
    }
    first, second = map(int, gates.order)
    assert second - first >= 1
    logs = [path.read_text() for path in Path(report["path"]).rglob("*.log")]
    assert sum(log.startswith("try 1") for log in logs) == 4


def test_cells_on_one_network_get_ports_of_their_own(checkout, gates, image):
    say = f'echo "$MATRIXKIT_CELL=${{MASTER_PORT-}}" >> {gates.folder}/order; '
    together = say + f'until [ "$(wc -l < {gates.folder}/order)" = 5 ]; do sleep 0.05; done'
    inside = {"image": image, "mounts": f"{gates.folder}:{gates.folder}"}
    suites = {
        "a": HOST,
        "b": HOST,
        "c": {**inside, "network": "host"},
        "apart": inside,
        "chosen": {**HOST, "env": {"MASTER_PORT": 29500}},
    }
    checkout.configure(defaults={"run": together}, suites=suites)

    checkout.run("-j", "5").exits(0)

    ports = dict(line.split("=") for line in gates.order)
    assert (ports.pop("apart"), ports.pop("chosen")) == ("", "29500")
    assert len({int(port) for port in ports.values()}) == 3


def test_missing_hardware_is_a_skip_but_an_error_in_ci(checkout):
    suites = {
        "big": on_rpus(8),
        "step": on_rpus(1, setup=[{"run": "true", "devices": 8}]),
        "rehearsal": {"accelerator": "none", "devices": 8},
    }
    defaults = {**HOST, "run": 'echo "$MATRIXKIT_DEVICES"'}
    checkout.configure(accelerators=pool(), defaults=defaults, suites=suites)

    checkout.run().exits(0)
    cells = checkout.cells()
    assert cells["big"]["reason"] == "needs 8 rpu devices, and this machine has 4"
    assert [cells[name]["status"] for name in suites] == ["skipped", "skipped", "passed"]
    assert cells["rehearsal"]["output"] == "8\n"

    assert "1 skipped" in checkout.run("big").exits(3).out
    assert "1 error" in checkout.run("big", "rehearsal", env={"CI": "true"}).exits(3).out
    assert "1 error" in checkout.run("big", "--require-hardware").exits(3).out


@pytest.mark.parametrize("cause", ["daemon", "preflight"])
@pytest.mark.parametrize("fault", ["transient", "machine"])
def test_a_users_rule_cannot_declare_the_engine_lost(checkout, cause, fault):
    rule = {"pattern": "my daemon is down", "cause": cause, "fault": fault}
    down = {"run": "echo my daemon is down; exit 1", "log_rules": [rule], "infra_retries": 0}
    suites = {"a": down, "b": {"run": "true"}}
    checkout.configure(defaults=HOST, suites=suites, max_parallel=1).run().exits(3)

    assert checkout.statuses() == {"a": "error", "b": "passed"}
