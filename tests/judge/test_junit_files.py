"""Reading JUnit files, as runners write them and as they get damaged."""

import pytest
from support.pytests import collect

from matrixkit.judge.cases import junit_files

SMALL = """<?xml version="1.0" encoding="{}"?>
<testsuite><testcase classname="a" name="é"><failure message="1 is not 2"/></testcase></testsuite>
"""


@pytest.fixture
def read(tmp_path):
    def read(*contents, secrets=()):
        files = {f"{number}.xml": tmp_path / f"{number}.xml" for number in range(len(contents))}
        for path, content in zip(files.values(), contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        collected, cases = collect(tmp_path, junit=files, secrets=secrets)
        return collected, {name: (case.status, case.message) for name, case in cases.items()}

    return read


DIALECTS = {
    "googletest": (
        """<testsuites failures="1"><testsuite name="Math" failures="1">
        <testcase name="Adds" status="run" result="completed" classname="Math">
          <failure message="t.cc:2&#x0A;Expected equality of these values:&#x0A;  2&#x0A;  3"/>
          <failure message="t.cc:3&#x0A;second"/></testcase>
        <testcase name="Skips" status="run" result="skipped" classname="Math">
          <skipped message="t.cc:4&#x0A;no GPU&#x0A;"/></testcase>
        <testcase name="DISABLED_Off" status="notrun" result="suppressed" classname="Math"/>
        </testsuite></testsuites>""",
        {
            "Math.Adds": ("failed", "Expected equality of these values: 2 3"),
            "Math.Skips": ("skipped", "no GPU"),
            "Math.DISABLED_Off": ("skipped", ""),
        },
    ),
    "jest": (
        """<testsuites><testsuite name="math">
        <testcase classname="math same" name="math same">
          <failure>Error: \x1b[31mexpected 3\x1b[39m\n    at a.test.js:1</failure></testcase>
        <testcase classname="math same" name="math same"/>
        </testsuite></testsuites>""",
        {"math same": ("failed", "Error: expected 3"), "math same (2)": ("passed", "")},
    ),
    "go": (
        """<testsuites><testsuite name="ex.com/m"><testcase classname="ex.com/m" name="TestBad">
        <failure message="Failed">=== RUN   TestBad\n    a_test.go:4: got 1\n--- FAIL: TestBad
        </failure></testcase></testsuite></testsuites>""",
        {"ex.com/m.TestBad": ("failed", "a_test.go:4: got 1")},
    ),
    "ctest": (
        """<testsuite name="(empty)" failures="1">
        <testcase name="bad" classname="bad" status="fail">
          <failure message="Failed"/><system-out>start\nwrong sum\n</system-out></testcase>
        <testcase name="gone" classname="gone" status="notrun">
          <skipped message="Unable to find executable"/></testcase>
        <testcase name="off" classname="off" status="disabled"/></testsuite>""",
        {
            "bad": ("failed", "wrong sum"),
            "gone": ("failed", "Unable to find executable"),
            "off": ("skipped", ""),
        },
    ),
    "nested": (
        """<testsuites xmlns="urn:x" errors="2"><testsuite name="outer">
        <testsuite name="inner"><testcase name="t" time="1,234.5"/></testsuite>
        <testsuite name="unloaded"><error message="no such class"/></testsuite>
        <testsuite name="silent" errors="1"/></testsuite></testsuites>""",
        {
            "inner.t": ("passed", ""),
            "unloaded": ("failed", "no such class"),
            "silent": ("failed", "the suite counts 1 failed, but names no failed test"),
        },
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_runners_dialect_is_read(read, dialect):
    text, expected = DIALECTS[dialect]

    collected, cases = read(text)

    assert (cases, collected.problems) == (expected, ())


def test_surefires_reruns_are_one_test_each(read):
    collected, cases = read(
        """<testsuite failures="2">
        <testcase name="flaky" classname="A"><flakyFailure message="once"/></testcase>
        <testcase name="bad" classname="A"><failure message="first"/><rerunFailure message="again"/>
        </testcase></testsuite>"""
    )

    assert cases == {"A.flaky": ("passed", ""), "A.bad": ("failed", "first")}
    assert collected.tests.flaky == ("A.flaky",)


def test_a_pass_in_one_file_does_not_hide_a_failure_in_another(read):
    _, cases = read(
        SMALL.format("utf-8"), '<testsuite><testcase classname="a" name="é"/></testsuite>'
    )

    assert cases == {"a.é (in 0.xml)": ("failed", "1 is not 2"), "a.é (in 1.xml)": ("passed", "")}


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        ("utf-8", "utf-8-sig"),
        ("utf-8", "utf-16"),
        ("utf-16", "utf-16-be"),
        ("utf-16", "utf-8"),
        ("windows-1252", "cp1252"),
        ("GBK", "gbk"),
    ],
)
def test_any_encoding_reads_alike(read, declared, actual):
    text = "\r\n" + SMALL.format(declared).replace("\n", "\r\n")

    assert read(text.encode(actual))[1] == {"a.é": ("failed", "1 is not 2")}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (" \n", "is empty"),
        ("<testsuite><testcase name='a'/>", "is cut short: it ends inside <testsuite>"),
        ("PASSED", "is not valid XML: syntax error: line 1"),
        ("<testsuite/><testsuite/>", "is not valid XML: junk after document element"),
        ("<coverage/>", "is not JUnit XML: it begins with <coverage>"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><testsuite/>', "defines the XML entity b"),
        (SMALL.format("idna"), "has the unknown encoding idna"),
        (SMALL.format("rot13"), "has the unknown encoding rot13"),
        ("<testsuite>" * 300, "has elements more than 200 deep"),
        ("<testsuite name='" + "x" * (10 << 20), "has a tag of more than 8 MiB"),
        ("<testsuite>" + "x" * (14 << 20), "is larger than 12 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_file_that_cannot_be_read_is_named_with_its_fault(read, monkeypatch, content, problem):
    monkeypatch.setattr(junit_files, "MAX_JUNIT_BYTES", 12 << 20)

    (found,) = read(content)[0].problems

    assert found.startswith(f"the JUnit file 0.xml {problem}")


def test_secrets_are_masked_in_names_and_messages(read):
    _, cases = read(
        '<testsuite><testcase name="t[a&amp;b-key]"><error>bad a&#38;b-key</error></testcase>'
        "</testsuite>",
        secrets=["a&b-key"],
    )

    assert cases == {"t[***]": ("failed", "bad ***")}
