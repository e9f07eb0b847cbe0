"""Cells as jobs of a real Slurm."""

import secrets
import signal
import subprocess
from pathlib import Path

import pytest
from support import needs
from support.checkout import finished, wait_for
from support.leftovers import files_holding
from support.remote_bugs import check_a_remote_crash_keeps_its_traceback

# The Hub cache is a folder that every job shares with the test.
NOTE = 'echo {} >> "$HF_HUB_CACHE/{}"'
AWAIT = 'until test -e "$HF_HUB_CACHE/{}"; do sleep 0.1; done'
HANGS = {
    "shell": "python",
    "run": "import time; print('waiting'); time.sleep(600)",
    "silence_timeout": "6s",
}


@pytest.fixture
def hub(checkout):
    return Path(checkout.env["HF_HOME"], "hub")


def test_cells_share_one_set_up_and_run_side_by_side(checkout, slurm, hub, tmp_path):
    (scratch := tmp_path.parent / secrets.token_hex(2)).mkdir()
    setup = [
        NOTE.format("ran", "steps"),
        'printf "#!%s\\nimport sys; print(sys.prefix)" "$(command -v python)" > ~/tool',
        'chmod 555 ~/tool; ln -s "$PWD/data" ~/link',
    ]
    run = [
        'test "$(~/tool)" = "$VIRTUAL_ENV" -a "$(cat ~/link)" = source',
        'echo "$MATRIX_GPU" > data; touch "$HF_HUB_CACHE/$MATRIX_GPU"',
        *(AWAIT.format(name) for name in ("h100", "a100")),
        'echo "$(cat ~/link) $MATRIXKIT_DEVICES $CUDA_VISIBLE_DEVICES $KEY" >&2',
        'echo "$KEY" > "$MATRIXKIT_ARTIFACTS/plot"; ln -s / "$MATRIXKIT_ARTIFACTS/outside"',
        'test "$MATRIX_GPU" = a100 || exit 255',
    ]
    gpus = {
        "h100": {"accelerator": "gpu:H100", "devices": "all", "timeout": "20m", "memory": "1m"},
        "a100": {"accelerator": "gpu:A100", "timeout": "3h", "preflight": "echo checked"},
        "b200": {"accelerator": "gpu:B200"},
    }
    where = {"partition": "gpu", "account": "lab", "options": ["--cpus-per-task=2"]}
    suite = {"setup": "\n".join(setup), "run": run, "secrets": "KEY", "matrix": {"gpu": gpus}}
    checkout.write({"data": "source"}).configure(
        defaults={"slurm": {"scratch": str(scratch), "dir": str(tmp_path / "shared")}},
        suites={"side": {"slurm": where, **suite}, "hangs": HANGS},
    )
    key = secrets.token_hex(8)
    done = checkout.run(env={"KEY": key}).exits(1)

    cells = checkout.cells()
    assert {name: (c["status"], c["exit_code"], c["device_ids"]) for name, c in cells.items()} == {
        "side/h100": ("failed", 255, ["0", "1"]),
        "side/a100": ("passed", 0, ["0"]),
        "side/b200": ("skipped", None, []),
        "hangs": ("timeout", None, []),
    }
    assert cells["side/h100"]["output"] == "h100 2 0,1 ***\n"
    assert cells["side/a100"]["output"] == "checked\na100 1 0 ***\n"
    assert "outside" in " ".join(cells["side/a100"]["warnings"])
    assert Path(checkout.report()["path"], cells["side/a100"]["artifacts"], "plot").exists()
    assert "its types are a100, nvidia_h100" in cells["side/b200"]["reason"]
    assert "in <module>" in cells["hangs"]["output"]
    assert (hub / "steps").read_text() == "ran\n"
    assert "slurm:gpu ends every job after 2h" in done.text

    wait_for(lambda: not slurm.queue())
    [job], [other] = slurm.jobs("side/h100"), slurm.jobs("side/a100")
    asked = ("Partition", "Account", "TimeLimit", "CPUs/Task", "MinMemoryNode", "JobState")
    assert [job[name] for name in asked] == ["gpu", "lab", "00:30:00", "2", "1M", "COMPLETED"]
    assert (job["NodeList"], other["NodeList"], other["TimeLimit"]) == ("one", "two", "02:00:00")
    assert files_holding(key, checkout.root, tmp_path / "shared", slurm.folder) == []
    assert not [*scratch.iterdir(), *tmp_path.glob("shared/*/runs/*")]
    assert "snapshot slurm/" in checkout.matrixkit("clean", "--all").exits(0).text
    assert not list(tmp_path.glob("shared/**/*.tar"))


