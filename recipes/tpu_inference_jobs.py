"""Print a suite for each test step of tpu-inference's Buildkite pipelines."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(".buildkite")
# The nightly build runs once for each implementation of the models.
NIGHTLY_FOLDERS = {
    "auto": ["parallelism", "models", "features", "rl", "kernel_microbenchmarks/*"],
    "flax_nnx": ["parallelism", "features", "quantization"],
    "vllm": ["parallelism", "models", "features", "quantization"],
}
IMPLEMENTATION = os.environ.get("MODEL_IMPL_TYPE") or "auto"
# Each file is uploaded once for each generation, with these variables.
GENERATIONS = {
    "tpu6e": {
        "TPU_QUEUE_SINGLE": "tpu_v6e_queue",
        "TPU_QUEUE_MULTI": "tpu_v6e_8_queue",
        "TENSOR_PARALLEL_SIZE_SINGLE": "1",
    },
    "tpu7x": {
        "TPU_QUEUE_SINGLE": "tpu_v7x_2_queue",
        "TPU_QUEUE_MULTI": "tpu_v7x_8_queue",
        "TENSOR_PARALLEL_SIZE_SINGLE": "2",
    },
}
# A small queue's tests also fit on the large hosts of the same generation.
LARGER_QUEUES = {each["TPU_QUEUE_SINGLE"]: each["TPU_QUEUE_MULTI"] for each in GENERATIONS.values()}

IN_DOCKER = re.compile(r"\.buildkite/scripts/run_in_docker\.sh\s+(?:\\\n\s*)?")
OWN_CONTAINERS = re.compile(r"/run_(?:disagg|multihost|with_pypi)\.sh")
ONLY_REPORTS = re.compile(r"/(?:record_step_result|check_results)\.sh")
# Containers hand files to the agent through the Hub cache.
HANDOVER_FOLDER = re.compile(r"/tmp/hf_home|/mnt/disks/persist/models")
# A step that does not run says why, either at once or after comparing two constants.
EXCUSE = re.compile(
    r'\s*(?:if \[ "(?P<left>\w+)" (?P<test>!?=) "(?P<right>\w+)" \]; then\s+)?'
    r"(?:echo (?:.*\\\n)*.*\s+)?"
    r'buildkite-agent meta-data set \S+ "(?P<why>[^"]+)"'
)


@dataclass
class Step:
    name: str
    script: str
    queue: str
    depends_on: list[str]
    condition: str
    is_in_folder: bool
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_cell(self) -> bool:
        return not ONLY_REPORTS.search(self.script)

    @property
    def reason_to_skip(self) -> str | None:
        if IMPLEMENTATION != "auto" and not self.is_in_folder:
            return "it runs only with MODEL_IMPL_TYPE=auto"
        wanted = re.search(r'"(tpu\w+)" == "(tpu\w+)"', self.condition)
        if wanted and wanted[1] != wanted[2]:
            return f"it runs only on {wanted[2]}"
        excuse = EXCUSE.match(self.script)
        if not excuse:
            return None
        holds = "=" if excuse["left"] == excuse["right"] else "!="
        return excuse["why"] if excuse["test"] in (None, holds) else None


def interpolate(text: str, variables: dict[str, str]) -> str:
    """Fill in ${NAME:-default} and undo escapes, as an upload to Buildkite does."""

    def value(found: re.Match[str]) -> str:
        return variables.get(found[1], found[2]) if found[1] else "$"

    return re.sub(r"[$\\]\$|\$\{(\w+):-([^}]*)\}", value, text)


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def read_steps(path: Path, generation: str) -> Iterator[tuple[str, Step]]:
    """Yield the file's steps with their keys."""
    variables = {"TPU_VERSION": generation, "MODEL_IMPL_TYPE": IMPLEMENTATION}
    variables |= GENERATIONS[generation] | {"TENSOR_PARALLEL_SIZE_MULTI": "8"}
    text = interpolate(path.read_text(encoding="utf-8"), variables)
    area = path.parent.relative_to(ROOT).parts or [path.stem.removeprefix("pipeline_")]
    try:
        entries = yaml.safe_load(text)["steps"]
    except yaml.YAMLError as error:
        raise SystemExit(f"{path}: {error}") from None
    for entry in entries:
        for written in entry.get("steps", [entry]):
            key = written["key"]
            step = Step(
                name=f"{generation}/{area[0]}/{key.removeprefix(f'{generation}_')}",
                script="\n".join(as_list(written.get("commands", written.get("command")))),
                queue=written["agents"]["queue"],
                depends_on=as_list(written.get("depends_on")),
                condition=written.get("if", ""),
                is_in_folder=path.parent != ROOT,
            )
            only_nightly = "NIGHTLY" in step.condition and "||" not in step.condition
            if only_nightly or step.is_in_folder:
                step.settings["tags"] = "nightly"
            if minutes := written.get("timeout_in_minutes"):
                step.settings["timeout"] = f"{minutes}m"
            step.settings["env"] = {"MODEL_IMPL_TYPE": IMPLEMENTATION} | written.get("env", {})
            yield key, step


def files(generation: str) -> Iterator[Path]:
    yield ROOT / "pipeline_jax.yml"
    if generation == "tpu6e":
        yield ROOT / "pipeline_pypi.yml"
    for folder in NIGHTLY_FOLDERS[IMPLEMENTATION]:
        for path in sorted(ROOT.glob(f"{folder}/*.y*ml")):
            if path.stem != "multi-host" or generation == "tpu7x":
                yield path


def needed(step: Step, steps: dict[str, Step]) -> Iterator[Step]:
    """Yield the tests that the step waits for. One that is skipped holds nothing up."""
    for key in step.depends_on:
        earlier = steps[key]
        if earlier.is_cell and not earlier.reason_to_skip:
            yield earlier
        else:
            yield from needed(earlier, steps)


def share_runners(suites: dict[str, dict[str, Any]]) -> None:
    """Move a chain to the large hosts if one of its tests needs them. A chain has one runner."""
    pairs = [(each, suites[name]) for each in suites.values() for name in each.get("needs", ())]
    pairs += [(second, first) for first, second in pairs]
    while small := [(a, b) for a, b in pairs if LARGER_QUEUES.get(a["runner"]) == b["runner"]]:
        for moved, other in small:
            moved["runner"] = other["runner"]


def suite(step: Step, steps: dict[str, Step]) -> dict[str, Any]:
    settings = step.settings | {"runtime": step.queue, "runner": step.queue}
    script = IN_DOCKER.sub("", step.script)
    settings["run"] = HANDOVER_FOLDER.sub("$MATRIXKIT_OUTPUT", script)
    if step.reason_to_skip:
        return settings | {"skip": step.reason_to_skip}
    if OWN_CONTAINERS.search(script):
        # These scripts build an image, and name it after the commit.
        settings |= {"host": True, "devices": "all", "git": True}
    if names := [earlier.name for earlier in needed(step, steps)]:
        settings["needs"] = names
    return settings


def main() -> None:
    suites: dict[str, dict[str, Any]] = {}
    for generation in GENERATIONS:
        steps: dict[str, Step] = {}
        for path in files(generation):
            for key, step in read_steps(path, generation):
                if steps.setdefault(key, step) is not step:
                    raise SystemExit(f"{path}: another step has the key {key}")
        suites |= {step.name: suite(step, steps) for step in steps.values() if step.is_cell}
    share_runners(suites)
    print(json.dumps({"suites": suites}, indent=1))


if __name__ == "__main__":
    main()
