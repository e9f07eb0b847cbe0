import msgspec
import pytest

from matrixkit.agent.masking import Secrets
from matrixkit.model.cell import Cell
from matrixkit.model.result import Attempt, Outcome, Result, Status
from matrixkit.model.settings import LogRule, Settings, Step
from matrixkit.record.format import End, scrubbed

SECRET = "s3cret-value"


@pytest.mark.parametrize("key", ["log", "id", "status", "type", "commit", "devices", SECRET])
def test_a_users_key_does_not_pass_for_a_field_of_the_record(key):
    given = {key: SECRET}
    settings = Settings(env=given, docker={key: [given]}, setup=(Step(run=(), env=given),))
    cell = Cell(id="a", suite="a", matrix=given, settings=settings)

    assert SECRET.encode() not in msgspec.json.encode(scrubbed(cell, Secrets([SECRET])))


def test_free_text_is_masked_whatever_its_field_is_called():
    assert scrubbed(End(format=1, finished=0, fault=SECRET), Secrets([SECRET])).fault == "***"


def test_very_short_secrets_leave_ids_paths_and_fixed_words():
    hidden = Secrets(["a", "s", "1"])
    rule = LogRule(pattern="x", cause="x", fault="machine")
    settings = Settings(shell="sh", devices="all", log_rules=(rule,), env={"a1": "x"})
    cell = Cell(id="a/1", suite="a", settings=settings)
    failed = Outcome(status=Status.FAILED)
    attempt = Attempt(outcome=failed, started=1, seconds=1, log="cells/a/attempt-1.log")
    result = Result(id="a/1", outcome=failed, attempts=(attempt,), trend="still", run_id="1")

    assert scrubbed(cell, hidden) == cell
    assert scrubbed(result, hidden) == result
