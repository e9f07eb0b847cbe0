"""Records too large or too odd to get by running cells, and readers for their reports."""

import os
from collections import Counter
from html.parser import HTMLParser
from xml.etree import ElementTree

import cmarkgfm
from cmarkgfm.cmark import Options

from matrixkit.agent.masking import Secrets
from matrixkit.model.cell import Cell
from matrixkit.model.result import (
    Attempt,
    Device,
    FailedCommand,
    Outcome,
    Part,
    Result,
    Stack,
    Status,
)
from matrixkit.model.settings import Settings
from matrixkit.model.testcases import MOST_NAMED, Case, Failure, Tests
from matrixkit.record import format as files
from matrixkit.record.cases import write_cases
from matrixkit.record.curves import Curve, curves_file, write_curves
from matrixkit.record.format import FORMAT, End, Plan, StoredResult
from matrixkit.record.origin import Origin
from matrixkit.record.record import read_record
from matrixkit.source.record_files import PLAN_FILE

STARTED = 1_800_000_000.0
MARKUP = (
    "]]> <script>window.injected=1</script> <img src=x onerror=window.injected=1> \"'&amp; "
    "a|b\\|c `d` ``` </pre></details> **e** [f](g) @all 日本語"
)
# The line that MARKUP is, once colour codes and NUL are gone, comes last.
NOISE = (
    b"\xff\xfe\xed\xa0\x80 \xef\xbf\xbf\x0b\x85\n````\n~~~\n::error::x\n ::stop-commands::y\n"
    b"z ##[error]z\n\x1b[31m\x00" + MARKUP.encode() + b"\x1b[0m\n"
)


class RecordBuilder:
    """A record folder that is filled a cell at a time."""

    def __init__(self, folder):
        self.folder = folder
        self.cells = []

    def add(self, cell_id, *statuses, log=b"", start=0, seconds=1, devices=(), **given):
        """With an attempt for each status, or no result. `log` is bytes or a file to link."""
        suite, *values = cell_id.split("/")
        matrix = dict(zip(("engine", "topology"), values, strict=False))
        settings = Settings(**given.pop("settings", {}))
        self.cells.append(Cell(id=cell_id, suite=suite, matrix=matrix, settings=settings))
        if not statuses:
            return self
        said = {name: given.pop(name) for name in Outcome.__struct_fields__ if name in given}
        within = {name: given.pop(name, ()) for name in ("steps", "services", "stacks")}
        within["teardown"] = given.pop("teardown", None)
        if "cases" in given:
            within["tests"] = self._tests(cell_id, given.pop("cases"), given.pop("new", None))
        if "curves" in given:
            within["curves"] = name = curves_file(cell_id, 1)
            write_curves(self.folder / name, given.pop("curves"), Secrets(), acceptable=True)
        metrics = given.pop("metrics", {})
        attempts = [
            Attempt(
                outcome=Outcome(status=Status(status), **said),
                started=STARTED + start + number * seconds,
                seconds=seconds,
                devices=tuple(Device(pool="gpu", id=str(each)) for each in devices),
                log=self._log(f"{files.cell_folder(cell_id)}/attempt-{number + 1}.log", log),
                metrics=metrics,
                **within,
            )
            for number, status in enumerate(statuses)
            if status not in ("skipped", "cancelled") or "tests" in within
        ]
        last = "flaky" if statuses[1:] and statuses[-1] == "passed" else statuses[-1]
        outcome = Outcome(status=Status(last), **said)
        result = Result(id=cell_id, outcome=outcome, attempts=tuple(attempts), **given)
        stored = StoredResult(format=FORMAT, run_id="run", result=result)
        files.store(self.folder / files.result_file(cell_id), stored)
        return self

    def finish(self, *, killed=False, url=None, empty_because=None, **end):
        plan = Plan(
            format=FORMAT,
            run_id="run",
            started=STARTED,
            origin=Origin(url=url),
            cells=tuple(self.cells),
            fingerprint="plan",
            empty_because=empty_because,
        )
        files.store(self.folder / PLAN_FILE, plan)
        if not killed:
            ending = End(format=FORMAT, finished=STARTED + 60, **end)
            files.store(self.folder / files.END_FILE, ending)
        return read_record(self.folder)

    def part(self, name, status, output=b"", **given):
        """A step or service whose output lies between other text in a log."""
        log = self._log(
            f"parts/{len(list(self.folder.glob('parts/*')))}", b"before\n%bafter\n" % output
        )
        return Part(
            name=name, status=status, log=log, log_start=7, log_end=7 + len(output), **given
        )

    def _tests(self, cell_id, cases, new):
        """`new` names the failures that are; the others are then still failing."""
        file = self._log(f"{files.cell_folder(cell_id)}/tests.jsonl", b"")
        write_cases(self.folder / file, cases)
        failures = tuple(
            Failure(
                name=case.name,
                message=case.message,
                rank=case.rank,
                frame=case.frame,
                trend=None if new is None else "new" if case.name in new else "still",
            )
            for case in cases
            if case.status == "failed"
        )
        counts = Counter(case.status for case in cases)
        return Tests(**counts, failures=failures[:MOST_NAMED], file=file)

    def _log(self, name, log):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(log, bytes):
            path.write_bytes(log)
        else:
            os.link(log, path)
        return name


def curve(values, golden=(), *, first_off=None, tolerance="1%"):
    return Curve(
        points=len(values),
        values=values,
        holds_secret=False,
        golden=list(golden),
        tolerance=tolerance,
        min=None,
        max=None,
        first_off=first_off,
    )


def failed(name, message, **given):
    return Case(name=name, status="failed", message=message, **given)


