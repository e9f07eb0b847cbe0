import os
import pty
import re
import subprocess
from contextlib import suppress

from support.checkout import finished, wait_for

MATRIX = """
suites:
  grpo:
    owners: rl-team
    run: |
      echo starting
      test "$MATRIX_ENGINE" != vllm || { echo "AssertionError: reward fell"; exit 7; }
    matrix:
      engine: {vanilla: , vllm: , sglang: {skip: needs its own JAX}}
      topology: [colocated, 2-way]
      exclude: {engine: vanilla, topology: colocated}
  deps: {run: "echo \\"ModuleNotFoundError: No module named 'torch'\\"; exit 1"}
"""


def without_what_varies(text):
    text = re.sub(r"\d{8}-\d{6}-\w{6}", "RUN", text)
    text = re.sub(r"\d+(\.\d)?s\b", "Ts", text)
    text = re.sub(r"cells/\S+/", "cells/CELL/", text)
    return re.sub(r"(rerun: +).*matrixkit run", r"\1matrixkit run", text)


def test_the_summary(checkout):
    done = checkout.configure(MATRIX).run().exits(1)

    assert without_what_varies(done.out) == (
        """\
matrixkit run RUN
passed    grpo/vanilla/2-way     Ts
failed    grpo/vllm/colocated    Ts, test
failed    grpo/vllm/2-way        Ts, test
skipped   grpo/sglang/colocated  needs its own JAX
skipped   grpo/sglang/2-way      needs its own JAX
failed    deps                   Ts, module

grpo
  engine × topology  colocated  2-way
  vanilla            -          passed
  vllm               failed     failed
  sglang             skipped    skipped

failed grpo/vllm/colocated, grpo/vllm/2-way (test, runtime host, exit status 7)
  | starting
  | AssertionError: reward fell
  why:    AssertionError: reward fell
  command: test "$MATRIX_ENGINE" != vllm (line 2)
  owners: rl-team
  log:    .matrixkit/runs/RUN/cells/CELL/attempt-1.log
  rerun:  matrixkit run grpo/vllm/colocated

failed deps (module, runtime host, exit status 1)
  why:    ModuleNotFoundError: No module named 'torch'
  fix:    install it in setup
  log:    .matrixkit/runs/RUN/cells/CELL/attempt-1.log
  rerun:  matrixkit run deps

cause test (2 cells, the code): grpo/vllm/colocated, grpo/vllm/2-way
cause module (1 cell, the code): deps
grpo: all 2 failures have engine=vllm
record: .matrixkit/runs/RUN
FAILED  6 cells: 1 passed, 3 failed, 2 skipped in Ts
"""
    )
    assert checkout.matrixkit("report").exits(1).out == done.out


def test_the_rerun_line_works_when_pasted(checkout):
    odd = "it's [a] $HOME *"
    script = 'echo "$MATRIX_V, $SEED"; false'
    checkout.configure(suites={"s": {"run": script, "matrix": {"v": [odd, "other"]}}})
    summary = checkout.run("--set", "env.SEED=a b").exits(1).out

    line = re.search(r"rerun: +(.*)", summary)[1]
    subprocess.run(line, shell=True, cwd=checkout.root, env=checkout.env, capture_output=True)

    assert [cell["output"] for cell in checkout.cells().values()] == [f"{odd}, a b\n"]


def test_a_lone_cell_streams_its_output_as_it_runs(checkout, place):
    checkout.configure(defaults=place, suites={"s": {"run": "echo early; sleep 600"}})

    process = checkout.start("matrixkit", "run")

    assert process.stdout.readline() == b"early\n"
    assert process.poll() is None


def test_several_cells_get_a_board_on_a_terminal(checkout, tmp_path):
    script = f'echo "step $MATRIX_N"; until test -e {tmp_path}/seen; do sleep 0.1; done'
    checkout.configure(suites={"s": {"run": script, "matrix": {"n": [1, 2]}}})
    ours, theirs = pty.openpty()
    process = checkout.start("matrixkit", "run", "-j2", stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    screen = bytearray()

    def shows(text):
        screen.extend(os.read(ours, 65536))
        return text in screen

    wait_for(lambda: shows(b"step 1") and b"step 2" in screen)
    (tmp_path / "seen").touch()
    with suppress(OSError):
        while os.read(ours, 65536):
            pass
    os.close(ours)

    assert b"0 of 2 done, 2 running" in screen
    assert "PASSED  2 cells" in finished(process).exits(0).out


def test_a_cells_output_cannot_restyle_the_summary(checkout):
    checkout.configure(suites={"s": {"run": r"printf '\033[2J[bold]x[/red]\033]0;t\a\n'; false"}})
    checkout.run().exits(1)

    out = checkout.matrixkit("report").out

    assert "why:    [bold]x[/red]\n" in out
    assert "\x1b" not in out
