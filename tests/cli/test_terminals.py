"""Completion in real shells, and output on narrow or colourless terminals and in pipes."""

import os
import re
import subprocess
import sys

import pytest
from support import needs
from support.pseudo_terminal import in_terminal

from matrixkit.cli.main import main
from matrixkit.cli.parser import build_parser

MATRIXKIT = [sys.executable, "-m", "matrixkit"]
COLOUR = re.compile(r"\x1b\[(?:\d+;)*(?:[349]|10)[0-8][;m]")
RUN = "20260102-030405-abcdef"
CONFIG = """
runtimes: {here: {host: true}}
suites:
  odd: {run: exit 1, matrix: {v: ["gpu:H100 $(touch made)"]}}
  plain: {steps: [{name: greet, run: echo nothing}]}
"""


@pytest.fixture
def installed(checkout, tmp_path):
    """A PATH on which `matrixkit` completes, and otherwise prints its arguments."""
    program = tmp_path / "bin/matrixkit"
    program.parent.mkdir()
    program.write_text(
        '#!/bin/sh\ncase ${1:-completion} in completion) exec "$PYTHON" -m matrixkit "$@";; esac\n'
        'printf "<%s>" "$@"; echo " got"\n'
    )
    program.chmod(0o755)
    checkout.configure(CONFIG)
    (checkout.root / ".matrixkit/runs" / RUN).mkdir(parents=True)
    path = f"{program.parent}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "PYTHON": sys.executable, "HOME": str(tmp_path)}


ODD_ID = {"show o\t": "<show><odd/gpu:H100 $(touch made)>"}
OF_RUNS = {
    "log\tp\t--fr\t2\t--st\t\t": f"<logs><plain><--from><{RUN}><--step><greet>",
    "repo\tab\tlat\t": "<report><abcdef><latest>",
}
TYPED = {"li\t--runt\t\tp\t": "<list><--runtime><here><plain>", **ODD_ID, **OF_RUNS}


@pytest.mark.parametrize(
    ("shell", "first", "typed"),
    [
        ("bash --norc", "", TYPED),
        ("zsh -f", "autoload -U compinit; compinit -uD; ", ODD_ID | OF_RUNS),
    ],
    ids=["bash", "zsh"],
)
def test_tab_completes(checkout, installed, shell, first, typed):
    name, option = shell.split()
    with in_terminal([needs.program(name), option], checkout, **installed) as screen:
        screen.type(f'{first}eval "$(matrixkit completion {name})"; matrixkit ready\n')
        screen.read("<ready> got")
        for keys, words in typed.items():
            screen.type(f"matrixkit {keys}\n")
            assert f"{words} got" in screen.read(" got")
    assert not (checkout.root / "made").exists()


def test_fish_completes(checkout, installed):
    script = "matrixkit completion fish | source; complete -C 'matrixkit run pl'"
    script += "; complete -C 'matrixkit logs plain --from 2'; complete -C 'matrixkit run -- pl'"
    fish = [needs.program("fish"), "--no-config", "-c", script]
    env = checkout.env | installed
    done = subprocess.run(fish, cwd=checkout.root, env=env, capture_output=True, text=True)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["plain", RUN], done.stderr


@pytest.mark.parametrize("name", build_parser().all_commands())
def test_help_has_examples_and_fits_a_narrow_terminal(name, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "50")
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    _, _, text = capsys.readouterr().out.partition("\n\n")
    assert f"\n    matrixkit {name}" in text
    too_long = [line for line in text.splitlines() if len(line) > 50]
    assert all(line.startswith("    matrixkit ") for line in too_long), too_long


def test_colour_is_for_terminals_that_want_it_and_no_line_is_cut(checkout):
    checkout.configure(CONFIG)

    def printed(*words, **env):
        with in_terminal([*MATRIXKIT, *words], checkout, columns=30, **env) as screen:
            return screen.read()

    assert not COLOUR.search(printed("run", NO_COLOR="1"))
    coloured, piped = printed("report"), checkout.matrixkit("report").exits(1).text
    assert COLOUR.search(coloured)
    assert "\x1b" not in piped
    assert "\x1b" not in printed("check", TERM="dumb")
    assert "odd/gpu:H100 $(touch made)" in coloured
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured).split() == piped.split()


@pytest.mark.parametrize("words", [["schema"], ["show", "plain"]], ids=" ".join)
def test_a_reader_that_has_gone_is_no_crash(checkout, words):
    reading, writing = os.pipe()
    os.close(reading)
    done = checkout.configure(CONFIG).matrixkit(*words, stdout=writing)
    os.close(writing)
    assert done.err == ""
