"""Naming the error that began a failure."""

import threading
import tracemalloc

import pytest
from support.installers import running_index
from support.log_samples import samples
from support.logs import find_evidence, prefixed, raised, torchrun

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.agent.supervise import Limits
from matrixkit.executors.protocol import Exit
from matrixkit.executors.running import Ending
from matrixkit.explain.failure_matching import is_same_failure
from matrixkit.judge.context import JobContext
from matrixkit.judge.failure import uncaught_error
from matrixkit.judge.outcome import judge
from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import LogRule, Settings

BUG = prefixed("[rank1]: ", raised("KeyError: 'tail'"))
NAMED = "KeyError: 'tail' (rank 1, train.py:9 in <module>)"
PEER = torchrun(raised("RuntimeError: Connection closed by peer"))
STEPS = "step 1 loss 2.5\n" * 65536
CONTEXT = JobContext(Settings(), Limits(None, None))


@pytest.mark.parametrize("sample", list(samples()), ids=lambda sample: sample.name)
def test_the_first_error_is_named(sample):
    found = find_evidence(sample.log)

    assert (found.rule and (found.rule.cause, found.rule.fault)) == sample.verdict
    assert [words for words in sample.held if words not in found.reason] == [], found.reason
    assert [words for words in sample.absent if words in found.reason] == [], found.reason


@pytest.fixture
def log(tmp_path):
    with Log(tmp_path / "log", Secrets(["sk-0123456789abcdef"])) as log:
        yield log


def ending_of(log, *texts):
    start = log.position
    for text in texts:
        log.write(text.encode())
    log.flush()
    return Ending(Exit(1), log, start.stored, start.printed, threading.Event()).until(log.position)


def test_an_error_far_before_the_end_is_found_in_bounded_memory(log):
    ending = ending_of(log, STEPS, BUG, *[STEPS] * 24, PEER)

    tracemalloc.start()
    outcome = judge(ending, CONTEXT)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert (outcome.reason, outcome.detail) == (NAMED, "KeyError: 'tail'")
    assert (outcome.rank, outcome.frame) == (1, "train.py:9 in <module>")
    assert outcome.excerpt == tuple(BUG.splitlines())
    assert peak < 8 << 20


def test_only_the_endings_own_part_of_the_log_is_read(log):
    ending_of(log, raised("TypeError: before"))
    own = ending_of(log, BUG)
    ending_of(log, raised("AssertionError: after"))

    assert judge(own, CONTEXT).reason == NAMED


def test_a_job_that_ran_on_has_an_error_only_if_one_was_not_caught(log):
    caught = raised("OSError: bad sample").replace("<module>", "load")

    assert uncaught_error(ending_of(log, caught, STEPS), CONTEXT) is None
    assert uncaught_error(ending_of(log, caught, BUG, STEPS), CONTEXT).reason == NAMED


@pytest.mark.parametrize("padding", [0, 270, 282, 1990])
def test_no_part_of_a_secret_is_quoted(log, padding):
    secret = "sk-0123456789abcdef"
    text = raised(f"KeyError: {'x' * padding}{secret}", f"OSError: {secret}", code=f"f('{secret}')")

    outcome = judge(ending_of(log, text.replace("train.py", f"{secret}.py")), CONTEXT)

    assert "KeyError" in outcome.reason
    assert "    f('***')" in outcome.excerpt
    assert "sk-" not in repr(outcome)
    assert "cdef" not in repr(outcome)


def test_the_excerpt_has_the_users_frame_and_no_other_ranks_lines():
    library = '  File "/lib/python3.12/site-packages/a.py", line 1, in f\n    f()\n' * 9
    own = prefixed("[rank1]: ", raised(f"{library}KeyError: 'tail'"))

    excerpt = find_evidence(own.replace("\n", "\n[rank0]: waiting\n")).excerpt

    assert excerpt[:3] == (*own.splitlines()[1:3], "…")
    assert excerpt[3:] == tuple(own.splitlines()[-9:])


def test_an_own_rule_cannot_blame_the_machine_for_an_earlier_bug():
    rule = LogRule(pattern="licence server", cause="licence", fault="transient")

    assert find_evidence(BUG + "licence server is down\n", [rule]).reason == NAMED


def test_a_failure_is_the_same_as_in_a_record_that_kept_the_prefix(log):
    now = judge(ending_of(log, BUG), CONTEXT)

    def recorded(reason):
        return Outcome(status=Status.FAILED, cause="test", exit_code=1, reason=reason)

    assert is_same_failure(recorded("[rank0]: KeyError: 'tail'"), now)
    assert not is_same_failure(recorded("[rank0]: KeyError: 'head'"), now)


def test_an_outage_is_retried_in_set_up_and_in_the_script_but_excuses_no_bug(checkout):
    logs = {sample.name: sample.log for sample in samples()}
    files = {
        "dns": logs["pip cannot resolve the index's name"],
        "port": logs["a real error, then a port clash that it caused"],
    }
    suites = {
        "set-up": {"setup": "cat dns; exit 1", "run": "true"},
        "script": {"run": "cat dns; exit 1"},
        "bug": {"run": "cat port; exit 1"},
    }
    checkout.write(files).configure(defaults={"host": True, "infra_retries": 1}, suites=suites)

    checkout.run("-j", 3).exits(1)

    cells = checkout.cells()
    for name in ("set-up", "script"):
        assert (cells[name]["status"], cells[name]["cause"]) == ("error", "network")
        assert "name resolution" in cells[name]["reason"]
    assert (cells["script"]["attempts"], cells["bug"]["attempts"]) == (2, 1)
    assert (cells["bug"]["status"], cells["bug"]["error"]) == ("failed", "KeyError: 'tail'")
    assert "KeyError: 'tail'" in cells["bug"]["excerpt"]


def test_an_index_that_answers_real_pip_with_an_error_is_an_outage(checkout, tmp_path):
    with running_index(tmp_path, "word") as index:

        def install(name):
            return f"pip --isolated install -q --retries 1 --index-url {index.url(name)} probe"

        suites = {
            "set-up": {"setup": install("503"), "run": "true"},
            "script": {"run": install("429")},
            "absent": {"setup": install("404"), "run": "true"},
        }
        checkout.configure(defaults={"host": True, "infra_retries": 0}, suites=suites)
        checkout.run("-j", 3).exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        "set-up": ("error", "network"),
        "script": ("error", "network"),
        "absent": ("failed", "setup"),
    }
    assert "503" in cells["set-up"]["reason"]


def test_a_timeout_names_the_error_after_which_the_others_waited(checkout):
    waits = "cat bug; sleep 600"
    service = {"run": waits, "ready": "false", "timeout": "2s"}
    suites = {
        "x": {"run": waits, "timeout": "2s"},
        "y": {"run": "true", "services": {"a": service}},
    }
    checkout.write({"bug": BUG}).configure(defaults={"host": True}, suites=suites)
    checkout.run("-j", 2).exits(1)

    cells = checkout.cells()
    assert cells["x"]["reason"] == f"still running after 2s; before that: {NAMED}"
    assert cells["y"]["reason"] == f"service a: not ready after 2s; before that: {NAMED}"
    assert (cells["x"]["status"], cells["x"]["rank"]) == ("timeout", 1)
