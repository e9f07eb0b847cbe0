"""The page in a real browser."""

import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from support import needs, quick, tools
from support.checkout import TIMEOUT
from support.reporting import (
    MARKUP,
    NOISE,
    RecordBuilder,
    curve,
    record_full_of_markup,
    record_with_300_failed_tests,
    record_with_markup_inside,
)

from matrixkit.model.result import Past, RunStamp, Status
from matrixkit.model.settings import Metric
from matrixkit.report.html.page import render
from matrixkit.report.invocation import Invocation

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture(scope="module")
def browser():
    quick.needs_server()
    chromium = needs.program("chromium")
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            # Playwright's own Node needs libatomic, which is fetched along with the browser.
            if root := tools.root_of("chromium"):
                patch.setenv("LD_LIBRARY_PATH", str(tools.libraries_of(root)))
            playwright = stack.enter_context(sync_playwright())
        yield playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a record's page, which must fetch nothing and draw no complaint from the browser."""
    complaints, contexts = [], []

    def open_page(record, **options):
        (path := tmp_path / "report.html").write_bytes(
            "".join(render(record, Invocation())).encode()
        )
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("console", lambda event: complaints.append(event))
        page.on("pageerror", lambda event: complaints.append(event))
        page.on("request", lambda sent: sent.is_navigation_request() or complaints.append(sent))
        page.goto(path.as_uri())
        return page

    open_page.complaints = complaints
    yield open_page
    for context in contexts:
        context.close()
    assert not complaints


@pytest.fixture
def sunday(tmp_path):
    ours = {"owners": ("rl-team",), "metrics": {"reward": Metric(pattern="", min=0.5)}}
    on = {"machine": "one", "settings": ours}
    builder = RecordBuilder(tmp_path / "sunday")
    builder.add("grpo/vanilla/1-way", "passed", devices=[0], seconds=4, remarks=("odd",), **on)
    builder.add("grpo/vanilla/2-way", "passed", devices=[0, 1], start=4, seconds=2, **on)
    failure = {"reason": "KeyError: 1", "log": b"step 1\nKeyError: 1\n", "metrics": {"reward": 0.1}}
    builder.add("grpo/vllm/1-way", "failed", devices=[0], start=6, trend="still", **failure, **on)
    builder.add("grpo/vllm/2-way", "failed", devices=[0, 1], start=7, trend="new", **failure, **on)
    builder.add("it's", "error", cause="pull", machine="two", settings={"tags": ("slow",)})
    return builder.finish()


def listed(page):
    return page.locator(".cell:not([hidden]) .id").all_text_contents()


def words(locator):
    return [" ".join(text.split()) for text in locator.all_text_contents()]


def test_the_page_shows_the_verdict_the_grid_and_the_timeline(visit, sunday):
    page = visit(sunday)
    assert words(page.locator("h1")) == ["FAILED"]
    assert "all 2 failures have engine=vllm" in words(page.locator(".findings li"))
    assert words(page.locator(".failures tbody tr")) == [
        "failed grpo/vllm/2-way new code rl-team KeyError: 1",
        "failed grpo/vllm/1-way still red code rl-team KeyError: 1",
        "error it's machine (pull)",
    ]
    assert words(page.locator(".grid tbody tr")) == [
        "vanilla passed 4s passed 2s",
        "vllm failed 1s failed 1s",
    ]
    assert words(page.locator("figcaption")) == [
        "one ran cells for 8s device utilisation 69%",
        "two ran cells for 1s",
    ]
    lane = page.locator(".lane").nth(1)
    whole, bar = lane.bounding_box(), lane.locator("rect").first.bounding_box()
    assert (bar["x"] - whole["x"]) / whole["width"] == pytest.approx(0.5, abs=0.01)
    assert bar["width"] / whole["width"] == pytest.approx(0.25, abs=0.01)

    lane.locator("rect").last.click()
    cell = page.locator(".cell[open]")
    expect(cell.locator(".id")).to_have_text("grpo/vllm/2-way")
    assert words(cell.locator(".metrics li")) == ["reward 0.1 at least 0.5"]
    assert cell.locator("pre").text_content() == "step 1\nKeyError: 1"


def test_a_chart_marks_the_point_at_which_a_curve_leaves_its_band(visit, tmp_path):
    curves = {"loss": curve([3.0, 2.0, 1.02, 1.0, 1.0], [3.0, 2.0, 1.0, 1.0, 1.0], first_off=3)}
    page = visit(RecordBuilder(tmp_path / "record").add("train", "failed", curves=curves).finish())
    page.locator(".cell summary").click()
    chart = page.get_by_role("img", name="the first that is off is point 3: 1.02; golden is 1 ± 1%")
    band, mark = (
        chart.locator(f".difference {each}").bounding_box() for each in (".band", "circle")
    )
    assert mark["x"] + mark["width"] / 2 == pytest.approx(band["x"] + band["width"] / 2, abs=1)
    assert mark["y"] + mark["height"] < band["y"]


