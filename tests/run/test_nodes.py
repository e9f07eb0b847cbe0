"""Cells whose workers are containers of one engine."""

import json
import signal
from contextlib import closing
from pathlib import Path

import pytest
from support import images, places, workers
from support.checkout import finished, wait_for
from support.cloud_tpu import tpu_vm
from support.leftovers import containers_of
from support.own_engine import OwnEngine
from support.planning import planned, refusal
from support.workers import BUG, LOST_PEER, SHOW, log_of, on

from matrixkit.plan.shards import split

POOL = {"rpu": {"ids": [0, 1, 2, 3, 4], "env": "RPUS"}}
# The Hub cache is a folder that every container shares with the test.
UP = 'touch "$HF_HUB_CACHE/$MATRIXKIT_WORKER"'
AWAIT = 'until test -e "$HF_HUB_CACHE/{}"; do sleep 0.1; done'


@pytest.fixture
def hub(checkout):
    return Path(checkout.env["HF_HOME"], "hub")


def await_both(process, hub):
    wait_for(lambda: all((hub / name).exists() for name in "01") or process.poll() is not None)
    assert process.poll() is None, finished(process).text


def networks_of(engine, run_id):
    return engine.api.networks(filters={"label": f"matrixkit={run_id}"})


def test_workers_share_out_the_devices_and_the_one_that_broke_is_named(checkout, engine, image):
    show = 'echo "$MATRIXKIT_DEVICES: $RPUS"'
    leasing = {"accelerator": "rpu", "nodes": 2, "run": show}
    suites = {
        **workers.suites(),
        "one": {"nodes": 1, "run": SHOW},
        "plain": {"run": 'echo "${MASTER_ADDR-unset}"'},
        "all": {**leasing, "devices": "all"},
        "too-big": {**leasing, "devices": 3},
        "raised": {"nodes": 3, "run": on(2, f"{BUG}\nsleep 600", f"{LOST_PEER}\nexit 1")},
        "silent": {"nodes": 2, "run": on(1, "sleep 1.5; exit 7", f"{LOST_PEER}\nexit 1")},
        "gives": {"nodes": 2, "run": 'touch "$MATRIXKIT_OUTPUT/$MATRIXKIT_WORKER"'},
        "takes": {"nodes": 2, "needs": "gives", "run": 'cat "$MATRIXKIT_INPUTS"/gives/{0,1}'},
    }
    checkout.configure(accelerators=POOL, defaults={"image": image}, max_parallel=8, suites=suites)
    cells = workers.check(checkout, checkout.run().exits(1))

    assert cells["one"]["output"] == "0/1 0/1 127.0.0.1:29500 127.0.0.1:29500\n"
    assert cells["plain"]["output"] == "unset\n"
    assert cells["all"]["device_ids"] == ["0", "1", "2", "3"]
    assert "--- worker 1 ---\n2: 2,3\n" in cells["all"]["output"]
    assert cells["too-big"]["status"] == "skipped"
    assert "needs 6 rpu devices for 2 workers, and this machine has 5" in cells["too-big"]["reason"]
    assert cells["raised"]["reason"] == "worker 2: KeyError: 'tail' (train.py:5 in step)"
    assert (cells["silent"]["worker"], cells["silent"]["exit_code"]) == (1, 7)
    assert cells["takes"]["status"] == "passed"
    assert log_of(checkout, "one", "--worker", 0) == cells["one"]["output"]
    refused = checkout.matrixkit("logs", "bug", "--worker", 2).exits(2)
    assert "bug has no worker 2" in refused.err
    run_id = checkout.report()["run"]
    assert containers_of(engine, run_id) == networks_of(engine, run_id) == []


def test_no_script_runs_unless_every_worker_can_start(checkout, image, hub):
    # Worker 0's container starts, and the engine refuses the device of worker 1.
    (checkout.root / "device-0").symlink_to("/dev/null")
    (checkout.root / "device-1").touch()
    pool = {"rpu": {"ids": [0, 1], "files": [f"{checkout.root}/device-{{id}}"]}}
    cell = {"image": image, "accelerator": "rpu", "nodes": 2, "run": UP}
    checkout.write({".gitignore": "device-*"}).configure(accelerators=pool, suites={"x": cell})
    checkout.run().exits(3)

    cell = checkout.cells()["x"]
    assert (cell["status"], cell["worker"]) == ("error", 1)
    assert cell["reason"].startswith("worker 1: the Docker engine could not")
    assert not (hub / "0").exists()


