import pytest
from support.reporting import (
    MARKUP,
    RecordBuilder,
    as_github_shows,
    record_full_of_markup,
    rows_of,
    text_of,
)

from matrixkit.report import markdown
from matrixkit.report.invocation import Invocation

OUR_TAGS = {"body", "h2", "h3", "h4", "p", "ul", "li", "strong", "code", "pre", "details"}
OUR_TAGS |= {"summary", "table", "thead", "tbody", "tr", "th", "td"}


def shown(record):
    return as_github_shows(markdown.render(record, Invocation()))


def test_the_top_says_what_broke_whose_it_is_and_whether_it_is_new(tmp_path):
    ours = {"settings": {"owners": ("@rl",)}, "cause": "test", "reason": "KeyError: 1"}
    builder = RecordBuilder(tmp_path).add("lost/a").add("lost/b")
    builder.add("pull", "error", cause="pull", reason="no such image", trend="new")
    builder.add("grpo/vanilla/1-way", "passed", trend="fixed").add("grpo/vanilla/2-way", "passed")
    builder.add("grpo/vllm/1-way", "failed", trend="still", **ours)
    builder.add("grpo/vllm/2-way", "timeout", trend="new", **ours)
    page = shown(builder.finish(url="https://ci.example/runs/1"))

    assert text_of(page.find("h2")) == "❌ matrixkit: FAILED"
    assert [text_of(item) for item in page.find("ul")] == [
        "2 cells failed in the code (1 new)",
        "3 cells got no result from the machine (1 new)",
        "1 cell fixed",
        "all 2 failures have engine=vllm",
    ]
    broke, grid = map(rows_of, page.findall("table"))
    assert broke[1:] == [
        ["⌛ timeout", "grpo/vllm/2-way", "code (test)", "new", "@rl", "KeyError: 1"],
        ["❌ failed", "grpo/vllm/1-way", "code (test)", "still red", "@rl", "KeyError: 1"],
        ["🔧 error", "pull", "machine (pull)", "new", "", "no such image"],
        ["❓ missing", "lost/a, lost/b", "machine", "", "", "planned, but no result came back"],
    ]
    assert grid == [
        ["engine × topology", "1-way", "2-way"],
        ["vanilla", "✅ passed", "✅ passed"],
        ["vllm", "❌ failed", "⌛ timeout"],
    ]
    assert text_of(page.find("pre")) == "matrixkit run grpo/vllm/2-way\n"
    assert page.find(".//a").get("href") == "https://ci.example/runs/1"


def test_a_green_run_still_shows_its_flakes_quarantines_and_warnings(tmp_path):
    builder = RecordBuilder(tmp_path).add(
        "a", "failed", "passed", reason="boom", remarks=("a traceback",)
    )
    page = shown(builder.add("b", "failed", quarantined=True, reason="bang").finish())
    assert text_of(page.find("h2")) == "✅ matrixkit: PASSED"
    assert [text_of(heading) for heading in page.iter("h3")] == ["Also of note"]
    assert [text_of(item) for item in page.iter("li")] == [
        "a passed only on attempt 2: boom",
        "a has a warning: a traceback",
        "b failed in quarantine: bang",
    ]


def test_text_in_every_field_stays_inside_code(tmp_path):
    page = shown(record_full_of_markup(tmp_path))
    assert {element.tag for element in page.iter()} <= OUR_TAGS
    assert rows_of(page.find("table"))[1][2:] == [f"code ({MARKUP})", "", MARKUP, MARKUP]
    assert text_of(page.find("details/pre")).endswith(f"{MARKUP}\n")
    for code in page.iter("code"):
        code.text = ""
    assert "injected" not in text_of(page)


@pytest.mark.parametrize("reason", ["`", "`a` ``b", "\\", "a\\\\|b", "|", "`" * 90 + " <b>"])
def test_backticks_and_bars_do_not_end_a_table_cell(tmp_path, reason):
    page = shown(RecordBuilder(tmp_path).add("a", "failed", reason=reason, log=b"`" * 300).finish())
    assert {element.tag for element in page.iter()} <= OUR_TAGS
    why = page.find("table/tbody/tr")[-1]
    assert text_of(why.find("code")) == reason.replace("`" * 90, "`" * 39 + "…")
    assert text_of(page.find("details/pre")).startswith("`" * 39)


def test_any_limit_is_kept_and_the_totals_are_whole(tmp_path):
    builder = RecordBuilder(tmp_path).add("fine", "passed")
    for number in range(60):
        builder.add(
            f"s/{number // 6}/{number % 6}", "failed", reason="語" * 300, log=b"\xff\n" * 50
        )
    record = builder.finish()
    for limit in (200, 1_000, 4_000, 30_000, 90_000):
        text = markdown.render(record, Invocation(), limit_bytes=limit)
        assert limit // 2 < len(text.encode()) <= limit
        paragraphs = [text_of(each) for each in as_github_shows(text).findall("p")]
        assert paragraphs[0] == "61 cells: 1 passed, 60 failed in 1m"
        assert "left out" in paragraphs[-1]
    cut = as_github_shows(markdown.render(record, Invocation(), limit_bytes=30_000))
    assert text_of(cut.findall("p")[1]) == f"… and {60 - len(cut.find('table/tbody'))} more."
    assert "left out" not in markdown.render(record, Invocation())
