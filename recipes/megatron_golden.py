"""Write a matrixkit golden file for each job whose log has a loss for each golden one."""

import json
import math
from pathlib import Path

from megatron_jobs import Job, golden_path, read_jobs, read_yaml, reason_to_skip

TESTS = Path("tests/functional_tests/test_cases")


def logged_steps(folder: Path) -> int | None:
    """Return how many steps the test has, if it trains once and logs the loss of each."""
    config = read_yaml(folder / "model_config.yaml")
    arguments = config.get("MODEL_ARGS") or {}
    variables = config.get("ENV_VARS") or {}
    if config.get("TEST_TYPE") != "regular" or arguments.get("--log-interval") != 1:
        return None
    if "lm loss" not in config.get("METRICS", ["lm loss"]):
        return None
    # These shorten the training, repeat it, or turn the comparison off.
    if variables.keys() & {"ENABLE_LIGHTWEIGHT_MODE", "N_REPEAT", "SKIP_PYTEST"}:
        return None
    steps: int | None = arguments.get("--train-iters")
    return steps


def golden_losses(job: Job) -> list[float] | None:
    folder = TESTS / job["model"] / job["test_case"]
    source = folder / f"golden_values_{job['environment']}_{job['platforms']}.json"
    if reason_to_skip(job) or not source.exists() or not (steps := logged_steps(folder)):
        return None
    by_step = json.loads(source.read_bytes()).get("lm loss", {}).get("values", {})
    losses = [float(by_step.get(str(step), "nan")) for step in range(1, steps + 1)]
    if len(losses) < 2 or not all(map(math.isfinite, losses)):
        return None
    # The log's second loss is the mean of the first two steps.
    losses[1] = (losses[0] + losses[1]) / 2
    return losses


def main() -> None:
    written = 0
    for name, job in read_jobs().items():
        path = golden_path(name)
        if losses := golden_losses(job):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"loss": losses}, indent=1) + "\n")
            written += 1
        else:
            path.unlink(missing_ok=True)
    print(f"Wrote {written} files under golden/")


if __name__ == "__main__":
    main()
