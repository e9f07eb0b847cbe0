"""Two runs that share an engine and four devices, the faults that they meet, and what must hold.

The cells write down what they really did, in a folder that no fault touches. Each holds a file lock
for each of its devices, which the kernel frees only when its processes are gone.
"""

import json
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

from support.checkout import Checkout, finished, wait_for
from support.leftovers import ProcessMarker

from stress.faults import WEIGHTS

_SCRIPTS = {
    # work.sh NAME [COMMAND]: one piece of work, which is noted only if it is done.
    "work.sh": """
        set -e
        who="$CHECKOUT $MATRIXKIT_CELL $MATRIXKIT_ATTEMPT ${MATRIXKIT_WORKER:-0}"
        for device in ${RPU//,/ }; do
            exec {lock}>>"/witness/device-$device"
            flock --nonblock --conflict-exit-code 75 "$lock" || {
                test $? != 75 || echo "$who, on device $device" >>/witness/shared
                exit 1
            }
        done
        sleep "0.$((RANDOM % 7 + 2))"
        eval "${2:-true}"
        echo "$who $1" >>/witness/done
    """,
}
_PRODUCE = 'echo "$CHECKOUT $MATRIXKIT_ATTEMPT" >"$MATRIXKIT_OUTPUT/made"'
_CONSUME = 'read -r made <"$MATRIXKIT_INPUTS/produce/made"; echo "$made" >>/witness/consumed'
_SERVICE = {"run": "touch /tmp/up; exec sleep 600", "ready": "test -e /tmp/up"}


def _work(name, command=""):
    return f"bash work.sh {name} '{command}'"


_SUITES = {
    "steps": {
        "steps": [_work("first"), _work("last")],
        "services": {"api": _SERVICE},
        "teardown": "sleep 0.1",
    },
    "produce": {"run": _work("last", _PRODUCE), "setup": "sleep 0.2"},
    "consume": {"run": _work("last", _CONSUME), "needs": "produce", "devices": 2},
    "nodes": {"steps": [_work("first"), _work("last")], "nodes": 2},
    "bad": {"steps": [_work("first"), 'test "$MATRIXKIT_WORKER" = 0'], "nodes": 2, "retries": 0},
}
_PIECES = {"steps": ("first", "last"), "nodes": ("first", "last")}
_POOL = {"rpu": {"ids": [0, 1, 2, 3], "env": "RPU"}}
_MOST_FAULTS = 14


class Run:
    def __init__(self, trial, name):
        self.name = name
        self.checkout = Checkout(trial.folder / name, trial.folder / "machine")
        self.state = self.checkout.root / ".matrixkit"
        self.signal = None
        self.had_full_disk = False
        # Each status that was ever on disk, by cell.
        self.seen = {}
        self.state.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", self.state], check=True)
        defaults = {
            "image": trial.engine.image,
            "accelerator": "rpu",
            "env": {**trial.mark.env, "CHECKOUT": name},
            "mounts": f"{trial.witness}:/witness",
            "timeout": "40s",
            "retries": 2,
            "infra_retries": 2,
        }
        self.checkout.write(_SCRIPTS).configure(
            accelerators=_POOL, defaults=defaults, suites=_SUITES
        )
        self.checkout.env["DOCKER_HOST"] = trial.engine.address
        under_nox = trial.dice.random() < 0.3
        command = ("nox", "-s", "examples") if under_nox else ("matrixkit", "run")
        self.log = trial.folder / f"{name}.log"
        with self.log.open("wb") as log:
            self.process = self.checkout.start(*command, stdout=log, stderr=log)

    @property
    def is_live(self):
        return self.process.poll() is None

    def has_plan(self):
        return any(self.state.glob("runs/*/matrixkit-plan.json"))

    def note_results(self):
        for path in self.state.glob("runs/*/cells/*/result.json"):
            with suppress(FileNotFoundError):
                result = json.loads(path.read_text())["result"]
                self.seen.setdefault(result["id"], result["outcome"]["status"])


