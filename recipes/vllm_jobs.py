"""Print a suite for each test step of vLLM's main Buildkite pipeline."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

Step = dict[str, Any]
Settings = dict[str, Any]

# Any other device has a queue of its own name.
QUEUES = {
    "a100": "a100_queue",
    "h100": "mithril-h100-pool",
    "h200": "H200",
    "b200": "B200",
    "gh200": "gh200_queue",
    "cpu": "cpu_queue_premerge_us_east_1",
    "cpu-small": "small_cpu_queue_premerge",
    "cpu-medium": "medium_cpu_queue_premerge",
    "arm_cpu": "arm-cpu",
    "intel_cpu": "intel-cpu",
    "intel_gpu": "intel-gpu",
    "intel_hpu": "intel-hpu",
    "ascend_npu": "ascend",
}


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None


def placement(step: Step) -> Settings:
    """Choose the runtime, the queue and the number of devices."""
    device = step.get("device", "")
    count = step.get("num_devices", 1)
    if amd := re.fullmatch(r"mi\d+_(\d)", device):
        return {"runtime": "rocm", "runner": f"amd_{device}", "devices": int(amd[1])}
    if ":docker:" in step["label"]:
        return {"runtime": "host", "runner": QUEUES["cpu"]}
    queue = QUEUES.get(device, device) or ("gpu_4_queue" if count in (2, 4) else "gpu_1_queue")
    if step.get("no_plugin"):
        return {"runtime": "host", "runner": queue}
    if device.startswith("cpu"):
        return {"runtime": "cpu", "runner": queue}
    runtime = "cuda-arm64" if device == "dgx-spark" else "cuda"
    # Some steps that ask for two GPUs use all four of their machine.
    return {"runtime": runtime, "runner": queue, "devices": 4 if queue == "gpu_4_queue" else count}


def watched_files(step: Step, config: dict[str, Any]) -> list[str]:
    """List the files that every step depends on, and then this step's own."""
    # Without this, the paths that a cell names would count too, and set-up names all of vllm/.
    patterns = ["!*"]
    patterns += [f"/{start}*".replace("/*", "/**") for start in config["run_all_patterns"]]
    patterns += [f"!/{start}*".replace("/*", "/**") for start in config["run_all_exclude_patterns"]]
    for path in map(Path, step.get("source_file_dependencies") or ()):
        patterns.append(f"/{path.as_posix()}/**" if path.is_dir() else f"/{path.as_posix()}")
    return patterns


def suite(step: Step, config: dict[str, Any]) -> Settings:
    settings = placement(step)
    # Buildkite reads $$ as $.
    settings["run"] = [command.replace("$$", "$") for command in step["commands"]]
    settings["only_if_changed"] = watched_files(step, config)
    if settings["runtime"] != "host":
        folder = Path(step.get("working_dir", "/vllm-workspace/tests"))
        settings["workdir"] = folder.relative_to("/vllm-workspace").as_posix()
    if tags := [flag for flag in ("optional", "soft_fail") if step.get(flag)]:
        settings["tags"] = tags
    if minutes := step.get("timeout_in_minutes"):
        settings["timeout"] = f"{minutes}m"
    variables = dict(step.get("env", {}))
    if parts := step.get("parallelism"):
        settings["matrix"] = {"part": list(range(parts))}
        variables["BUILDKITE_PARALLEL_JOB"] = "${{ matrix.part }}"
        variables["BUILDKITE_PARALLEL_JOB_COUNT"] = parts
    if variables:
        settings["env"] = variables
    return settings


def amd_mirror(step: Step) -> Step:
    """Return the step as it runs on AMD GPUs, where it may always fail."""
    mirror = step["mirror"]["amd"]
    merged: Step = step | {"timeout_in_minutes": None} | mirror | {"soft_fail": True}
    merged["env"] = step.get("env", {}) | mirror.get("env", {})
    key = "source_file_dependencies"
    merged[key] = list(dict.fromkeys([*step.get(key, ()), *mirror.get(key, ())]))
    return merged


def named_steps(path: Path) -> Iterator[tuple[str, Step]]:
    for step in read_yaml(path)["steps"]:
        label = step["label"].lower()
        is_image_build = ":docker:" in label and "smoke" not in label
        if is_image_build:
            continue
        name = step.get("key") or "-".join(re.findall(r"[a-z0-9.]+", label.replace("%n", "")))
        yield f"{path.stem}/{name}", step
        if "amd" in step.get("mirror", {}):
            yield f"amd/{path.stem}/{name}", amd_mirror(step)


def main() -> None:
    config = read_yaml(Path(".buildkite/ci_config.yaml"))
    suites = {}
    for folder in config["job_dirs"]:
        for path in sorted(Path(folder).rglob("*.yaml")):
            for name, step in named_steps(path):
                if name in suites:
                    raise SystemExit(f"{path}: two steps are named {name}; give each its own key")
                suites[name] = suite(step, config)
    print(json.dumps({"suites": suites}, indent=1))


if __name__ == "__main__":
    main()
