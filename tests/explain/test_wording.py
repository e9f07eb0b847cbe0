"""Explanations go by fields and typed values, and not by how matrixkit's messages are worded."""

import pytest
from support.explaining import blame, culprit_of

from matrixkit.explain.failure_matching import is_same_failure
from matrixkit.explain.recorded_cell import find_recorded_cell
from matrixkit.model.errors import BuildError, UsageError
from matrixkit.model.result import Outcome, Status
from matrixkit.plan import patterns


def test_a_steps_title_is_no_part_of_its_failure(checkout, tmp_path):
    title = "true 'note: a title with a colon and then a great many more words than any error'"
    step = {"run": [title, f"cat {tmp_path}/error; exit 1"]}
    checkout.configure(suites={"s": {"host": True, "setup": [step], "run": "true"}}).commit()
    (tmp_path / "error").write_text("no compiler")
    checkout.run().exits(1)

    assert "ended as recorded" in checkout.matrixkit("repro", "s").exits(1).text
    (tmp_path / "error").write_text("bad wheel")
    assert "ended otherwise than recorded" in checkout.matrixkit("repro", "s").exits(1).text


def build_failure(wording, detail):
    return Outcome.of_error(BuildError(wording.format(detail), detail=detail))


@pytest.mark.parametrize("wording", ["the image build failed: {}", "build: error: {}", "[{}]"])
def test_rewording_a_failure_changes_no_comparison(wording):
    recorded = build_failure("the image build failed: {}", "gcc: not found")
    assert is_same_failure(recorded, build_failure(wording, "gcc: not found"))
    assert not is_same_failure(recorded, build_failure(wording, "make: not found"))


@pytest.mark.parametrize(
    "opening", ["set-up: pip install .: ", "set-up: echo 'a: b': ", "the image build failed: "]
)
def test_a_record_from_before_the_detail_field_is_still_compared(opening):
    old = Outcome(status=Status.FAILED, cause="setup", reason=f"{opening}gcc: not found")
    assert is_same_failure(old, build_failure("[{}]", "gcc: not found"))
    assert not is_same_failure(old, build_failure("[{}]", "make: not found"))


def test_a_broken_script_is_not_confused_with_a_file_whose_name_begins_its_message(checkout):
    discover = {"root": "s", "dirs": "*", "script": "test.sh"}
    checkout.configure(suites={"s": {"host": True, "discover": discover}})
    checkout.write({"s/my demo/test.sh": "true\n"}).commit()
    checkout.run().exits(0)
    culprit = checkout.write({"s/my demo/test.sh": ""}).commit()
    checkout.write({"s/my": "unrelated"}).commit()
    checkout.run().exits(1)

    assert culprit_of(blame(checkout, checkout.ids()[0], "--repeat", "1"))[3] == culprit


def test_the_hint_for_an_unknown_cell_needs_no_other_message(checkout, monkeypatch):
    checkout.configure(suites={"train": {"host": True, "run": "true"}})
    checkout.run("--output", "out").exits(0)
    monkeypatch.setattr(patterns, "nearest", lambda *_: "not found; try something else")
    with pytest.raises(UsageError) as raised:
        find_recorded_cell("trian", [checkout.root / "out"], "out")
    assert raised.value.fix == "run it first, or check the name: the nearest id is train"
    with pytest.raises(UsageError) as raised:
        find_recorded_cell("tr*", [checkout.root / "out"], "out")
    assert raised.value.fix == "name one cell, not a suite or a pattern: train"
