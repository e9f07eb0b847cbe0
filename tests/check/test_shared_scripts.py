"""Cells share the work of following a script, and each still gets its own findings."""

import pytest
from support.planning import planned

from matrixkit.check import analyzer, budget
from matrixkit.check.review import review

FILES = {"bad.sh": "pip install a>=1\n"}


def reviewed(checkout, suites, files=None, **defaults):
    checkout.write({**FILES, **(files or {})})
    project = planned(checkout, defaults={"run": "pytest", **defaults}, suites=suites)
    return review(project, project.cells, "2030-01-01")


@pytest.fixture
def followed(monkeypatch):
    """The setting of each script that has been followed."""
    settings, simulate = [], analyzer._simulate

    def recorded(script, *others):
        settings.append(script.ref.setting)
        return simulate(script, *others)

    monkeypatch.setattr(analyzer, "_simulate", recorded)
    return settings


def test_set_up_is_followed_once_for_each_value_that_it_reads(checkout, followed):
    suite = {"matrix": {"kind": ["x", "y"], "part": [1, 2, 3]}, "env": {"N": "${{ matrix.part }}"}}
    result = reviewed(checkout, {"s": suite}, setup='echo "$MATRIX_KIND"; bash bad.sh')
    assert followed.count("setup") == 2
    assert [len(each.cells) for each in result.findings] == [6]


@pytest.mark.parametrize(
    ("setup", "clean", "faulty"),
    [
        ('if [ "$V" = b ]; then bash bad.sh; fi', {"env": {"V": "a"}}, {"env": {"V": "b"}}),
        ("bash -c 'bash ${V:-other}.sh'", {}, {"env": {"V": "bad"}}),
        ("if ((V > 1)); then bash bad.sh; fi", {"env": {"V": 1}}, {"env": {"V": 2}}),
        ("cd -; bash bad.sh", {}, {"env": {"OLDPWD": "/workspace"}}),
        ("V=bad; bash -c 'bash $V.sh'", {}, {"env": {"V": "exported"}}),
        ("bash -c 'false; bash bad.sh'", {"env": {"SHELLOPTS": "errexit"}}, {}),
        ("false | true; bash bad.sh", {}, {"pipefail": False}),
        ("bash bad.sh", {"ref": "v1"}, {}),
        ("bash /opt/app/bad.sh", {}, {"image": "python:3.12.1", "workspace": "/opt/app"}),
    ],
)
def test_cells_whose_set_up_goes_another_way_do_not_share_it(checkout, setup, clean, faulty):
    result = reviewed(checkout, {"before": clean, "faulty": faulty, "after": clean}, setup=setup)
    assert [each.cells for each in result.findings] == [("faulty",)]


@pytest.mark.parametrize("limit", [150, 300])
def test_shared_set_up_counts_towards_each_cells_limit(checkout, followed, monkeypatch, limit):
    monkeypatch.setattr(budget, "_MAX_STEPS", limit)
    script = "echo;" * 100
    result = reviewed(checkout, {"a": {}, "b": {}}, setup=script, run=f"{script} bash bad.sh")
    assert followed.count("setup") == 1
    assert result.findings == ()
    assert {why for _, why in result.unread} == {"it has too many paths to follow"}


def test_a_script_that_keeps_using_up_the_steps_gets_fewer(checkout, monkeypatch):
    monkeypatch.setattr(budget, "_MAX_STEPS", 300)
    monkeypatch.setattr(budget, "_MAX_STEPS_IN_COSTLY_FILE", 50)
    files = {
        "shared.sh": 'for each in $(seq "$1"); do echo; echo; done; pytest\necho done\n',
        "other.sh": f"{'echo;' * 30} pytest\necho done\n",
    }
    suites = {
        "long": {"matrix": {"part": [1, 2, 3, 4]}, "run": "bash shared.sh 99"},
        "short": {"run": "bash shared.sh 1"},
        "other": {"run": "bash other.sh"},
    }
    result = reviewed(checkout, suites, files)
    assert [why for _, why in result.unread] == [
        "it has too many paths to follow",
        "shared.sh had too many paths to follow in other cells",
    ]
    assert [each.cells for each in result.findings] == [("other",), ("short",)]
