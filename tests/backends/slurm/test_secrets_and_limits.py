"""Unmasked output, killed jobs and suspension under a real Slurm."""

import secrets
import signal
from contextlib import suppress
from pathlib import Path

from support.checkout import wait_for
from support.judging import check_limits_go_by_the_cells_own_time, kill_with_descendants
from support.leftovers import files_holding

from matrixkit.agent.processes import all_processes


def test_printed_secrets_are_in_no_file_and_a_killed_jobs_scratch_goes(checkout, slurm, tmp_path):
    (scratch := tmp_path.parent / secrets.token_hex(2)).mkdir()
    key = secrets.token_hex(8)
    writes = 'echo "$KEY" | tee token "$TMPDIR/token"; echo "ready $TMPDIR $PPID"; sleep 600'
    suites = {"writes": {"run": writes}, "other": {"run": 'echo "key=$KEY"', "forbid": "key=\\w"}}
    defaults = {"slurm": {"scratch": str(scratch)}, "secrets": "KEY"}
    checkout.configure(defaults=defaults, suites=suites)
    process = checkout.start("matrixkit", "run", "writes", env={"KEY": key})

    def ready_line():
        with suppress(StopIteration):
            text = next(checkout.root.glob(".matrixkit/runs/*/cells/*/attempt-1.log")).read_text()
            return text.endswith("\n") and text.partition("ready ")[2].split()

    temporary, supervisor = wait_for(ready_line)
    assert not files_holding(key, checkout.root)
    process.send_signal(signal.SIGSTOP)
    kill_with_descendants(next(p.parent for p in all_processes() if p.pid == int(supervisor)))
    kill_with_descendants(process.pid)
    assert files_holding(key, scratch)

    checkout.run("other", env={"KEY": key}).exits(1)

    assert checkout.cells()["other"]["reason"].endswith(": key=***")
    assert not files_holding(key, scratch, checkout.root)
    assert not Path(temporary).exists()


def test_limits_go_by_the_cells_own_time(checkout, slurm):
    check_limits_go_by_the_cells_own_time(checkout, {"slurm": {}}, ["quick", "slow", "silent"])
