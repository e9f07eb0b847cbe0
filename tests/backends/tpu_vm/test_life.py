"""Whatever ends a run, its VMs go."""

import re
import signal
import time
from pathlib import Path

from support.checkout import finished, wait_for
from support.cloud_tpu import tpu_vm
from support.hub import running_hub

# No worker has chips, so a declared pool stands in for them.
CHIPS = {"tpu": {"ids": [0, 1, 2, 3], "env": "CHIPS"}}


def of_type(cloud, tpu_type):
    return [each for each in cloud.requested if each.node["acceleratorType"] == tpu_type]


def test_cells_share_a_vm_that_goes_with_the_last_of_them(checkout, cloud, tmp_path):
    cloud.stuck = {"v6e-8": "WAITING_FOR_RESOURCES", "v5p-8": "FAILED", "v4-8": "SUSPENDED"}
    mine = tpu_vm(reserved=True, network="net", subnetwork="sub", wait="10m")
    checkout.configure(
        accelerators=CHIPS,
        max_parallel=4,
        runtimes={"vm": {"tpu_vm": mine, "setup": f"echo once >> {tmp_path}/set-up"}},
        suites={
            "passes": {"runtime": "vm", "run": 'echo "$CHIPS" > "$MATRIXKIT_ARTIFACTS/chips"'},
            "fails": {"runtime": "vm", "tpu_vm": {**mine, "wait": "1h"}, "run": "exit 255"},
            "waits": {"tpu_vm": tpu_vm("v6e-8", wait="1s", spot=True), "run": "true"},
            "refused": {"tpu_vm": tpu_vm("v5p-8"), "run": "true"},
            "snatched": {"tpu_vm": tpu_vm("v4-8"), "run": "true", "infra_retries": 1},
            "too-big": {"tpu_vm": tpu_vm("v3-8"), "devices": 8, "run": "true"},
            "local": {"run": f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"},
        },
    )
    run = checkout.start("matrixkit", "run")
    wait_for(lambda: run.poll() or (len(cloud.requested) == 5 and not cloud.resources))
    assert run.poll() is None, finished(run).text
    (tmp_path / "go").touch()
    done = finished(run).exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        "passes": ("passed", None),
        "fails": ("failed", "test"),
        "waits": ("error", "capacity"),
        "refused": ("error", "capacity"),
        "snatched": ("error", "preempted"),
        "too-big": ("skipped", "device"),
        "local": ("passed", None),
    }
    assert "waiting up to 1s for a v6e-8 in us-east5-b" in done.text
    assert "no more capacity" in cells["refused"]["reason"]
    assert "warning" not in done.text
    assert (tmp_path / "set-up").read_text() == "once\n"
    (chips,) = Path(checkout.report()["path"]).rglob("chips")
    assert chips.read_text() == "0,1,2,3\n"
    assert (cloud.resources, cloud.keys, len(of_type(cloud, "v4-8"))) == ({}, [], 2)

    (shared,), (spot,) = of_type(cloud, "v6e-4"), of_type(cloud, "v6e-8")
    assert shared.name.startswith("projects/my-project/locations/us-east5-b/")
    assert shared.request["queueingPolicy"] == {"validUntilDuration": "3600s"}
    assert (shared.node["runtimeVersion"], shared.node["labels"]["ttl"]) == ("v2-alpha", "10800")
    assert shared.node["schedulingConfig"] == {"reserved": True}
    network = {"network": "net", "subnetwork": "sub", "enableExternalIps": True}
    assert shared.node["networkConfig"] == network
    assert ("spot" in spot.request, "spot" in shared.request) == (True, False)
    assert spot.node["metadata"]["ssh-keys"] != shared.node["metadata"]["ssh-keys"]


def test_a_slice_passes_only_if_every_worker_does(checkout, cloud):
    meet = f"touch {checkout.root}/../here-$MATRIXKIT_WORKER"
    meet += f"; until [ -e {checkout.root}/../here-$((1 - MATRIXKIT_WORKER)) ]; do sleep 0.1; done"
    say = (
        'echo "of $MATRIXKIT_WORKERS at $MASTER_ADDR"; test "$PET_MASTER_PORT" = "${MASTER_PORT:?}"'
    )
    checkout.configure(
        accelerators=CHIPS,
        runtimes={"pod": {"tpu_vm": tpu_vm("v5p-16"), "setup": "echo $HOME > made"}, "here": {}},
        suites={
            "all": {
                "runtime": ["pod", "here"],
                "run": [meet, say, 'cp made "$MATRIXKIT_ARTIFACTS"'],
            },
            "one": {
                "runtime": "pod",
                "run": 'if [ $MATRIXKIT_WORKER = 1 ]; then echo "bad sum"\nexit 3; fi; sleep 600',
            },
            "forbidden": {"runtime": "pod", "run": "echo nan$MATRIXKIT_WORKER", "forbid": "^nan1$"},
        },
    )
    checkout.run().exits(1)

    cells = checkout.cells()
    assert cells["all"]["status"] == "passed"
    assert cells["all"]["output"].count("---\nof 2 at 127.0.0.1\n") == 2
    assert cells["one"]["reason"] == "worker 1: bad sum"
    assert cells["one"]["command"]["text"] == "exit 3"
    assert (cells["one"]["status"], cells["forbidden"]["cause"]) == ("failed", "forbid")
    made = {each.parent.name: each for each in Path(checkout.report()["path"]).rglob("made")}
    assert made["worker-0"].read_text() != made["worker-1"].read_text()
    assert (len(cloud.requested), cloud.resources) == (1, {})


