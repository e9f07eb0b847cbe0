"""What `needs` selects and how it is sharded. tests/run/test_connected_cells.py runs such cells."""

import pytest
from support.planning import planned, refusal

from matrixkit.model.errors import UsageError
from matrixkit.plan import needs, patterns
from matrixkit.plan.selection import Criteria, select

CHAIN = """
    defaults: {run: python main.py}
    suites:
      evaluate: {needs: "train/${{ matrix.m }}", matrix: {m: [a, b]}, tags: last}
      convert: {matrix: {m: [a, b]}, manual: true, only_if_changed: convert.py}
      train: {needs: ["convert/${{ matrix.m }}"], matrix: {m: [a, b]}}
      alone: {}
"""


def chosen(project, **criteria):
    return [cell.id for cell in select(project, Criteria(**criteria)).cells]


def test_selecting_a_cell_selects_all_that_it_needs(checkout):
    project = planned(checkout, CHAIN)
    chain = ["evaluate/a", "convert/a", "train/a"]

    assert chosen(project, patterns=["evaluate/a"]) == chain
    assert chosen(project, patterns=["*/a"], tags=["last"]) == chain
    assert chosen(project, failed={"train/b"}) == ["convert/b", "train/b"]
    assert chosen(project, among=["evaluate/a"]) == ["convert/a", "train/a", "evaluate/a"]
    assert select(project, Criteria(["train/a"])).reasons["convert/a"] == "train/a needs it"


def test_a_change_to_a_need_selects_its_dependants(checkout):
    narrow = {"evaluate": {"only_if_changed": "e.py"}, "train": {"only_if_changed": "t.py"}}
    project = planned(checkout, CHAIN, overrides=narrow)

    selection = select(project, Criteria(["evaluate/a"], changed=["convert.py"]))

    assert selection.reasons["evaluate/a"] == "it needs train/a, which is affected"
    assert chosen(project, patterns=["train/a"], changed=["e.py"]) == []


def test_arguments_and_scripts_are_only_for_the_cells_that_were_asked_for(checkout):
    given = {"arguments": ("-x",), "assignments": ("run=python other.py", "timeout=1m")}
    convert, train = select(planned(checkout, CHAIN), Criteria(["train/a"], **given)).cells

    assert (train.settings.run, train.settings.args) == (("python other.py",), ("-x",))
    assert (convert.settings.run, convert.settings.args) == (("python main.py",), ())
    assert convert.settings.timeout == train.settings.timeout == 60


def test_set_can_drop_needs_but_make_no_cycle(checkout):
    project = planned(checkout, CHAIN)

    assert chosen(project, patterns=["train/a"], assignments=("needs=",)) == ["train/a"]
    with pytest.raises(UsageError, match="cycle"):
        chosen(project, patterns=["convert/a"], assignments=("needs=evaluate/a",))


def test_a_skipped_cell_runs_nothing_for_itself(checkout):
    project = planned(checkout, CHAIN, overrides={"train/a": {"skip": "later"}})

    assert chosen(project, patterns=["evaluate/a"]) == ["evaluate/a", "train/a"]


def test_a_wildcard_means_the_other_cells(checkout):
    suites = {"a": {}, "b": {"matrix": {"n": [1, 2]}}, "last": {"needs": "*"}}
    project = planned(checkout, defaults={"run": "true"}, suites=suites)

    assert project.cells["last"].needs == ("a", "b/1", "b/2")


@pytest.mark.parametrize(
    ("suites", "said"),
    [
        ("a: {needs: a}", "matrixkit.yaml:3: a needs itself, which is a cycle"),
        (
            "a: {needs: b}\n  b: {needs: c}\n  c: {needs: a}",
            "3: needs has a cycle: a needs b needs c",
        ),
        (
            "a: {}\n  b:\n    needs:\n    - a\n    - aa",
            "yaml:7: b needs 'aa', which matches no cell",
        ),
        ("a: {matrix: {p: [../x]}}\n  b: {needs: a}", "cannot name a folder of inputs"),
    ],
)
def test_needs_that_cannot_be_met_are_refused_at_their_line(checkout, suites, said):
    assert said in refusal(checkout, f"defaults: {{run: 'true'}}\nsuites:\n  {suites}")


def test_a_long_chain_is_planned_and_too_many_needs_are_refused(checkout):
    chain = {f"s{n}": {"needs": f"s{n - 1}"} if n else {} for n in range(1500)}
    project = planned(checkout, defaults={"run": "true"}, suites=chain)
    axis = {"n": list(range(500))}
    wide = {"a": {"matrix": axis}, "b": {"matrix": dict(axis), "needs": "a"}}

    assert len(chosen(project, patterns=["s1499"], shard=(1, 2))) == 1500
    assert "limit of 200,000 needs" in refusal(checkout, defaults={"run": "true"}, suites=wide)


@pytest.mark.parametrize(
    "pattern", ["a", "a/", "a/*", "*/b", "*b*", "a/?", "[ab]/b", "a[1]", "examples(a/*)", "*", "z"]
)
def test_the_index_matches_as_any_pattern_does(pattern):
    ids = dict.fromkeys(["a/b", "a/bb", "ab", "b/b", "a[1]", "a1/x", "c/a/b"])

    assert needs.IdIndex(ids).matches(pattern) == patterns.matches(pattern, ids)


@pytest.mark.parametrize("timings", [None, {"train/a": 100.0, "alone": 1.0}])
def test_shards_keep_connected_cells_together(checkout, timings):
    project = planned(checkout, CHAIN)

    shards = [chosen(project, shard=(n, 4), timings=timings) for n in (1, 2, 3, 4)]

    connected = [[f"evaluate/{m}", f"convert/{m}", f"train/{m}"] for m in "ab"]
    assert sorted(shards) == [[], ["alone"], *connected]


def test_connected_cells_go_to_the_runner_that_has_their_hardware(checkout):
    runners = {"convert": {"runner": "cpu"}, "train": {"runner": "big", "accelerator": "gpu"}}
    project = planned(checkout, CHAIN, overrides=runners)
    torn = {**runners, "evaluate/a": {"runner": "small", "accelerator": "gpu"}}

    assert len(chosen(project, runner="big")) == 6
    assert chosen(project, runner="none") == ["alone"]
    emptied = select(project, Criteria(["train/a"], runner="cpu")).empty_because
    assert emptied.startswith("convert/a runs on the runner big, with the cells")
    project = planned(checkout, CHAIN, overrides=torn)
    assert len(chosen(project)) == 7
    with pytest.raises(UsageError, match="their runners are small and big"):
        chosen(project, runner="big")
