import json
import random

import pytest

from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Settings
from matrixkit.plan import shards
from matrixkit.plan.project import load_project
from matrixkit.plan.selection import Criteria, select

CONFIG = """
defaults: {run: "true"}
suites:
  unit: {tags: fast}
  train/small: {tags: [gpu, fast], runner: [self-hosted, gpu]}
  train/large: {tags: [gpu, slow], runner: [self-hosted, gpu]}
  train/pod: {tags: [billed], manual: true, runner: tpu}
"""


@pytest.fixture
def chosen(checkout):
    project = load_project(checkout.configure(CONFIG).root / "matrixkit.yaml")
    return lambda **criteria: [cell.id for cell in select(project, Criteria(**criteria)).cells]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("fast", ["unit", "train/small"]),
        ("gpu and not slow", ["train/small"]),
        ("slow or fast and not gpu", ["unit", "train/large"]),
        ("(slow or fast) and not gpu", ["unit"]),
        ("not nightly", ["unit", "train/small", "train/large"]),
        ("billed or slow", ["train/large", "train/pod"]),
    ],
)
def test_tag_expressions(chosen, expression, expected):
    assert chosen(tags=[expression]) == expected


@pytest.mark.parametrize(
    "expression",
    ["", "gpu and", "(gpu", "gpu slow", "not", "gpu (slow)", "()", "(" * 200, "(" * 500],
)
def test_a_malformed_expression_is_refused(chosen, expression):
    with pytest.raises(UsageError, match="is not an expression"):
        chosen(tags=[expression])


def test_a_misspelt_tag_is_not_an_empty_green_run(chosen):
    with pytest.raises(UsageError, match="no selected cell matches") as caught:
        chosen(tags=["fats"])
    assert "did you mean 'fast'" in caught.value.fix


def test_only_its_id_or_tag_selects_a_manual_cell(chosen):
    for criteria in ({}, {"patterns": ["train"]}, {"patterns": ["*"]}, {"tags": ["not slow"]}):
        assert "train/pod" not in chosen(**criteria)
    for pattern in ("train/pod", "examples(train/pod)"):
        assert chosen(patterns=[pattern]) == ["train/pod"]
    with pytest.raises(UsageError, match="every selected cell is manual"):
        chosen(patterns=["train/p*"])


def test_a_negated_tag_selects_no_manual_cell(chosen):
    assert "train/pod" not in chosen(tags=["not (billed and slow)"])
    assert chosen(tags=["not not billed"]) == ["train/pod"]


def test_a_misspelt_tag_beside_a_known_one_is_named(checkout):
    done = checkout.configure(CONFIG).run("unit", "--tag", "fast or gpuu").exits(0)
    assert "no cell has the tag 'gpuu'; did you mean 'gpu'?" in done.text


def test_words_after_the_dashes_that_select_cells_say_so(checkout):
    done = checkout.configure(CONFIG).run("--tag", "fast", "--", "unit").exits(0)
    assert "the words after -- name cells" in done.err
    assert list(checkout.statuses()) == ["unit"]


def test_runners_divide_the_cells(chosen):
    assert chosen(runner="self-hosted,gpu") == ["train/small", "train/large"]
    assert chosen(runner="none") == ["unit"]
    with pytest.raises(UsageError, match="no selected cell has the runner 'gpus'"):
        chosen(runner="gpus")


def test_list_says_why(checkout):
    checkout.configure(CONFIG)
    words = ("list", "train", "--tag", "not slow", "--why")

    assert checkout.matrixkit(*words).exits(0).out.splitlines() == [
        "left out  unit  (no pattern matches it)",
        "selected  train/small  (it matches the selection)",
        "left out  train/large  (--tag does not match its tags (gpu, slow))",
        "left out  train/pod  (it is manual, so only its exact id or one of its tags selects it)",
    ]
    listed = json.loads(checkout.matrixkit(*words, "--json").out)
    assert [cell["id"] for cell in listed if cell["selected"]] == ["train/small"]


def test_failed_takes_what_was_neither_a_pass_nor_a_skip(checkout):
    checkout.configure("""
        suites:
          good: {run: "true"}
          idle: {skip: later}
          bad: {run: test -e fixed}
          sick: {run: "true", preflight: test -e fixed}
    """)
    checkout.run().exits(1)
    first = checkout.report()["run"]
    checkout.write({"fixed": ""})

    checkout.run("--failed").exits(0)

    assert checkout.statuses() == {"bad": "passed", "sick": "passed"}
    assert checkout.ids("--failed", "--from", first) == ["bad", "sick"]
    assert "nothing to run: no cell is red" in checkout.run("--failed").exits(0).out


def test_failed_names_the_manual_cell_that_it_leaves_out(checkout):
    checkout.configure(
        suites={"free": {"skip": "later"}, "billed": {"run": "false", "manual": True}}
    )
    checkout.run("billed").exits(1)

    assert "billed did not pass and is not run again: it is manual" in checkout.run("--failed").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shard", "3/2"], "K from 1 to N"),
        (["--shard", "0/2"], "K from 1 to N"),
        (["--from", "x"], "--from goes with --failed"),
        (["--timings", "x"], "--timings goes with --shard"),
        (["--failed"], "no run yet"),
        (["--failed", "--from", ""], "is empty"),
        (["--changed", "main"], "needs a git checkout"),
    ],
)
def test_bad_options(checkout, words, message):
    assert message in checkout.configure(CONFIG).run(*words).exits(2).err


@pytest.mark.parametrize("seed", range(40))
def test_shards_are_even_and_do_not_depend_on_order(seed):
    rng = random.Random(seed)
    settings = [Settings(), Settings(skip="no"), Settings(accelerator="gpu", devices=4)]
    cells = [
        Cell(id=f"c{n}", suite="s", settings=rng.choice(settings)) for n in range(rng.randrange(40))
    ]
    count = rng.randint(1, 9)
    timings = {cell.id: rng.uniform(1, 100) for cell in cells if rng.random() < 0.8}

    for known in (None, timings):
        split = shards.split(cells, count, known)
        assert split == shards.split(rng.sample(cells, len(cells)), count, known)
        assert set(split) == {cell.id for cell in cells}
        assert set(split.values()) <= set(range(1, count + 1))
    split = shards.split(cells, count, None)
    for group in (cells, [cell for cell in cells if not cell.never_starts]):
        sizes = [sum(split[cell.id] == k for cell in group) for k in range(1, count + 1)]
        assert max(sizes) - min(sizes) <= 1


def test_timings_even_out_durations():
    timings = {"a": 90, "b": 30, "c": 30, "d": 30}
    cells = [Cell(id=name, suite="s", settings=Settings()) for name in timings]

    assert shards.split(cells, 2, timings) == {"a": 1, "b": 2, "c": 2, "d": 2}
