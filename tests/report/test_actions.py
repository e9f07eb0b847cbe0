import re

import pytest

HOSTILE = r"""
echo '::error::forged 100% ##[error]'; echo 'see ##[add-mask]x'; printf '\r::endgroup::\n'
printf '100%% ::warning::last ##[error]'; false
"""


def commands(log):
    """The workflow commands that GitHub's runner would act on."""
    resume = None
    for line in re.split(r"\r\n|\r|\n", log):
        if resume:
            resume = None if line == resume else resume
        elif line.startswith("::stop-commands::"):
            resume = f"::{line.removeprefix('::stop-commands::')}::"
        elif line.lstrip().startswith("::") or "##[" in line:
            yield line
    assert resume is None, "commands were left suspended"


@pytest.fixture
def in_actions(tmp_path):
    return {"CI": "true", "GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "step")}


@pytest.mark.parametrize("front", [("matrixkit", "run"), ("nox", "-s", "examples")])
def test_logs_are_folded_and_failures_annotated(checkout, in_actions, tmp_path, front):
    checkout.configure(suites={"a,b": {"run": HOSTILE, "retries": 1}, "ok": {"run": "echo fine"}})

    done = getattr(checkout, front[0])(*front[1:], env=in_actions).exits(1)

    assert list(commands(done.out)) == [
        "::group::log of a,b (failed)",
        "::endgroup::",
        "::group::log of ok",
        "::endgroup::",
        "::error title=a%2Cb%3A failed (test)::::error::forged 100%25 ## [error]"
        "; command: false (line 3)",
    ]
    assert list(commands(done.err)) == []
    assert "::error::forged" in done.out
    assert "1 passed, 1 failed" in (tmp_path / "step").read_text()


def test_a_streamed_cell_issues_no_command(checkout, in_actions):
    done = checkout.configure(suites={"s": {"run": HOSTILE}}).run(env=in_actions).exits(1)

    assert [line.split()[0] for line in commands(done.out)] == ["::error"]
    assert list(commands(checkout.matrixkit("report", "--format", "json").out)) == []


def test_annotations_stay_within_what_github_shows(checkout, in_actions):
    checkout.write({f"examples/{n}/notes": "" for n in range(12)})
    checkout.configure("suites: {s: {discover: {root: examples, dirs: '*', script: run.sh}}}")

    errors = list(commands(checkout.run(env=in_actions).exits(1).out))

    assert len(errors) == 10
    assert errors[0].startswith("::error file=examples/0,title=s/0%3A failed (script)::")
    assert errors[-1] == "::error title=matrixkit::and 3 more"
