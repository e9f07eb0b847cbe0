"""Inject faults into real runs, and look for a false green, shared device, lost result or leftover.

A seed fixes which faults come, and after which pauses. What they strike also depends on timing.
"""

import argparse
import shutil
import sys
import tempfile
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.own_engine import OwnEngine

from stress.trial import Trial


class Stress:
    def __init__(self, seed):
        self.seed = seed
        self.folder = Path(tempfile.mkdtemp(prefix="matrixkit-stress-"))
        self.faults, self.statuses = Counter(), Counter()
        self.trials = self.bad_trials = 0
        self._lock = threading.Lock()

    def lane(self, number, faults):
        """Each lane has an engine of its own."""
        engine, count = OwnEngine(), 0
        try:
            while faults > 0:
                count += 1
                name = f"{self.seed}-{number}-{count}"
                trial = Trial(self.folder / name, engine, name)
                is_bad = self._run(trial, faults)
                faults -= len(trial.faults)
                if is_bad:
                    # So that what it left is not laid to the next.
                    engine.close()
                    engine = OwnEngine()
        finally:
            engine.close()

    def _run(self, trial, most_faults):
        try:
            trial.inject(most_faults)
            problems = list(trial.problems())
        except Exception:
            if not trial.faults:
                # Every later trial would end the same way.
                trial.close(keep=True)
                raise
            problems = [traceback.format_exc()]
        trial.close(keep=bool(problems))
        with self._lock:
            self.trials += 1
            self.bad_trials += bool(problems)
            self.faults.update(trial.faults)
            self.statuses += trial.statuses
            print(f"{trial.folder.name}: {self.faults.total()} faults so far", flush=True)
            if problems:
                lines = [*problems, f"after {', '.join(trial.faults)}", f"see {trial.folder}"]
                print(*(f"  {line}" for line in lines), sep="\n", flush=True)
        if not problems:
            shutil.rmtree(trial.folder)
        return bool(problems)


def main():
    parser = argparse.ArgumentParser(prog="nox -s stress --", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lanes", type=int, default=4, help="how many engines are at work")
    args = parser.parse_args()
    stress = Stress(args.seed)
    shares = [len(range(lane, args.faults, args.lanes)) for lane in range(args.lanes)]
    with ThreadPoolExecutor(args.lanes) as pool:
        list(pool.map(stress.lane, range(args.lanes), shares))
    for title, counts in (("faults", stress.faults), ("cells", stress.statuses)):
        named = ", ".join(f"{count} {name}" for name, count in counts.most_common())
        print(f"{counts.total()} {title}: {named}")
    print(f"{stress.bad_trials} of {stress.trials} trials had a problem")
    if not stress.bad_trials:
        stress.folder.rmdir()
    sys.exit(bool(stress.bad_trials))


main()
