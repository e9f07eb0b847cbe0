import json
import shutil

import pytest
from support.checkout import Checkout

CONFIG = """
suites:
  gpu: {run: 'echo "in $MATRIX_N"', runner: gpu, matrix: {n: [1, 2]}}
  tpu: {run: test -z "$BROKEN", runner: tpu, pass_env: BROKEN}
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Records of one commit's shards, and of strangers to them."""
    top = tmp_path_factory.mktemp("shards")
    checkout = Checkout(top / "project", top).configure(CONFIG)
    checkout.commit()

    def record(name, *words, **env):
        checkout.run(*words, "--output", top / "records" / name, env=env)

    record("1", "--shard", "1/2")
    record("2", "--shard", "2/2")
    record("again", "--shard", "1/2", BROKEN="1")
    record("thirds", "--shard", "2/3")
    record("altered", "--shard", "2/2", "--set", "timeout=1m")
    record("pipeline", "--shard", "2/2", GITHUB_RUN_ID="7")
    record("gpu", "--runner", "gpu", "--shard", "1/2")
    record("tpu", "--runner", "tpu")
    checkout.commit("later")
    record("commit", "--shard", "2/2")
    return top / "records"


@pytest.fixture
def gather(made, checkout):
    """Copies records to a folder with no project, as a CI job downloads them."""

    def copy(*names):
        for name in names:
            shutil.copytree(made / name, checkout.root / "shards" / f"artifact-{name}" / "record")
        return checkout.root / "shards"

    return copy


def test_shards_merge_into_one_green_run_whose_logs_can_be_found(checkout, gather):
    gather("1", "2")

    assert "PASSED  3 cells: 3 passed" in checkout.matrixkit("report", "shards").exits(0).out
    outputs = {name: cell["output"] for name, cell in checkout.cells("shards").items()}
    assert outputs == {"gpu/1": "in 1\n", "gpu/2": "in 2\n", "tpu": ""}


def test_a_green_record_does_not_hide_the_records_below_it(checkout, made):
    shutil.copytree(made / "1", checkout.root / "out")
    shutil.copytree(made / "2", checkout.root / "out" / "second")
    shutil.copytree(made / "again", checkout.root / "out" / "cells" / "left-by-a-cell")
    (checkout.root / "out" / "latest").symlink_to(".")
    said = checkout.matrixkit("report", "out").exits(0).out
    assert "PASSED  3 cells" in said
    assert "latest" not in said
    checkout.configure(CONFIG)
    assert "is part of the record" in checkout.run("--output", "out/setup/x").exits(2).err

    shutil.copytree(made / "again", checkout.root / "out" / "red")
    assert "are not shards of one run" in checkout.matrixkit("report", "out").exits(2).text


def test_one_green_shard_of_two_is_no_verdict(checkout, gather):
    gather("1")

    checkout.matrixkit("report", "shards").exits(3)
    assert checkout.statuses("shards") == {"gpu/1": "passed", "gpu/2": "missing", "tpu": "passed"}


@pytest.mark.parametrize("file", ["matrixkit-plan.json", "end.json", "cells/*/result.json"])
@pytest.mark.parametrize("damage", ["cut", "delete"])
def test_a_damaged_shard_is_never_green(checkout, gather, file, damage):
    (path,) = (gather("1", "2") / "artifact-2/record").glob(file)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    else:
        path.unlink()

    assert "NO VERDICT" in checkout.matrixkit("report", "shards").exits(3).out


def test_a_result_from_another_run_does_not_count(checkout, gather, made):
    shards = gather("1", "2")
    shutil.copytree(made / "commit/cells", shards / "artifact-2/record/cells", dirs_exist_ok=True)

    assert checkout.statuses("shards")["gpu/2"] == "missing"


@pytest.mark.parametrize(
    ("stranger", "message"),
    [
        ("commit", "different commits"),
        ("altered", "different plans"),
        ("pipeline", "different CI runs"),
        ("thirds", "split into 2 and into 3"),
        ("again", "both were to run"),
    ],
)
def test_a_foreign_shard_is_refused(checkout, gather, stranger, message):
    gather("1", stranger)

    assert message in checkout.matrixkit("report", "shards").exits(2).err


def test_runners_parts_are_read_against_the_whole_selection(checkout, gather, made):
    gather("gpu", "tpu")

    assert checkout.statuses("shards") == {"gpu/1": "passed", "gpu/2": "missing", "tpu": "passed"}
    assert checkout.statuses(made / "tpu") == {"tpu": "passed"}


