"""History in each report, from a project's own runs and from downloaded records."""

import json

from support.reporting import RecordBuilder
from support.webhooks import Chat

from matrixkit.model.result import Past, Status
from matrixkit.report import wording

CONFIG = """
suites:
  train:
    run: cat loss
    metrics: {loss: {pattern: 'loss (\\S+)', max: 3}}
  shaky:
    run: test -e steady -o "$MATRIXKIT_ATTEMPT" = 2
    retries: 1
notify: {slack: SLACK, when: change}
"""
STORY = "passed 2 of its last 4 runs; red for 2 in a row; usually "
LOSSES = "loss 2.5 → 2.25 → 4 → 5"


def test_four_sundays_on_machines_that_keep_nothing(checkout, new_checkout, tmp_path):
    weeks, kept = tmp_path / "weeks", None
    checkout.configure(CONFIG)
    for week, loss in enumerate((2.5, 2.25, 4, 5)):
        machine = new_checkout(f"machine{week}").configure(CONFIG)
        machine.write({"loss": f"loss {loss}", "steady" if week % 2 else "other": ""})
        machine.run("--output", weeks / str(week)).exits(int(loss > 3))
        if week < 3:
            against, kept = ["--against", kept] if kept else [], tmp_path / f"kept{week}"
            machine.matrixkit("ci", "history", weeks / str(week), *against, "--output", kept).exits(
                0
            )

    def report(week, against, form):
        words = (weeks / str(week), "--against", against, "--format", form)
        return checkout.matrixkit("report", *words).out

    # The folder of all four holds the run itself, which is no part of its own past.
    assert report(3, kept, "json") == report(3, weeks, "json")
    train, shaky = json.loads(report(2, weeks, "json"))["cells"]
    assert (train["trend"], len(train["history"]["runs"])) == ("new", 2)
    assert shaky["history"]["flake_rate"] == 2 / 3
    for form in ("text", "markdown", "html"):
        text = report(3, weeks, form)
        assert all(part in text for part in (STORY, LOSSES, "flake rate 50%")), text
    assert 'aria-label="Recent runs: passed, passed, failed, failed"' in text
    assert 'points="2.0,12.9 20.7,14.0 39.3,6.4 58.0,2.0"' in text

    why = checkout.matrixkit("why", "train", "--from", weeks / "3", "--against", weeks).out
    assert LOSSES in why
    assert f"from its pass in run {checkout.report(weeks / '1')['run']}" in why

    with Chat() as chat:
        for week in (2, 3):
            words = ("notify", weeks / str(week), "--against", weeks)
            checkout.matrixkit(*words, env=chat.env).exits(0)
        assert chat.requests == 1
        assert "passed 2 of its last 3 runs" in chat.text("slack")


def test_a_pass_that_is_much_slower_than_usual_says_so(tmp_path):
    past = tuple(Past(run_id=str(n), status=Status.PASSED, seconds=n) for n in (50, 60, 600))
    builder = RecordBuilder(tmp_path).add("slow", "passed", seconds=120, past=past)
    record = builder.add("usual", "passed", seconds=80, past=past).finish()

    assert [wording.history_warnings(result) for _, result in record.rows] == [["usually 1m"], []]
