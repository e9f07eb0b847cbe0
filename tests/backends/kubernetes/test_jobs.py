"""What is asked of the cluster, and what is said when it cannot be had."""

import json
import re
from contextlib import suppress

import pytest
from support.checkout import finished, wait_for
from support.hub import running_hub
from support.planning import planned, refusal

from matrixkit.backends.kubernetes import manifest

SECRET = "a-secret-for-one-pod"


@pytest.mark.usefixtures("all_gpus")
def test_a_queued_job_with_devices_and_a_secret(configure, namespace):
    pod = {"containers": [{"env": [{"name": "PATCHED", "value": "yes"}]}]}
    options = {"queue": "nightly", "node_selector": {"kubernetes.io/hostname": "node2"}, "pod": pod}
    script = 'echo "$PATCHED $KEY $MATRIXKIT_DEVICES"; touch "$MATRIXKIT_CACHE_OUT/x"; ls out'
    suite = {"run": script, "accelerator": "gpu", "devices": 2, "secrets": "KEY"}
    suite |= {"kubernetes": options, "caches": {"out": "out"}, "setup": "touch out/built"}
    suite["teardown"] = "until [ -e /tmp/go ]; do sleep 0.1; done"
    checkout = configure({"s": suite}, busy_timeout="1s")
    checkout.env |= {"KEY": SECRET, "KUBECONFIG": "/absent"}
    # As on a CPU runner that has no way to the cluster.
    checkout.matrixkit("prepare").exits(0)
    checkout.env |= namespace.env

    run = checkout.start("matrixkit", "run")
    (job,) = wait_for(lambda: namespace.objects("jobs"))
    wait_for(lambda: "for the queue nightly" in checkout.cells()["s"]["reason"])
    # As Kueue does when it admits a Job.
    namespace.kubectl("patch", "job", job["metadata"]["name"], "-p", '{"spec": {"suspend": false}}')
    wait_for(lambda: "built" in checkout.matrixkit("logs", "s").out)
    (placed,) = namespace.objects("pods")
    logs = namespace.kubectl("logs", placed["metadata"]["name"], "--all-containers")
    # The job may end before kubectl has its answer.
    with suppress(AssertionError):
        namespace.kubectl(
            "exec", placed["metadata"]["name"], "-c", "cell", "--", "touch", "/tmp/go"
        )
    assert "set-up:" not in finished(run).exits(0).text

    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "nightly"
    assert placed["metadata"]["labels"]["matrixkit"] == checkout.report()["run"]
    assert placed["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert placed["spec"]["nodeName"] == "node2"
    assert SECRET not in json.dumps([job, placed, logs])
    assert "yes *** 2\nbuilt\nx\n" in checkout.cells()["s"]["output"]


def test_a_pod_that_cannot_start_says_why(configure, namespace, cluster):
    absent = {"containers": [{"image": f"{cluster.registry}:absent"}]}
    suites = {
        "too-big": {"accelerator": "gpu", "devices": 5},
        "no-image": {"kubernetes": {"pod": absent}},
        "no-account": {"kubernetes": {"service_account": "nobody"}},
        "no-claim": {"kubernetes": {"hub_cache": "absent"}},
        "misspelt": {"kubernetes": {"pod": {"hostNetwrok": True}}},
        "elsewhere": {"kubernetes": {"namespace": "kube-system"}},
    }
    checkout = configure(suites, run="true", busy_timeout="2s", infra_retries=0)

    checkout.run().exits(3)

    reasons = {name: cell["reason"] for name, cell in checkout.cells().items()}
    assert "2 Insufficient nvidia.com/gpu" in reasons["too-big"]
    assert "cannot pull its image" in reasons["no-image"]
    assert 'serviceaccount "nobody" not found' in reasons["no-account"]
    assert 'persistentvolumeclaim "absent" not found' in reasons["no-claim"]
    assert 'unknown field "spec.template.spec.hostNetwrok"' in reasons["misspelt"]
    assert "forbidden" in reasons["elsewhere"]
    assert "may not create jobs" in checkout.matrixkit("doctor", "elsewhere").exits(3).out
    assert "Jobs may run in" in checkout.matrixkit("doctor", "too-big").exits(0).out
    assert namespace.objects() == []


def test_preflight_needs_and_repro_as_another_user(configure, namespace):
    read = 'cat "$MATRIXKIT_INPUTS/make/file"; ! touch "$MATRIXKIT_INPUTS/new" 2>/dev/null; exit 4'
    suites = {
        "make": {"preflight": "export LEAK=1", "run": 'id -u > "$MATRIXKIT_OUTPUT/file"'},
        "use": {"needs": "make", "run": read},
    }
    checkout = configure(suites, docker={"user": "1234"})
    checkout.run().exits(1)
    checkout.write({"matrixkit.yaml": "{broken"})

    again = checkout.matrixkit("repro", "use").exits(1)

    assert "it ended as recorded" in again.text
    assert checkout.cells()["use"]["output"] == "1234\n"
    assert namespace.objects() == []


def test_models_reach_a_volume_claim_and_an_offline_cell(configure, namespace, checkout, tmp_path):
    (tmp_path / "claim").mkdir()
    storage = {"accessModes": ["ReadWriteMany"], "storageClassName": namespace.name}
    volume = {**storage, "capacity": {"storage": "1Gi"}, "hostPath": {"path": f"{tmp_path}/claim"}}
    claim = {**storage, "resources": {"requests": {"storage": "1Gi"}}, "volumeName": namespace.name}
    namespace.create(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": namespace.name},
            "spec": volume,
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": "hub"},
            "spec": claim,
        },
    )
    read = 'cd "$HF_HUB_CACHE/models--org--m"; cat "snapshots/$(cat refs/main)/sub/weights"'
    suites = {"claimed": {"kubernetes": {"hub_cache": "hub"}}, "alone": {}}
    with running_hub() as hub:
        hub.publish("org/m", {"sub/weights": "heavy"})
        checkout.env |= hub.env
        configure(suites, run=read, models="org/m", offline=True).run().exits(0)

    assert [cell["output"] for cell in checkout.cells().values()] == ["heavy", "heavy"]
    assert [path.read_text() for path in (tmp_path / "claim").rglob("weights")] == ["heavy"]


