"""The order of a run's cells, its estimate, and the device time that it reports."""

import json

import pytest
from support.planning import planned

from matrixkit.backends.resources import Resources
from matrixkit.model.result import Device
from matrixkit.prepare.runtimes import Placement
from matrixkit.run.packing import in_order
from matrixkit.run.simulation import Capacity, wall_seconds

POOL = {"rpu": {"ids": [0, 1, 2, 3]}}
NO_LIMIT = Capacity(None, lambda _: 2)


def placements(checkout, suites):
    devices = tuple(Device(pool="rpu", id=str(n)) for n in range(4))
    cells = planned(checkout, accelerators=POOL, defaults={"run": "true"}, suites=suites).cells
    found = {}
    for name, cell in cells.items():
        choices = devices if cell.settings.accelerator == "rpu" else ()
        found[name] = Placement(cell, cell.settings, Resources(choices, cell.settings.devices))
    return found


def on(devices, **more):
    return {"accelerator": "rpu", "devices": devices, **more}


@pytest.mark.parametrize(
    ("suites", "capacity", "end"),
    [
        ({"a": on(2), "b": on(2), "c": on(4)}, NO_LIMIT, 20),
        ({"a": on(2), "b": on(2), "c": on(4)}, Capacity(1, None), 30),
        ({"a": on(2), "c": on(4), "b": on(2)}, NO_LIMIT, 20),
        ({"a": on(1), "b": on(1, needs="a"), "c": on(3)}, NO_LIMIT, 20),
        ({"a": {}, "b": {}, "c": {}, "d": on(4)}, NO_LIMIT, 20),
    ],
)
def test_the_simulation_keeps_to_devices_needs_and_limits(checkout, suites, capacity, end):
    cells = list(placements(checkout, suites).values())
    assert wall_seconds(cells, dict.fromkeys(suites, 10), capacity) == end


@pytest.mark.parametrize(
    ("likely", "first"),
    [
        (["c"], ["c"]),
        # With both ahead of it, the long cell would end later.
        (["c", "b"], ["c", "long"]),
        (["after"], ["a", "after"]),
        (["whole"], ["whole"]),
    ],
)
def test_likely_failures_go_first_unless_the_run_gets_longer(checkout, likely, first):
    suites = {"long": on(2), "a": on(2), "b": on(2), "c": on(2), "after": on(2, needs="a")}
    cells = placements(checkout, {**suites, "whole": on(4)})
    seconds = {**dict.fromkeys(cells, 10), "long": 50, "whole": 5}
    ordered = in_order(list(cells.values()), seconds, NO_LIMIT, [cells[each] for each in likely])

    assert [each.cell.id for each, _ in ordered][: len(first)] == first
    assert wall_seconds([each for each, _ in ordered], seconds, NO_LIMIT) == 55


def started_in_order(checkout):
    cells = checkout.report()["cells"]
    return [each["id"] for each in sorted(cells, key=lambda c: c["each_attempt"][0]["started"])]


def test_red_new_and_touched_cells_start_first(checkout, image):
    scripts = {f"ex/{name}/ci.sh": "true\n" for name in "abc"}
    suite = {"image": image, "discover": {"root": "ex", "dirs": "*", "script": "ci.sh"}}
    checkout.write({**scripts, "ex/red/ci.sh": "false\n"})
    checkout.configure(suites={"s": suite}, max_parallel=1).commit()
    checkout.run("--output", checkout.root.parent / "first").exits(1)
    checkout.write({"ex/c/data.txt": "1\n", "ex/new/ci.sh": "true\n"}).commit()
    checkout.run().exits(1)

    assert started_in_order(checkout)[:3] == ["s/red", "s/new", "s/c"]

    # As on a CI runner, which has only the last run's record.
    (checkout.root / ".matrixkit").rename(checkout.root.parent / "state")
    checkout.run("--shard=1/1", "--timings", checkout.root.parent / "first", "-x").exits(1)
    assert [name for name, cell in checkout.cells().items() if cell["attempts"]] == ["s/red"]


def estimated(checkout, *words):
    return json.loads(checkout.matrixkit("estimate", "--json", *words).exits(0).out)


def test_the_estimate_and_the_device_time_follow_the_run(checkout, image):
    suites = {"a": on(4, run="sleep 1"), "b": on(3, run="sleep 1; false"), "cpu": {"run": "true"}}
    suites["off"] = {"run": "true", "skip": "not today"}
    checkout.configure(accelerators=POOL, defaults={"image": image}, suites=suites)
    assert estimated(checkout) == {"cells": 4, "unknown": 3, "device_seconds": 0, "wall_seconds": 0}
    assert "no history yet" in checkout.matrixkit("estimate").out

    summary = checkout.run("a", "b").exits(1).out
    report = checkout.report()
    a, b = (cell["seconds"] for cell in report["cells"])
    spent = report["device_seconds"]
    assert (spent["used"], spent["failed"]) == pytest.approx((4 * a + 3 * b, 3 * b), abs=0.01)
    whole = json.loads(checkout.matrixkit("runs", "--json").out)[0]["seconds"]
    assert spent["used"] + spent["idle"] == pytest.approx(4 * whole, rel=0.2)
    assert spent["idle"] > b
    line = f"device-minutes: {spent['used'] / 60:.2f} used"
    documents = [checkout.matrixkit("report", "--format", f).out for f in ("markdown", "html")]
    assert all(line in text for text in (summary, *documents))

    wanted = {"cells": 4, "unknown": 1, "device_seconds": spent["used"], "wall_seconds": a + b}
    assert estimated(checkout) == pytest.approx(wanted, abs=0.01)
    assert estimated(checkout, "a", "b", "--shards", 2)["wall_seconds"] == max(a, b)
    assert "no history for 1 cell: cpu" in checkout.matrixkit("estimate").out
    too_large = checkout.matrixkit("estimate", "a", "--set", "devices=9")
    assert "9" in too_large.err
    assert (
        "give only one" in checkout.matrixkit("estimate", "--shard=1/2", "--shards=2").exits(2).err
    )


def test_the_estimate_leaves_out_a_cell_whose_need_would_not_start(checkout):
    suites = {"convert": {"run": "true"}, "train": {"run": "true", "needs": "convert"}}
    checkout.configure(suites=suites).run().exits(0)
    assert estimated(checkout)["wall_seconds"] > 0

    suites["convert"]["skip"] = "not today"
    assert estimated(checkout.configure(suites=suites))["wall_seconds"] == 0
