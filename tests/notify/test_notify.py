"""`matrixkit notify`, against servers on loopback."""

import json
import re
import socket
from pathlib import Path

import pytest
from support.webhooks import HANG_UP, KEY, TOKEN, Chat

from matrixkit.ci.history import write_history
from matrixkit.config.file import parse_config
from matrixkit.config.notify import Webhook
from matrixkit.model.cell import Cell
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.result import Outcome, Result, Status
from matrixkit.model.settings import Settings
from matrixkit.notify import delivery, lark
from matrixkit.notify.message import compose, is_due
from matrixkit.record.format import End, Plan
from matrixkit.record.origin import Origin
from matrixkit.record.record import Record, read_record

LARK = Webhook("lark", "LARK", "LARK_KEY")
SLACK = Webhook("slack", "SLACK")
HOSTILE = '<!channel> <@U999999999> @here <at id=all></at> <AT user_id="all"> `[x](y) \x1b[31m\0&'


@pytest.fixture
def chat(monkeypatch):
    with Chat() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr(delivery.time, "sleep", asked.append)
    return asked


def record_of(statuses, reason="it broke", owners=lambda name: (), url=None):
    """`excused` is a failure in quarantine."""
    cells = tuple(Cell(id=n, suite=n, settings=Settings(owners=owners(n))) for n in statuses)
    results = {
        name: Result(
            id=name,
            outcome=Outcome(status=Status(s.replace("excused", "failed")), reason=reason + name),
            quarantined=s == "excused",
        )
        for name, s in statuses.items()
        if s != "missing"
    }
    plan = Plan(
        format=1, run_id="r", started=0, origin=Origin(url=url), cells=cells, fingerprint=""
    )
    return Record(Path(), plan, cells, results, End(format=1, finished=1))


RED = compose(record_of({"a": "failed"}, owners=lambda name: ("ou_gone",)), "repo")


def test_a_real_run_is_told_once_to_each_webhook_and_only_by_notify(checkout, chat):
    checkout.env |= chat.env
    checkout.configure("""
        notify: [{lark: LARK, signing_key: LARK_KEY}, {slack: SLACK, when: change}]
        suites:
          fine: {run: "true", owners: U0FINE0001}
          code: {run: "echo 'ValueError: bad shape'; exit 1", owners: [ml-team, U0CODE0001]}
          machine: {run: "true", preflight: exit 1, infra_retries: 0, owners: ou_1a2b}
    """)
    checkout.run(env={"BUILD_URL": "https://ci.invalid/job/7"}).exits(1)
    assert "would send to Lark" in checkout.matrixkit("notify", "--dry-run").exits(0).out
    assert chat.requests == 0
    checkout.matrixkit("notify", "--title", "Sunday").exits(0)
    texts = {service: chat.text(service) for service in chat.taken}
    for text in texts.values():
        for part in ("FAILED: Sunday", "1 from the code · 1 from the machine", "bad shape"):
            assert part in text
        assert "https://ci.invalid/job/7" in text
        assert "U0FINE0001" not in text
    assert "ml-team, <@U0CODE0001>" in texts["slack"]
    assert "<at id=ou_1a2b></at>" in texts["lark"]

    done = checkout.matrixkit("notify", env={"LARK_KEY": "wrong"}).exits(3)
    assert "19021" in done.err
    assert TOKEN not in done.text
    assert "FAILED: project" in chat.text("slack")
    assert "LARK, which notify names, is unset" in (
        checkout.matrixkit("notify", env={"LARK": " "}).exits(2).err
    )


def test_the_signature_matches_the_guide_s_algorithm():
    assert lark.signature("1599360473", "demo") == "l1N0gAcBjdwBvGm1xMjOF0XSyaLRpR7tuO5dHfhAYc8="


@pytest.mark.parametrize("filler", ["&", "\N{COLLISION SYMBOL}", '"'])
def test_hostile_text_pings_nobody_and_300_failures_fit(chat, filler):
    statuses = {f"{n}{HOSTILE}{filler * 300}": "failed" for n in range(300)}
    owners = ("<!here>", "all", "@channel", "<at id=all></at>", "EVERYBODY", "a@example.invalid")
    record = record_of(
        statuses,
        HOSTILE + filler * 20,
        lambda name: (*owners, *(name[: 50 + n] for n in range(30))),
        url="https://x.invalid/><!channel>",
    )
    for webhook in (LARK, SLACK):
        delivery.deliver(webhook, compose(record, HOSTILE + filler * 200))
    [body] = chat.taken["slack"]
    assert "<" not in (slack := chat.text("slack"))
    assert slack.count('"mrkdwn"') == slack.count('"verbatim": true')
    assert f"and {300 - (len(body['blocks']) - 4)} more" in slack
    text = chat.text("lark")
    assert not re.search(r'(?i)<at|"markdown"|\\u00', text)
    assert "300 failed" in text


def test_news_comes_first_and_owners_of_what_is_left_out_are_told(chat):
    names = [f"old{n}" for n in range(20)]
    before = record_of({**dict.fromkeys(names, "failed"), "mended": "failed"})
    now = {**dict.fromkeys(names, "failed"), "fresh": "timeout", "mended": "passed"}
    record = record_of(now, owners=lambda name: ("S0TEAM0001",) if name == "old19" else ())
    delivery.deliver(SLACK, compose(record.against(before), "repo"))
    texts = [block["text"]["text"] for block in chat.taken["slack"][0]["blocks"][1:-1]]
    assert texts[0].endswith("21 from the code · 1 new · 20 still red\nfixed: mended")
    assert texts[1].startswith("`fresh`  new · timeout · code")
    assert texts[-1] == "`and 13 more`  see the report · <!subteam^S0TEAM0001>"


