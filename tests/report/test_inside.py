"""Tests, steps, services and stacks, in the reports that must be short."""

import json
import re
import shlex
import sys

import pytest
from support.reporting import (
    RecordBuilder,
    as_github_shows,
    failed,
    record_with_300_failed_tests,
    record_with_markup_inside,
    rows_of,
    text_of,
)

from matrixkit.notify import lark, slack
from matrixkit.notify.message import compose, is_due
from matrixkit.report import actions, excerpts, failed_tests, formats, markdown, text
from matrixkit.report.invocation import Invocation


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    return record_with_300_failed_tests(tmp_path_factory.mktemp("night"))


def summary(record):
    return "\n".join(line.plain for line in text.summary(record, Invocation(), record.folder))


def errors_among(tmp_path, *tests):
    cases = [failed(*test) for test in tests]
    record = RecordBuilder(tmp_path).add("s", "failed", cases=cases).finish()
    return len(failed_tests.shared_errors(record.rows))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("assert 0.71 > 0.8", "assert nan > -1e-05"),
        ("shape [4, 16] is invalid", "shape [8, 2, 64] is invalid"),
        ("shape (4,) is invalid", "shape (4, 2) is invalid"),
        ("<Engine at 0x7f3a2c> is closed", "<Engine at 0xabcdef> is closed"),
        ("Tried to allocate 2.00 GiB on cuda:0", "Tried to allocate 512 MiB on cuda:1"),
        ("no /tmp/pytest-0/tmpab_c/w.bin", "no /tmp/pytest-1/tmpzz/w.bin"),
        ("no weights for llama", "no weights for qwen"),
        ("llama is not installed", "llama is not installed"),
    ],
)
def test_messages_that_differ_only_in_what_varies_are_one_error(tmp_path, first, second):
    assert errors_among(tmp_path, ("t[llama-1]", first), ("t[qwen-2]", second)) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("KeyError: 'rope'", "KeyError: 'bias'"),
        ("KeyError: 1", "IndexError: 1"),
        ("assert 1 > 2", "assert 1 == 2"),
        ("No module named 'vllm'", "No module named 'ray'"),
    ],
)
def test_other_messages_are_other_errors(tmp_path, first, second):
    assert errors_among(tmp_path, ("t[llama]", first), ("t[qwen]", second)) == 2


def test_300_failed_tests_fit_two_screens(night):
    shown = summary(night)
    assert len(shown.splitlines()) <= 100
    assert "300 failed tests in 12 cells, from 3 errors (12 new, 288 still failing)" in shown
    assert shown.index("KeyError: 'yarn'") < shown.index("RuntimeError: shape")
    for said in (
        "23 of 24 tests failed (1 new)",
        "layers.py:7 in attention, rank 1",
        "(all with engine=vllm)",
        "test_b.py::test_load[ma]",
        "matrixkit report . --format html > report.html",
    ):
        assert said in shown


def test_the_summary_shows_parts_stacks_and_a_cell_that_ran_no_test(night):
    shown = " ".join(summary(night).split())
    for said in (
        "| checking | F401 why: step lint: F401 command: ruff check . (ci.sh, line 3)",
        "step export failed 3s no ONNX | tracing | no ONNX step upload skipped teardown passed 1s",
        "why: no end after 4s; pytest was in test_a stacks:",
        "failed serve/8001, serve/8002 (service)",
        "rank 0 at train.py:3 in save ranks 1-3 at train.py:9 in reduce, inside dist.py:1 in wait",
        "skipped kernels 1s, no-tests, all skipped: no CUDA",
    ):
        assert said in shown
    assert "the launcher's summary" not in shown


def test_many_different_errors_stay_short_and_are_counted(tmp_path):
    words = (re.sub(r"\d", lambda digit: "ghijklmnop"[int(digit[0])], str(n)) for n in range(1200))
    cases = [failed(f"test_{word}", f"KeyError: {word}") for word in words]
    shown = summary(RecordBuilder(tmp_path).add("s", "failed", cases=cases).finish())
    assert len(shown.splitlines()) < 70
    assert "1200 failed tests in 1 cell; the first 1000 of each cell are from 1000 errors" in shown
    assert "and 984 more errors, in 984 tests" in shown


@pytest.mark.parametrize(
    "said",
    [
        {"reason": "no ONNX form; t failed: boom", "detail": "no ONNX form"},
        {"reason": "t failed: boom; the machine failed too: the disk is full", "detail": "boom"},
        {"reason": "t failed: boom: killed by SIGSEGV", "detail": "boom", "exit_code": 139},
    ],
)
def test_a_reason_that_says_more_than_the_tests_is_kept(tmp_path, said):
    cases = [failed("t", "boom")]
    builder = RecordBuilder(tmp_path).add("a", "failed", detail="boom", cases=cases)
    builder.add("b", "failed", log=b"exporting", cases=cases, **said)
    assert f"| exporting\n  why:    {said['reason']}" in summary(builder.finish())


