"""Cells on two workers that every back end with `nodes` must end alike. They need only bash."""

import json
from pathlib import Path


def on(worker, script, otherwise=":"):
    """A script for one worker, and another for the rest."""
    return f'if [ "$MATRIXKIT_WORKER" = {worker} ]; then\n{script}\nelse\n{otherwise}\nfi'


def traceback(error, function):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>']
    lines += ["    main()", f'  File "train.py", line 5, in {function}', "    go()", error]
    return "cat <<'END'\n" + "\n".join(lines) + "\nEND"


BUG = traceback("KeyError: 'tail'", "step")
LOST_PEER = traceback("ConnectionResetError: [Errno 104] Connection reset by peer", "exchange")
SHOW = (
    'echo "$MATRIXKIT_WORKER/$MATRIXKIT_WORKERS $PET_NODE_RANK/$PET_NNODES '
    '$MASTER_ADDR:$MASTER_PORT $PET_MASTER_ADDR:$PET_MASTER_PORT"'
)


def suites(**place):
    """`check` knows how they end."""
    cells = {
        "passes": {
            "env": {"MASTER_ADDR": "localhost", "PET_NODE_RANK": "0"},
            "preflight": 'echo "ready $MATRIXKIT_WORKER"',
            "run": [
                SHOW,
                'echo "--- worker $((1 - MATRIXKIT_WORKER)) ---"; echo "still $MATRIXKIT_WORKER"',
                'echo "$MATRIXKIT_WORKER" > "$MATRIXKIT_ARTIFACTS/who"',
            ],
        },
        # The other never ends by itself.
        "bug": {"run": on(1, f"{BUG}\nexit 3", "sleep 600")},
        # The other ends first, and its traceback comes first.
        "peer": {"run": on(1, f"sleep 1.5\n{BUG}\nexit 3", f"{LOST_PEER}\nexit 1")},
    }
    return {name: {**place, "nodes": 2, **cell} for name, cell in cells.items()}


def log_of(checkout, cell, *options):
    return checkout.matrixkit("logs", cell, *options).exits(0).out


def check(checkout, done):
    """Check the run of `suites`. Returns its cells."""
    cells = checkout.cells()
    passes = cells["passes"]
    assert (passes["status"], passes["worker"]) == ("passed", None), json.dumps(passes, indent=1)
    masters = set()
    for worker in (0, 1):
        ready, shown, heading, still = log_of(checkout, "passes", "--worker", worker).splitlines()
        own, for_torchrun, *master = shown.split()
        masters.update(master)
        assert (own, for_torchrun) == (f"{worker}/2", f"{worker}/2")
        assert (ready, still) == (f"ready {worker}", f"still {worker}")
        assert heading == f"--- worker {1 - worker} ---"
        assert f"{shown}\n" in passes["output"]
        who = Path(checkout.report()["path"], passes["artifacts"], f"worker-{worker}/who")
        assert who.read_text() == f"{worker}\n"
    [master] = masters
    assert not master.startswith("localhost")
    assert "MASTER_ADDR under env has no effect on several workers" in done.text

    for cell in (cells["bug"], cells["peer"]):
        assert cell["reason"] == "worker 1: KeyError: 'tail' (train.py:5 in step)"
        assert (cell["status"], cell["worker"], cell["exit_code"]) == ("failed", 1, 3)
        assert cell["command"]["text"] == "exit 3"
        assert "ConnectionResetError" not in "".join(cell["excerpt"])
    return cells
