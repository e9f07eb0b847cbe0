"""The faults of the stress run. Each returns whether it found something to strike."""

import os
import signal
import time
from contextlib import suppress

from docker.errors import DockerException

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL)


def _strike_container(trial, strike):
    api = trial.engine.client.api
    running = api.containers()
    if not running:
        return False
    try:
        strike(api, trial.dice.choice(running)["Id"])
    except DockerException:
        return False
    return True


def kill_container(trial):
    return _strike_container(trial, lambda api, name: api.kill(name))


def stop_container(trial):
    return _strike_container(trial, lambda api, name: api.stop(name, timeout=1))


def remove_container(trial):
    return _strike_container(trial, lambda api, name: api.remove_container(name, force=True))


def signal_a_process_of_a_cell(trial):
    """Any of them: a step, a service, or the shell that drives them."""
    pids = trial.mark.pids()
    if not pids:
        return False
    with suppress(ProcessLookupError):
        os.kill(trial.dice.choice(pids), trial.dice.choice(SIGNALS))
        return True
    return False


def suspend_matrixkit(trial):
    run = trial.dice.choice(trial.runs)
    if not run.is_live:
        return False
    run.process.send_signal(signal.SIGSTOP)
    time.sleep(trial.dice.uniform(0.1, 1.5))
    run.process.send_signal(signal.SIGCONT)
    return True


def signal_matrixkit(trial):
    run = trial.dice.choice(trial.runs)
    if not run.is_live or run.signal:
        return False
    run.signal = trial.dice.choice(SIGNALS)
    trial.dice.choice([os.kill, os.killpg])(run.process.pid, run.signal)
    return True


def restart_engine(trial):
    if not trial.engine.client.api.containers():
        return False
    trial.engine_was_lost = True
    trial.engine.stop(trial.dice.choice(["TERM", "KILL"]))
    time.sleep(trial.dice.random())
    trial.engine.start()
    return True


def freeze_engine(trial):
    trial.engine.send("STOP")
    time.sleep(trial.dice.uniform(0.1, 2))
    trial.engine.send("CONT")
    return True


def fill_the_engines_disk(trial):
    trial.engine_was_lost = True
    trial.engine.fill_disk()
    time.sleep(trial.dice.uniform(0.2, 1))
    trial.engine.free_disk()
    return True


def fill_the_records_disk(trial):
    run = trial.dice.choice(trial.runs)
    if not run.is_live:
        return False
    run.had_full_disk = True
    filler = run.state / "filler"
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(1 << 16))
    time.sleep(trial.dice.uniform(0.2, 1))
    filler.unlink(missing_ok=True)
    return True


# Those that end a run, or all of its cells, are rarer, so that the others meet every stage.
WEIGHTS = {
    kill_container: 6,
    stop_container: 3,
    remove_container: 3,
    signal_a_process_of_a_cell: 8,
    suspend_matrixkit: 2,
    signal_matrixkit: 2,
    restart_engine: 1,
    freeze_engine: 1,
    fill_the_engines_disk: 1,
    fill_the_records_disk: 1,
}
