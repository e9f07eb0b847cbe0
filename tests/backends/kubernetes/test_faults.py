"""No fault of the cluster's gives a false green, loses a result or leaves an object behind."""

import json
import os
import signal
import time
from pathlib import Path

from support.checkout import finished, wait_for
from support.cluster import ApiProxy

# On SIGTERM it claims success, as a trainer that has saved a checkpoint may.
FIRST_ATTEMPT_WAITS = (
    'trap "exit 0" TERM; echo started; [ "$MATRIXKIT_ATTEMPT" = 2 ] || { sleep 600 & wait; }'
)


def await_output(checkout, text, count=1):
    def seen():
        logs = (checkout.root / ".matrixkit/runs").glob("*/cells/*/attempt-1.log")
        return sum(text in log.read_text() for log in logs) >= count

    wait_for(seen, f"{text!r} in {count} logs")


def test_a_deleted_pod_an_eviction_and_a_lack_of_memory(configure, namespace):
    greedy = 'echo kept > "$MATRIXKIT_ARTIFACTS/note"; head -c 500M /dev/zero | tail'
    suites = {name: {"run": FIRST_ATTEMPT_WAITS} for name in ("deleted", "evicted")}
    suites["deleted"]["nodes"] = 2
    checkout = configure({**suites, "greedy": {"run": greedy, "memory": "64MB"}})

    run = checkout.start("matrixkit", "run")
    await_output(checkout, "started", 2)
    namespace.kubectl("delete", "pod", namespace.pod_of("deleted", worker=1), "--wait=false")
    pod = namespace.pod_of("evicted")
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{namespace.name}/pods/{pod}/eviction"
    namespace.kubectl("create", "--raw", path, "-f", "-", given=json.dumps(eviction))
    finished(run).exits(1)

    cells = checkout.cells()
    for name in suites:
        first, second = cells[name]["each_attempt"]
        assert (first["status"], first["cause"], second["status"]) == (
            "error",
            "preempted",
            "passed",
        )
        assert f"was {name}" in first["reason"]
    assert cells["deleted"]["each_attempt"][0]["reason"].startswith("worker 1: ")
    assert (cells["greedy"]["status"], cells["greedy"]["cause"]) == ("failed", "memory")
    assert Path(checkout.report()["path"], cells["greedy"]["artifacts"], "note").is_file()
    assert namespace.objects() == []


def test_a_cell_outlasts_an_api_server_that_is_away_for_30_seconds(configure, namespace):
    counting = 'for n in $(seq 175); do seq "${n}001" "${n}999"; sleep 0.2; done; exit 3'
    checkout = configure({"counts": {"run": counting}, "ends": {"run": "echo 1999; sleep 5"}})

    with ApiProxy(namespace) as proxy:
        run = checkout.start("matrixkit", "run")
        await_output(checkout, "1999\n", 2)
        proxy.cut_connections()
        await_output(checkout, "10999\n")
        proxy.answering.clear()
        time.sleep(30)
        proxy.cut_connections()
        proxy.answering.set()
        finished(run).exits(1)

    cells = checkout.cells()
    numbers = [str(n * 1000 + k) for n in range(1, 176) for k in range(1, 1000)]
    assert cells["counts"]["output"].split() == numbers
    assert (cells["counts"]["exit_code"], cells["counts"]["attempts"]) == (3, 1)
    assert cells["ends"]["status"] == "passed"
    assert namespace.objects() == []


def start_one_and_queue_one(configure, namespace):
    too_big = {"run": "true", "accelerator": "gpu", "devices": 99}
    checkout = configure({"runs": {"run": "echo started; sleep 600"}, "waits": too_big})
    run = checkout.start("matrixkit", "run")
    await_output(checkout, "started")
    wait_for(lambda: namespace.pod_of("waits"))
    return checkout, run


def test_after_a_kill_the_watchdog_deletes_every_job(configure, namespace):
    checkout, run = start_one_and_queue_one(configure, namespace)

    run.kill()

    wait_for(lambda: not namespace.objects(), "the Jobs to go")
    assert set(checkout.statuses().values()) == {"missing"}


def test_without_the_watchdog_a_pod_ends_by_itself_and_clean_takes_the_rest(configure, namespace):
    checkout, run = start_one_and_queue_one(configure, namespace)
    listings = Path(f"/proc/{run.pid}/task").glob("*/children")
    children = [pid for listing in listings for pid in listing.read_text().split()]

    for pid in children:
        os.kill(int(pid), signal.SIGKILL)
    run.kill()

    wait_for(lambda: time.sleep(1) or len(namespace.objects()) == 2, "only the waiting Job and pod")
    assert "removed Job matrixkit-" in checkout.matrixkit("clean").exits(0).out
    wait_for(lambda: not namespace.objects(), "the Jobs to go")


def test_cancel_and_logs_from_another_terminal(configure, namespace):
    checkout, run = start_one_and_queue_one(configure, namespace)
    wait_for(lambda: "Insufficient nvidia.com/gpu" in checkout.cells()["waits"]["reason"])
    assert checkout.matrixkit("logs", "runs").exits(0).out == "started\n"

    checkout.matrixkit("cancel").exits(0)

    finished(run).exits(130)
    assert namespace.objects("jobs") == []
    wait_for(lambda: not namespace.objects(), "the pods to go")
