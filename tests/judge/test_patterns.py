"""Users' patterns mean what they do to `re`, and none can stall a run."""

import random
import re
import signal
import warnings

import pytest
from support.checkout import finished, wait_for
from support.logs import find_evidence

from matrixkit.judge import pattern as pattern_module
from matrixkit.judge.pattern import Pattern
from matrixkit.judge.search import search

ATOMS = ["a", "b", " ", ".", r"\w", r"\s", r"\S", "[ab]", "[^a]", "[]a]", r"\n", r"\.", "{", "A"]
ATOMS += [r"(.|\n)", "(?:a|b)"]
ANCHORS = ["^", "$", r"\b", r"\Z", r"\A", r"\1", "(?<=a)", "(?<!b)"]
REPEATS = ["", "", "", "*", "+", "?", "*?", "+?", "{2}", "{1,}", "{,2}", "*+"]
GROUPS = ["(", "(", "(?:", "(?=", "(?!", "(?i:", "(?s:", "(?>"]
BAR = "".join(f"step {step} loss 0.5 ##### " for step in range(28000))
EXPONENTIAL = "(a+)+$"
PROVOKING = f"echo {'a' * 60}b"


def random_pattern(chance, depth=0):
    def item():
        if chance.random() < 0.12:
            return chance.choice(ANCHORS)
        if depth < 2 and chance.random() < 0.25:
            inside = random_pattern(chance, depth + 1)
            return f"{chance.choice(GROUPS)}{inside}){chance.choice(['', '', '', '?', '{2}'])}"
        return chance.choice(ATOMS) + chance.choice(REPEATS)

    choices = range(chance.choice([1, 1, 1, 2]))
    return "|".join("".join(item() for _ in range(chance.randint(1, 3))) for _ in choices)


def test_the_shortcuts_change_no_match(monkeypatch):
    monkeypatch.setattr(pattern_module, "_LONG_LINE", 4)
    chance, compared = random.Random(12), 0
    for _ in range(4000):
        source = chance.choice(["", "", "", "(?i)", "(?s)", "(?x)"]) + random_pattern(chance)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                plain = re.compile(source, re.MULTILINE)
        except (re.error, Warning):
            continue
        ours = Pattern(source)
        for _ in range(6):
            text = "".join(chance.choices("aaabb A.\n\n", k=chance.randint(0, 14)))
            start = chance.randint(0, min(2, len(text)))
            wanted = [match.regs for match in plain.finditer(text, start)]
            assert [match.regs for match in ours.matches(text, start)] == wanted, (source, text)
            compared += bool(wanted)
    assert compared > 5000


@pytest.mark.parametrize(
    "pattern",
    [
        ".*CUDA error",
        "(?i)(.*)cuda error.*",
        ".+(CUDA|HIP) error",
        ".*Xid|.*?CUDA error",
        "loss.*CUDA error",
        ".*step.*loss.*CUDA error",
        r"[\s\S]*CUDA error",
        r"(.|\n)*CUDA error",
        "^step 0 .*CUDA error$",
    ],
)
def test_an_ordinary_pattern_gives_its_verdict_on_a_very_long_line(pattern):
    query = ("forbid", pattern)
    for output, matches in (
        (BAR, False),
        (f"{BAR}CUDA error", True),
        (f"{BAR}\nstep 0 loss CUDA error\n", True),
    ):
        findings = search([query], [output.encode()])

        assert findings.too_slow is None
        assert (query in findings.found) == matches


def test_the_cuts_in_a_long_output_are_no_line_ends():
    queries = [("forbid", "^x"), ("forbid", "x$"), ("forbid", r"\Ax|x\Z"), ("expect", "y$")]

    findings = search(queries, [b"y", *[b"x" * (1 << 20)] * 6, b"y"])

    assert list(findings.found) == [("expect", "y$")]


def test_built_in_rules_cope_with_a_log_of_nothing_but_suspects():
    assert find_evidence("EADDRINUSE\n" * 23000 + "retrying\n", ()).rule is None
    found = find_evidence(f"{BAR[:200000]}RuntimeError: CUDA out of memory.\n", ())
    assert found.rule.cause == "gpu-memory"
    assert "RuntimeError: CUDA out of memory." in found.line


def test_the_line_about_a_pipe_is_the_reason_only_if_nothing_says_more():
    tee = "t.sh, line 3: a pipe hid exit status 1 (at 'tee log')"
    head = f"{tee}; if it only failed because the reader stopped early, write to a file first"

    assert find_evidence(f"matrixkit: {tee}\n", ()).line == tee
    assert find_evidence(f"1\nBrokenPipeError: 32\nmatrixkit: {head}\n", ()).line == head
    found = find_evidence(f"2 failed in 1smatrixkit: {tee}\n", ())
    assert (found.line, found.pipe) == ("2 failed in 1s", tee)
    assert find_evidence(f"ValueError: x\nmatrixkit: {head}\n", ()).line == "ValueError: x"


def test_long_lines_and_hopeless_patterns_in_a_run(checkout):
    rule = {"pattern": ".*CUDA error", "cause": "cuda"}
    suites = {
        "clean": {"run": "cat bar", "forbid": ".*CUDA error"},
        "hit": {"run": "cat bar; echo CUDA error 7", "forbid": ".*CUDA error"},
        "named": {"run": "cat bar; echo CUDA error 7; exit 1", "log_rules": rule},
        "hopeless": {"run": PROVOKING, "forbid": EXPONENTIAL},
        "red": {"run": f"{PROVOKING}; exit 1", "log_rules": {**rule, "pattern": EXPONENTIAL}},
    }
    checkout.write({"bar": BAR}).configure(defaults={"host": True}, suites=suites)

    checkout.run().exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        "clean": ("passed", None),
        "hit": ("failed", "forbid"),
        "named": ("failed", "cuda"),
        "hopeless": ("error", "pattern"),
        "red": ("failed", "test"),
    }
    assert cells["hit"]["reason"].endswith("CUDA error 7")
    assert cells["named"]["reason"].endswith("CUDA error 7")
    assert f"forbid pattern '{EXPONENTIAL}'" in cells["hopeless"]["reason"]
    assert "simplify it" in cells["hopeless"]["fix"]
    assert f"log_rules pattern '{EXPONENTIAL}'" in cells["red"]["fix"]


def test_a_signal_ends_a_search(checkout):
    checkout.configure(suites={"a": {"host": True, "run": PROVOKING, "expect": EXPONENTIAL}})
    process = checkout.start("matrixkit", "run")
    wait_for(
        lambda: any(
            log.stat().st_size
            for log in checkout.root.glob(".matrixkit/runs/*/cells/*/attempt-1.log")
        )
    )

    process.send_signal(signal.SIGTERM)

    finished(process).exits(130)
    assert checkout.statuses() == {"a": "cancelled"}