def test_real_shards_are_reported_with_their_tests_and_services(checkout):
    checkout.write({"test_a.py": "import os\ndef test_b(): assert int(os.environ['MATRIX_N']) > 7"})
    run = f"{shlex.quote(sys.executable)} -m pytest"
    services = {"api": {"run": "echo loading; echo no weights; false", "ready": "false"}}
    suites = {
        "unit": {"run": run, "matrix": {"n": [1, 2]}},
        "s": {"run": "true", "services": services},
    }
    checkout.configure(suites=suites).commit()
    for shard in "12":
        checkout.run("--shard", f"{shard}/2", "--output", checkout.root.parent / "shards" / shard)

    shown = checkout.matrixkit("report", checkout.root.parent / "shards").exits(1).out

    assert "why:    2 of 2 tests failed" in shown
    assert "2 failed tests in 2 cells, from 1 error" in shown
    assert "| > " in shown
    assert "no weights" in (checkout.root / re.search("its log: (.*)", shown)[1]).read_text()
    assert (
        "test_a.py::test_b"
        in checkout.matrixkit("why", "unit/1", "--from", checkout.root.parent / "shards").out
    )


def test_a_short_excerpt_keeps_the_evidence(tmp_path):
    lines = (*"abcdefgh", "KeyError: 1", *"stuvwxyz")
    record = (
        RecordBuilder(tmp_path).add("a", "failed", detail="KeyError: 1", excerpt=lines).finish()
    )
    assert excerpts.excerpt(record, record.results["a"], 4) == ["h", "KeyError: 1", "s", "t"]


def test_markdown_groups_cells_and_tests(night):
    page = as_github_shows(markdown.render(night, Invocation()))
    broke = rows_of(page.find("table"))
    assert [row[-1] for row in broke[1:3]] == [
        "300 of 312 tests failed (12 new)",
        "step lint: F401 · command: ruff check . (ci.sh, line 3) · step export: no ONNX",
    ]
    assert broke[3][1] == "serve/8001, serve/8002"
    paragraphs = [text_of(each) for each in page.findall("p")]
    assert "12 failures in 12 cells, new: KeyError: 'yarn'" in paragraphs
    assert ["❌ failed", "step export", "3s", "no ONNX"] in rows_of(page)
    assert "kernels ran no test: all skipped: no CUDA" in map(text_of, page.iter("li"))
    assert "ranks 1-3 at train.py:9 in reduce" in text_of(page)


def test_each_error_is_annotated_at_its_line(night, capfd):
    actions.annotate(night)
    lines = capfd.readouterr().out.splitlines()
    assert len(lines) == 8
    title = "264 failures in 12 cells%2C still failing"
    assert lines[5].startswith(f"::error file=layers.py,line=7,title={title}::RuntimeError: shape")
    assert lines[7] == "::warning title=kernels%3A skipped (no-tests)::all skipped: no CUDA"


def test_a_message_names_the_tests_by_error(night):
    message = compose(night, "nightly")
    first, second, *_, last, untested = message.shown
    assert (untested.names, untested.reason) == ("kernels", "all skipped: no CUDA")
    assert (first.names, first.facts) == ("test_c.py::test_rope", "12 failures in 12 cells · new")
    assert second.reason.endswith("is invalid at layers.py:7 in attention, rank 1")
    assert "rank 0 at train.py:3 in save; ranks 1-3 at train.py:9 in reduce" in last.reason
    assert len(message.shown) == 8


@pytest.mark.parametrize(("new", "is_change"), [({"t"}, True), (set(), False)])
def test_a_new_failure_in_a_cell_that_was_red_is_a_change(tmp_path, new, is_change):
    builder = RecordBuilder(tmp_path)
    builder.add("a", "failed", trend="still", cases=[failed("t", "boom")], new=new)
    assert is_due("change", builder.finish(), None) is is_change


def test_names_and_messages_stay_text(tmp_path, capfd):
    record = record_with_markup_inside(tmp_path)
    assert not re.search("[\x00\x1b]|^::", summary(record), re.MULTILINE)

    page = as_github_shows(markdown.render(record, Invocation()))
    for code in page.iter("code"):
        code.text = ""
    assert "injected" not in text_of(page)

    message = compose(record, "nightly")
    assert "<" not in json.dumps(slack.body(message, None, mentions=True))
    assert "<at" not in json.dumps(lark.body(message, None, mentions=True))

    actions.annotate(record)
    annotations = capfd.readouterr().out
    assert [line.split()[0] for line in annotations.splitlines()] == [*["::error"] * 2, "::warning"]
    assert "##[" not in annotations

    for name in formats.DOCUMENTS:
        formats.write(name, record, Invocation())
        assert not re.search(r"^\s*::|##\[|\x1b", capfd.readouterr().out, re.MULTILINE), name
