"""The search over real histories, with a function in place of the cell."""

import random
from dataclasses import replace
from itertools import cycle, product

import pytest

from matrixkit.explain.blame import Blame
from matrixkit.explain.failure_matching import is_same_failure
from matrixkit.explain.search import Search, Trial
from matrixkit.explain.state import Image, Source, State, flatten
from matrixkit.model.provenance import Package
from matrixkit.model.result import Outcome, Status
from matrixkit.model.settings import Settings
from matrixkit.source.git import Commits


def failure(reason, cause="test"):
    return Outcome(status=Status.FAILED, cause=cause, reason=reason, exit_code=1)


PASS, FAIL = Outcome(status=Status.PASSED), failure("AssertionError: loss is 2.31")
OTHER, UNBUILT = failure("SyntaxError: invalid syntax"), failure("no compiler", "setup")
NO_MODULE = "ModuleNotFoundError: No module named"


def state(commit="c" * 40, changes=None, packages=None, **env):
    held = {name: Package(version=version) for name, version in (packages or {}).items()}
    image = Image(None, None, None, None, {})
    return State(Source(commit, changes=changes), None, image, held, {}, flatten(Settings(env=env)))


class TrialRunner:
    def __init__(self, cell, repository=None, installs=lambda packages: packages):
        self.cell, self.repository, self.installs, self.runs = cell, repository, installs, 0

    def run(self, state, title, only_tests):
        self.runs += 1
        return Trial(self.cell(state), self.installs(state.packages))

    def judged(self, *_):
        pass

    def commits(self, *_):
        return Commits(self.repository)

    def blame(self, good, bad, repeats=3):
        return Blame(good, bad, Search(self, FAIL, repeats)).find()


@pytest.fixture
def line(checkout):
    return [checkout.commit(f"step {n}") for n in range(31)]


def along(checkout, line, outcome):
    runner = TrialRunner(lambda state: outcome(line.index(state.source.commit)), checkout.root)
    return runner.blame(state(line[0]), state(line[-1])), runner.runs


def test_a_line_of_commits(checkout, line):
    for first in range(1, 31):
        found, runs = along(checkout, line, lambda n, first=first: FAIL if n >= first else PASS)
        assert (found.culprit.before, found.culprit.after) == (line[first - 1], line[first])
        assert runs <= 15

    # A stretch that is broken in another way is passed over, on either side of the culprit.
    for odd, first in product((OTHER, UNBUILT), (5, 25)):
        outcomes = [odd if 12 <= n <= 18 else FAIL if n >= first else PASS for n in range(31)]
        assert along(checkout, line, outcomes.__getitem__)[0].culprit.after == line[first]

    found, _ = along(checkout, line, lambda n: PASS if n < 8 else OTHER if n < 10 else FAIL)
    assert found.culprit is None
    assert [n for n in range(31) if line[n][:12] in found.reason] == [8, 9, 10]

    found, runs = along(checkout, line, lambda n: {0: PASS, 30: FAIL}.get(n, UNBUILT))
    assert found.culprit is None
    assert runs <= 14

    # Commit 4 renames the script, and a setting follows it.
    def renamed(state):
        n = line.index(state.source.commit)
        return OTHER if (n >= 4) != (state.settings["env.S"] == "new") else PASS if n < 9 else FAIL

    found = TrialRunner(renamed, checkout.root).blame(
        state(line[0], S="old"), state(line[30], S="new")
    )
    assert found.culprit.after == line[9]
    assert found.reason.endswith("tried on top of the changed setting")

    # What the good run had not committed yet is in commit 1, so commit 0 by itself fails.
    def cell(state):
        return PASS if state.source.changes or state.source.commit == line[1] else FAIL

    found = TrialRunner(cell, checkout.root).blame(state(line[0], "fix"), state(line[2]))
    assert found.culprit.after == line[2]

    runner = TrialRunner(lambda state: FAIL if state.source.changes else PASS, checkout.root)
    for good in (line[0], line[9]):
        found = runner.blame(state(good), state(line[9], "edit"))
        assert (found.culprit.before, found.culprit.after) == (
            line[9],
            f"{line[9]}+uncommitted.edit",
        )


