"""What each field of the JSON outputs means. The reference lists them, and tests compare them.

A name such as `cells.id` is the field `id` of each item of `cells`.
"""

_HISTORY = {
    "history.runs": (
        "The cell's last 10 runs before this one, oldest first: `run`, `status`, `seconds` and "
        "`metrics`."
    ),
    "history.flake_rate": "The share of runs that passed only after a retry, from 0 to 1.",
    "history.usual_seconds": "The median time of its earlier passes.",
}

_KIND_OF_RUN = {
    "state": "`running`, `finished` or `killed`. An interrupted run is `finished`.",
    "arguments": "The words that followed `--`.",
}

REPORT = {
    "format": "The version of this format, now 1.",
    "run": "The run's id.",
    "path": "The record's folder.",
    "commit": "The commit that ran.",
    "url": "The page of the CI run.",
    "ok": "Whether the run is green.",
    "exit_status": "The run's exit status.",
    "totals": "The number of cells with each status that occurs.",
    "notes": "Remarks on the whole run, such as that it was killed.",
    **_KIND_OF_RUN,
    "device_seconds": "Device time: seconds multiplied by the number of devices.",
    "device_seconds.used": "What the cells' attempts held. Set-up steps do not count.",
    "device_seconds.idle": (
        "The rest of the run's time, on the devices that its cells could lease. Another run may "
        "have used them. It is null under Slurm, on Kubernetes and on TPU VMs."
    ),
    "device_seconds.failed": "The part of `used` that went to red cells.",
    "cells": "Every selected cell, in the order of the plan.",
    "cells.id": "The cell's id.",
    "cells.matrix": "Its axis values.",
    "cells.owners": "Its `owners`.",
    "cells.status": "Its status.",
    "cells.exit_code": "The exit status of its script.",
    "cells.cause": "Its cause, in one word.",
    "cells.reason": "One line of evidence.",
    "cells.fix": "What may help.",
    "cells.error": "The first error, without the name of the step.",
    "cells.rank": (
        "The rank that raised it. It comes from the line's prefix, the process's `RANK` or MPI "
        "variable, or the launcher. A Ray actor has one only if it sets `RANK` or prints `rank=1`."
    ),
    "cells.worker": "Of several workers, the one that the reason is about, from 0.",
    "cells.frame": "The innermost place in your code where it was raised.",
    "cells.command": (
        "The command that failed: `script` (null for one in the config), `line`, `text` and "
        "`called_from`. It is null for a script of one command, after a timeout, a syntax error "
        "or a signal, and where pipes are not watched."
    ),
    "cells.excerpt": "The lines around the evidence.",
    "cells.warnings": "A list of sentences.",
    "cells.attempts": "The number of attempts.",
    "cells.seconds": "Their time together, without copying artifacts and cleaning up.",
    "cells.each_attempt": (
        "For each attempt: `status`, `cause`, `reason`, `started` (Unix time), `seconds`, "
        "`device_ids`, `log`, `artifacts`, `curves` and `worker`."
    ),
    "cells.runtime": "The runtime that it used.",
    "cells.image": "The image that it used.",
    "cells.device_ids": "The devices that it leased, worker by worker. On a TPU slice, worker 0's.",
    "cells.log": "The last attempt's log, from `path`. If set-up failed, the set-up's log.",
    "cells.artifacts": "The last attempt's artifacts, from `path`.",
    "cells.metrics": "The last attempt's metrics, by name.",
    "cells.curves": (
        "A JSON file, from `path`, for the metrics that have `every` or golden values. Its "
        "`curves` has for each name: `points` (their number), `values` (null for one that is not "
        "finite or holds a secret), `holds_secret`, `golden`, `tolerance`, `min`, `max` and "
        "`first_off` (from 1)."
    ),
    "cells.needs": "The ids of the cells that it needs.",
    "cells.culprit": "The change that `run --blame` found, as in `blame`.",
    "cells.culprit_reason": "The evidence for it, or why there is none.",
    "cells.quarantined": "Whether its quarantine was in force.",
    "cells.trend": (
        "`new` if it is red and was not the last time, `still` if it was, and `fixed` if it "
        "passed after a red run."
    ),
    "cells.history": "Its earlier runs.",
    **{f"cells.{name}": meaning for name, meaning in _HISTORY.items()},
    "cells.steps": (
        "For each step: `name`, `status`, `exit_code`, `seconds`, `reason`, and its bytes in the "
        "log, from `log_start` to `log_end`."
    ),
    "cells.teardown": "The same for `teardown`.",
    "cells.services": (
        "For each service: `name`, `status`, `exit_code`, `seconds`, `reason`, `ready_seconds` "
        "and `log`."
    ),
    "cells.stacks": (
        "For each process at a timeout or at `crash_timeout`: `process`, `frame` (the innermost in "
        "your code) and `frames` (innermost first)."
    ),
    "cells.tests": (
        "The counts `passed`, `failed` and `skipped`. `flaky` names the tests that passed only on "
        "a later try. `file` has every test."
    ),
    "cells.tests.failures": (
        "The first 1,000 failed tests: `name`, `message`, `rank`, `frame`, `trend` and `flaky`. "
        "`trend` is `still` if the test also failed the last time, `new` if not, and null if that "
        "is unknown. `flaky` is true if it has failed and then passed in the last 10 runs. "
        "Runs with uncommitted edits count only if it did both in one run."
    ),
}

