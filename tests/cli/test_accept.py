"""Golden values from the first red run to `accept`, as a user meets them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.reporting import RecordBuilder, curve

from matrixkit.cli.commands.accept import accept
from matrixkit.cli.main import parse
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Metric
from matrixkit.record.curves import curves_file

CONFIG = r"""
defaults:
  host: true
  pass_env: SECOND
  metrics: {loss: {pattern: 'step (?P<step>\d+) loss (\S+)', max: 5, tolerance: 1%}}
suites:
  train:
    run: bash train.sh
    golden: "golden/${{ matrix.model }}.json"
    matrix: {model: [a, b]}
"""
TRAIN = """
mkdir -p golden
echo "{\\"loss\\": [3, ${1:-${SECOND:-2}}]}" > "golden/$MATRIX_MODEL.json"
echo step 10 loss 3
echo step 20 loss "${1:-${SECOND:-2}}"
"""


def golden(checkout, name):
    return json.loads((checkout.root / f"golden/{name}.json").read_text())


def test_a_curve_is_accepted_held_and_accepted_again_from_shards(checkout, tmp_path):
    """Each cell also writes the values that it prints into its own copy of the golden file."""
    checkout.configure(CONFIG).write({"train.sh": TRAIN, "golden/b.json": '{"other": [1]}'})
    checkout.commit()
    first = checkout.run().exits(1)
    assert "the golden file is absent: golden/a.json" in first.out
    assert "run: matrixkit accept train/a\n" in first.out

    checkout.run("train/a", "--", 4).exits(1)
    assert "loss: new, 2 points: 3, 2" in checkout.matrixkit("accept").exits(0).out
    assert (checkout.root / "golden/a.json").read_text() == (
        '{\n  "loss": [\n    3.0,\n    2.0\n  ]\n}\n'
    )
    assert golden(checkout, "b") == {"other": [1], "loss": [3, 2]}
    checkout.commit()
    checkout.run(env={"SECOND": "2.02"}).exits(0)

    for shard in (1, 2):
        output = tmp_path / f"downloads/shard-{shard}"
        checkout.run("--shard", f"{shard}/2", "--output", output, env={"SECOND": "2.5"}).exits(1)
    shutil.rmtree(checkout.root / ".matrixkit")
    summary = checkout.matrixkit("report", output.parent).exits(1).out
    assert summary.count("is off its golden values: point 2 of 2 (step 20) is 2.5, not within") == 1
    assert "run: matrixkit accept train/a train/b\n" in summary
    report = checkout.report(output.parent)
    stored = json.loads(Path(report["path"], report["cells"][1]["curves"]).read_text())
    loss = stored["curves"]["loss"]
    assert (loss["values"], loss["golden"], loss["first_off"]) == ([3, 2.5], [3, 2], 2)

    done = checkout.matrixkit("accept", "train/b", "--from", output.parent).exits(0)
    assert ["2", "2", "2.5", "+25%"] in [line.split() for line in done.out.splitlines()]
    assert [golden(checkout, name)["loss"] for name in "ab"] == [[3, 2], [3, 2.5]]


def test_only_a_cell_that_is_otherwise_sound_is_accepted(checkout):
    prints = "echo loss 2; echo loss 1"
    suites = {
        "sound": {"run": prints},
        "crashed": {"run": f"{prints}; exit 3"},
        "disguised": {
            "run": f"{prints}; exit 3",
            "log_rules": {"pattern": "loss", "cause": "metric"},
        },
        "nan": {"run": "echo loss nan; echo loss 1"},
        "high": {"run": "echo loss 9"},
        "forbidden": {"run": prints, "forbid": "loss 2"},
        "secret": {"run": 'echo "loss $PIN"; echo loss 1', "secrets": "PIN"},
        "pinned": {"run": prints, "ref": "HEAD"},
        "skipped": {"run": prints, "skip": "slow"},
    }
    metrics = {"loss": {"pattern": r"loss (\S+)", "max": 5, "tolerance": 0}}
    suites = {name: {**each, "golden": f"golden/{name}.json"} for name, each in suites.items()}
    checkout.configure(defaults={"host": True, "metrics": metrics}, suites=suites).commit()
    checkout.write({"golden/pinned.json": '{"loss": [2, 1]}'})
    checkout.run(env={"PIN": "86753.09"}).exits(1)
    cells = checkout.cells()
    assert "the revision that the cell runs has no golden/pinned.json" in cells["pinned"]["reason"]
    assert [name for name, cell in cells.items() if not cell["curves"]] == ["skipped"]

    done = checkout.matrixkit("accept").exits(1)

    assert sorted(os.listdir(checkout.root / "golden")) == ["pinned.json", "sound.json"]
    assert done.err.count("is not accepted") == 6
    assert "point 1 of the metric loss holds a secret" in done.err
    assert "no values for the skipped skipped" in done.err


class Project:
    """Made-up records, and `accept` in this process."""

    def __init__(self, checkout, capsys):
        self.checkout = checkout.configure(suites={"a": {"run": "true"}, "b": {"run": "true"}})
        self.root = checkout.root
        self.builder = RecordBuilder(checkout.root.parent / "record")
        self._capsys = capsys

    def add(self, cell_id, values, path="g.json", status="failed", **settings):
        settings |= {"golden": path, "metrics": {"loss": Metric(pattern="", tolerance="1%")}}
        curves = {"loss": curve(values)}
        self.builder.add(cell_id, status, cause="metric", curves=curves, settings=settings)
        return self

    def accept(self, *words):
        self.builder.finish()
        return self.accept_latest("--from", str(self.builder.folder), *words)

    def accept_latest(self, *words):
        args = parse(["accept", "--config", str(self.root / "matrixkit.yaml"), *words])
        args.quiet = False
        status = accept(args)
        return status, "".join(self._capsys.readouterr())

    def keep_as_run(self, run_id):
        plan = self.builder.finish().folder / "matrixkit-plan.json"
        for path in (plan, *plan.parent.glob("cells/*/result.json")):
            path.write_text(path.read_text().replace('"run_id":"run"', f'"run_id":"{run_id}"'))
        shutil.move(plan.parent, self.root / ".matrixkit/runs" / run_id)
        self.builder = RecordBuilder(plan.parent)

    def values(self, path="g.json"):
        return json.loads((self.root / path).read_text())["loss"]


@pytest.fixture
def project(checkout, capsys):
    return Project(checkout, capsys)


def test_a_long_difference_is_short_and_a_dry_run_writes_nothing(project):
    project.checkout.write({"g.json": json.dumps({"loss": [1] * 5000})})
    values = [1.001] * 1999 + [1.02] * 1000 + [9.0] + [1.02] * 1000
    status, said = project.add("a", values).accept("--dry-run")
    assert (status, project.values()) == (0, [1] * 5000)
    rows = [" ".join(line.split()) for line in said.splitlines()]
    assert len(rows) < 16
    assert "loss: 4000 of 4000 points changed, 2001 by more than 1%" in rows
    assert {"2000 1 1.02 +2% first off", "3000 1 9 +800% largest"} < set(rows)
    assert "1000 points removed at the end" in said

    assert project.accept()[0] == 0
    assert project.values() == values
    assert project.accept() == (
        0,
        "nothing to accept: the golden files have these values already\n",
    )


def test_cells_that_share_a_file_must_agree(project):
    project.add("a", [1.0]).add("b", [1.008]).add("c", [1.016])
    assert project.accept()[0] == 0
    assert project.values() == [1.008]

    status, said = project.add("d", [2.0]).add("e", [1.0, 1.0]).accept("a", "d")
    assert (status, project.values()) == (1, [1.008])
    assert "point 1 is 2 in d, not within 1% of 1 in a" in said
    assert "a ends at point 1, and e at 2" in project.accept("a", "e")[1]


@pytest.mark.parametrize(
    "content",
    ['{"other": [1],\n<<<<<<< HEAD', "[1]", '{"loss": {"1": 2}}', "version https://git-lfs"],
)
def test_a_file_that_is_not_understood_is_left_alone(project, content):
    project.checkout.write({"g.json": content})
    status, said = project.add("a", [1.0]).accept()
    assert (status, (project.root / "g.json").read_text()) == (1, content)
    assert "g.json" in said


def test_a_record_cannot_write_outside_the_source(project, tmp_path):
    project.checkout.write({"file": "", "real/keep": "", ".gitignore": "hidden.json"}).commit()
    os.symlink(tmp_path, project.root / "out")
    os.symlink("real/g.json", project.root / "link.json")
    os.symlink("loop", project.root / "loop")
    outside = ["../x.json", str(tmp_path / "x.json"), "out/x.json", ".git/x.json"]
    for number, path in enumerate([*outside, ".", "a\0b", "real", "file/x.json", "loop", "***"]):
        project.add(f"bad{number}", [1.0], path)
    project.add("other", [1.0], "x.json", repo="elsewhere").add("late", [1.0], "x.json", "timeout")
    project.add("linked", [1.0], "link.json").add("hidden", [1.0], "hidden.json")

    status, said = project.accept()

    assert status == 1
    assert said.count("error: ") == 12
    assert not list(tmp_path.rglob("x.json"))
    assert (project.root / "link.json").is_symlink()
    assert project.values("real/g.json") == [1]
    assert "no run sees hidden.json while git ignores it" in said


def test_a_cell_that_never_started_points_to_its_need(project):
    settings = {"golden": "g.json", "metrics": {"loss": Metric(pattern="", tolerance="1%")}}
    project.builder.add("a", "cancelled", cause="needs", reason="it needs b", settings=settings)
    status, said = project.accept()
    assert status == 1
    assert "it needs b\n  fix: mend that cell" in said


def test_a_record_without_its_points_is_refused(project):
    project.add("a", [1.0]).add("b", [1.0])
    (project.builder.folder / curves_file("a", 1)).unlink()
    damaged = project.builder.folder / curves_file("b", 1)
    damaged.write_text(damaged.read_text().replace("1%", "junk"))
    status, said = project.accept()
    assert (status, said.count("lacks the points of the metric loss")) == (1, 2)


def test_an_earlier_run_neither_undoes_an_edit_nor_speaks_for_a_removed_cell(project):
    with pytest.raises(UsageError, match="nothing to accept: this project has no run yet"):
        project.accept_latest()
    project.add("a", [1.0], "a.json").add("old", [1.0], "b.json")
    project.keep_as_run("20300101-000000-aaaaaa")
    project.add("b", [2.0], "b.json").keep_as_run("20300102-000000-aaaaaa")
    project.checkout.write({"a.json": '{"loss": [5]}'})

    status, said = project.accept_latest()

    assert (status, project.values("a.json"), project.values("b.json")) == (1, [5], [2])
    assert "insist with --from 20300101-000000-aaaaaa" in said
    assert project.accept_latest("a", "--from", "20300101-000000-aaaaaa")[0] == 0
    assert project.values("a.json") == [1]
