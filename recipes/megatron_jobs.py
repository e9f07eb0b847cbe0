"""Print a suite for each job in Megatron-LM's recipe files."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

Job = dict[str, Any]

RECIPES = Path("tests/test_utils/recipes")
# People turn a job off by giving it another scope, such as mr-broken.
PIPELINE_SCOPES = {
    *("mr", "mr-slim", "mr-github", "mr-github-slim", "nightly", "weekly", "unit-tests"),
    *("pre-release", "release", "L0-smoke", "L0", "L1", "L2", "L3"),
}
LOSS = {"pattern": r"iteration +(?P<step>\d+)/.* lm loss: (\S+)", "tolerance": "5%"}
# Nodes wait for each other through files, and the first reads the curve that the last writes.
SHARED = "/mnt/shared/$MATRIXKIT_CELL/$MASTER_ADDR-$MASTER_PORT"
JOIN_NODES = f"""\
export NUM_NODES=$MATRIXKIT_WORKERS NODE_RANK=$MATRIXKIT_WORKER RUN_ID=$MASTER_ADDR-$MASTER_PORT
mkdir -p "{SHARED}/assets"
# This fails if an earlier attempt left the folder, whose curve could pass for this one's.
mkdir "{SHARED}/node-$NODE_RANK"
"""
KEEP_RESULTS = f"""\
if [ "$MATRIXKIT_WORKER" = 0 ]; then
  cp -R "{SHARED}/assets/." "$MATRIXKIT_ARTIFACTS"
  rm -rf "{SHARED}"
fi
"""


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None


def rows(recipe: dict[str, Any]) -> Iterator[Job]:
    """Yield every combination of a test's values, on top of the file's own."""
    for test in recipe.get("products") or ():
        for axes in test.get("products") or ():
            axes = {name: values for name, values in axes.items() if name != "cadence"}
            for values in itertools.product(*axes.values()):
                chosen = dict(zip(axes, values, strict=True))
                yield recipe["spec"] | chosen | {"test_case": test["test_case"][0]}


def cell_id(job: Job) -> str:
    # A unit test's name is a file or a glob, such as tests/unit_tests/data/**/*.py.
    test = re.sub(r"^tests/unit_tests/|/?\*\*/\*\.py$|\.py$", "", job["test_case"]) or "others"
    parts = [job["platforms"], job["environment"], job["model"], test, job.get("tag")]
    return "/".join(filter(None, parts))


def read_jobs() -> dict[str, Job]:
    """Return the jobs by id. Rows that differ only in their scope are one job."""
    jobs: dict[str, Job] = {}
    # Files whose names start with _ build images and delete old results.
    for path in sorted(RECIPES.rglob("[!_]*.yaml")):
        for row in rows(read_yaml(path)):
            job = jobs.setdefault(cell_id(row), row | {"scopes": []})
            job["scopes"].append(row["scope"])
    return jobs


def golden_path(name: str) -> Path:
    return Path("golden", f"{name}.json")


def reason_to_skip(job: Job) -> str | None:
    if PIPELINE_SCOPES.isdisjoint(job["scopes"]):
        return f"no pipeline runs the scope {', '.join(job['scopes'])}"
    if not re.fullmatch(r"dgx_\w+", job["platforms"]):
        return f"no pipeline has the platform {job['platforms']!r}"
    if job.get("tag") == "legacy":
        return "no pipeline runs the legacy unit tests"
    return None


def script(job: Job) -> str:
    """Fill in the script's placeholders."""
    folders = {"assets_dir": "$MATRIXKIT_ARTIFACTS", "artifacts_dir": "/tmp/megatron"}
    if job["nodes"] > 1:
        folders = {"assets_dir": f"{SHARED}/assets", "artifacts_dir": SHARED}
    values = job | folders | {"n_repeat": 1, "name": job["name"].format_map(job)}
    return str(job["script"]).format_map(values)


def suite(name: str, job: Job) -> dict[str, Any]:
    settings = {"run": script(job), "tags": job["scopes"]}
    if reason := reason_to_skip(job):
        return settings | {"skip": reason}
    settings |= {"runtime": job["platforms"], "devices": job["gpus"]}
    if job["nodes"] > 1:
        settings["runtime"] = f"{job['platforms']}_cluster"
        settings |= {"nodes": job["nodes"], "run": JOIN_NODES + script(job)}
        settings["teardown"] = KEEP_RESULTS
    if "weekly" in job["scopes"]:
        settings["timeout"] = "150m"
    if golden_path(name).exists():
        settings |= {"golden": golden_path(name).as_posix(), "metrics": {"loss": LOSS}}
    return settings


if __name__ == "__main__":
    suites = {name: suite(name, job) for name, job in read_jobs().items()}
    print(json.dumps({"suites": suites}, indent=1))
