"""Scenarios about secrets and time limits that every back end must pass."""

import os
import secrets
import signal
import time
from contextlib import suppress
from pathlib import Path

from matrixkit.agent.processes import all_processes, descendants
from support.checkout import finished, wait_for
from support.leftovers import files_holding

WRAPPED = 'echo "key=${KEY:0:20}"; echo "${KEY:20}"'
LOSS = {"loss": {"pattern": r"loss (\S+)", "max": 3}}


def check_rules_see_secrets_and_evidence_does_not(checkout, place):
    key = f"sk-{secrets.token_hex(20)}"
    env = {"KEY": key, "ONE": "1", "NAN": "nan", "PIN": "86753.09"}
    pin = {"pin": r"pin (\S+)"}
    rule = {"pattern": "key=sk-", "cause": "leak"}
    suites = {
        # The secret lies across the place where the evidence is cut off.
        "forbid": {"run": 'printf "key=%s%0520d%s\\n" "$KEY" 0 "$KEY"', "forbid": "key=sk-"},
        "wrapped": {"run": WRAPPED, "forbid": "key=sk-"},
        "rule": {"run": f"{WRAPPED}; exit 2", "log_rules": rule},
        "capture": {"run": 'echo "$KEY"', "metrics": {"part": "sk-(.{20})"}},
        "nan": {"run": "echo loss 2; echo loss nan", "metrics": LOSS},
        "built-in": {"run": "echo 'No module named nano'; exit 2"},
        "faked": {"run": 'echo "$KEY"', "expect": r"\*\*\*"},
        "sound": {
            "preflight": 'echo "bad $KEY"',
            "run": 'echo start; echo "step 1 loss 2.15 pin $PIN"',
            "expect": ["^start", "step 1 "],
            "forbid": [r"\*", "bad"],
            "metrics": {**LOSS, **pin},
        },
    }
    checkout.configure(defaults={**place, "secrets": list(env)}, suites=suites)

    done = checkout.run("-j", 4, env=env).exits(1)

    cells = checkout.cells()
    assert {name: cell["cause"] for name, cell in cells.items()} == {
        "forbid": "forbid",
        "wrapped": "forbid",
        "rule": "leak",
        "capture": "metric",
        "nan": "metric",
        "built-in": "module",
        "faked": "expect",
        "sound": None,
    }, done.text
    assert cells["rule"]["reason"] == "key=***"
    assert cells["sound"]["metrics"] == {"loss": 2.15}
    assert "pin is not recorded" in cells["sound"]["warnings"][0]
    for part in (key[3:11], key[-8:], env["PIN"]):
        assert part not in done.text
        assert not files_holding(part, checkout.root)


CHATTER = "for i in $(seq 50); do echo $i; sleep 0.2; done"
# Each is a script, its limits, and the cause that it must end with.
SUSPENDED = {
    "quick": ("true", ["timeout"], None),
    "blocked": ("seq 600000", ["timeout", "silence_timeout"], None),
    "chatty": (CHATTER, ["silence_timeout"], None),
    "slow": ("seq 20000; sleep 10", ["timeout"], "timeout"),
    "slow-then-blocked": ("sleep 11; seq 600000", ["timeout"], "timeout"),
    "endless": ("sleep 600", ["timeout"], "timeout"),
    "silent": ("sleep 11; echo back", ["silence_timeout"], "hang"),
}


def check_limits_go_by_the_cells_own_time(checkout, place, names=tuple(SUSPENDED)):
    """Each cell has a run of its own, which is suspended before the cell's work begins."""
    hub = Path(checkout.env["HF_HOME"], "hub")
    mark = '"$HF_HUB_CACHE/$MATRIXKIT_CELL"'
    begin = f"touch {mark}; until test -e {mark}.go; do sleep 0.1; done"
    suites = {
        name: {"run": f"{begin}; {script}", **dict.fromkeys(limits, "8s")}
        for name, (script, limits, _) in SUSPENDED.items()
    }
    if "ssh" in place:
        # Or each would wait for a workspace that a suspended run holds.
        for name, suite in suites.items():
            suite["setup"] = f": {name}"
    checkout.configure(defaults=place, suites=suites)
    runs = {
        name: checkout.start("matrixkit", "run", name, "--output", checkout.root.parent / name)
        for name in names
    }

    def suspend_those_that_have_begun():
        for name, process in runs.items():
            assert process.poll() is None, finished(process).text
            if (hub / name).exists() and not (hub / f"{name}.go").exists():
                process.send_signal(signal.SIGSTOP)
                (hub / f"{name}.go").touch()
        return all((hub / f"{name}.go").exists() for name in runs)

    try:
        wait_for(suspend_those_that_have_begun)
        # The length of the suspension is what is being tested.
        time.sleep(14)
    finally:
        for process in runs.values():
            process.send_signal(signal.SIGCONT)

    cells = {}
    for name, process in runs.items():
        finished(process)
        cells |= checkout.cells(checkout.root.parent / name)
    reasons = {name: cell["reason"] for name, cell in cells.items()}
    assert all(cells[name]["cause"] == SUSPENDED[name][2] for name in names), reasons


def kill_with_descendants(root):
    """As a power cut would: nothing that the process started gets to clear up."""
    family = [root, *(each.pid for each in descendants(root, all_processes()))]
    assert os.getpid() not in family
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in family:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
