"""After kill -9, what a host cell or step wrote is gone, at the latest on the next run."""

import secrets
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support.checkout import wait_for
from support.judging import kill_with_descendants
from support.leftovers import files_holding

from matrixkit.agent.processes import all_processes

WRITES = (
    'for folder in . ~ "$TMPDIR" "$MATRIXKIT_ARTIFACTS"; do echo "$KEY" > "$folder/token"; done; '
    'echo "$TMPDIR $PPID" > "$HF_HUB_CACHE/draft"; mv "$HF_HUB_CACHE"/{draft,written}; sleep 600'
)
WRITERS = {
    "cell": {"run": WRITES, "secrets": "KEY"},
    "step": {"setup": [{"run": WRITES, "secrets": "KEY"}], "run": "true"},
}


def start_writing(checkout, place, writer, other):
    """Returns the run, the secret, the job's temporary folder and its supervisor's pid."""
    key = secrets.token_hex(8)
    checkout.configure(suites={"writes": {**place, **WRITERS[writer]}, "other": other})
    process = checkout.start("matrixkit", "run", "writes", env={"KEY": key})
    written = Path(checkout.env["HF_HOME"], "hub", "written")
    wait_for(written.exists)
    scratch, supervisor = written.read_text().split()
    return process, key, Path(scratch), int(supervisor)


@pytest.mark.parametrize("place", ["host", "ssh"], indirect=True)
def test_it_goes_with_the_job(checkout, place, tmp_path):
    process, key, scratch, _ = start_writing(checkout, place, "cell", {"host": True, "run": "true"})
    assert files_holding(key, tmp_path)

    process.kill()

    def is_gone():
        with suppress(FileNotFoundError):
            return not files_holding(key, tmp_path) and not scratch.exists()

    wait_for(is_gone)


@pytest.mark.parametrize(("writer", "words"), [("cell", ["run", "other"]), ("step", ["clean"])])
def test_the_next_command_removes_what_a_killed_supervisor_left(checkout, image, writer, words):
    other = {"image": image, "run": "true"}
    process, key, scratch, _ = start_writing(checkout, {"host": True}, writer, other)
    kill_with_descendants(process.pid)
    (store,) = checkout.root.glob(".matrixkit/host/*/*/snapshots")
    for half_saved in ("draft", "0123456789abcdef"):
        (store / half_saved / "tree").mkdir(parents=True)
        (store / half_saved / "tree/token").write_text(key)

    checkout.matrixkit(*words).exits(0)

    assert not files_holding(key, checkout.root)
    assert not scratch.exists()


@pytest.mark.parametrize("place", ["ssh"], indirect=True)
def test_the_next_run_on_a_board_does_so_too(checkout, place, image, tmp_path):
    other = {"ssh": place["ssh"], "image": image, "run": "true"}
    process, key, scratch, supervisor = start_writing(checkout, place, "cell", other)
    process.send_signal(signal.SIGSTOP)
    kill_with_descendants(next(each.parent for each in all_processes() if each.pid == supervisor))
    kill_with_descendants(process.pid)
    assert files_holding(key, tmp_path)

    checkout.run("other").exits(0)

    assert not files_holding(key, tmp_path)
    assert not scratch.exists()
