"""Records too large or too odd to get by running cells, and readers for their reports."""

import os
from html.parser import HTMLParser
from xml.etree import ElementTree

import cmarkgfm
from cmarkgfm.cmark import Options

from matrixkit.model.cell import Cell
from matrixkit.model.result import Attempt, Device, Outcome, Result, Status
from matrixkit.model.settings import Settings
from matrixkit.record import format as files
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
        said = {name: given.pop(name, None) for name in ("reason", "cause", "fix")}
        metrics = given.pop("metrics", {})
        attempts = [
            Attempt(
                outcome=Outcome(status=Status(status), **said),
                started=STARTED + start + number * seconds,
                seconds=seconds,
                devices=tuple(Device(pool="gpu", id=str(each)) for each in devices),
                log=self._log(f"{files.cell_folder(cell_id)}/attempt-{number + 1}.log", log),
                metrics=metrics,
            )
            for number, status in enumerate(statuses)
            if status not in ("skipped", "cancelled")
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

    def _log(self, name, log):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(log, bytes):
            path.write_bytes(log)
        else:
            os.link(log, path)
        return name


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