class Trial:
    def __init__(self, folder, engine, seed):
        self.folder, self.engine = folder, engine
        self.dice = random.Random(seed)
        self.mark = ProcessMarker()
        self.witness = folder / "witness"
        self.witness.mkdir(parents=True)
        self.engine_was_lost = False
        self.faults = []
        self.statuses = Counter()
        self.runs = [Run(self, name) for name in ("one", "two")]

    def inject(self, most):
        for run in self.runs:
            wait_for(lambda run=run: run.has_plan() or not run.is_live, "the plan")
            assert run.has_plan(), run.log.read_text()
        while any(run.is_live for run in self.runs) and len(self.faults) < min(most, _MOST_FAULTS):
            time.sleep(self.dice.uniform(0, 1.2))
            for run in self.runs:
                run.note_results()
            [fault] = self.dice.choices(list(WEIGHTS), list(WEIGHTS.values()))
            if any(run.is_live for run in self.runs) and fault(self):
                self.faults.append(fault.__name__)

    def problems(self):
        for run in self.runs:
            finished(run.process)
        yield from self._leftovers()
        yield from (f"shared device: {line}" for line in self._witnessed("shared"))
        for run in self.runs:
            report = run.checkout.report()
            self.statuses.update(cell["status"] for cell in report["cells"])
            found = (*self._false_greens(run, report), *self._lost_results(run, report))
            yield from (f"{problem}, in {run.name}" for problem in found)

    def close(self, *, keep):
        for run in self.runs:
            run.checkout.close()
            if keep:
                subprocess.run(["cp", "-a", run.state, run.state.with_name("state")], check=True)
            run.checkout.matrixkit("clean", "--all")
            subprocess.run(["umount", "--lazy", run.state], check=True)

    def _witnessed(self, name):
        path = self.witness / name
        return path.read_text().splitlines() if path.exists() else []

    def _false_greens(self, run, report):
        done = set(self._witnessed("done"))
        cells = {cell["id"]: cell for cell in report["cells"]}
        if report["ok"] or run.process.returncode == 0:
            yield "false green: the run"
        for name, cell in cells.items():
            if cell["status"] not in ("passed", "flaky"):
                continue
            workers = range(_SUITES[name].get("nodes", 1))
            attempt = f"{run.name} {name} {cell['attempts']}"
            pieces = {
                f"{attempt} {w} {each}" for w in workers for each in _PIECES.get(name, ["last"])
            }
            if not pieces <= done:
                yield f"false green: {name} did not do {sorted(pieces - done)}"
        made = f"{run.name} {cells['produce']['attempts']}"
        for line in self._witnessed("consumed"):
            if line.startswith(run.name) and line != made:
                yield f"false green: consume got the output of {line}, not of {made}"

    def _lost_results(self, run, report):
        statuses = {cell["id"]: cell["status"] for cell in report["cells"]}
        for name, status in run.seen.items():
            if statuses[name] != status:
                yield f"lost result: {name} was {status}, and is {statuses[name]}"
        if run.signal != signal.SIGKILL:
            missing = [name for name, status in statuses.items() if status == "missing"]
            yield from (f"lost result: {name} is missing" for name in missing)
        if "internal" in [cell["cause"] for cell in report["cells"]] or any(
            run.state.glob("**/crash.log")
        ):
            yield "crash"

    def _leftovers(self):
        """Only after a kill, or a fault of the engine, may they wait for `clean`."""
        if self.engine_was_lost or any(run.signal == signal.SIGKILL for run in self.runs):
            with suppress(AssertionError):
                wait_for(lambda: not self.mark.pids(), "the work to end", 10)
            for run in self.runs:
                run.checkout.matrixkit("clean")
        if self._leases():
            self._run_on_all_devices()
        networks = self.engine.client.api.networks(filters={"label": "matrixkit"})
        yield from (f"leftover: the process {each}" for each in self.mark.processes())
        yield from (f"leftover: a container, {each['Status']}" for each in self.engine.containers())
        yield from (f"leftover: the network {each['Name']}" for each in networks)
        yield from (f"leftover: the leases in {each.name}" for each in self._leases())

    def _leases(self):
        return list(self.folder.glob("machine/locks/leases/*.json"))

    def _run_on_all_devices(self):
        """A run that did not see its work end leaves its leases for the next run to take over."""
        checkout = Checkout(self.folder / "next", self.folder / "machine")
        checkout.env["DOCKER_HOST"] = self.engine.address
        suite = {"image": self.engine.image, "accelerator": "rpu", "devices": 4, "run": "true"}
        checkout.configure(accelerators=_POOL, suites={"all": suite}).run().exits(0)
        checkout.matrixkit("clean", "--all")