LIST = {
    "id": (
        "The cell's id. The output is a list of cells. A cell's other fields are its settings of "
        "the same names: `runtime`, `image`, `workdir`, `run`, `args`, `accelerator`, `devices`, "
        "`tags`, `owners`, `runner`, `manual`, `skip`, `steps`, `services` and `teardown`."
    ),
    "needs": "The ids of the cells that it needs.",
    "nodes": "The number of its workers.",
    "suite": "Its suite.",
    "path": "The path that `discover` found.",
    "matrix": "Its axis values.",
    "selected": "With `--why`: whether it is selected.",
    "why": "With `--why`: the reason.",
}

SHOW = {
    "format": "The version of this format, now 1.",
    "id": "The cell's id.",
    "path": "The path that `discover` found.",
    "matrix": "Its axis values.",
    "settings": (
        "For each setting, its `value` and where it is `from`: a list of `layer`, `file`, `line`, "
        "`key` and `value`. Durations are in seconds, and sizes in bytes."
    ),
    "docker_run": "The equivalent command, for a cell in a container.",
    "notes": "Remarks, such as how that command differs from the cell.",
}

CHECK = {
    "format": "The version of this format, now 1.",
    "ok": "Whether there are no findings.",
    "checked": "The number of cells.",
    "silenced": "The number of accepted findings.",
    "findings": (
        "For each: `rule`, `file`, `line` (null for a whole file), `cells`, `problem`, `why` and "
        "`fix`."
    ),
    "unchecked": "The scripts that could not be followed: `file`, `line` and `why`.",
}

DOCTOR = {
    "format": "The version of this format, now 1.",
    "ok": "Whether the machine is ready.",
    "findings": (
        "For each: `area`, `text`, `fix`, `cells` and `level`, which is `ok`, `note`, `warning` "
        "or `problem`."
    ),
}

WHY = {
    "cell": "The cell's id.",
    "run": "The run that is explained.",
    "status": "The cell's status in that run.",
    "cause": "Its cause.",
    "reason": "Its line of evidence.",
    "history": "Its earlier runs.",
    **_HISTORY,
    "against_cell": "The cell of `--against-cell`. `last_pass` is then the run in which it passed.",
    "last_pass": "The id of the run that it is compared with.",
    "changes": (
        "For each difference: `kind`, `name`, `before` and `after`. A value is null where the "
        "thing was absent. The kinds are `commit`, `package`, `image`, `model`, `setting` and "
        "`host`. A commit with uncommitted changes ends in `+uncommitted.…`. A change in a "
        "cell that it needs also has `cell`."
    ),
}

BLAME = {
    "culprit": (
        "One change, as in `why`: `kind`, `name`, `before` and `after`. For a commit, `after` is "
        "the first bad one. A `host` change is never the culprit."
    ),
    "reason": "The conclusion, in words.",
    "runs": "How many runs the search took.",
}

CI_PLAN = {
    "number": "The job's number, from 1. The output is a list of jobs.",
    "runner": "The value for `run --runner`.",
    "shard": "The value for `run --shard`.",
    "runs_on": "The labels of the runner that is to take it.",
    "cells": "The number of its cells.",
    "decisive": (
        "False if all of its cells are skipped or in quarantine. Its exit status 3 is then no "
        "fault."
    ),
}

RUNS = {
    "run": "The run's id. The output is an array of runs, newest first.",
    **_KIND_OF_RUN,
    "totals": "The number of cells with each status that occurs.",
    "exit_status": "The exit status of its report.",
    "started": "When it started, in seconds since 1970.",
    "seconds": "How long it took, or has taken so far.",
    "commit": "The commit that ran.",
    "repro_of": "For a repro, the run that it repeats.",
    "path": "The record's folder.",
}

_OF_RUN = "`run`, `who` and `checkout`"
STATUS = {
    "devices": f"Each device: `pool`, `id`, `model`, and the {_OF_RUN} of its holder.",
    "devices.cell": "The cell or set-up step that holds it, or `null`.",
    "devices.other_use": "What uses a GPU that no cell holds.",
    "waiting": f"Each `cell` that is set up and waits for devices or its turn, with its {_OF_RUN}.",
    "running": f"Each `cell` that runs here, with its {_OF_RUN}, and its `exclusive` names.",
    "runs": f"Each live run: {_OF_RUN}, and the number of its cells that are `waiting`.",
}

ESTIMATE = {
    "cells": "The number of selected cells.",
    "unknown": "How many of them have no history, and no `skip`. The times leave them out.",
    "device_seconds": "The cells' usual seconds, multiplied by their devices.",
    "wall_seconds": "How long the run would take; with `--shards`, the slowest shard.",
}

# By the words that follow `matrixkit`.
OUTPUTS = {
    "report --format json": REPORT,
    "runs --json": RUNS,
    "status --json": STATUS,
    "list --json": LIST,
    "estimate --json": ESTIMATE,
    "show CELL --json": SHOW,
    "check --json": CHECK,
    "doctor --json": DOCTOR,
    "why CELL --json": WHY,
    "blame CELL --json": BLAME,
    "ci plan --output DIR": CI_PLAN,
}