def test_a_step_passes_only_if_it_does_on_every_worker(checkout, cloud):
    one_fails = 'if [ $MATRIXKIT_WORKER = 1 ]; then echo "bad sum"\nexit 3; fi; sleep 600'
    pod = {
        "tpu_vm": tpu_vm("v5p-16"),
        "services": {"api": {"run": "echo on $MATRIXKIT_WORKER; touch up; sleep 600"}},
        "steps": [{"name": "a", "run": "true"}, {"name": "b", "run": one_fails}, "echo never"],
        "teardown": 'touch "$MATRIXKIT_ARTIFACTS/down"',
    }
    checkout.configure(accelerators=CHIPS, suites={"x": pod})
    checkout.run().exits(1)

    cell = checkout.cells()["x"]
    record = Path(checkout.report()["path"])
    assert [(step["status"], step["exit_code"]) for step in cell["steps"]] == [
        ("passed", 0),
        ("failed", 3),
        ("skipped", None),
    ]
    assert cell["reason"].startswith("worker 1: step b: bad sum")
    assert cell["command"]["text"] == "exit 3"
    assert {"on 0", "on 1"} < set((record / cell["services"][0]["log"]).read_text().splitlines())
    assert sorted(each.parent.name for each in record.rglob("down")) == ["worker-0", "worker-1"]


def test_each_worker_gets_the_models_and_the_shell_is_on_the_one_that_failed(checkout, cloud):
    read = 'cd "$HF_HUB_CACHE/models--org--m"; cat "snapshots/$(cat refs/main)/w" > ~/read'
    run = [read, "[ $MATRIXKIT_WORKER = 1 ] || exit 0", "exit 3"]
    pod = {"tpu_vm": tpu_vm("v5p-16"), "models": "org/m", "offline": True, "run": run}
    checkout.configure(accelerators=CHIPS, suites={"x": pod})
    look = 'echo "on $MATRIXKIT_WORKER with $CHIPS: $(cat ~/read)"'
    with running_hub() as hub:
        hub.publish("org/m", {"w": "weights"})
        checkout.env |= hub.env
        done = checkout.piped(look, "matrixkit", "run", "--shell-on-failure").exits(1)

    assert "of 2 workers, this is worker 1, which failed first" in done.err
    assert "on 1 with 0,1,2,3: weights\n" in done.out
    assert done.err.count("preparing copy org/m to ") == 2
    assert (len(hub.downloads), cloud.resources) == (1, {})


def test_with_an_image_each_worker_runs_a_container(checkout, cloud, image):
    script = ["cat made", 'test -e /.dockerenv && echo "in $MATRIXKIT_WORKER"']
    pod = {"tpu_vm": tpu_vm("v5p-16"), "image": image, "setup": "echo built > made"}
    checkout.configure(accelerators=CHIPS, suites={"x": {**pod, "run": script}})
    checkout.run().exits(0)

    lines = checkout.cells()["x"]["output"].splitlines()
    assert sorted(line for line in lines if "---" not in line) == ["built", "built", "in 0", "in 1"]
    assert cloud.resources == {}


def test_a_preempted_vm_is_replaced_and_set_up_again(checkout, cloud, tmp_path):
    def once(mark, script):
        return f"[ -e {tmp_path}/{mark} ] || {{ touch {tmp_path}/{mark}; {script}; }}"

    saves = once("b", f"until [ -e {tmp_path}/notice ]; do sleep 0.05; done; exit 0")
    checkout.configure(
        accelerators=CHIPS,
        runtimes={
            "vm": {"tpu_vm": tpu_vm(spot=True), "setup": [once("a", "sleep 600"), "touch z"]}
        },
        suites={"x": {"runtime": "vm", "matrix": {"n": [1, 2]}, "run": [saves, "ls z"]}},
    )
    run = checkout.start("matrixkit", "run")
    wait_for(lambda: run.poll() or (tmp_path / "a").exists())
    cloud.preempt(cloud.requested[0])
    # The second one is given notice, on which its script ends as if it were done.
    wait_for(lambda: run.poll() or (tmp_path / "b").exists())
    cloud.requested[1].state = "SUSPENDING"
    (tmp_path / "notice").touch()
    finished(run).exits(0)

    ends = sorted((cell["status"], cell["cause"]) for cell in checkout.cells().values())
    assert ends == [("flaky", "preempted"), ("passed", None)]
    assert (len(cloud.requested), cloud.resources, cloud.keys) == (3, {}, [])


