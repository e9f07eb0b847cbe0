"""What a user is told about each way of failing, through real runs."""

import datetime
from pathlib import Path

import pytest

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.judge.output_checks import check_output
from matrixkit.model.settings import Metric, Settings

HUB_DOWN = "echo '429 Client Error: Too Many Requests for url: https://huggingface.co/org/model'"
LOSS = {"loss": {"pattern": r"loss (\S+)", "min": 0, "max": 3}}
TRACEBACK = "echo 'Traceback (most recent call last):'"
FIRST_TIME = '[ "$MATRIXKIT_ATTEMPT" = 1 ]'


def answers(cells):
    return {name: (c["status"], c["cause"], c["attempts"]) for name, c in cells.items()}


def test_a_memory_kill_a_timeout_and_exit_137_are_three_answers(checkout, image):
    suites = {
        "hungry": {"memory": "32m", "run": "tail /dev/zero"},
        "slow": {"timeout": "1s", "run": "trap '' TERM; echo working; sleep 600"},
        "plain": {"run": "exit 137"},
        # It outlasts the kill of its neighbour, which the whole machine's count includes.
        "on-host": {
            "host": True,
            "run": f"until ls {checkout.root}/.matrixkit/runs/*/cells/hungry-*/result.json; "
            "do sleep 0.2; done 2>/dev/null; exit 137",
        },
    }
    checkout.configure(defaults={"image": image}, suites=suites)

    checkout.run("-j", 4).exits(1)

    cells = checkout.cells()
    assert {name: (c["status"], c["cause"], c["exit_code"]) for name, c in cells.items()} == {
        "hungry": ("failed", "memory", 137),
        "slow": ("timeout", "timeout", None),
        "plain": ("failed", "test", 137),
        "on-host": ("failed", "test", 137),
    }
    assert "32 MiB" in cells["hungry"]["reason"]
    assert "its last line was: working" in cells["slow"]["reason"]


RANKS = """
import os, sys, time

def stuck_in_rank_0(): time.sleep(600)
def stuck_in_rank_1(): time.sleep(600)

ranks = [os.fork() or stuck() for stuck in (stuck_in_rank_0, stuck_in_rank_1)]
print("ranks started")
# As torchrun does: when one rank dies, the others are ended.
os.wait()
for rank in ranks:
    os.system(f"kill -KILL {rank}")
"""


@pytest.mark.parametrize("where", ["host", "container"])
def test_a_hung_cell_leaves_its_processes_and_every_ranks_stack(checkout, request, where):
    place = (
        {"host": True} if where == "host" else {"image": request.getfixturevalue("python_image")}
    )
    suites = {
        "hung": {"run": "python3 ranks.py", "silence_timeout": "4s", "accelerator": "rpu"},
        "chatty": {
            "run": "for i in $(seq 25); do echo $i; sleep 0.2; done",
            "silence_timeout": "4s",
        },
    }
    pools = {"rpu": {"ids": [7], "env": "RPU_VISIBLE_DEVICES"}}
    checkout.write({"ranks.py": RANKS}).configure(accelerators=pools, defaults=place, suites=suites)

    checkout.run("-j", 2).exits(1)

    cells = checkout.cells()
    assert answers(cells) == {"hung": ("timeout", "hang", 1), "chatty": ("passed", None, 1)}
    assert "its last line was: ranks started" in cells["hung"]["reason"]
    log = cells["hung"]["output"]
    assert "process tree" in log
    assert "devices ---\nrpu 7" in log
    assert log.count("python3 ranks.py") >= 3
    assert "in stuck_in_rank_0" in log
    assert "in stuck_in_rank_1" in log


def test_only_transient_faults_are_retried_unasked_and_every_log_is_kept(checkout):
    rules = [
        {"pattern": "licence server", "cause": "licence", "fault": "transient"},
        {"pattern": "NaN in layer", "cause": "nan", "fix": "lower the learning rate"},
    ]
    suites = {
        "blip": {"run": f"if {FIRST_TIME}; then {HUB_DOWN}; exit 1; fi"},
        "outage": {"run": f"{HUB_DOWN}; exit 1", "infra_retries": 1},
        "recovered": {"run": f"{HUB_DOWN}; echo 'AssertionError: loss is 9'; exit 1"},
        "licence": {"run": f"if {FIRST_TIME}; then echo licence server is down; exit 1; fi"},
        "nan": {"run": "echo NaN in layer 3; echo bye; exit 1"},
        "no-device": {"run": "echo 'RuntimeError: No CUDA GPUs are available'; exit 1"},
        "asked": {"run": "echo try $MATRIXKIT_ATTEMPT; exit 1", "retries": 2},
        "excused-later": {
            "run": f"{FIRST_TIME} || {HUB_DOWN}; exit 1",
            "retries": 1,
            "infra_retries": 0,
        },
    }
    checkout.configure(defaults={"host": True, "log_rules": rules}, suites=suites)

    checkout.run().exits(1)

    cells = checkout.cells()
    assert answers(cells) == {
        "blip": ("flaky", "hub", 2),
        "outage": ("error", "hub", 2),
        "recovered": ("failed", "test", 1),
        "licence": ("flaky", "licence", 2),
        "nan": ("failed", "nan", 1),
        "no-device": ("failed", "device", 1),
        "asked": ("failed", "test", 3),
        "excused-later": ("failed", "test", 2),
    }
    assert (cells["nan"]["reason"], cells["nan"]["fix"]) == ("NaN in layer 3", rules[1]["fix"])
    folder = Path(checkout.report()["path"])
    logs = [(folder / each["log"]).read_text() for each in cells["asked"]["each_attempt"]]
    assert logs == ["try 1\n", "try 2\n", "try 3\n"]