def test_settings_that_changed_with_the_code(checkout, line):
    def blame(fails, **bad):
        def cell(state):
            given = {name.lower(): state.settings[f"env.{name}"] for name in "ST"}
            n, lib = line.index(state.source.commit), state.packages["lib"].version
            return FAIL if fails(n, lib=lib, **given) else PASS

        runner = TrialRunner(cell, checkout.root)
        found = runner.blame(
            state(line[0], packages={"lib": "1"}, S="1", T="1"),
            state(line[30], packages={"lib": bad.pop("lib", "1")}, **{"S": "2", "T": "1", **bad}),
        )
        assert runner.runs <= 40
        name = found.culprit.after if found.culprit.kind == "commit" else found.culprit.name
        return name, "not the only cause" in found.reason

    for at, broken in ((1, 2), (4, 25), (20, 21), (29, 30)):
        for misfits in (
            lambda n, s, at=at, **_: n < at and s == "2",  # A limit is tightened,
            lambda n, s, at=at, **_: n >= at and s == "1",  # or loosened,
            lambda n, s, at=at, **_: (n >= at) != (s == "2"),  # or a flag is renamed.
        ):
            by_commit = blame(lambda n, m=misfits, b=broken, **given: m(n, **given) or n >= b)
            assert by_commit == (line[broken], False)
            by_lib = blame(lambda n, m=misfits, **g: m(n, **g) or g["lib"] == "2", lib="2")
            assert by_lib == ("lib", False)
            by_other = blame(lambda n, m=misfits, **g: m(n, **g) or g["t"] == "2", T="2")
            assert by_other == ("env.T", False)

    assert blame(lambda n, s, **_: s == "2") == ("env.S", False)
    assert blame(lambda n, s, **_: s == "2" or n >= 9) == (line[9], True)
    assert blame(lambda n, s, lib, **_: "2" in (s, lib), lib="2") == ("env.S", True)


def test_branches_and_merges(checkout):
    base = checkout.commit()
    checkout.git("checkout", "-qb", "side")
    side = [checkout.write({f"side{n}": ""}).commit() for n in range(4)]
    checkout.git("checkout", "-q", "main")
    main = [checkout.write({f"main{n}": ""}).commit() for n in range(3)]
    checkout.git("merge", "-q", "side", "-m", "merge")
    merge, tip = checkout.git("rev-parse", "HEAD"), checkout.commit()

    def find(good, bad, is_broken):
        def cell(state):
            files = set(checkout.git("ls-tree", "--name-only", state.source.commit).split())
            return FAIL if is_broken(files) else PASS

        return TrialRunner(cell, checkout.root).blame(state(good), state(bad), repeats=1)

    assert find(base, tip, lambda files: "side2" in files).culprit.after == side[2]
    assert find(base, tip, lambda files: {"side1", "main1"} <= files).culprit.after == merge
    assert find(side[3], tip, lambda files: "main0" in files).culprit.after == main[0]
    assert find(side[0], tip, lambda files: "side1" in files).culprit.after == side[1]
    # The fix is on a branch that the bad run lacks, and main's first commit is innocent.
    unmerged = find(side[3], main[2], lambda files: "side0" not in files)
    assert unmerged.culprit is None
    assert "does not follow from" in unmerged.reason