def test_against_gives_trends_and_counts_no_run_twice(checkout, made):
    def compared(run, other):
        cell = checkout.cells(made / run, "--against", made / other)["tpu"]
        return cell["trend"], [each["status"] for each in cell["history"]["runs"]]

    assert compared("again", "1") == ("new", ["passed"])
    assert compared("again", "again") == ("new", ["passed"])
    # That later run has this one in its own history.
    assert compared("1", "again") == ("fixed", ["failed"])
    # The first of a folder's runs has none before it.
    assert compared("1", ".") == (None, [])


def test_a_newer_format_is_refused_not_misread(checkout, gather):
    plan = gather("1") / "artifact-1/record/matrixkit-plan.json"
    plan.write_text(json.dumps({**json.loads(plan.read_text()), "format": 99}))

    assert "upgrade matrixkit" in checkout.matrixkit("report", "shards").exits(2).err


def test_a_record_cannot_point_outside_itself(checkout, gather):
    checkout.write({"private": "not for the report\n"})
    for path in gather("again").glob("*/record/cells/*/result.json"):
        stored = json.loads(path.read_text())
        stored["result"]["attempts"][0]["log"] = "../../../private"
        path.write_text(json.dumps(stored))

    assert "not for the report" not in checkout.matrixkit("report", "shards").exits(1).out


def test_an_empty_shard_is_green_and_says_so(checkout):
    done = checkout.configure(CONFIG).run("--shard", "4/4").exits(0)

    assert "nothing to run: shard 4/4 has no cell" in done.out
    checkout.matrixkit("report").exits(3)


@pytest.mark.parametrize("name", ["empty", "no/such", ""])
def test_a_name_that_holds_no_record_is_an_error(checkout, name):
    (checkout.root / "empty").mkdir()

    assert checkout.matrixkit("report", name).exits(2).err.startswith("matrixkit: error:")


def test_shards_of_different_uncommitted_code_are_not_one_run(checkout, tmp_path):
    checkout.configure(suites={"s": {"run": "sh script", "matrix": {"n": [1, 2]}}})
    checkout.write({"script": "exit 1"}).commit()
    checkout.write({"script": 'test "$MATRIX_N" = 1'})
    checkout.run("--shard", "1/2", "--output", tmp_path / "first").exits(0)
    checkout.write({"run.log": "untracked"})
    checkout.run("--shard", "2/2", "--output", tmp_path / "same").exits(1)
    checkout.write({"script": 'test "$MATRIX_N" = 2'})
    checkout.run("--shard", "2/2", "--output", tmp_path / "edited").exits(0)

    refused = checkout.matrixkit("report", tmp_path / "first", tmp_path / "edited").exits(2)

    assert "their uncommitted edits differ" in refused.err
    assert (
        "git does not track" in checkout.report(tmp_path / "first", tmp_path / "same")["notes"][0]
    )


def test_a_runner_whose_records_are_all_lost_is_missing(checkout, gather):
    gather("tpu")

    said = checkout.matrixkit("report", "shards").exits(3).out

    assert "no result came back for the cells of some runners (gpu)" in said
    assert checkout.statuses("shards") == {"gpu/1": "missing", "gpu/2": "missing", "tpu": "passed"}
    checkout.matrixkit("report", "shards", "--runner", "tpu").exits(0)
    checkout.matrixkit("report", "shards", "--runner", "gpu").exits(3)
    assert "choose from" in checkout.matrixkit("report", "shards", "--runner", "x").exits(2).err


def test_one_runners_record_is_green_only_where_it_is_meant_alone(checkout, made):
    ci = {"CI": "true"}
    checkout.configure(CONFIG).run("--runner", "tpu", "--output", "out", env=ci).exits(0)

    for words in ((), ("out",)):
        said = checkout.matrixkit("report", *words, env=ci).exits(0).out
        assert "leaves out the cells for other runners: gpu" in said
    # As a job finds it that was to download every runner's record, and got one.
    checkout.matrixkit("report", made / "tpu", env=ci).exits(3)


def test_shards_with_different_arguments_are_not_one_run(checkout, tmp_path):
    # With a host variable, the shards' settings are not compared.
    suite = {"run": "echo", "env": {"A": "${{ env.A || 'a' }}"}, "matrix": {"n": [1, 2]}}
    checkout.configure(suites={"s": suite}).commit()
    checkout.run("--shard", "1/2", "--output", tmp_path / "whole").exits(0)
    checkout.run("--shard", "2/2", "--output", tmp_path / "part", "--", "-k", "smoke").exits(0)

    refused = checkout.matrixkit("report", tmp_path / "whole", tmp_path / "part").exits(2)
    assert "different arguments" in refused.err


def test_a_name_that_no_file_can_have_is_an_error(checkout):
    checkout.configure(suites={"s": {"run": "true"}}).run().exits(0)
    assert "internal" not in checkout.matrixkit("report", "x" * 300).exits(2).err