@pytest.mark.parametrize(
    ("before", "now", "due"),
    [
        ("passed passed", "passed flaky", ""),
        ("passed passed", "passed excused", ""),
        ("passed passed", "passed failed", "failure change"),
        ("passed failed", "passed failed", "failure"),
        ("passed failed", "passed error", "failure change"),
        ("passed failed", "failed passed", "failure change"),
        ("passed failed", "passed passed", "change"),
        ("passed excused", "passed failed", "failure change"),
        ("passed missing", "passed missing", "failure change"),
        ("passed missing", "passed passed", "change"),
        ("skipped skipped", "skipped skipped", "failure change"),
    ],
)
def test_when(before, now, due, tmp_path):
    earlier, record = (record_of(dict(zip("ab", s.split(), strict=True))) for s in (before, now))
    write_history(earlier, record_of({"a": "passed", "b": "passed"}), tmp_path / "kept")
    for each in (earlier, read_record(tmp_path / "kept")):
        found = [
            w for w in ("failure", "change", "always") if is_due(w, record.against(each), each)
        ]
        assert found == [*due.split(), "always"]


def test_a_cell_whose_need_is_still_red_is_no_change():
    record = record_of({"need": "failed", "b": "cancelled"})
    assert is_due("change", record.against(record), record)

    blocked = Outcome(status=Status.CANCELLED, cause="needs")
    record = record_of({"need": "failed", "b": "cancelled"})
    record.results["b"] = Result(id="b", outcome=blocked)
    assert not is_due("change", record.against(record), record)
    assert not is_due("change", record.against(record), None)


def test_change_without_another_run_goes_by_trends():
    red, green = record_of({"a": "failed"}), record_of({"a": "passed"})
    records = (red, green, red.against(red), green.against(red))
    assert [is_due("change", each, None) for each in records] == [True, False, False, True]


@pytest.mark.parametrize(
    ("webhook", "replies", "waited"),
    [
        (SLACK, [(429, "", {"Retry-After": 30}), (500, "rollup_error", {}), HANG_UP], [30, 2, 4]),
        (LARK, [(200, '{"code": 11232, "msg": "frequency limited"}', {})], [1]),
    ],
)
def test_a_busy_service_is_tried_again(chat, waits, webhook, replies, waited):
    chat.scripted = list(replies)
    delivery.deliver(webhook, RED)
    assert "it broke" in chat.text(webhook.service)
    assert waits == waited


def test_a_card_that_lark_refuses_is_sent_again_without_mentions(chat, waits):
    chat.scripted = [(200, '{"code": 11246, "msg": "invalid user"}', {})]
    delivery.deliver(LARK, RED)
    assert "<at" not in (text := chat.text("lark"))
    assert "ou_gone" in text


@pytest.mark.parametrize(
    ("webhook", "reply", "said", "tries"),
    [
        (SLACK, (404, "channel_not_found", {}), "HTTP 404, channel_not_found", 1),
        (SLACK, (200, f"<h1>Log in to reach /slack/{TOKEN}</h1>", {}), "Log in", 1),
        (SLACK, (302, "", {"Location": "/slack/elsewhere"}), "HTTP 302", 1),
        (SLACK, (429, "", {"Retry-After": 3600}), "HTTP 429", 1),
        (SLACK, (503, "x" * 99_999, {}), "HTTP 503", 4),
        (LARK, (200, json.dumps({"code": 19024, "msg": f"{TOKEN} {KEY}"}), {}), "19024", 1),
        (LARK, (200, '{"code": 9499, "StatusCode": 0}', {}), "9499", 2),
        (LARK, (200, "ok", {}), "not a reply of Lark's", 1),
        (LARK, (200, '{"code": false}', {}), "not a reply of Lark's", 1),
        (LARK, HANG_UP, "the connection failed", 4),
    ],
)
def test_a_refusal_is_an_error_without_the_url(chat, waits, webhook, reply, said, tries):
    chat.scripted = [reply] * 9
    with pytest.raises(MachineError, match=said) as raised:
        delivery.deliver(webhook, RED)
    assert not re.search(f"{TOKEN}|{KEY}|127.0.0.1", raised.value.problem)
    assert chat.requests == tries


def test_a_server_that_never_answers_is_not_sent_a_second_message(chat, waits, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("SLACK", f"http://127.0.0.1:{silent.getsockname()[1]}/{TOKEN}")
        monkeypatch.setattr(delivery, "_TIMEOUT", 0.2)
        with pytest.raises(MachineError, match="no reply"):
            delivery.deliver(SLACK, RED)
    assert waits == []


@pytest.mark.parametrize("url", [TOKEN, f"file:///{TOKEN}", f"http://[{TOKEN}", f"http:///{TOKEN}"])
def test_a_value_that_is_no_url_is_not_shown(monkeypatch, url):
    monkeypatch.setenv("SLACK", url)
    with pytest.raises(UsageError, match="SLACK holds no usable URL") as raised:
        delivery.credentials(SLACK)
    assert TOKEN not in raised.value.problem


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"{{slack: 'https://example.invalid/{TOKEN}'}}", "name of an environment variable"),
        (f"'https://example.invalid/{TOKEN}'", "expected a mapping"),
        ("{slack: A, lark: B}", "exactly one"),
        ("{when: always}", "exactly one"),
        ("{slack: A, signing_key: B}", "not signed"),
        ("{slack: A, when: failed}", "not a choice"),
        ("[{slack: A}, {slack: A, when: always}]", "listed twice"),
    ],
)
def test_bad_entries(text, said):
    with pytest.raises(UsageError, match=f"matrixkit.yaml:2: .*{said}") as raised:
        parse_config(f"suites: {{a: {{run: x}}}}\nnotify: {text}")
    assert TOKEN not in raised.value.problem
