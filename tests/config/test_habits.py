"""Spellings that load, but do not mean what their writer thought."""

import pytest
from support.planning import planned, refusal


def warnings(checkout, line):
    return planned(checkout, f"suites:\n  s:\n    run: echo\n    {line}").warnings


@pytest.mark.parametrize(
    ("line", "right"),
    [
        ("matrix:\n      ways: 1, 2, 4", "ways: [1, 2, 4]"),
        ("matrix: {ways: [1 2 4]}", "ways: [1, 2, 4]"),
        ("owners: ann,bo", "owners: [ann, bo]"),
        ("env: {DATA: $HOME/data}", "${{ env.HOME }}/data"),
        ('env: {DATA: "${DATA_DIR:-/data}"}', "${{ env.DATA_DIR || '/data' }}"),
        ('env: {PATH: "/opt/bin:$PATH"}', 'export PATH="/opt/bin:$PATH" in the script'),
        ('mounts: ["$HOME/data:/data"]', "${{ env.HOME }}/data:/data"),
        ("setup: {run: make, env: {A: $B}}", "${{ env.B }}"),
        ("args: [--lr, $MATRIX_LR]", "${{ matrix.lr }}"),
        ("args: --steps 5 --lr 3", "[--steps, 5, --lr, 3]"),
        ("args: [--steps 5]", "[--steps, 5]"),
        ("args: -k 'a or b'", '[-k, "a or b"]'),
        ('env: {CUDA_VISIBLE_DEVICES: "2,3"}', "devices: 2"),
        ("teardown: ls ${{ path }}", '"$MATRIXKIT_PATH"'),
    ],
)
def test_a_habit_gets_the_right_spelling(checkout, line, right):
    (warning,) = warnings(checkout, line)
    assert warning.startswith("matrixkit.yaml:")
    assert right in warning


@pytest.mark.parametrize(
    "line",
    [
        'matrix: {mesh: "2,4", name: [two words]}',
        "env: {TEXT: '$HOME', PRICE: 5$, BASH_ENV: $HOME/.rc, CUDA_VISIBLE_DEVICES: ''}",
        "args: [--prompt, two words, --name=a b]",
        "args: ${{ env.ONE || 'word' }}",
        "expect: done$",
    ],
)
def test_what_is_meant_gets_no_warning(checkout, line):
    assert warnings(checkout, line) == ()


def test_commands_warn_and_go_on(checkout):
    checkout.configure("suites: {s: {run: echo, args: --steps 5}}")
    for words in (["list"], ["show", "s"], ["run"]):
        done = checkout.matrixkit(*words).exits(0)
        assert "warning: matrixkit.yaml:1: '--steps 5' is passed as one argument" in done.text


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        *[(key, None) for key in ("labels", "stages", "name")],
        *[("timout", "timeout"), ("imgae", "image"), ("device", "devices"), ("Env", "env")],
        *[("work_dir", "workdir"), ("cache", "caches"), ("environment", "env")],
    ],
)
def test_only_a_slip_gets_did_you_mean(checkout, key, meant):
    text = refusal(checkout, suites={"s": {"run": "echo", key: "x"}})
    assert f"did you mean {meant!r}" in text if meant else "did you mean" not in text


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"only_if_changed": False}, "not a switch"),
        ({"forbid": "[[:digit:]]+ failed"}, "has [:digit:]"),
        ({"expect": "[^a[:space:]]"}, "has [:space:]"),
        ({"image": "x", "docker": {"volumes": "/a:/b"}}, "docker.volumes takes a list"),
    ],
)
def test_a_spelling_that_would_switch_a_check_off_is_refused(checkout, setting, words):
    assert words in refusal(checkout, suites={"s": {"run": "true", **setting}})
