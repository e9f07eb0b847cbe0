"""Leases between real runs, of host cells and of containers."""

import os
import signal

import pytest
from support.checkout import wait_for
from support.stage import Stage, Watched, on_rpus, pool
from support.users import other_users

HOST = {"host": True}
SIZES = {"one": 1, "uno": 1, "two": 2, "dos": 2, "due": 2, "four": 4}
MIXED = {name: on_rpus(count) for name, count in SIZES.items()}


@pytest.fixture
def stage(tmp_path):
    return Stage(tmp_path)


def assert_each_got_its_count(checkout):
    cells = checkout.cells().values()
    assert {cell["id"]: len(set(cell["device_ids"])) for cell in cells} == SIZES


def test_mixed_cells_overlap_in_time_and_never_in_devices(checkout, stage, image):
    run = Watched(stage.configure(checkout, {"image": image}, MIXED))

    stage.shows("four")
    stage.end("four")
    stage.shows("two", "dos")
    stage.end("two")
    stage.shows("dos", "due")
    stage.end("dos")
    stage.shows("due", "one", "uno")
    stage.end_all()

    run.exits(0)
    assert_each_got_its_count(checkout)


def take_turns(stage, first, second):
    """Each has the mixed cells, as a-… and b-…."""
    a = Watched(first)
    stage.end("a-four")
    stage.shows("a-two", "a-dos")
    b = Watched(second)
    b.says("  for dos (")
    stage.end("a-two", "a-dos")
    # Two devices are idle, but the ticket of b-four is older than that of a-one.
    stage.shows("a-due")
    stage.end("a-due")
    stage.shows("b-four")
    stage.end("b-four")
    wait_for(lambda: stage.running >= {"a-one", "b-two"}, "both runs to share the machine")
    stage.end_all()

    for run, checkout in ((a, first), (b, second)):
        run.exits(0)
        assert_each_got_its_count(checkout)
    return b.progress


def test_two_checkouts_take_turns(new_checkout, stage, image):
    first = stage.configure(new_checkout("a"), {"image": image}, MIXED, "a-")
    second = stage.configure(new_checkout("b"), {"image": image}, MIXED, "b-")
    take_turns(stage, first, second)


def test_two_users_take_turns_whatever_their_umask(image):
    with other_users() as users:
        stage = Stage(users.folder)
        first = stage.configure(users.checkout(), {"image": image}, MIXED, "a-")
        second = stage.configure(users.checkout(), {"image": image}, MIXED, "b-")
        earlier = os.umask(0o077)
        try:
            progress = take_turns(stage, first, second)
        finally:
            os.umask(earlier)

        assert f"(user{first.uid}, process " in progress
        assert [path.name for path in (users.machine / "locks/leases").iterdir()] == ["README"]


def test_small_cells_of_other_runs_cannot_starve_a_big_one(new_checkout, stage):
    def start(name, suites):
        return Watched(stage.configure(new_checkout(name), HOST, suites, f"{name}-", size=2))

    stream = {f"{n}": on_rpus(1) for n in range(3)}
    runs = [start("a", {"0": on_rpus(1)})]
    stage.shows("a-0")
    runs.append(start("b", stream))
    stage.shows("a-0", "b-0")
    runs[1].says("  for 0 (")
    runs.append(start("big", {"cell": on_rpus(2)}))
    runs[2].says("waiting")
    runs.append(start("c", stream))
    runs[3].says("waiting")

    stage.end("b-0", "b-1", "b-2", "c-0", "c-1", "c-2")
    wait_for(lambda: "b-1" in stage.order, "the ticket before the big one")
    stage.shows("a-0")
    stage.end_all()

    for run in runs:
        run.exits(0)
    assert stage.order[:4] == ["a-0", "b-0", "b-1", "big-cell"]


def test_an_exclusive_name_has_one_holder_and_holds_up_no_other_cell(new_checkout, stage):
    suites = {
        "first": on_rpus(1, exclusive="db"),
        "second": on_rpus(1, exclusive=["db", "port"]),
        "free": on_rpus(1),
    }
    run = Watched(stage.configure(new_checkout("a"), HOST, suites, size=2))
    stage.shows("first", "free")
    other = Watched(stage.configure(new_checkout("b"), HOST, {"third": {"exclusive": "db"}}))
    other.says("  for first (")

    stage.end("first")
    stage.shows("second", "free")
    stage.end("second")
    stage.shows("third", "free")
    stage.end_all()

    run.exits(0)
    other.exits(0)


BEATING = (
    'trap "" TERM; touch "$STAGE/on-holder"; while :; do echo >> "$STAGE/beats"; sleep 0.05; done'
)
LISTENING = 'rm "$STAGE/beats"; sleep 0.5; test ! -e "$STAGE/beats"'


def test_a_killed_runs_device_is_granted_again_only_once_its_work_is_gone(
    checkout, stage, engine, image
):
    """The container is paused, so that it cannot end by itself, and the heir is a host cell."""
    holders = {
        "holder": on_rpus(1, host=True, run=BEATING),
        "paused": on_rpus(1, image=image, mounts=f"{stage.folder}:{stage.folder}"),
    }
    heir = on_rpus(2, host=True, run=LISTENING)
    stage.configure(checkout, {}, {**holders, "heir": heir}, size=2)
    killed = Watched(checkout, "holder", "paused")
    stage.shows("holder", "paused")
    filters = {"label": "matrixkit", "volume": str(stage.folder)}
    [container] = engine.containers.list(filters=filters, sparse=True)
    container.pause()
    waiting = Watched(checkout, "heir")
    waiting.says("  for holder (")

    killed.process.send_signal(signal.SIGKILL)
    waiting.says("killed; its work is ending")
    waiting.says("running")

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
