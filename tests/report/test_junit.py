import tracemalloc
from xml.etree import ElementTree

import pytest
from support.reporting import (
    MARKUP,
    RecordBuilder,
    failed,
    record_full_of_markup,
    record_with_300_failed_tests,
    record_with_markup_inside,
)

from matrixkit.model.settings import Quarantine
from matrixkit.report import junit
from matrixkit.report.invocation import Invocation

# What the schema of Jenkins's xUnit plugin allows.
ATTRIBUTES = {
    "testsuites": {"name", "tests", "failures", "errors", "time"},
    "testsuite": {"name", "tests", "failures", "errors", "time", "skipped", "timestamp"},
    "testcase": {"name", "classname", "time"},
    "system-out": set(),
    "stackTrace": set(),
    **{tag: {"type", "message"} for tag in ("failure", "error", "skipped")},
    **{a + b: {"type", "message"} for a in ("flaky", "rerun") for b in ("Failure", "Error")},
}


def parsed(record):
    root = ElementTree.fromstring("".join(junit.render(record, Invocation())).encode())
    for element in root.iter():
        assert set(element.attrib) <= ATTRIBUTES[element.tag]
    for group in (root, *root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            assert int(group.get(count)) == len(list(group.iter(tag)))
    for suite in root:
        assert int(suite.get("skipped")) == len(list(suite.iter("skipped")))
    return root


def children(root):
    return {case.get("name"): [child.tag for child in case] for case in root.iter("testcase")}


def test_each_way_of_ending_has_its_element(tmp_path):
    builder = RecordBuilder(tmp_path).add("s/missing")
    for status in ("passed", "failed", "timeout", "error", "skipped", "cancelled"):
        builder.add(f"s/{status}", status)
    builder.add("s/flaky", "error", "failed", "passed").add(
        "s/retried", "error", "timeout", "failed"
    )
    builder.add("s/excused", "failed", "failed", quarantined=True)
    builder.add("s/unexcused", "error", quarantined=True)
    assert children(parsed(builder.finish())) == {
        "s/missing": ["error"],
        "s/passed": ["system-out"],
        "s/failed": ["failure"],
        "s/timeout": ["failure"],
        "s/error": ["error"],
        "s/skipped": ["skipped"],
        "s/cancelled": ["error"],
        "s/flaky": ["flakyError", "flakyFailure", "system-out"],
        "s/retried": ["failure", "rerunError", "rerunFailure"],
        "s/excused": ["skipped"],
        "s/unexcused": ["error"],
    }


def test_a_failure_tells_its_story_in_the_text_that_gitlab_shows(tmp_path):
    said = {"reason": "KeyError: 1", "trend": "new", "settings": {"owners": ("rl-team",)}}
    root = parsed(
        RecordBuilder(tmp_path).add("qwen2.5/a", "failed", log=b"one\ntwo", **said).finish()
    )
    case = root.find("testsuite/testcase")
    assert case.attrib == {"name": "qwen2.5/a", "classname": "qwen2_5", "time": "1.000"}
    assert case[0].attrib == {"type": "failed", "message": "KeyError: 1"}
    lines = case[0].text.splitlines()
    assert {"status: failed (new)", "why: KeyError: 1", "owners: rl-team"} <= set(lines)
    assert lines[-4:] == ["rerun: matrixkit run qwen2.5/a", "", "one", "two"]


@pytest.mark.parametrize(
    ("status", "quarantined", "ending", "said"),
    [
        ("skipped", False, {}, "every cell was skipped"),
        ("passed", True, {}, "nothing was proven"),
        ("failed", True, {}, "nothing was proven"),
        ("passed", False, {"interrupted": True}, "interrupted"),
        ("passed", False, {"killed": True}, "the run was killed"),
        ("passed", False, {"fault": "the disk is full"}, "the disk is full"),
    ],
)
def test_a_run_that_is_not_green_has_a_red_case(tmp_path, status, quarantined, ending, said):
    record = RecordBuilder(tmp_path).add("s", status, quarantined=quarantined).finish(**ending)
    (error,) = parsed(record).iter("error")
    assert said in error.get("message")


def test_a_quarantined_failure_leaves_a_green_run_green(tmp_path):
    settings = {"quarantine": Quarantine(reason="driver bug", until="2099-01-01")}
    builder = RecordBuilder(tmp_path).add("s/a", "passed")
    root = parsed(builder.add("s/b", "failed", quarantined=True, settings=settings).finish())
    assert children(root) == {"s/a": ["system-out"], "s/b": ["skipped"]}
    assert "quarantine: driver bug (until 2099-01-01)" in root.find(".//skipped").text


def test_a_rightly_empty_run_has_one_skipped_case(tmp_path):
    root = parsed(RecordBuilder(tmp_path).finish(empty_because="no cell is affected"))
    assert children(root) == {"the run as a whole": ["skipped"]}
    assert "no cell is affected" in root.find(".//skipped").get("message")


def test_text_in_every_field_stays_text(tmp_path):
    root = parsed(record_full_of_markup(tmp_path))
    for element in (root.find(".//failure"), root.find(".//flakyFailure")):
        assert element.get("message") == MARKUP
    assert root.find(".//stackTrace").text.endswith(f"::stop-commands::y\nz ##[error]z\n{MARKUP}")


def test_each_test_is_a_case_beside_its_cell(tmp_path):
    root = parsed(record_with_300_failed_tests(tmp_path))
    unit = root.find("testsuite[@name='unit']")
    assert (unit.get("tests"), unit.get("failures"), unit.get("time")) == ("324", "312", "12.000")
    own, passing, failing = unit[:3]
    assert own.get("name") == passing.get("classname") == "unit/vanilla/fp32"
    assert (passing.get("name"), len(passing)) == ("test_a.py::test_fine", 0)
    assert failing[0].text.splitlines() == [
        "why: RuntimeError: shape [0, 64] is invalid",
        "at: layers.py:7 in attention, rank 1",
        "trend: still failing",
        "",
        "    attention(0)",
        "E   RuntimeError: shape",
    ]
    skips = root.findall("testsuite[@name='kernels']/testcase/skipped")
    assert [each.get("message") for each in skips] == ["all skipped: no CUDA", "no CUDA"]


def test_the_tests_of_a_quarantined_cell_leave_a_green_run_green(tmp_path):
    builder = RecordBuilder(tmp_path).add("a", "passed")
    builder.add("b", "failed", quarantined=True, cases=[failed("t", "boom")])
    assert children(parsed(builder.finish()))["t"] == ["skipped"]


def test_failed_tests_are_named_though_their_file_is_cut_short(tmp_path):
    cases = [failed("t1", "boom"), failed("t2", "bang")]
    record = RecordBuilder(tmp_path).add("a", "failed", cases=cases).finish()
    file = record.file(record.results["a"].tests.file)
    file.write_bytes(file.read_bytes()[:-9])
    assert children(parsed(record)) == {name: ["failure"] for name in ("a", "t1", "t2")}


def test_the_names_of_tests_stay_text(tmp_path):
    case = parsed(record_with_markup_inside(tmp_path))[0][1]
    assert case.get("name").startswith(f"{MARKUP}\n::error::x ##[error]y")


def test_logs_that_swell_when_escaped_stay_under_the_limit_of_gitlab(tmp_path):
    (log := tmp_path / "log").write_bytes((b"&" * 400 + b"\n") * 100 + b"the end")
    builder = RecordBuilder(tmp_path / "record")
    for number in range(250):
        builder.add(f"s/{number}", "failed", log=log)
    document = "".join(junit.render(builder.finish(), Invocation()))
    assert len(document.encode()) < 15_000_000
    assert document.count("the end</failure>") == 250


def test_tests_are_written_as_they_are_read(tmp_path):
    cases = [failed(f"t{number}", "boom", details="a line " * 60) for number in range(5000)]
    record = RecordBuilder(tmp_path).add("s", "failed", cases=cases).finish()
    tracemalloc.start()
    size = sum(map(len, junit.render(record, Invocation())))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 4
