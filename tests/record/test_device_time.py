from types import SimpleNamespace

from support.cloud_tpu import tpu_vm
from support.planning import planned

from matrixkit.model.result import Attempt, Device, Outcome, Result, Status
from matrixkit.record.device_time import DeviceTime


def test_each_worker_of_a_tpu_slice_counts(checkout):
    cell = planned(checkout, suites={"s": {"run": "true", "tpu_vm": tpu_vm("v5p-16")}}).cells["s"]
    chips = tuple(Device(pool="tpu", id=str(number)) for number in range(4))
    failed = Outcome(status=Status.FAILED)
    attempt = Attempt(outcome=failed, started=0, seconds=10, devices=chips, log="log")
    result = Result(id="s", outcome=failed, attempts=(attempt,))

    spent = DeviceTime.of(SimpleNamespace(rows=[(cell, result)], end=None))

    assert (spent.used, spent.failed) == (80, 80)
