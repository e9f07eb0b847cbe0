"""Leases between real runs, of host cells and of containers."""

import fcntl
import os
import signal
from pathlib import Path

import pytest
from support.checkout import wait_for
from support.gated_cells import BackgroundRun, GatedCells, on_rpus, pool
from support.users import other_users

HOST = {"host": True}
SIZES = {"one": 1, "uno": 1, "two": 2, "dos": 2, "due": 2, "four": 4}
MIXED = {name: on_rpus(count) for name, count in SIZES.items()}


@pytest.fixture
def gates(tmp_path):
    return GatedCells(tmp_path)


def assert_each_got_its_count(checkout):
    cells = checkout.cells().values()
    assert {cell["id"]: len(set(cell["device_ids"])) for cell in cells} == SIZES


def test_mixed_cells_overlap_in_time_and_never_in_devices(checkout, gates, image):
    run = BackgroundRun(gates.configure(checkout, {"image": image}, MIXED))

    gates.wait_until_running("four")
    gates.end("four")
    gates.wait_until_running("two", "dos")
    gates.end("two")
    gates.wait_until_running("dos", "due")
    gates.end("dos")
    gates.wait_until_running("due", "one", "uno")
    gates.end_all()

    run.exits(0)
    assert_each_got_its_count(checkout)


def take_turns(gates, first, second):
    """Each has the mixed cells, as a-… and b-…."""
    a = BackgroundRun(first)
    gates.end("a-four")
    gates.wait_until_running("a-two", "a-dos")
    b = BackgroundRun(second)
    b.wait_for_text("  for dos (")
    gates.end("a-two", "a-dos")
    # Two devices are idle, but the ticket of b-four is older than that of a-one.
    gates.wait_until_running("a-due")
    gates.end("a-due")
    gates.wait_until_running("b-four")
    gates.end("b-four")
    wait_for(lambda: gates.running >= {"a-one", "b-two"}, "both runs to share the machine")
    gates.end_all()

    for run, checkout in ((a, first), (b, second)):
        run.exits(0)
        assert_each_got_its_count(checkout)
    return b.progress


def test_two_checkouts_take_turns(new_checkout, gates, image):
    first = gates.configure(new_checkout("a"), {"image": image}, MIXED, "a-")
    second = gates.configure(new_checkout("b"), {"image": image}, MIXED, "b-")
    take_turns(gates, first, second)


def test_two_users_take_turns_whatever_their_umask(image):
    with other_users() as users:
        gates = GatedCells(users.folder)
        first = gates.configure(users.checkout(), {"image": image}, MIXED, "a-")
        second = gates.configure(users.checkout(), {"image": image}, MIXED, "b-")
        earlier = os.umask(0o077)
        try:
            progress = take_turns(gates, first, second)
        finally:
            os.umask(earlier)

        assert f"(user{first.uid}, process " in progress
        assert [path.name for path in (users.machine / "locks/leases").iterdir()] == ["README"]


def test_small_cells_of_other_runs_cannot_starve_a_big_one(new_checkout, gates):
    def start(name, suites):
        return BackgroundRun(gates.configure(new_checkout(name), HOST, suites, f"{name}-", size=2))

    stream = {f"{n}": on_rpus(1) for n in range(3)}
    runs = [start("a", {"0": on_rpus(1)})]
    gates.wait_until_running("a-0")
    runs.append(start("b", stream))
    gates.wait_until_running("a-0", "b-0")
    runs[1].wait_for_text("  for 0 (")
    runs.append(start("big", {"cell": on_rpus(2)}))
    runs[2].wait_for_text("waiting")
    runs.append(start("c", stream))
    runs[3].wait_for_text("waiting")

    gates.end("b-0", "b-1", "b-2", "c-0", "c-1", "c-2")
    wait_for(lambda: "b-1" in gates.order, "the ticket before the big one")
    gates.wait_until_running("a-0")
    gates.end_all()

    for run in runs:
        run.exits(0)
    assert gates.order[:4] == ["a-0", "b-0", "b-1", "big-cell"]


def test_an_exclusive_name_has_one_holder_and_holds_up_no_other_cell(new_checkout, gates):
    suites = {
        "first": on_rpus(1, exclusive="db"),
        "second": on_rpus(1, exclusive=["db", "port"]),
        "free": on_rpus(1),
    }
    run = BackgroundRun(gates.configure(new_checkout("a"), HOST, suites, size=2))
    gates.wait_until_running("first", "free")
    other = BackgroundRun(gates.configure(new_checkout("b"), HOST, {"third": {"exclusive": "db"}}))
    other.wait_for_text("  for first (")

    gates.end("first")
    gates.wait_until_running("second", "free")
    gates.end("second")
    gates.wait_until_running("third", "free")
    gates.end_all()

    run.exits(0)
    other.exits(0)


BEATING = (
    'trap "" TERM; touch "$GATES/on-holder"; while :; do echo >> "$GATES/beats"; sleep 0.05; done'
)
LISTENING = 'rm "$GATES/beats"; sleep 0.5; test ! -e "$GATES/beats"'


def test_a_killed_runs_device_is_granted_again_only_once_its_work_is_gone(
    checkout, gates, engine, image
):
    """The container is paused, so that it cannot end by itself, and the heir is a host cell."""
    holders = {
        "holder": on_rpus(1, host=True, run=BEATING),
        "paused": on_rpus(1, image=image, mounts=f"{gates.folder}:{gates.folder}"),
    }
    heir = on_rpus(2, host=True, run=LISTENING)
    gates.configure(checkout, {}, {**holders, "heir": heir}, size=2)
    killed = BackgroundRun(checkout, "holder", "paused")
    gates.wait_until_running("holder", "paused")
    filters = {"label": "matrixkit", "volume": str(gates.folder)}
    [container] = engine.containers.list(filters=filters, sparse=True)
    container.pause()
    waiting = BackgroundRun(checkout, "heir")
    waiting.wait_for_text("  for holder (")

    killed.process.send_signal(signal.SIGKILL)
    waiting.wait_for_text("killed; its work is ending")
    waiting.wait_for_text("running")

    assert engine.containers.list(all=True, filters=filters, sparse=True) == []
    waiting.exits(0)


def test_an_unwritable_lock_folder_gives_no_verdict_and_names_the_fix():
    with other_users() as users:
        checkout = users.checkout()
        suites = {"cell": on_rpus(1, host=True, run="true")}
        checkout.configure(accelerators=pool(), suites=suites)
        (users.machine / "locks").mkdir(0o755)

        done = checkout.run().exits(3)

        assert f"cannot keep leases in {users.machine}/locks: Permission denied" in done.text
        assert "MATRIXKIT_LOCK_DIR" in done.text


def test_an_unreadable_lease_file_stops_only_cells_that_lease_and_not_for_ever(checkout):
    suites = {"plain": {}, "leasing": {"exclusive": "licence", "busy_timeout": "1s"}}
    checkout.configure(defaults={"host": True, "run": "true"}, suites=suites)
    leases = Path(checkout.env["MATRIXKIT_LOCK_DIR"], "leases")
    leases.mkdir(parents=True)
    entry = leases / f"{'0' * 32}.json"
    entry.write_text('{"format": 2}')

    with entry.with_suffix(".alive").open("w") as alive:
        fcntl.flock(alive, fcntl.LOCK_EX)
        checkout.run().exits(3)

    cells = checkout.cells()
    assert cells["plain"]["status"] == "passed"
    assert cells["leasing"]["cause"] == "lease"
    assert str(entry) in cells["leasing"]["reason"]
