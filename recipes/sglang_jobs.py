"""Print a suite for each registration of a test file in SGLang."""

import json
import re
import runpy
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

Settings = dict[str, Any]
# The back end, the suite's name, and whether it is nightly. A test runs only if all three fit.
Selection = tuple[str, str, bool]

WORKFLOWS = (
    *("pr-test", "pr-test-extra", "pr-test-jit-kernel"),
    *("nightly-test-nvidia", "weekly-test-nvidia", "stress-test"),
)
TEST_FILES = (
    "test/registered/**/*.py",
    "python/sglang/jit_kernel/tests/**/test_*.py",
    "python/sglang/jit_kernel/benchmark/**/bench_*.py",
)
NOT_TESTS = ("conftest.py", "__init__.py", "cpu/utils.py")
B200_RUNNER = "4-gpu-b200"


def read_yaml(path: str) -> Any:
    try:
        with open(path, "rb") as file:
            return yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None


def registrations() -> list[Any]:
    """Ask SGLang's own parser, which also refuses a file that would run no test."""
    paths = sorted(path for pattern in TEST_FILES for path in Path().glob(pattern))
    names = [path.as_posix() for path in paths if not any(map(path.match, NOT_TESTS))]
    # Importing it would import all of SGLang.
    parser = runpy.run_path("python/sglang/test/ci/ci_register.py")
    return list(parser["collect_tests"](names))


def on_gpus(runner: str, install: str, seconds: str | None) -> Settings:
    # Only B200 runners are chosen by an expression.
    runner = B200_RUNNER if runner.startswith("$") else runner
    settings = {"runtime": "cuda", "runner": runner, "devices": int(runner.split("-")[0])}
    settings["setup"] = {"run": f"bash {install}", "devices": 1}
    return settings | ({"timeout": f"{seconds}s"} if seconds else {})


def selections(
    job: dict[str, Any], runners: dict[str, Any]
) -> Iterator[tuple[Selection, Settings]]:
    """Yield what a workflow's job selects, and where it runs that."""
    if job.get("uses", "").endswith("_pr-test-stage.yml"):
        given = job["with"]
        runner = runners[given["runner_config"]]
        place = on_gpus(runner["runs_on"], runner["install"], given.get("timeout_per_file"))
        yield ("cuda", given["self_name"], False), place
    scripts = "\n".join(step.get("run", "") for step in job.get("steps", ()))
    for step in job.get("steps", ()):
        for call in re.finditer(r"run_suite\.py --hw (\w+) --suite (\S+).*", step.get("run", "")):
            place = {"runtime": "cpu", "runner": job["runs-on"]}
            if call[1] == "cuda":
                install = re.findall(r"scripts/ci/cuda/ci_install_.*", scripts)[0]
                seconds = re.search(r"--timeout-per-file[= ](\d+)", call[0])
                place = on_gpus(job["runs-on"], install, seconds[1] if seconds else None)
            variables = job.get("env", {}) | step.get("env", {})
            if fixed := {k: v for k, v in variables.items() if "${{" not in str(v)}:
                place["env"] = fixed
            yield (call[1], call[2], "--nightly" in call[0]), place


def places() -> dict[Selection, dict[str, Settings]]:
    """Return the settings of each selection, by runner."""
    runners = read_yaml("scripts/ci/runner_configs.yml")["runner_configs"]
    found: dict[Selection, dict[str, Settings]] = defaultdict(dict)
    for workflow in WORKFLOWS:
        for job in read_yaml(f".github/workflows/{workflow}.yml")["jobs"].values():
            for selection, place in selections(job, runners):
                found[selection][place["runner"]] = place | {"tags": workflow}
    return found


def suite(test: Any, backend: str, by_runner: dict[str, Settings]) -> Settings:
    settings: Settings = {"run": f"python3 ../{test.filename} -f"}
    if test.disabled is not None:
        return settings | {"skip": test.disabled or "it is disabled"}
    if backend not in ("cuda", "cpu"):
        return settings | {"skip": f"this config has no runtime for {backend}"}
    if not by_runner:
        return settings | {"skip": f"no workflow here selects it (nightly={test.nightly})"}
    if len(by_runner) > 1:
        return settings | {"matrix": {"machine": by_runner}}
    return settings | next(iter(by_runner.values()))


def main() -> None:
    found = places()
    suites = {}
    for test in registrations():
        backend = test.backend.name.lower()
        name = re.sub(r"^(test/registered|python/sglang)/|\.py$", "", test.filename)
        by_runner = found[backend, test.effective_suite, test.nightly]
        cell = f"{backend}/{test.effective_suite}/{name}"
        if cell in suites:
            raise SystemExit(f"{test.filename} is in {test.effective_suite} twice; remove one")
        suites[cell] = suite(test, backend, by_runner)
    print(json.dumps({"suites": suites}, indent=1))


if __name__ == "__main__":
    main()
