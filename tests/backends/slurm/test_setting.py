"""What `slurm` refuses, and what happens where there is no cluster."""

import pytest
from support.planning import refusal


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"slurm": "gpu"}, "expected a mapping"),
        ({"slurm": {"partiton": "gpu"}}, "did you mean 'partition'?"),
        ({"slurm": {"options": ["-N2"]}}, "not one long option"),
        ({"slurm": {"options": ["--time=5"]}}, "use timeout"),
        ({"slurm": {"options": ["--out=log"]}}, "sets --output itself"),
        ({"slurm": {"options": ["--export=KEY"]}}, "use env or pass_env"),
        ({"slurm": True, "ssh": "login"}, "both ssh and slurm"),
        ({"slurm": True, "build": "."}, "push the image to a registry"),
        ({"slurm": True, "accelerator": "tpu"}, "only for GPUs"),
    ],
)
def test_what_a_job_could_not_honour_is_refused(checkout, settings, said):
    checkout.write({"Dockerfile": "FROM scratch"})
    assert said in refusal(checkout, suites={"s": {"run": "true", **settings}})


def test_without_slurm_a_cell_never_runs_here_instead(checkout, tmp_path):
    runtimes = {"cluster": {"slurm": True}}
    checkout.configure(runtimes=runtimes, suites={"s": {"runtime": "cluster", "run": "true"}})
    done = checkout.run(env={"PATH": str(tmp_path)}).exits(3)

    assert "sbatch is not on PATH" in done.text