@pytest.mark.smoke
def test_exit_0_is_not_enough_where_proof_is_asked_for(checkout):
    suites = {
        "proven": {
            "run": r"printf 'loss 9\r\033[32mloss 2.5\033[0m\ndone\r\n'",
            "expect": "^done$",
            "forbid": "nan",
            "metrics": LOSS,
        },
        "unmet": {"preflight": "echo done", "run": "echo started", "expect": ["started", "done"]},
        "forbidden": {"run": "echo 'rank 1: Error' >&2", "forbid": "Error"},
        "high": {"run": "echo loss 1; echo loss 3.5", "metrics": LOSS},
        "low": {"run": "echo loss -1", "metrics": LOSS},
        "nan": {"run": "echo loss 1; echo loss nan", "metrics": LOSS},
        "absent": {"run": "true", "metrics": LOSS},
        "crashed": {"run": "echo loss 2; exit 4", "metrics": LOSS},
        "swallowed": {"run": TRACEBACK},
    }
    checkout.configure(defaults={"host": True}, suites=suites)

    done = checkout.run().exits(1)

    cells = checkout.cells()
    assert {name: (c["status"], c["cause"], c["metrics"]) for name, c in cells.items()} == {
        "proven": ("passed", None, {"loss": 2.5}),
        "unmet": ("failed", "expect", {}),
        "forbidden": ("failed", "forbid", {}),
        "high": ("failed", "metric", {"loss": 3.5}),
        "low": ("failed", "metric", {"loss": -1}),
        "nan": ("failed", "metric", {}),
        "absent": ("failed", "metric", {}),
        "crashed": ("failed", "test", {"loss": 2}),
        "swallowed": ("passed", None, {}),
    }
    assert "rank 1: Error" in cells["forbidden"]["reason"]
    assert [name for name, cell in cells.items() if cell["warnings"]] == ["swallowed"]
    assert "its log holds a traceback" in done.out


@pytest.mark.parametrize("filler", [b"step\n", b"step\r", b"."])
def test_proof_is_found_anywhere_in_a_long_log(tmp_path, filler):
    settings = Settings(forbid=("a\nb",), metrics={"loss": Metric(pattern=r"loss (\d+)")})
    # Around the places where the log is cut for reading.
    for size in (cut - back for cut in (448 << 10, 512 << 10) for back in (0, 2, 10)):
        with Log(tmp_path / "log", Secrets()) as log:
            log.write((filler * size)[:size] + b"a\nb loss 123 " + filler * 99999)

            proof = check_output(log.printed(0), log.secrets, settings)

        assert proof.violation().cause == "forbid"
        assert proof.metrics == {"loss": 123}


def test_quarantine_excuses_a_failure_until_its_date(checkout):
    today = datetime.datetime.now(datetime.timezone.utc).date()
    current = {"reason": "known bug", "until": str(today + datetime.timedelta(days=2))}
    suites = {
        "broken": {"run": "exit 1", "quarantine": current},
        "mended": {"run": "true", "quarantine": current},
        "sound": {"run": "true"},
        "overdue": {"run": "exit 1", "quarantine": {**current, "until": str(today)}},
    }
    checkout.configure(defaults={"host": True}, suites=suites)

    checkout.run("-x", "-j", 1, "broken", "mended", "sound").exits(0)
    cells = checkout.cells()
    assert {name: (c["status"], c["quarantined"]) for name, c in cells.items()} == {
        "broken": ("failed", True),
        "mended": ("passed", True),
        "sound": ("passed", False),
    }
    assert "passed while in quarantine" in cells["mended"]["warnings"][0]

    checkout.nox("-x", "-s", "examples(broken)", "examples(sound)").exits(0)
    checkout.run("broken", "mended").exits(3)
    checkout.nox("-s", "examples(mended)").exits(1)
    assert "its quarantine ended on" in checkout.run("overdue", "sound").exits(1).out
