"""The settings. Each has the form of its stored type, unless it is written otherwise."""

from __future__ import annotations

from matrixkit.config.docker_arguments import NAMES
from matrixkit.config.schema import forms
from matrixkit.config.schema.forms import Schema, either, fields, list_of, mapping_of, ref
from matrixkit.config.settings import OWN_DOCKER_ARGUMENTS, SETTINGS, Combine
from matrixkit.model.settings import Metric, Model, Quarantine, Settings, Slurm, Ssh, TpuVm

MEANINGS = {
    "runtime": "A name under runtimes, or a list in order of preference.",
    "image": "The image to run in.",
    "build": "A folder with a Dockerfile, to build the image from.",
    "host": "No container: a private copy of the source, with its own virtual environment.",
    "ssh": "Run on another machine: an alias from your SSH config, or {host, config, dir}.",
    "slurm": "Run as a Slurm job: true, or {partition, account, options, dir, scratch, max_jobs}.",
    "tpu_vm": "Run on a Cloud TPU VM that is created for the run, and deleted after it.",
    "setup": "Steps baked into the snapshot: scripts, or {run, inputs, env, secrets, devices}.",
    "preflight": "A script run on the leased devices before the cell. Its failure is an error.",
    "run": "The script. A list is its commands, in one shell, each checked.",
    "args": 'Its arguments: "$@" if it names them, else appended if it is one simple command.',
    "shell": "What runs the script. bash has -e.",
    "pipefail": "A failure that a pipe hides counts, also in bash scripts that the cell starts.",
    "workdir": "From the project root.",
    "workspace": "Where a container has its copy of the source. The default is /workspace.",
    "entrypoint": "Start set-up, preflight and the script through the image's ENTRYPOINT.",
    "env": "Variables to set. A name with no value removes an earlier layer's.",
    "pass_env": "Names or globs of host variables to pass on.",
    "secrets": "Required host variables, masked in all output.",
    "accelerator": "gpu, tpu, gpu:H100, a name under accelerators, or none to rehearse on CPUs.",
    "devices": "A count, or all. Needs accelerator.",
    "exclusive": "Names that only one cell on the machine may hold at a time.",
    "timeout": "Limit on the script.",
    "setup_timeout": "Limit on each set-up step, pull, build and download.",
    "silence_timeout": "Limit on time without output.",
    "busy_timeout": "Limit on waiting for a device that a process outside matrixkit is using.",
    "retries": "More attempts after failed or timeout.",
    "infra_retries": "More attempts after a transient fault of the machine.",
    "log_rules": "What a line of a failed attempt's output says about the cause.",
    "expect": "Regular expressions that the output must hold.",
    "forbid": "Regular expressions that the output must not hold.",
    "metrics": "name: {pattern, min, max}. The last capture is recorded and checked.",
    "skip": "A reason: the cell is listed and reported, not run.",
    "manual": "Selected only by its exact id or by one of its tags.",
    "quarantine": "{reason, until}: its failure cannot turn the run red before that date.",
    "only_if_changed": "Gitignore-style patterns that narrow --changed.",
    "owners": "Named in notifications.",
    "runner": "The CI runner's label, or a list of labels.",
    "models": "Hub repositories to fetch first: org/name@revision, or a mapping.",
    "offline": "A read-only Hub cache, in which each of models has its pinned revision as main.",
    "ref": "Run the source of this git revision, not the work tree.",
    "repo": "Run the source of another repository. Excludes discover.",
    "git": "Add the history as .git, without credentials.",
    "caches": "name: path. Folders that persist between cells.",
    "tags": "For --tag and nox -t.",
    "network": "The container's network.",
    "mounts": "host:container, or host:container:ro.",
    "shm_size": "The size of /dev/shm.",
    "memory": "The container's memory limit.",
    "privileged": "A privileged container, which leases every device.",
    "docker": "Raw arguments for docker-py's containers.create.",
}
_LAYERS = {
    Combine.APPEND: " Adds to earlier layers.",
    Combine.MERGE: " Merges with earlier layers.",
    Combine.REPLACE: "",
}
_TEXTS = list_of(ref("text"))
_ENV = mapping_of(ref("text"), ref("variable"))
_NUMBER = {"type": ["number", "string", "null"]}
_STEP = {
    "run": ref("script"),
    "inputs": _TEXTS,
    "env": _ENV,
    "secrets": list_of(ref("variable")),
    "devices": ref("devices"),
}
_WRITTEN_OTHERWISE: dict[str, Schema] = {
    "runtime": _TEXTS,
    "host": ref("boolean"),
    "slurm": either({"enum": [True, "yes", "on"]}, forms.of_struct(Slurm)),
    "ssh": either(ref("text"), forms.in_parts(Ssh)),
    "tpu_vm": forms.in_parts(TpuVm),
    "setup": list_of(either(ref("script"), fields(_STEP, ["run"]))),
    "env": _ENV,
    "secrets": _STEP["secrets"],
    "accelerator": either({"enum": ["gpu", "tpu", "none"]}, ref("text")),
    "devices": ref("devices"),
    "metrics": mapping_of(
        forms.optional(either(ref("text"), forms.in_parts(Metric, min=_NUMBER, max=_NUMBER)))
    ),
    "skip": {**forms.TEXT, "not": {"enum": [False, 0]}},
    "quarantine": forms.in_parts(Quarantine),
    "runner": _TEXTS,
    "models": list_of(either(ref("text"), forms.of_struct(Model))),
    "mounts": list_of(forms.templated(forms.matching(".+:/.*", "Write host:/container."))),
    "shm_size": ref("size"),
    "memory": ref("size"),
    "docker": fields({name: {} for name in sorted(NAMES - {*OWN_DOCKER_ARGUMENTS})}),
}


def settings() -> dict[str, Schema]:
    stored = {field.name: field.type for field in forms.fields_of(Settings)}
    found = {}
    for name, setting in SETTINGS.items():
        form = _WRITTEN_OTHERWISE.get(name) or (
            ref("script") if setting.is_script else forms.of_type(stored[name])
        )
        meaning = MEANINGS[name] + _LAYERS[setting.combine]
        found[name] = forms.described(forms.optional(form), meaning)
    return found