def test_changes_that_break_only_together():
    good, bad = (
        state(packages={"a": "1", "b": "1"}, X="1"),
        state(packages={"a": "2", "b": "2"}, X="2"),
    )

    def across(state):
        return (
            FAIL if (state.settings["env.X"], state.packages["a"].version) == ("2", "2") else PASS
        )

    found = TrialRunner(across).blame(good, bad)
    assert (found.culprit.name, found.reason[-38:]) == (
        "a",
        "only together with the changed setting",
    )

    found = TrialRunner(lambda state: FAIL if state.packages == bad.packages else PASS).blame(
        good, bad
    )
    assert found.culprit.name == "b"
    assert found.reason.endswith("only together with the changed a")


def test_another_failure_is_not_the_one_looked_for():
    def cell(state):
        if state.packages["a"].version == "2":
            return FAIL
        return OTHER if state.settings["env.X"] == "2" else PASS

    good, bad = state(packages={"a": "1"}, X="1"), state(packages={"a": "2"}, X="2")
    assert TrialRunner(cell).blame(good, bad).culprit.name == "a"

    found = TrialRunner(lambda state: PASS if state == good else OTHER).blame(good, bad)
    assert found.culprit is None
    assert "the bad end fails in another way" in found.reason


def test_a_swap_that_had_no_effect_is_no_culprit():
    good, bad = state(packages={"a": "1"}), state(packages={"a": "2"})
    runner = TrialRunner(
        lambda state: PASS if state == good else FAIL, installs=lambda _: bad.packages
    )
    assert "both sides had the same version" in runner.blame(good, bad).reason


def test_an_upgrade_of_what_came_with_the_image_is_held_back():
    bad = state(packages={"a": "2"})
    good = replace(bad, packages={"a": Package(version="1", preinstalled=True)})

    def cell(state):
        return PASS if state.pinnable_packages.get("a") == Package(version="1") else FAIL

    assert TrialRunner(cell).blame(good, bad).culprit.name == "a"


@pytest.mark.parametrize("count", [1, 3, 30])
def test_flakes(count):
    good, bad = (state(**{f"V{n}": value for n in range(count)}) for value in "12")

    def is_blamed(outcomes):
        return TrialRunner(lambda _: next(outcomes)).blame(good, bad).culprit is not None

    cycles = (pattern for size in range(1, 9) for pattern in product((PASS, FAIL), repeat=size))
    assert not any(is_blamed(cycle(pattern)) for pattern in cycles)
    outages = ([FAIL] * 2 + [PASS] * calm + [FAIL] * 40 for calm in range(20))
    assert not any(is_blamed(iter(outcomes)) for outcomes in outages)
    # Ten runs must each go one way: 1 in 1,024 at the worst rate of failure.
    chance = random.Random(1)
    assert sum(is_blamed(iter(lambda: chance.choice((PASS, FAIL)), None)) for _ in range(2000)) <= 6


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("AssertionError: loss is 2.31", "AssertionError: loss is nan", True),
        ("OSError: /tmp/ab/tmpx_9k is at 0x7f3a", "OSError: /work/cd/tmpqq is at 0xbeef01", True),
        (f"{NO_MODULE} 'flash_attn'", f"{NO_MODULE} 'deepspeed'", False),
        (f"{NO_MODULE} 'flash_attn'", f"{NO_MODULE} 'flash_attn'", True),
        ("NameError: name 'x' is not defined", "NameError: name 'y' is not defined", False),
        ("OSError: no such file: '/tmp/a/tmpx1'", "OSError: no such file: '/tmp/b/tmpyy'", True),
        ("KeyError: 'rope'", "KeyError: 'bias'", False),
        ("AssertionError: loss is too high", "AssertionError: shapes do not match", False),
        ("TypeError: cannot load the model now", "OSError: cannot load the model now", False),
        (
            "FAILED test_a.py::test_one - assert 1 == 2",
            "FAILED test_a.py::test_two - assert 3",
            False,
        ),
        ("FAILED tests/a.py::test_1 - assert 1", "FAILED tests/a.py::test_2 - assert 1", False),
    ],
)
def test_failure_matching(first, second, same):
    assert is_same_failure(failure(first), failure(second)) is same
