"""The plan job's matrix, and the history that it fetches."""

import pytest
from support.github import Artifacts

from matrixkit.ci.history import fetch_history
from matrixkit.ci.jobs import plan_jobs, write_plan_record
from matrixkit.model.errors import UsageError
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import Criteria, select
from matrixkit.record.record import read_record
from matrixkit.record.store import RunStore
from matrixkit.source.record_files import PLAN_FILE


def project_of(checkout, **suites):
    checkout.configure(defaults={"run": "true"}, suites=suites)
    return load_project(checkout.root / "matrixkit.yaml")


def jobs_of(project, most, **criteria):
    return plan_jobs(select(project, Criteria(**criteria)), most, ["default"], ["idle"])


@pytest.mark.parametrize("timings", [None, {"a/0": 900.0, "a/1": 0.0, "b/3": 5.0}])
def test_the_jobs_run_each_cell_once(checkout, timings):
    project = project_of(
        checkout,
        a={"matrix": {"n": list(range(7))}},
        b={"matrix": {"n": list(range(2))}, "runner": ["x", "y"]},
        c={"skip": "away", "runner": ["x", "y"]},
    )
    jobs = jobs_of(project, 3, timings=timings)
    ran = []
    for job in jobs:
        shard = tuple(map(int, job.shard.split("/")))
        cells = select(project, Criteria(runner=job.runner, shard=shard, timings=timings)).cells
        assert len(cells) == job.cells > 0
        ran += [cell.id for cell in cells]
    assert sorted(ran) == sorted(project.cells)
    assert [job.runs_on for job in jobs] == [["default"]] * 3 + [["x", "y"]] * 2


def test_only_a_shard_that_can_give_a_verdict_is_decisive(checkout):
    project = project_of(
        checkout,
        skipped={"skip": "away", "runner": "a"},
        excused={"quarantine": {"reason": "r", "until": "2999-01-01"}, "runner": "b"},
        expired={"quarantine": {"reason": "r", "until": "2020-01-01"}, "runner": "c"},
    )
    found = [(job.runs_on, job.decisive) for job in jobs_of(project, 4)]
    assert found == [(["idle"], False), (["b"], False), (["c"], True)]


def test_a_cell_that_is_only_needed_makes_no_shard_decisive(checkout):
    excused = {"quarantine": {"reason": "r", "until": "2999-01-01"}, "needs": "make"}
    project = project_of(checkout, make={}, excused=excused)
    assert [job.decisive for job in jobs_of(project, 1, patterns=["excused"])] == [False]
    assert [job.decisive for job in jobs_of(project, 1)] == [True]


def test_history_sends_no_cell_to_the_idle_runner(checkout):
    project = project_of(checkout, conv={"skip": "away"}, train={"needs": "conv"}, unit={})
    for timings in (None, {"train": 3600.0, "unit": 5.0}):
        assert [job.runs_on for job in jobs_of(project, 2, timings=timings)] == [["default"]]
        first = select(project, Criteria(shard=(1, 2), timings=timings))
        assert [cell.id for cell in first.cells] == ["unit"]


def test_there_are_never_over_256_jobs(checkout):
    many = {"matrix": {"n": list(range(200))}}
    jobs = jobs_of(project_of(checkout, a=many, b={**many, "runner": "b"}, c={"runner": "c"}), 200)
    assert (len(jobs), sum(job.cells for job in jobs)) == (256, 401)
    project = project_of(checkout, a={"matrix": {"n": {n: {"runner": n} for n in range(257)}}})
    with pytest.raises(UsageError, match="257 runners"):
        jobs_of(project, 1)


def test_history_comes_only_from_an_earlier_run_of_this_branch(checkout, tmp_path, monkeypatch):
    project = project_of(checkout, a={})
    folders = [tmp_path / str(n) for n in range(3)]
    for folder in folders:
        write_plan_record(project, select(project, Criteria()), folder)
    assert RunStore(project.state).ids() == []
    old, right, wrong = folders
    output = tmp_path / "previous"
    with Artifacts() as github:
        env = {"GITHUB_RUN_ID": "50", "GITHUB_REF_NAME": "main", "GITHUB_BASE_REF": ""}
        for name, value in {**github.env, **env, "GH_TOKEN": "job-token"}.items():
            monkeypatch.setenv(name, value)
        github.add("h", wrong, 30, "main", from_fork=True)
        github.add("h", wrong, 31, "topic")
        github.add("h", wrong, 32, "main", expired=True)
        github.add("h", wrong, 50, "main")
        assert "no earlier run" in fetch_history("h", output)

        github.add("h", right, 20, "main")
        github.add("h", old, 10, "main")
        fetch_history("h", output)
        assert read_record(output).plan == read_record(right).plan

        # Or one bad archive would stop every later run.
        (wrong / PLAN_FILE).write_text("{")
        github.add("h", wrong, 40, "main")
        assert "could not be fetched and read" in fetch_history("h", tmp_path / "damaged")
        assert not (tmp_path / "damaged").exists()
        monkeypatch.setenv("GH_TOKEN", "expired")
        assert "401" in fetch_history("h", tmp_path / "refused")
