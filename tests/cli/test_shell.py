"""`--shell` and `--shell-on-failure`, through a terminal and through a pipe."""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest
from support.checkout import TIMEOUT, wait_for
from support.leftovers import ProcessMarker
from support.places import everywhere, over_ssh

SECRET = "s3cret-of-the-test"
POOL = {"rpu": {"ids": ["7"], "env": "RPU"}}


class Terminal:
    def __init__(self, checkout, *words):
        self.screen, self.device = os.openpty()
        self.resize(31, 97)
        self.modes = termios.tcgetattr(self.device)
        self.shown = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", sys.executable, "-m", "matrixkit", *words],
            cwd=checkout.root,
            env={**checkout.env, "TERM": "xterm"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
        )

    def resize(self, lines, columns):
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def type(self, keys, until=""):
        os.write(self.screen, keys.encode())
        deadline = time.monotonic() + TIMEOUT
        while until not in self.shown:
            assert time.monotonic() < deadline, self.shown
            if select.select([self.screen], [], [], 0.2)[0]:
                self.shown += os.read(self.screen, 1 << 16).decode(errors="replace")
            else:
                assert self.process.poll() is None, self.shown


@pytest.fixture
def terminal(checkout):
    opened = []
    yield lambda *words: opened.append(Terminal(checkout, *words)) or opened[-1]
    for each in opened:
        each.process.terminate()
        each.process.wait()
        os.close(each.screen)
        os.close(each.device)


@pytest.fixture
def mark(checkout, place):
    mark = ProcessMarker()
    checkout.env["KEY"] = SECRET
    cell = {
        **place,
        "accelerator": "rpu",
        "secrets": "KEY",
        "env": mark.env,
        "workdir": "sub",
        "run": 'echo "$1-$MATRIXKIT_ATTEMPT" | tee left "${TMPDIR:-/tmp}/left"; exit 4',
        "args": ["a b"],
        "retries": 1,
    }
    checkout.write({"sub/file": "source\n"}).configure(accelerators=POOL, suites={"c": cell})
    return mark


@everywhere
def test_a_shell_takes_the_place_of_the_script(checkout, mark):
    commands = 'ls; echo "$RPU $KEY ${#KEY}"; sleep 600 >/dev/null 2>&1 &\n(exit 9)'
    done = checkout.piped(commands, "matrixkit", "run", "--shell").exits(9)
    assert done.out == f"file\n7 *** {len(SECRET)}\n"
    assert not mark.processes()
    assert not list(checkout.root.glob(".matrixkit/**/matrixkit-plan.json"))


def test_a_failure_is_kept_for_the_shell_and_for_the_verdict(checkout, mark):
    commands = 'echo "saw $(cat left) $(cat "${TMPDIR:-/tmp}/left") $RPU"'
    done = checkout.piped(commands, "matrixkit", "run", "--shell-on-failure").exits(1)
    assert "saw a b-2 a b-2 7\n" in done.out
    cell = checkout.cells()["c"]
    assert (cell["status"], cell["exit_code"], cell["output"]) == ("failed", 4, "a b-2\n")


def test_a_terminal_is_handed_over_and_given_back(checkout, mark, terminal):
    user = terminal("run", "--shell")
    user.type("", until="(c) sub$ ")
    hint = user.shown.partition("run its script with: ")[2].partition("\x1b")[0].partition("\r")[0]
    user.type(f"{hint}; echo status $?\n", until="status 4")
    assert "a b-1" in user.shown
    user.type('echo "size $COLUMNS"\n', until="size 97")
    user.resize(40, 123)
    user.type('until [ $COLUMNS = 123 ]; do sleep .1; done; echo "now $COLUMNS"\n', "now 123")
    user.type("sleep 600\n")
    wait_for(lambda: "sleep 600" in mark.processes())
    user.type("\x03")
    wait_for(lambda: "sleep 600" not in mark.processes())
    user.type("exit 5\n")
    assert user.process.wait(TIMEOUT) == 5
    assert termios.tcgetattr(user.device) == user.modes


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=["hup", "kill"])
def test_a_shell_after_a_timeout_does_not_outlive_matrixkit(checkout, mark, terminal, number):
    changes = ("--set=run=sleep 500", "--set=args=", "--set=timeout=1s", "--set=retries=0")
    user = terminal("run", "--shell-on-failure", *changes)
    user.type("", until="(c) sub$ ")
    user.type("setsid sleep 600 & sleep 601\n")
    wait_for(lambda: {"sleep 600", "sleep 601"} <= set(mark.processes()))
    assert SECRET not in " ".join(mark.processes())
    leases = checkout.root.parent.glob("machine/locks/leases/*.json")
    assert [lease["name"] for f in leases for lease in json.loads(f.read_text())["leases"]] == ["c"]

    user.process.send_signal(number)
    status = user.process.wait(TIMEOUT)
    wait_for(lambda: not mark.processes(), "the shell's end", seconds=30)
    if number == signal.SIGHUP:
        assert (status, checkout.statuses()) == (130, {"c": "timeout"})
    else:
        checkout.matrixkit("clean").exits(0)


@over_ssh
def test_a_remote_shell_outlasts_a_cut_but_not_a_lost_link(checkout, mark, terminal, sshd):
    ssh = json.dumps(sshd.setting(reconnect_timeout="5s"))
    user = terminal("run", "--shell", f"--set=ssh={ssh}")
    user.type("", until="(c) sub$ ")
    user.type("kept=here; (setsid sleep 600 &)\n")
    wait_for(lambda: "sleep 600" in mark.processes())
    sshd.cut()
    # The secret comes in two parts, as over a slow link.
    user.type('printf "still $kept ${KEY:0:9}"; sleep .5; echo "${KEY:9}."\n', "still here ***.")
    leases = sshd.folder.glob("locks/leases/*.json")
    assert [lease["name"] for f in leases for lease in json.loads(f.read_text())["leases"]] == ["c"]

    sshd.cut(for_good=True)
    user.type("", until="the shell failed: board was out of reach")
    assert user.process.wait(TIMEOUT) == 3
    assert termios.tcgetattr(user.device) == user.modes
    wait_for(lambda: not mark.processes(), "the shell's end", seconds=30)


def test_nox_opens_a_shell_in_one_cell_only(checkout):
    checkout.configure(suites={"c": {"host": True, "run": "false", "matrix": {"n": ["1", "2"]}}})
    refused = checkout.piped("", "nox", "-s", "examples", "--", "--shell").exits(2)
    assert "exactly one cell" in refused.err
    words = ("-s", "examples(c/2)", "--", "--shell")
    assert checkout.piped("echo $MATRIX_N; exit 6", "nox", *words).exits(6).out == "2\n"
