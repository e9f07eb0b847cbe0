"""`${{ path }}` and `${{ env.NAME }}`."""

import re

import pytest
from support.planning import as_repro, planned, refusal

DISCOVER = {"root": "ex", "dirs": "*", "script": "t.sh"}
NEEDS = [
    {"env": {"DATA": "${{ env.ABSENT }}/data"}},
    {"timeout": "${{ env.ABSENT }}"},
    {"runtime": "${{ env.ABSENT }}"},
    {"accelerator": "${{ env.ABSENT }}", "devices": 2},
    {"image": "x", "mounts": "${{ env.EMPTY }}:/data"},
    {"setup": {"run": "true", "inputs": "${{ env.ABSENT }}"}},
]


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("GIVEN", "${{ path }}: [a]")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("ABSENT", raising=False)


def test_the_path_is_each_cells_own_and_as_an_input_matches_only_itself(checkout):
    checkout.write({f"ex/{name}/t.sh": "true" for name in ("a", "[a]", "bare")})
    checkout.write({"ex/a/r.txt": "", "ex/[a]/r.txt": ""})
    suite = {
        "discover": DISCOVER,
        "matrix": {"path": ["axis"]},
        "env": {"OUT": "${{path}}/${{ matrix.path }}"},
        "setup": {"run": "true", "inputs": "${{ path }}/r.txt"},
    }
    project = planned(checkout, suites={"s": suite})

    def inputs(name):
        return project.source.matching(project.cells[f"s/{name}/axis"].settings.setup[0].inputs)

    assert project.cells["s/[a]/axis"].settings.env == {"OUT": "ex/[a]/axis"}
    assert (inputs("a"), inputs("[a]"), inputs("bare")) == (["ex/a/r.txt"], ["ex/[a]/r.txt"], [])
    assert as_repro(project, "s/a/axis", "args=${{ path }}").settings.args == ("ex/a",)


def test_a_variable_is_text_and_its_default_stands_for_none_or_an_empty_one(checkout):
    env = {
        "A": "${{ env.GIVEN || 'no' }}",
        "B": "${{ env.ABSENT || 'it''s' }}",
        "C": "${{env.EMPTY||'x'}}",
        "D": "<${{ env.EMPTY }}${{ env.ABSENT || '' }}>",
    }
    suite = {"run": "true", "env": env, "timeout": "${{ env.ABSENT || '2m' }}"}
    settings = planned(checkout, suites={"s": suite}).cells["s"].settings
    assert settings.env == {"A": "${{ path }}: [a]", "B": "it's", "C": "x", "D": "<>"}
    assert (settings.timeout, settings.refusal) == (120, ())


@pytest.mark.parametrize("needs", NEEDS, ids=lambda needs: "-".join(needs))
def test_an_absent_variable_refuses_only_the_cells_that_still_need_it(checkout, needs):
    suites = {"needs": {}, "cleared": dict.fromkeys(needs, "")}
    cells = planned(checkout, defaults={"run": "true", "tags": "t", **needs}, suites=suites).cells
    assert "the variable" in cells["needs"].settings.refusal[0]
    assert (cells["needs"].settings.tags, cells["cleared"].settings.refusal) == (("t",), ())


def test_a_run_is_refused_only_if_a_selected_cell_needs_it(checkout):
    checkout.configure("""
        defaults: {run: 'test "$DATA" = here', env: {DATA: "${{ env.ABSENT }}"}}
        suites: {needs: , own: {env: {DATA: here}}, skipped: {skip: later}}
    """)
    for command in (["run"], ["show", "needs"]):
        text = checkout.matrixkit(*command).exits(2).err
        assert "matrixkit.yaml:1: the variable ABSENT is not set, and needs needs it" in text
    assert checkout.ids() == ["needs", "own", "skipped"]
    checkout.run("own", "skipped").exits(0)


def test_shards_may_have_different_values(checkout, tmp_path):
    suite = {"run": 'test "$DATA"', "env": {"DATA": "${{ env.DATA }}"}, "matrix": {"n": [1, 2]}}
    checkout.configure(suites={"s": suite}).commit()
    for shard in "12":
        output = tmp_path / "shards" / shard
        checkout.run("--shard", f"{shard}/2", "--output", output, env={"DATA": shard}).exits(0)
    assert checkout.statuses(tmp_path / "shards") == {"s/1": "passed", "s/2": "passed"}


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("${{ env.KEY }}", "KEY is a secret"),
        ("${{ env.HF_TOKEN || 'none' }}", "HF_TOKEN is a secret"),
        ("${{ env.WANDB_API_KEY }}", "is a secret"),
        ("${{ env.HOOK }}", "HOOK is a secret"),
        ("${{ secrets.KEY }}", "name it under secrets"),
        ("${{ env.A || b }}", "single quotes"),
        ("${{ path }}", "no discovered path"),
    ],
)
def test_what_is_refused(checkout, written, words):
    suites = {"a": {"run": "true", "args": [written]}, "b": {"run": "true", "secrets": "KEY"}}
    assert words in refusal(checkout, suites=suites, notify={"slack": "HOOK"})


def test_the_rerun_line_names_a_variable_that_replaced_a_default(checkout):
    env = {"A": "${{ env.MODE || 'good' }}", "B": "${{ env.EMPTY || 'b' }}"}
    checkout.configure(suites={"s": {"host": True, "env": env, "run": 'test "$A" = good'}})
    done = checkout.run(env={"MODE": "not good", "EMPTY": ""}).exits(1)
    assert re.search(r"rerun:  MODE='not good' \S*matrixkit run s\n", done.out)


def test_a_skip_that_comes_out_empty_is_none(checkout):
    suites = {"empty": {"skip": "${{ env.ABSENT || '' }}"}, "given": {"skip": "${{ env.GIVEN }}"}}
    checkout.configure(defaults={"run": "false"}, suites=suites).run(env={"GIVEN": "x"}).exits(1)
    assert checkout.statuses() == {"empty": "failed", "given": "skipped"}


def test_an_absent_variable_cannot_leave_its_cell_out(checkout):
    suites = {name: {name: "${{ env.ABSENT }}"} for name in ("skip", "only_if_changed")}
    suites["reason"] = {"skip": "no data in ${{ env.ABSENT }}"}
    checkout.configure(defaults={"run": "true"}, suites=suites).commit()
    checkout.write({"new.py": ""})

    for words in (["skip"], ["only_if_changed", "--changed", "HEAD"]):
        assert "ABSENT is not set" in checkout.run(*words).exits(2).err
    assert "no data in" in checkout.run("reason").text


def test_check_says_what_an_absent_variable_keeps_it_from_reading(checkout):
    suite = {"run": "pytest", "devices": 2, "accelerator": "${{ env.ABSENT }}"}
    done = checkout.configure(suites={"s": suite}).matrixkit("check").exits(0)
    assert "a variable that its settings name is not set" in done.text