def test_filters_narrow_the_cells_and_a_link_undoes_them(visit, sunday):
    page = visit(sunday)
    for name, expected in (
        ("failed 2", ["grpo/vllm/2-way", "grpo/vllm/1-way"]),
        ("new", ["grpo/vllm/2-way"]),
        ("warnings", []),
    ):
        page.get_by_role("checkbox", name=name).check()
        assert listed(page) == expected
    assert page.locator("#nothing").is_visible()
    page.get_by_role("button", name="Clear").click()
    page.get_by_role("searchbox").fill("SLOW")
    assert listed(page) == ["it's"]
    page.get_by_role("searchbox").fill("keyerror 1-way")
    assert listed(page) == ["grpo/vllm/1-way"]
    page.get_by_role("searchbox").fill("")
    for _ in range(2):
        page.get_by_role("combobox").select_option("rl-team")
        assert words(page.locator("#shown")) == ["4 of 5"]
        page.get_by_role("link", name="it's").first.click()
        expect(page.locator(".cell[open]")).to_be_in_viewport()
        assert len(listed(page)) == 5


def test_a_rerun_line_is_reached_and_copied_by_keyboard(visit, sunday):
    page = visit(sunday, permissions=["clipboard-read", "clipboard-write"])
    # The skip link, the theme switch, and the three cells that broke.
    for key in ["Tab"] * 5 + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".cell[open] summary")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(":focus")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "matrixkit run 'it'\"'\"'s'"


def test_the_theme_follows_the_system_until_it_is_switched(visit, sunday):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    page = visit(sunday, color_scheme="light")
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="Switch theme").click()
    assert not is_dark()


def test_the_page_reads_without_its_script(visit, sunday):
    page = visit(sunday, java_script_enabled=False)
    page.locator("summary").first.click()
    assert page.locator("pre").first.is_visible()
    assert not page.locator("button:visible").count()


def test_a_run_without_cells_says_why(visit, tmp_path):
    page = visit(RecordBuilder(tmp_path / "record").finish(empty_because="no cell is affected"))
    assert words(page.locator(".headline")) == ["PASSED nothing to run: no cell is affected"]


def test_text_in_every_field_stays_text_and_fits_a_phone(visit, tmp_path):
    record = record_full_of_markup(tmp_path / "record")
    # Escaping must hold by itself, without the policy.
    page = visit(record, bypass_csp=True, viewport={"width": 360, "height": 700})
    page.locator(".failures a").click()
    assert page.evaluate("window.injected") is None
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert not page.locator(f"a:not([href^='#'], [href^='{record.folder.as_uri()}/'])").count()
    assert page.locator(".failures .reason").text_content() == MARKUP
    assert page.locator(".warning").first.text_content() == MARKUP
    page.get_by_role("combobox").select_option(index=1)
    assert len(listed(page)) == 2
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_every_failed_test_is_under_its_error_with_its_traceback(visit, tmp_path):
    page = visit(record_with_300_failed_tests(tmp_path / "record"))
    assert words(page.locator(".shared > summary > b")) == [
        "12 failures in 12 cells",
        "264 failures in 12 cells",
        "24 failures in 4 cells",
    ]
    assert page.locator(".test").count() == 300
    assert words(page.locator(".remarks li")) == ["no test ran kernels all skipped: no CUDA"]

    page.get_by_role("searchbox").fill("test_load[ma] fp8")
    assert listed(page) == ["unit/vllm/fp8"]
    page.locator(".cell:not([hidden]) > summary").click()
    page.get_by_role("link", name="22 tests").click()
    test = page.locator(".shared[open] .test[open]")
    expect(test.locator("pre")).to_be_in_viewport()
    assert "at layers.py:7 in attention, rank 1, in unit/vanilla/fp32" in words(test.locator("p"))
    assert test.locator("pre").text_content() == "    attention(0)\nE   RuntimeError: shape"


def test_each_step_has_its_own_part_of_the_log(visit, tmp_path):
    page = visit(record_with_300_failed_tests(tmp_path / "record"))
    cell = page.locator(".cell", has_text="step lint")
    assert words(cell.locator(".part summary")) == [
        "failed step lint F401 2s",
        "failed step export no ONNX 3s",
        "skipped step upload",
        "passed teardown 1s",
    ]
    logs = cell.locator(".part pre").all_text_contents()
    assert logs == ["checking\nF401", "tracing\nno ONNX", "copied"]


