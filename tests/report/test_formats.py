"""`matrixkit report --format`, from the command line."""

import json
import os
import re
from xml.etree import ElementTree

from support.reporting import MARKUP, NOISE, RecordBuilder, as_github_shows, rows_of, text_of

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
WORKFLOW_COMMAND = re.compile(r"^\s*::|##\[", re.MULTILINE)


def test_a_real_run_as_each_document_is_utf8_and_exits_with_the_verdict(checkout):
    (checkout.root / "noise").write_bytes(NOISE)
    run = 'cat noise; [ "$MATRIX_ENGINE" = vanilla ]'
    suite = {"host": True, "run": run, "matrix": {"engine": ["vanilla", "vllm"]}}
    checkout.configure(suites={"grpo": suite}).run().exits(1)
    reports = {
        name: checkout.matrixkit("report", "--format", name, env=ASCII_LOCALE).exits(1).out
        for name in ("json", "junit", "markdown", "html")
    }
    assert json.loads(reports.pop("json"))["totals"] == {"passed": 1, "failed": 1}
    for name, report in reports.items():
        assert "日本語" in report, name
        assert "matrixkit run grpo/vllm" in report, name
        assert not WORKFLOW_COMMAND.search(report), name


def test_300_failures_with_a_megabyte_of_hostile_output_each(checkout, tmp_path):
    (log := tmp_path / "log").write_bytes(NOISE * (2**20 // len(NOISE) + 1))
    builder = RecordBuilder(tmp_path / "record")
    for number in range(300):
        builder.add(f"s/{number // 10}/{number % 10}", "failed", log=log, reason=MARKUP)
    folder = builder.finish().folder

    junit = checkout.matrixkit("report", folder, "--format", "junit").exits(1).out
    failures = list(ElementTree.fromstring(junit.encode()).iter("failure"))
    assert len(failures) == 300
    assert all(failure.text.endswith(f"\n{MARKUP}") for failure in failures)

    markdown = checkout.matrixkit("report", folder, "--format", "markdown").exits(1).out
    assert len(markdown.encode()) < 2**20
    page = as_github_shows(markdown)
    assert text_of(page.find("p")) == "300 cells: 300 failed in 1m"
    assert [row[-1] for row in rows_of(page.find("table"))[1:]] == [MARKUP] * 300
    assert text_of(page.findall("details/pre")[-1]).endswith(f"\n{MARKUP}\n")
    assert not {"script", "img", "a"} & {element.tag for element in page.iter()}


def test_a_report_that_cannot_be_written_is_not_green(checkout, tmp_path):
    folder = RecordBuilder(tmp_path / "record").add("a", "passed").finish().folder
    with open("/dev/full", "wb") as full:
        process = checkout.start("matrixkit", "report", folder, "--format", "junit", stdout=full)
    assert b"cannot write the report: No space left" in process.communicate()[1]
    assert process.returncode == 3


def test_a_reader_that_has_gone_does_not_change_the_verdict(checkout, tmp_path):
    folder = RecordBuilder(tmp_path / "record").add("a", "failed").finish().folder
    reading, writing = os.pipe()
    os.close(reading)
    process = checkout.start("matrixkit", "report", folder, "--format", "markdown", stdout=writing)
    os.close(writing)
    assert (process.communicate()[1], process.returncode) == (b"", 1)


def test_a_log_outside_the_record_is_not_read(checkout, tmp_path):
    (private := tmp_path / "private").write_text("not for the report")
    record = RecordBuilder(tmp_path / "record").add("a", "failed").finish()
    (log := record.folder / record.results["a"].log).unlink()
    log.symlink_to(private)
    for name in ("junit", "markdown", "html"):
        report = checkout.matrixkit("report", record.folder, "--format", name).exits(1).out
        assert "not for the report" not in report