def test_steps_services_and_teardown_run_on_each_worker(checkout, image):
    say = 'echo "{} $MATRIXKIT_WORKER"'.format
    # It outlasts both kinds of grace.
    teardown = [on(1, "sleep 3", "sleep 9"), say("down")]
    suites = {
        "slow": {
            "steps": [
                {"name": "a", "run": [say("a"), on(0, "sleep 600")]},
                {"name": "b", "run": [say("b"), BUG, "exit 3"]},
                {"name": "c", "run": "true"},
            ],
            "teardown": teardown,
        },
        "lasts": {
            # Worker 0 is done at once, and its service is still wanted.
            "services": {"beat": f"while :; do {UP}; sleep 0.1; done"},
            "run": on(1, f'sleep 6; rm "$HF_HUB_CACHE/0"; {AWAIT.format(0)}'),
            "timeout": "1m",
        },
        "service": {
            "services": {"api": on(1, "echo no port; exit 4", "sleep 600")},
            "run": "sleep 600",
        },
        "goes-on": {
            "steps": [
                {
                    "name": "a",
                    "run": on(1, "echo bad sum; exit 3", "sleep 600"),
                    "keep_going": True,
                },
                {"name": "b", "run": say("b")},
            ]
        },
    }
    checkout.configure(defaults={"image": image, "nodes": 2}, max_parallel=4, suites=suites)
    checkout.run().exits(1)

    cells = checkout.cells()
    slow = cells["slow"]
    assert slow["reason"] == "worker 1: step b: KeyError: 'tail' (train.py:5 in step)"
    assert slow["command"]["text"] == "exit 3"
    assert [step["status"] for step in slow["steps"]] == ["failed", "failed", "skipped"]
    assert slow["steps"][0]["reason"] == "stopped, as another worker failed"
    assert slow["teardown"]["status"] == "passed"
    assert log_of(checkout, "slow", "--step", "teardown", "--worker", 0) == "down 0\n"
    # A record that was copied from CI may lack this file.
    next(Path(checkout.report()["path"]).rglob("progress.log")).unlink()
    assert log_of(checkout, "slow", "--step", "a", "--worker", 1) == "a 1\n"
    checkout.matrixkit("logs", "slow", "--step", "b", "--worker", 0).exits(3)
    assert cells["lasts"]["status"] == "passed"
    assert cells["service"]["reason"].startswith("worker 1: service api: no port")
    assert cells["goes-on"]["reason"].startswith("worker 1: step a: bad sum")
    assert [step["status"] for step in cells["goes-on"]["steps"]] == ["failed", "passed"]


def test_each_workers_curve_is_checked_by_itself(checkout, image):
    curve = "printf 'loss %s\\n' 3 2 {}".format
    loss = {"pattern": r"loss (\S+)", "tolerance": "0", "max": 5, "every": True}
    runs = {
        "every": curve(1),
        "last": on(1, f"{curve(1)}; echo done"),
        "off": on(1, curve(1.5), curve(1)),
        "nan": on(1, curve("nan"), curve(1)),
        "none": "true",
    }
    suites = {name: {"run": run} for name, run in runs.items()}
    suites["last"]["expect"] = "^done$"
    defaults = {"image": image, "nodes": 2, "metrics": {"loss": loss}, "golden": "golden.json"}
    checkout.write({"golden.json": json.dumps({"loss": [3, 2, 1]})})
    checkout.configure(defaults=defaults, suites=suites).run().exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["worker"]) for name, cell in cells.items()} == {
        "every": ("passed", None),
        "last": ("passed", None),
        "off": ("failed", 1),
        "nan": ("failed", 1),
        "none": ("failed", None),
    }
    assert cells["every"]["metrics"] == cells["last"]["metrics"] == {"loss": 1}
    assert "point 3 of 3 is 1.5" in cells["off"]["reason"]
    assert "print it on one worker only" in cells["off"]["fix"]
    assert "never printed" in cells["none"]["reason"]


def test_workers_reach_each_other_by_host_name_and_a_hang_shows_all(checkout, python_image):
    images.only_on_docker("this Podman has no aardvark-dns")
    meet = """
        import os, socket, time

        def wait():
            time.sleep(600)

        address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        if os.environ["MATRIXKIT_WORKER"] == "0":
            peer, (host, _) = socket.create_server(("", address[1])).accept()
            assert socket.gethostbyname(peer.makefile().readline().strip()) == host
            peer.sendall(b"!")
        else:
            while (peer := socket.socket()).connect_ex(address):
                time.sleep(0.05)
            peer.sendall(f"{socket.gethostname()}\\n".encode())
            assert peer.recv(1)
        print("met")
        wait()
    """
    cell = {"image": python_image, "nodes": 2, "network": "none", "silence_timeout": "8s"}
    checkout.write({"meet.py": meet}).configure(suites={"x": {**cell, "run": "python meet.py"}})
    checkout.run().exits(1)

    cell = checkout.cells()["x"]
    assert (cell["status"], cell["worker"]) == ("timeout", None)
    assert cell["output"].count("\nmet\n") == 2
    stacks = {(stack["process"][-8:], stack["frame"]) for stack in cell["stacks"]}
    assert stacks == {(f"worker {worker}", "meet.py:4 in wait") for worker in (0, 1)}