def test_text_in_tests_parts_and_stacks_stays_text_and_fits_a_phone(visit, tmp_path):
    record = record_with_markup_inside(tmp_path / "record")
    page = visit(record, bypass_csp=True, viewport={"width": 360, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    assert page.evaluate("window.injected") is None
    assert (page.locator("script").count(), page.locator("img, at").count()) == (1, 0)
    assert page.locator(".shared .message").text_content().startswith(MARKUP)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


LINKED = r"""
suites:
  s:
    matrix: {n: [1, 2]}
    retries: 1
    setup: echo installed
    services: {api: {run: echo served; sleep 600, ready: "true"}}
    run: |
      echo "attempt $MATRIXKIT_ATTEMPT of $MATRIX_N"
      mkdir "$MATRIXKIT_ARTIFACTS/a b"
      echo kept > "$MATRIXKIT_ARTIFACTS/a b/<i>#1?%41\"é.txt"
      test "$MATRIXKIT_ATTEMPT" = 2
"""
ODD_NAME = 'a b/<i>#1?%41"é.txt'


def test_links_reach_the_files_from_wherever_the_page_is_written(browser, checkout, tmp_path):
    checkout.configure(LINKED)
    for shard in (1, 2):
        output = tmp_path / f"ci #1/{shard}"
        checkout.run("--fresh", "--shard", f"{shard}/2", "--output", output).exits(0)
    report = ("report", tmp_path / "ci #1", "--format", "html")
    page = browser.new_page()

    def texts_behind_the_links(path):
        found = []
        for name, nth in (("echo installed", 0), ("whole log", 0), ("whole log", 1), (ODD_NAME, 1)):
            page.goto(path.as_uri())
            cell = page.locator(".cell").last
            cell.locator("summary").first.click()
            assert cell.get_by_role("link", name="service api").count() == 2
            with page.expect_navigation():
                cell.get_by_role("link", name=name).nth(nth).click()
            found.append(page.locator("body").inner_text())
        return found

    def check(path):
        wanted = ("installed", "attempt 1 of 2", "attempt 2 of 2", "kept")
        assert all(map(str.__contains__, texts_behind_the_links(path), wanted))

    (tmp_path / "piped.html").write_text(checkout.matrixkit(*report).exits(0).out)
    check(tmp_path / "piped.html")
    checkout.matrixkit(*report, "-o", tmp_path / "ci #1/1/inside.html").exits(0)
    with (tmp_path / "ci #1/redirected.html").open("w") as file:
        checkout.matrixkit(*report, stdout=file).exits(0)
    moved = (tmp_path / "ci #1").rename(tmp_path / "download")
    check(moved / "1/inside.html")
    check(moved / "redirected.html")
    page.close()

    for folder in list(moved.glob("*/cells/*/attempt-1-artifacts")):
        shutil.rmtree(folder)
    without = checkout.matrixkit("report", moved, "--format", "html").out
    assert without.count("is not in this copy of the record") == 2


def test_the_history_grid_aligns_cells_by_run(visit, tmp_path, sunday):
    def past(day, status, shard="a", batch=None):
        stamp = RunStamp(commit=f"c0ffee{day}", batch=batch)
        run_id = f"202701{day}-030000-00000{shard}"
        return Past(run_id=run_id, status=Status(status), seconds=2, stamp=stamp)

    builder = RecordBuilder(tmp_path / "record")
    steady = (past(10, "passed", "a", "x"), past(17, "passed", "a", "x"))
    builder.add("steady", "passed", past=steady).add("added", "passed")
    alone = Past(run_id="20270112-090000-000000", status=Status.FLAKY)
    broke = (past(10, "passed", "b", "x"), alone, past(17, "failed", "b", "x"))
    page = visit(builder.add("broke", "failed", past=broke).finish())

    rows = page.locator(".history tbody tr")
    read = "rows => rows.map(row => [...row.cells].map(c => c.className || c.textContent))"
    assert [row[:-1] for row in rows.evaluate_all(read)] == [
        ["broke", "passed", "flaky", "failed", "now failed"],
        ["steady", "passed", "", "passed", "now passed"],
        ["added", "", "", "", "now passed"],
    ]
    assert rows.first.locator("td").nth(2).get_attribute("title").splitlines() == [
        "failed in 2s",
        "2027-01-17 03:00 UTC, commit c0ffee17",
        "run 20270117-030000-00000b",
    ]
    assert not visit(sunday).locator("#history").count()


def test_the_policy_refuses_any_script_but_its_own(visit, sunday):
    page = visit(sunday)
    with page.expect_console_message(lambda said: "Content Security Policy" in said.text):
        page.evaluate(
            "document.body.append(Object.assign(document.createElement('script'),"
            " {text: 'window.injected = 1'}))"
        )
    assert page.evaluate("window.injected") is None
    visit.complaints.clear()


def test_300_megabytes_of_hostile_output_stay_text(visit, tmp_path):
    (log := tmp_path / "log").write_bytes(NOISE * (2**20 // len(NOISE) + 1))
    builder = RecordBuilder(tmp_path / "record")
    for number in range(300):
        builder.add(f"s/{number // 10}/{number % 10}", "failed", log=log, reason=f"{number // 10}")
    page = visit(builder.finish(), bypass_csp=True)
    logs = page.locator(".cell pre").all_text_contents()
    assert len(logs) == 300
    assert all(log.endswith(f"\n{MARKUP}") for log in logs)
    assert page.evaluate("window.injected") is None
    assert not page.locator("samp *, img").count()
    assert words(page.locator(".failures td"))[1] == "s/0/0, s/0/1, s/0/2 and 7 more"
    assert words(page.locator(".more")) == ["and 150 more, under Cells"]