def record_with_300_failed_tests(folder):
    """Three errors in 12 cells, beside failed steps, a dead service, a deadlock and a skip."""
    builder = RecordBuilder(folder)
    for engine in ("vanilla", "vllm", "sglang"):
        for dtype in ("fp32", "fp16", "bf16", "fp8"):
            cases = [Case(name="test_a.py::test_fine", status="passed", seconds=0.5)]
            cases += [
                failed(
                    f"test_a.py::test_attention[{n}]",
                    f"RuntimeError: shape [{n}, 64] is invalid",
                    details=f"    attention({n})\nE   RuntimeError: shape",
                    frame="layers.py:7 in attention",
                    rank=1,
                )
                for n in range(22)
            ]
            if engine == "vllm":
                cases += [failed(f"test_b.py::test_load[m{c}]", f"no m{c}") for c in "abcdef"]
            cases.append(failed("test_c.py::test_rope", "KeyError: 'yarn'"))
            said = dict.fromkeys(("reason", "detail"), cases[1].message)
            new = {"test_c.py::test_rope"}
            builder.add(f"unit/{engine}/{dtype}", "failed", cases=cases, new=new, **said)
    builder.add(
        "release",
        "failed",
        log=b"the launcher's summary",
        reason="step lint: F401",
        detail="F401",
        excerpt=("checking", "F401"),
        command=FailedCommand(script="ci.sh", line=3, text="ruff check ."),
        steps=(
            builder.part("lint", "failed", b"checking\nF401\n", reason="F401", seconds=2),
            builder.part("export", "failed", b"tracing\nno ONNX\n", reason="no ONNX", seconds=3),
            Part(name="upload", status="skipped"),
        ),
        teardown=builder.part("", "passed", b"copied\n", seconds=1),
    )
    for port in (8001, 8002):
        error = f"OSError: port {port} is in use"
        api = builder.part("api", "failed", error.encode(), reason=error, seconds=1)
        said = {"cause": "service", "reason": f"service api: {error}", "detail": error}
        builder.add(f"serve/{port}", "failed", services=(api,), excerpt=(error,), **said)
    saving, reducing = "train.py:3 in save", "train.py:9 in reduce"
    stacks = [Stack(process="rank 0", frames=(saving,), own_frame=saving)]
    for rank in (1, 2, 3):
        frames = ("/usr/lib/python3.12/dist.py:1 in wait", reducing)
        stacks.append(Stack(process=f"rank {rank}", frames=frames, own_frame=reducing))
    reason = f"no end after 4s; rank 0 at {saving}; pytest was in test_a"
    builder.add("train", "timeout", reason=reason, stacks=tuple(stacks))
    skips = [Case(name="test_gpu.py::test_k", status="skipped", message="no CUDA")]
    builder.add("kernels", "skipped", cause="no-tests", reason="all skipped: no CUDA", cases=skips)
    return builder.finish()


def record_with_markup_inside(folder):
    """A record with MARKUP in the name and text of each test, part and stack."""
    builder = RecordBuilder(folder)
    text = f"\x1b[2J{MARKUP}\0\n::error::x ##[error]y <!channel> <at id=all></at>"
    part = builder.part(text, "failed", NOISE, reason=f"another {text}")
    cases = [failed(f"{text}[{n}]", text, details=text, frame=text) for n in range(2)]
    cases += [Case(name=text, status="skipped", message=text)]
    builder.add(
        "a",
        "failed",
        reason="it broke",
        frame=text,
        excerpt=(text,),
        command=FailedCommand(script=text, line=1, text=text),
        steps=(part,),
        services=(part,),
        teardown=part,
        stacks=(Stack(process=text, frames=(text,), own_frame=text),),
        cases=cases,
    )
    return builder.add("b", "skipped", cause="no-tests", reason=text, cases=cases[2:]).finish()


def record_full_of_markup(folder):
    """A record with MARKUP in every field that holds a user's text."""
    text = MARKUP.replace("/", "")
    builder = RecordBuilder(folder)
    for topology, statuses in (("a", ["failed", "failed"]), (text, ["failed", "passed"])):
        builder.add(
            f"{text}/{text}/{topology}",
            *statuses,
            log=NOISE,
            settings={"owners": (MARKUP,), "tags": (MARKUP,)},
            metrics={MARKUP: 1.0},
            curves={MARKUP: curve([1.0, 2.0], [1.0, 1.0], first_off=2)},
            remarks=(MARKUP,),
            devices=[MARKUP],
            **dict.fromkeys(("reason", "cause", "fix", "runtime", "machine"), f"\x1b[1m{MARKUP}\0"),
        )
    return builder.finish(url="javascript:window.injected=1", notes=(MARKUP,), fault=MARKUP)


class _TreeReader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = ElementTree.TreeBuilder()
        self.open = []

    def handle_starttag(self, tag, attributes):
        self.open.append(tag)
        self.tree.start(tag, dict(attributes))

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def as_github_shows(markdown):
    """The tree that GitHub's own parser makes, with raw HTML let through. It must be balanced."""
    html = cmarkgfm.markdown_to_html_with_extensions(
        markdown, Options.CMARK_OPT_UNSAFE, ["table", "autolink", "strikethrough", "tasklist"]
    )
    reader = _TreeReader()
    reader.feed(f"<body>{html}</body>")
    assert not reader.open
    return reader.tree.close()


def text_of(element):
    return "".join(element.itertext()).replace("\N{NO-BREAK SPACE}", " ")


def rows_of(table):
    return [[text_of(cell) for cell in row] for row in table.iter("tr")]