def test_ctrl_c_deletes_what_runs_and_what_waits(checkout, cloud, tmp_path):
    cloud.stuck = {"v6e-8": "WAITING_FOR_RESOURCES", "v5p-8": "PROVISIONING"}
    cloud.seconds_to_answer_a_delete = 0.8
    checkout.configure(
        accelerators=CHIPS,
        suites={
            "runs": {"tpu_vm": tpu_vm(), "run": f"touch {tmp_path}/up; sleep 600"},
            "waits": {"tpu_vm": tpu_vm("v6e-8"), "run": "true"},
            "boots": {"tpu_vm": tpu_vm("v5p-8"), "run": "true"},
        },
    )
    run = checkout.start("matrixkit", "run")
    wait_for(lambda: run.poll() or (tmp_path / "up").exists())
    (booting,) = wait_for(lambda: [r for r in cloud.requested if r.state == "PROVISIONING"])
    began = time.monotonic()
    run.send_signal(signal.SIGINT)
    done = finished(run).exits(130)

    assert time.monotonic() - began < 7
    assert set(checkout.statuses().values()) == {"cancelled"}
    # The API refuses this one for now, so it is named, and deleted after the run has ended.
    assert list(cloud.resources) == [booting.name]
    assert set(re.findall(r"(\S+) is NOT DELETED", done.text)) == {booting.id}
    booting.state = "ACTIVE"
    wait_for(lambda: not cloud.resources and not cloud.keys)


def test_a_failed_deletion_is_loud_but_decides_nothing(checkout, cloud):
    cloud.errors = {
        ("POST", "queuedResources"): [(503, "try later")],
        ("GET", "nodes"): [(500, "oops")],
        ("DELETE", "queuedResources"): [(403, "Permission 'tpu.nodes.delete' denied")],
    }
    checkout.configure(suites={"x": {"tpu_vm": tpu_vm(), "accelerator": "none", "run": "true"}})
    done = checkout.run().exits(0)

    (left,) = cloud.resources.values()
    assert "NOT DELETED yet, and may be costing money" in done.text
    assert f"queued-resources delete {left.id} --project my-project" in done.text
    assert "tpu.nodes.delete" in " ".join(checkout.report()["notes"])
    assert "tpu.nodes.delete" in checkout.matrixkit("clean").exits(3).err


def test_clean_removes_the_vm_of_a_killed_run_and_of_no_live_one(checkout, cloud, tmp_path):
    script = f"touch {tmp_path}/up; sleep 600"
    checkout.configure(suites={"x": {"tpu_vm": tpu_vm(), "accelerator": "none", "run": script}})
    run = checkout.start("matrixkit", "run")
    wait_for(lambda: run.poll() or (tmp_path / "up").exists())
    assert "TPU VM" not in checkout.matrixkit("clean").exits(0).out

    # So that the process which outlives the run gives up, as if it had been killed too.
    cloud.errors = {("DELETE", "queuedResources"): [(403, "denied")]}
    run.kill()
    finished(run)
    wait_for(lambda: not cloud.keys)
    cloud.errors = {}
    (left,) = cloud.resources.values()
    said = checkout.matrixkit("clean").exits(0).out
    assert f"removed TPU VM {left.id} in us-east5-b (its run is dead)" in said
    assert cloud.resources == {}


def test_a_vm_that_cannot_be_had_or_lacks_its_chips_is_an_error(checkout, cloud):
    checkout.configure(suites={"x": {"tpu_vm": tpu_vm(), "run": "true", "infra_retries": 0}})
    assert "has no device, not 4 × v6e" in checkout.run().exits(3).text

    cloud.errors = {("POST", "queuedResources"): [(429, "Quota limit 'TPUV6E' exceeded")]}
    assert "TPUV6E' exceeded" in checkout.run().exits(3).text
    assert (len(cloud.requested), cloud.resources, cloud.keys) == (1, {}, [])

    checkout.write({"google/__init__.py": ""})
    checkout.configure(
        runtimes={"vm": {"tpu_vm": tpu_vm()}, "here": {"host": True}},
        defaults={"run": "true"},
        suites={"x": {"runtime": "vm"}, "either": {"runtime": ["vm", "here"]}},
    )
    assert "pip install 'google-cloud-tpu>=" in checkout.run().exits(3).text
    assert checkout.statuses() == {"x": "error", "either": "passed"}