def test_the_queue_is_shown_and_counts_toward_no_limit(checkout, slurm, hub, tmp_path):
    others = slurm.occupy("--nodes=2", "--gres=gpu:2")
    wait_for(lambda: slurm.queue("%T") == ["RUNNING"])
    key = secrets.token_hex(8)
    suite = {"accelerator": "gpu", "run": "true", "timeout": "6s", "secrets": "KEY"}
    checkout.configure(suites={"s": {"slurm": True, **suite}})
    with (said := tmp_path / "said").open("w") as file:
        process = checkout.start("matrixkit", "run", env={"KEY": key}, stderr=file)
    wait_for(lambda: "is pending (Resources)" in said.read_text() or process.poll() is not None)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(5)

    assert "running" not in said.read_text()
    assert files_holding(key, checkout.root, slurm.folder / "state") == []
    slurm.run("scancel", others)
    finished(process).exits(0)
    assert checkout.statuses() == {"s": "passed"}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_however_matrixkit_ends_only_its_own_jobs_go(checkout, slurm, hub, ending):
    others = slurm.occupy("--gres=gpu:a100:2")
    daemon = 'setsid sleep 600 & echo "$! $PWD" > "$HF_HUB_CACHE/new"; mv "$HF_HUB_CACHE"/{new,up}'
    suite = {"accelerator": "gpu", "devices": 2, "run": [daemon, "wait"], "matrix": {"n": [1, 2]}}
    process = checkout.configure(suites={"s": {"slurm": True, **suite}}).start("matrixkit", "run")
    wait_for(lambda: (hub / "up").exists() and "PENDING" in slurm.queue("%T"))
    pid, workspace = (hub / "up").read_text().split()
    process.send_signal(ending)

    assert finished(process).status == (130 if ending == signal.SIGINT else -9)
    wait_for(lambda: slurm.queue() == [others], "the queue to empty", 30)
    wait_for(lambda: not list(checkout.root.glob(".matrixkit/slurm/runs/*")), "its files to go", 30)
    assert not Path(f"/proc/{pid}").exists()
    assert not Path(workspace).exists()


def test_a_job_that_slurm_ends_is_never_the_cells_result(checkout, slurm, hub):
    # As a trainer does, it saves a checkpoint on SIGTERM and exits with 0.
    first = f"trap 'exit 0' TERM; {NOTE.format('up', '$MATRIX_FATE')}; sleep 600 & wait"
    fates = {
        "failed": {"accelerator": "gpu:h100"},
        "preempted": {"accelerator": "gpu:a100", "infra_retries": 0},
        "cancelled": {"slurm": {"options": ["--nodelist=one"]}},
    }
    run = f'test "$MATRIXKIT_ATTEMPT" = 2 || {{ {first}; }}'
    checkout.configure(suites={"s": {"slurm": True, "run": run, "matrix": {"fate": fates}}})
    process = checkout.start("matrixkit", "run")
    wait_for(lambda: all((hub / name).exists() for name in fates) or process.poll() is not None)
    slurm.run("scancel", slurm.jobs("s/cancelled")[0]["JobId"])
    slurm.occupy("--partition=urgent", "--nodelist=two", "--cpus-per-task=4")
    slurm.run("scontrol", "update", "nodename=one", "state=down", "reason=test")
    slurm.run("scontrol", "update", "nodename=one", "state=resume")
    finished(process).exits(3)

    cells = checkout.cells()
    assert {
        n: (c["status"], c["cause"], c["reason"].split(" on ")[1]) for n, c in cells.items()
    } == {
        "s/failed": ("flaky", "slurm", "one ended: its node failed"),
        "s/preempted": ("error", "preempted", "two ended: it was pre-empted"),
        "s/cancelled": ("error", "slurm", "one ended: it was cancelled from outside matrixkit"),
    }


def test_what_the_cluster_cannot_do_is_an_error_with_its_reason(checkout, slurm):
    wrong = {
        "partition": ({"partition": "gpus"}, "no partition 'gpus'"),
        "option": ({"options": ["--colour=red"]}, "unrecognized option '--colour=red'"),
        "never": ({"options": ["--cpus-per-task=99"]}, "will never start"),
        "scratch": ({"scratch": "~/no/such"}, f"cannot work in {Path.home().resolve()}/no/such"),
        "dir": ({"dir": "$UNSET/matrixkit"}, "a variable that is not set: $UNSET/matrixkit"),
    }
    suites = {name: {"slurm": setting} for name, (setting, _) in wrong.items()}
    checkout.configure(defaults={"run": "true", "shm_size": "1g"}, suites=suites)

    assert "shm_size has no effect under Slurm" in checkout.run().exits(3).text
    for name, cell in checkout.cells().items():
        assert (cell["status"], cell["cause"]) == ("error", "slurm")
        assert wrong[name][1] in cell["reason"]


def give_jobs_an_ordinary_user(checkout, folder):
    """By a user namespace, since another account could not reach the tests' files."""
    become = f"{needs.program('unshare')} --map-user=65534 --map-group=65534"
    folder.mkdir()
    (folder / "sbatch").write_text(
        f'#!/bin/sh\nsed "s| exec | exec {become} |" | {needs.program("sbatch")} "$@"\n'
    )
    (folder / "sbatch").chmod(0o755)
    checkout.env["PATH"] = f"{folder}:{checkout.env['PATH']}"