def test_a_lost_worker_is_retried_and_one_can_be_followed(checkout, engine, image, hub):
    first = f"{UP}; sleep 600"
    run = [
        'echo "$MATRIXKIT_WORKER in $MATRIXKIT_ATTEMPT"',
        f"[ $MATRIXKIT_ATTEMPT = 2 ] || {{ {first}; }}",
    ]
    checkout.configure(suites={"x": {"image": image, "nodes": 2, "run": run}})
    process = checkout.start("matrixkit", "run")
    await_both(process, hub)
    follower = checkout.start("matrixkit", "logs", "x", "-f", "--worker", 1)
    assert follower.stdout.readline() == b"1 in 1\n"
    ours = containers_of(engine, checkout.report()["run"])
    engine.api.kill(next(each for each in ours if each["Names"][0].endswith("-w1")))
    finished(process).exits(0)

    assert finished(follower).out == "1 in 2\n"
    lost = checkout.cells()["x"]["each_attempt"][0]
    assert (lost["status"], lost["worker"]) == ("error", 1)
    assert log_of(checkout, "x", "--attempt", 1, "--worker", 0).startswith("0 in 1\n")


@pytest.mark.parametrize("place", ["container", places.OVER_SSH[1]], indirect=True)
def test_a_killed_runs_network_goes(checkout, engine, place, hub):
    run = f"{UP}; sleep 600"
    process = checkout.configure(suites={"x": {**place, "nodes": 2, "run": run}}).start(
        "matrixkit", "run"
    )
    await_both(process, hub)
    run_id = checkout.report()["run"]
    assert len(networks_of(engine, run_id)) == 1
    process.send_signal(signal.SIGKILL)
    finished(process)

    # An SSH host cleans up by itself.
    if "ssh" not in place:
        checkout.matrixkit("clean").exits(0)
    wait_for(lambda: not networks_of(engine, run_id), "the network to go", 60)
    assert containers_of(engine, run_id) == []


def test_a_failed_test_is_that_of_the_worker_that_broke(checkout, image):
    def failing(error):
        case = f'<testcase name="sum"><failure message="{error}"/></testcase>'
        return f"echo '<testsuite>{case}</testsuite>' > results.xml"

    run = on(1, failing("assert 2 == 3"), failing("Connection reset by peer"))
    cell = {"image": image, "nodes": 2, "junit": "results.xml", "run": run}
    checkout.configure(suites={"x": cell}).run().exits(1)

    assert checkout.cells()["x"]["reason"] == "worker 1: sum failed: assert 2 == 3"


def test_a_cell_waits_for_a_subnet_that_another_will_give_back(checkout):
    with closing(OwnEngine()) as own:
        own.stop("TERM")
        own.start("--default-address-pool base=10.9.0.0/24,size=24")
        checkout.env["DOCKER_HOST"] = own.address
        cell = {"image": own.image, "nodes": 2, "run": "sleep 2", "matrix": {"n": [1, 2]}}
        done = checkout.configure(max_parallel=2, suites={"x": cell}).run().exits(0)

        assert "waiting, because the Docker engine has no free subnet" in done.text
        assert own.client.api.networks(filters={"label": "matrixkit"}) == []


def test_the_shell_is_on_the_worker_that_is_blamed(checkout, image):
    checkout.configure(suites={"x": workers.suites(image=image)["peer"]})
    look = 'echo "on $MATRIXKIT_WORKER"'
    done = checkout.piped(look, "matrixkit", "run", "--shell-on-failure").exits(1)
    assert "on 1\n" in done.out


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ({}, "has nodes: 2, but workers on one machine must be containers"),
        ({"ssh": "board"}, "must be containers"),
        ({"image": "a", "nodes": 65}, "at most 64 workers"),
        ({"image": "a", "docker": {"hostname": "h"}}, "cannot share docker.hostname"),
        ({"image": "a", "slurm": True, "network": "none"}, "could not reach each other"),
        ({"tpu_vm": tpu_vm("v6e-16")}, "has nodes: 2, but a v6e-16 has 4 workers"),
        ({"tpu_vm": tpu_vm("v6e-16"), "nodes": 1}, "has nodes: 1, but"),
    ],
)
def test_nodes_that_cannot_work_are_refused(checkout, cell, said):
    assert said in refusal(checkout, suites={"x": {"run": "true", "nodes": 2, **cell}})


def test_a_shard_counts_the_devices_of_every_worker(checkout):
    defaults = {"image": "a", "accelerator": "gpu", "devices": 2, "run": "true"}
    suites = {"a": {"nodes": 1}, "b": {"nodes": 1}, "c": {"nodes": 1}, "wide": {"nodes": 4}}
    cells = planned(checkout, defaults=defaults, suites=suites).cells
    shards = split(list(cells.values()), 2, dict.fromkeys(cells, 10.0))
    assert shards == {"wide": 1, "a": 2, "b": 2, "c": 2}