@pytest.mark.usefixtures("all_gpus")
def test_two_workers_meet_and_one_brings_the_other_down(configure, namespace):
    meet = 'echo "$MATRIXKIT_WORKER of $PET_NNODES" > "$MATRIXKIT_OUTPUT/$MATRIXKIT_WORKER"'
    # Nothing listens, so a refusal shows that the address is that of a live pod.
    meet += '; { : < "/dev/tcp/$MASTER_ADDR/$MASTER_PORT" || true; } 2>&1 | grep refused'
    bug = '[ "$MATRIXKIT_WORKER" = 1 ] || sleep 600; echo "ValueError: bad shard"; exit 9'
    bug = f'echo "port $MASTER_PORT"; {bug}'
    suites = {
        "meet": {"run": meet, "nodes": 2, "accelerator": "gpu", "devices": 3},
        "joined": {"needs": "meet", "run": 'cat "$MATRIXKIT_INPUTS"/meet/*'},
        "bug": {"run": bug, "nodes": 2, "kubernetes": {"pod": {"hostNetwork": True}}},
    }
    checkout = configure(suites)

    checkout.run().exits(1)

    cells = checkout.cells()
    assert cells["joined"]["output"] == "0 of 2\n1 of 2\n"
    assert cells["bug"]["exit_code"] == 9
    assert "worker 1" in cells["bug"]["reason"]
    assert "bad shard" in cells["bug"]["reason"]
    (port,) = set(re.findall(r"port (\d+)", cells["bug"]["output"]))
    assert port != "29500"
    assert namespace.objects() == []


def test_without_a_registry_a_list_of_runtimes_moves_on(checkout, namespace):
    runtimes = {"cluster": {"image": "a", "kubernetes": True}, "host": {"host": True}}
    suites = {"either": {"runtime": ["cluster", "host"]}, "only": {"runtime": "cluster"}}
    checkout.configure(runtimes=runtimes, defaults={"run": "true"}, suites=suites)

    checkout.run().exits(3)

    assert checkout.statuses() == {"either": "passed", "only": "error"}
    assert "names none" in checkout.cells()["only"]["reason"]


def test_clean_asks_each_namespace_once_and_needs_no_registry(checkout):
    checkout.env["KUBECONFIG"] = "/absent"
    cluster = {"image": "a", "kubernetes": {"namespace": "one"}}
    suites = {"a": {"runtime": "cluster"}, "b": {"image": "a", "kubernetes": {"namespace": "two"}}}
    checkout.configure(runtimes={"cluster": cluster}, defaults={"run": "x"}, suites=suites)

    said = checkout.matrixkit("clean", "--dry-run").exits(0).text

    assert [line.partition(": ")[0] for line in said.splitlines() if "Kubernetes" in line] == [
        "kubernetes:one was not cleaned",
        "kubernetes:two was not cleaned",
    ]


def test_a_list_in_a_patch_may_mix_names_and_words():
    assert manifest.patched([], ["data", {"name": "b"}]) == ["data", {"name": "b"}]


def test_clean_passes_over_a_runtime_whose_variable_is_absent(checkout):
    cluster = {"image": "a", "kubernetes": {"namespace": "${{ env.ABSENT_NAMESPACE }}"}}
    checkout.configure(runtimes={"cluster": cluster}, suites={"s": {"run": "true"}})
    checkout.matrixkit("clean", "--dry-run").exits(0)


def test_a_tpu_is_an_extended_resource_and_a_patch_merges_by_name(checkout):
    pod = {"metadata": {"labels": {"matrixkit": "mine", "team": "a"}}}
    pod["spec"] = {"containers": [{"resources": {"limits": {"cpu": 2}}}, {"name": "proxy"}]}
    suite = {
        "run": "x",
        "image": "a",
        "accelerator": "tpu",
        "devices": 4,
        "kubernetes": {"pod": pod},
    }
    settings = planned(checkout, suites={"s": suite}).cells["s"].settings

    template = manifest.job("j", {"matrixkit": "run"}, "s", settings, "a", 4)["spec"]["template"]

    cell, *others = template["spec"]["containers"]
    assert cell["resources"]["limits"] == {"google.com/tpu": "4", "cpu": 2}
    assert [each["name"] for each in others] == ["relay", "proxy"]
    assert template["metadata"]["labels"] == {"matrixkit": "run", "team": "a"}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"image": ""}, "has no image"),
        ({"accelerator": "gpu", "devices": "all"}, "must ask for a number"),
        ({"accelerator": "gpu:H100"}, "node_selector"),
        ({"accelerator": "gpu", "setup": {"run": "x", "devices": 1}}, "outside the cluster"),
        ({"mounts": "data:/data"}, "its pod cannot see"),
        ({"kubernetes": {"pod": {"containers": [{"command": ["x"]}]}}}, "put it under run"),
    ],
)
def test_what_a_pod_cannot_have_is_a_config_error(checkout, settings, said):
    suite = {"run": "x", "image": "a", "kubernetes": True, **settings}

    assert said in refusal(checkout, suites={"s": suite})