def test_an_image_runs_under_apptainer_from_its_pin(checkout, slurm, registry, hub, tmp_path):
    give_jobs_an_ordinary_user(checkout, tmp_path / "bin")
    image = registry.publish("tools:1", {"etc/version": "pinned\n", "opt/old/file": ""})
    ran = NOTE.format("ran", "steps")
    setup = [
        {"run": ["rm -r /opt/old; mkdir /opt/old; echo 1 | tee /opt/{a,b} ~/c"], "inputs": []},
        f"rm /opt/a; echo 2 > /opt/b; cp data built; chmod 0 /opt/b built; {ran}",
    ]
    run = [
        'test "$(id -u) $PPID" = "0 1"',
        "cat /etc/version /opt/b ~/c built /inputs/data; find /opt | sort",
        'echo "$PWD $CUDA_VISIBLE_DEVICES $KEY" | tee "$MATRIXKIT_ARTIFACTS/plot"',
        "echo changed | tee /opt/b built > /dev/null; ! touch /inputs/new 2>/dev/null",
        'test "$MATRIXKIT_ATTEMPT" = 2 || exit 255',
    ]
    suite = {"secrets": "KEY", "mounts": [".:/inputs:ro"], "retries": 1}
    # All of a node's, or the second attempt's would depend on how soon the first job has left.
    suite |= {"accelerator": "gpu", "devices": 2}
    checkout.write({"data": "source\n"}).configure(
        suites={"s": {"slurm": True, "image": image, "setup": setup, "run": run, **suite}}
    )
    checkout.matrixkit("lock").exits(0)
    registry.publish("tools:1", {"etc/version": "moved\n"})
    checkout.run(env={"KEY": (key := secrets.token_hex(8))}).exits(0)

    cell = checkout.cells()["s"]
    assert (cell["status"], (hub / "steps").read_text()) == ("flaky", "ran\n")
    files = "pinned\n2\n1\nsource\nsource\n/opt\n/opt/b\n/opt/old\n"
    assert cell["output"] == f"{files}/workspace 0,1 ***\n"
    assert cell["image"] in (checkout.root / "matrixkit.lock").read_text()
    assert Path(checkout.report()["path"], cell["artifacts"], "plot").exists()
    assert files_holding(key, checkout.root) == []


def test_a_repro_finds_no_difference_in_devices_that_slurm_has_yet_to_pick(checkout, slurm):
    checkout.configure(suites={"s": {"slurm": True, "accelerator": "gpu:a100", "run": "true"}})
    checkout.run().exits(0)

    assert "differs here" not in checkout.matrixkit("repro", "s").exits(0).text


def test_a_repro_gets_the_image_that_a_tag_stood_for(checkout, slurm, registry):
    image = registry.publish("tools:1", {"etc/version": "first\n"})
    checkout.configure(suites={"s": {"slurm": True, "image": image, "run": "cat /etc/version"}})
    assert checkout.run().exits(0).out.count(f"the tag {image} can move") == 1
    registry.publish("tools:1", {"etc/version": "moved\n"})

    done = checkout.matrixkit("repro", "s").exits(0)
    assert done.out.startswith("first\n")
    assert "can move" not in done.text


def test_a_crash_on_the_node_keeps_its_traceback(checkout, slurm):
    check_a_remote_crash_keeps_its_traceback(checkout, {"slurm": True})


def test_much_output_and_a_large_artifact_arrive_whole(checkout, slurm):
    run = 'seq 3000000 | tee "$MATRIXKIT_ARTIFACTS/numbers"'
    checkout.configure(suites={"s": {"slurm": True, "run": run}}).run().exits(0)

    cell = checkout.cells()["s"]
    numbers = "".join(f"{n}\n" for n in range(1, 3000001))
    artifact = Path(checkout.report()["path"], cell["artifacts"], "numbers").read_text()
    assert (cell["output"] == numbers, artifact == numbers) == (True, True)


def test_what_a_cancelled_job_printed_last_is_in_its_log(checkout, slurm, hub):
    # Slurm may end `sleep` first, and the shell must still be there for its own signal.
    idle = "while true; do sleep 600 & wait; done"
    run = f"trap 'seq 50000; exit 0' TERM; {NOTE.format('up', 'up')}; {idle}"
    process = checkout.configure(suites={"s": {"slurm": True, "run": run}}).start(
        "matrixkit", "run"
    )
    wait_for(lambda: (hub / "up").exists() or process.poll() is not None)
    slurm.run("scancel", *slurm.queue())
    finished(process).exits(3)

    cell = checkout.cells()["s"]
    assert cell["status"] == "error"
    assert "\n50000\n" in cell["output"]
