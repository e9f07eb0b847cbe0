import threading

import pytest
from support.checkout import wait_for
from support.cloud_tpu import PROJECT, ZONE, tpu_vm

from matrixkit.agent.identity import own_identity
from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.backends.protocol import BackendContext
from matrixkit.backends.tpu_vm import vm as vm_module
from matrixkit.executors.protocol import Task
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.settings import TpuVm
from matrixkit.model.tpu_vm import shape_of
from matrixkit.plan.project import load_project

OURS = {"made-by": "matrixkit", "ttl": "100"}


def test_clean_deletes_only_our_expired_vms_in_every_zone_of_the_config(checkout, cloud):
    checkout.configure(
        runtimes={"unused": {"tpu_vm": tpu_vm(zone="us-unused1-a")}},
        suites={
            "x": {
                "matrix": {"zone": [ZONE, "us-other1-a"]},
                "tpu_vm": tpu_vm(zone="${{ matrix.zone }}"),
                "run": "true",
            }
        },
    )
    machine, _, namespace, *_ = own_identity().split()
    clone = {"matrixkit-owner": f"{machine} another-boot {namespace} 1 1"}
    cloud.add("matrixkit-young", age=10, labels=OURS)
    cloud.add("matrixkit-renewed", age=200, labels=OURS, renewed={"ttl": "9000"})
    cloud.add("matrixkit-kept", age=200, labels=OURS, renewed={"ttl": "never"})
    cloud.add("matrixkit-on-a-cloned-runner", labels=OURS, metadata=clone)
    cloud.add("matrixkit-by-name-only", age=200, labels={"ttl": "100"})
    cloud.add("copied-labels", age=200, labels=OURS)
    cloud.add("matrixkit-elsewhere", "us-unnamed1-a", age=200, labels=OURS)
    spared = set(cloud.resources)
    cloud.add("matrixkit-a", age=200, labels=OURS)
    cloud.add("matrixkit-b", "us-other1-a", age=200, state="FAILED", labels=OURS)
    cloud.add("matrixkit-c", "us-unused1-a", age=200, labels=OURS)

    assert checkout.matrixkit("clean", "--dry-run").exits(0).out.count("would remove TPU") == 3
    assert len(cloud.resources) == len(spared) + 3
    assert checkout.matrixkit("clean", "--all").exits(0).out.count("its ttl is over") == 3
    assert set(cloud.resources) == spared


@pytest.fixture
def started_vm(cloud, tmp_path, monkeypatch):
    for name, value in cloud.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("tempfile.tempdir", cloud.env["TMPDIR"])
    cancel = threading.Event()
    context = BackendContext(
        tmp_path, tmp_path, "run", {}, cancel, print, lambda work, _: work(), lambda: None
    )
    wanted = TpuVm(type="v6e-4", zone=ZONE, version="v", project=PROJECT, wait=60)
    vm = vm_module.Vm(wanted, 1, context, lambda: None)

    def start():
        with Log(tmp_path / "log", Secrets()) as log:
            vm.start(Task(log, print, cancel), 0)

    yield start
    vm.release()
    wait_for(lambda: not cloud.resources and not cloud.keys)


def test_the_ttl_of_a_vm_in_use_moves_ahead(cloud, started_vm):
    started_vm()
    (resource,) = cloud.requested
    resource.labels = {**resource.labels, "ttl": "30", "team": "x"}
    wait_for(lambda: int(resource.labels["ttl"]) > 7200)
    assert resource.labels["team"] == "x"


def test_a_worker_with_another_host_key_is_not_used(cloud, started_vm, monkeypatch):
    cloud.has_wrong_host_keys = True
    monkeypatch.setattr(vm_module, "_BOOT_SECONDS", 0)
    with pytest.raises(MachineError, match="Host key verification failed"):
        started_vm()


@pytest.mark.parametrize(
    ("tpu_type", "shape"),
    [
        ("v6e-1", ("v6e", 1, 1)),
        ("v6e-8", ("v6e", 1, 8)),
        ("v5litepod-16", ("v5e", 4, 4)),
        ("v5p-8", ("v5p", 1, 4)),
        ("v4-32", ("v4", 4, 4)),
    ],
)
def test_a_type_gives_workers_and_chips(tpu_type, shape):
    assert shape_of(tpu_type) == shape


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"tpu_vm": tpu_vm("v5e-8")}, "v5litepod-8"),
        ({"tpu_vm": tpu_vm("tpu7x-8")}, "offers no tpu7x"),
        ({"tpu_vm": tpu_vm("v5p-1")}, "that size"),
        ({"tpu_vm": tpu_vm("v6e-0")}, "that size"),
        ({"tpu_vm": tpu_vm(zone="us-east5")}, "not a zone"),
        ({"tpu_vm": tpu_vm(project="a/../b")}, "not a project"),
        ({"tpu_vm": tpu_vm(spot=True, reserved=True)}, "both reserved and spot"),
        ({"tpu_vm": tpu_vm(wait="off")}, "needs a limit"),
        ({"tpu_vm": {"type": "v6e-8"}}, "'zone' is missing"),
        ({"tpu_vm": "v6e-8"}, "expected a mapping"),
        ({"tpu_vm": tpu_vm(), "ssh": "board"}, "ssh"),
    ],
)
def test_a_bad_setting_is_refused(checkout, settings, said):
    checkout.configure(suites={"x": {"run": "true", **settings}})
    with pytest.raises(UsageError) as caught:
        load_project(checkout.root / "matrixkit.yaml")
    assert said in f"{caught.value.problem} {caught.value.fix}"
