"""Rules see what a cell printed, and what is shown of that is masked."""

import pytest
from support.judging import check_rules_see_secrets_and_evidence_does_not

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.judge.output_checks import crash_warnings


@pytest.mark.parametrize("place", ["container", "ssh"], indirect=True)
def test_masking_neither_hides_nor_fakes_a_match(checkout, place):
    check_rules_see_secrets_and_evidence_does_not(checkout, place)


def test_the_unmasked_output_is_whole_and_has_no_name(tmp_path):
    data = b"one s3 two s3cret three s3cret four s3"
    for size in range(1, len(data)):
        with Log(tmp_path / "log", Secrets(["s3cret"])) as log:
            for at in range(0, len(data), size):
                log.write(data[at : at + size])
            log.flush()

            assert all(b"".join(log.printed(at)) == data[at:] for at in range(len(data)))
            assert [path.name for path in tmp_path.iterdir()] == ["log"]
        assert log.path.read_bytes() == b"one s3 two *** three *** four s3"


def test_a_pass_with_a_crashed_child_gets_a_warning(checkout):
    suites = {
        "python": {"run": "python -c 'import os; os.abort()' || true"},
        "segfault": {"run": "sh -c 'kill -SEGV $$' || true"},
        "abort": {"run": "sh -c 'kill -ABRT $$' || true"},
        "dash": {"shell": "sh", "run": "sh -c 'kill -ABRT $$' || true"},
        "sound": {"run": "echo 'Aborted 0 requests; no need to panic: all is well'"},
    }
    checkout.configure(defaults={"host": True}, suites=suites)

    checkout.run().exits(0)

    warnings = {name: " ".join(cell["warnings"]) for name, cell in checkout.cells().items()}
    assert {name for name, text in warnings.items() if "crashed" in text} == {*suites} - {"sound"}
    assert "Fatal Python error" in warnings["python"]


@pytest.mark.parametrize(
    "line",
    [
        b"thread 'main' panicked at src/main.rs:2:5:",
        b"panic: runtime error: index out of range [3] with length 0",
        b"terminate called after throwing an instance of 'c10::Error'",
    ],
)
def test_a_crash_is_seen_wherever_the_blocks_end(line):
    data = b"ok\n" + line
    assert all(crash_warnings([data[:at], data[at:]]) for at in range(len(data)))
