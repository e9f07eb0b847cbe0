"""`models` on an SSH host, which has a Hub cache of its own and no way to the Hub."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from support.checkout import finished, wait_for
from support.gated_cells import BackgroundRun
from support.hub import TOKEN, running_hub
from support.leftovers import files_holding

READ_MAIN = 'cd "$HF_HUB_CACHE/models--org--m"; grep -R . "snapshots/$(cat refs/main)" -h | sort'


@pytest.fixture
def hub(checkout):
    with running_hub() as hub:
        checkout.env |= hub.env
        yield hub


@pytest.fixture
def there(sshd):
    """The SSH host's Hub cache."""
    del sshd.env["HF_HOME"]
    return sshd.home / ".cache/huggingface/hub"


def sent(checkout):
    """How many files of models the last run copied."""
    logs = Path(checkout.report()["path"]).rglob("*copy-org*")
    return sum(int(re.match(r"sent (\d+) file", log.read_text())[1]) for log in logs)


def test_a_gated_model_arrives_once_at_its_pin(checkout, hub, sshd, there, image):
    hub.publish("org/m", {"a/same": "same", "twin": "same", "w": "first", "big.bin": "unwanted"})
    hub.gated.add("org/m")
    models = [{"repo": "org/m", "files": ["a/", "twin", "w"]}]
    place = {"ssh": sshd.setting(), "image": image}
    cell = {**place, "models": models, "offline": True, "run": READ_MAIN}
    checkout.configure(suites={"s": cell}).matrixkit("lock").exits(0)
    checkout.commit()
    hub.publish("org/m", {"a/same": "same", "twin": "same", "w": "second"})
    # A login that is saved here, and that no cell gets.
    Path(checkout.env["HF_HOME"]).mkdir(parents=True, exist_ok=True)
    Path(checkout.env["HF_HOME"], "token").write_text(TOKEN)

    def run(*words):
        checkout.matrixkit(*words).exits(0)
        return checkout.cells()["s"]["output"].split(), sent(checkout)

    assert run("run") == (["first", "same", "same"], 2)
    first = checkout.report()["run"]
    checkout.matrixkit("lock", "--update").exits(0)
    assert run("run") == (["same", "same", "second"], 1)
    repro = checkout.matrixkit("repro", "s", "--from", first).exits(0).text
    assert "first\nsame\nsame\n" in repro
    assert "copy org/m" not in repro
    assert files_holding(TOKEN, there.parents[2]) == files_holding("unwanted", there) == []


def test_a_broken_copy_leaves_no_part_of_a_model(checkout, hub, sshd, there):
    weights = os.urandom(1 << 20) * 96
    commit = hub.publish("org/m", {"config": "small", "weights": weights})
    cell = {"ssh": sshd.setting(), "models": "org/m", "exclusive": "board", "run": "true"}
    checkout.configure(suites={"s": cell})
    repository = there / "models--org--m"
    draft = repository / "blobs/matrixkit.incomplete"

    def start_copying():
        run = BackgroundRun(checkout)
        wait_for(lambda: run.process.poll() is not None or size_of(draft) > 1000, "the copy")
        sshd.stall()
        assert 0 < size_of(draft) < len(weights), run.progress
        return run

    run = start_copying()
    assert not any("exclusive" in path.read_text() for path in sshd.folder.glob("locks/*/*.json"))
    run.process.send_signal(signal.SIGKILL)
    finished(run.process)
    sshd.restore()
    wait_for(lambda: not draft.exists(), "the draft to go", seconds=30)
    assert [path.read_text() for path in repository.rglob("*") if path.is_file()] == ["small"]

    # A connection that comes back goes on where it was.
    run = start_copying()
    sshd.cut()
    sshd.restore()
    run.exits(0)
    assert (repository / f"snapshots/{commit}/weights").read_bytes() == weights
    assert sent(checkout) == 1


def size_of(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def test_a_damaged_cache_is_mended_and_an_unusable_one_is_named(checkout, hub, sshd, there):
    commit = hub.publish("org/m", {"w": "whole"})
    # Offline cells see what set-up has downloaded, too.
    setup = 'mkdir -p "$HF_HUB_CACHE/from-set-up"'
    run = f"{READ_MAIN}; test -d ../from-set-up"
    cell = {"ssh": sshd.setting(), "models": "org/m", "offline": True, "setup": setup, "run": run}
    checkout.configure(suites={"s": cell})
    file = there / f"models--org--m/snapshots/{commit}/w"
    file.parent.mkdir(parents=True)
    file.write_text("who")
    checkout.run().exits(0)
    assert checkout.cells()["s"]["output"] == "whole\n"

    shutil.rmtree(there)
    there.touch()
    checkout.run().exits(3)
    cell = checkout.cells()["s"]
    assert (cell["cause"], cell["attempts"]) == ("hub", 0)
    assert cell["reason"].startswith("the Hub cache on board cannot take org/m")
    said = checkout.matrixkit("doctor").exits(3).text
    assert "is not a folder" in said
    assert "copied to board" in said
