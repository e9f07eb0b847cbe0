"""What becomes of a cell on an SSH host when the network, the agent or the orchestrator fails."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from support import images
from support.checkout import finished, wait_for
from support.gated_cells import BackgroundRun
from support.leftovers import ProcessMarker, containers_of
from support.places import over_ssh
from support.remote_bugs import check_a_remote_crash_keeps_its_traceback

COUNTING = """
cd "$HF_HUB_CACHE"; echo "$MATRIXKIT_ATTEMPT" >> starts
n=0
until [ -e go ]; do n=$((n + 1)); echo "$n"; echo >> ticks; sleep 0.05; done
seq "$((n + 1))" 500000
echo kept > "$MATRIXKIT_ARTIFACTS/result"
exit 255
"""
# It ignores SIGTERM, and has a child that left its process group. A second copy would fail.
STUBBORN = """
cd "$HF_HUB_CACHE"
if [ "$MATRIXKIT_ATTEMPT" = 2 ]; then
    before=$(wc -l < ticks); sleep 0.5; test "$(wc -l < ticks)" = "$before"; exit
fi
trap '' TERM
setsid sh -c 'while :; do echo >> ticks; sleep 0.05; done' &
sleep 600
"""


class RemoteHost:
    """What the test can see of the cell, through the SSH host's Hub cache."""

    def __init__(self, checkout, sshd):
        self.hub = Path(sshd.env["HF_HOME"], "hub")
        self.mark = ProcessMarker()
        sshd.env |= {"TEST_AGENT": self.mark.env["TEST_MARK"]}
        self._checkout = checkout

    def start(self, place, script, reconnect_timeout="4m", **settings):
        ssh = {**place["ssh"], "reconnect_timeout": reconnect_timeout}
        suite = {**place, "ssh": ssh, "run": script, "env": self.mark.env, **settings}
        run = BackgroundRun(self._checkout.configure(suites={"s": suite}))
        self.ticks_again(run)
        return run

    def ticks_again(self, run, times=3):
        path = self.hub / "ticks"

        def count():
            return path.stat().st_size if path.exists() else 0

        goal = count() + times
        wait_for(lambda: count() >= goal or run.process.poll() is not None, "the cell to go on")
        assert run.process.poll() is None, run.progress

    def agents(self):
        """The ids of the SSH host's processes that have outlived their login."""
        wanted = f"TEST_AGENT={self.mark.env['TEST_MARK']}".encode()
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if wanted in (folder / "environ").read_bytes():
                    is_ours = b"sys.stdin.buffer" in (folder / "cmdline").read_bytes()
                    quiet = os.readlink(folder / "fd/1") == os.devnull
                    found += [int(folder.name)] * (is_ours and quiet)
            except OSError:
                continue
        return found

    def is_clear(self, place):
        run = self._checkout.report()["run"]
        containers = "image" in place and containers_of(images.engine(), run)
        return not (self.mark.processes() or self.agents() or containers)


@pytest.fixture
def remote(checkout, sshd):
    return RemoteHost(checkout, sshd)


@over_ssh
def test_a_cut_link_loses_no_output_and_starts_no_second_copy(checkout, sshd, place, remote):
    run = remote.start(place, COUNTING, silence_timeout="6s", retries=0)
    for _ in range(2):
        before = sshd.connections
        sshd.cut()
        wait_for(lambda before=before: sshd.connections > before, "a new connection")
        remote.ticks_again(run, 10)
    # Longer than the cell may be silent, and it ends while no one is listening.
    sshd.cut(for_good=True)
    before = sshd.connections
    wait_for(lambda: sshd.connections >= before + 6, "six tries")
    remote.ticks_again(run)
    (remote.hub / "go").touch()
    if "image" in place:
        # The engine does not keep the output of a container that has ended.
        wait_for(lambda: not remote.mark.processes(), "the cell to end")
        before = sshd.connections
        wait_for(lambda: sshd.connections > before, "another try")
    sshd.restore()
    run.exits(1)

    cell = checkout.cells()["s"]
    assert (cell["status"], cell["exit_code"], cell["attempts"]) == ("failed", 255, 1)
    assert cell["output"] == "".join(f"{n}\n" for n in range(1, 500001))
    assert Path(checkout.report()["path"], cell["artifacts"], "result").read_text() == "kept\n"
    assert (remote.hub / "starts").read_text() == "1\n"
    assert "the connection to board broke" in run.progress
    assert remote.is_clear(place)


@over_ssh
def test_work_stops_by_itself_when_its_owner_stays_silent(checkout, sshd, place, remote):
    run = remote.start(place, STUBBORN, "8s", exclusive="board")
    sshd.stall()
    wait_for(lambda: not remote.mark.processes() and not remote.agents(), "the work to stop")
    sshd.restore()
    run.exits(0)

    cell = checkout.cells()["s"]
    assert (cell["status"], cell["cause"], cell["attempts"]) == ("flaky", "transport", 2)
    assert "board was out of reach for 8s" in cell["reason"]


@over_ssh
def test_after_a_killed_agent_the_retry_waits_for_the_first_copy(checkout, place, remote):
    run = remote.start(place, STUBBORN)
    [agent] = remote.agents()
    os.kill(agent, signal.SIGKILL)
    run.exits(0)

    cell = checkout.cells()["s"]
    assert (cell["status"], cell["cause"], cell["attempts"]) == ("flaky", "transport", 2)
    assert remote.is_clear(place)


@over_ssh
def test_a_killed_orchestrator_leaves_no_work_after_7_seconds(place, remote):
    run = remote.start(place, STUBBORN)
    os.killpg(run.process.pid, signal.SIGKILL)
    wait_for(lambda: not remote.mark.processes(), "the work to end", seconds=7)
    wait_for(lambda: remote.is_clear(place), "the agent to clear up")


@pytest.mark.parametrize("place", ["ssh"], indirect=True)
def test_ctrl_c_ends_the_work(checkout, place, remote):
    run = remote.start(place, STUBBORN)
    os.killpg(run.process.pid, signal.SIGINT)
    run.exits(130)
    assert remote.mark.processes() == []
    assert checkout.statuses() == {"s": "cancelled"}


@pytest.mark.parametrize("place", ["ssh"], indirect=True)
def test_a_time_limit_ends_the_work_and_shows_the_ssh_host_s_processes(checkout, place, remote):
    suite = {**place, "run": STUBBORN, "env": remote.mark.env, "timeout": "2s"}
    checkout.configure(suites={"s": suite}).run().exits(1)

    cell = checkout.cells()["s"]
    assert cell["status"] == "timeout"
    assert "sleep 600" in cell["output"]
    assert remote.is_clear(place)


@pytest.mark.parametrize("place", ["ssh"], indirect=True)
def test_an_ssh_host_that_stays_away_is_an_error_for_every_cell(checkout, sshd, place, remote):
    defaults = {**place, "run": STUBBORN, "env": remote.mark.env, "infra_retries": 1}
    defaults["ssh"] = sshd.setting(reconnect_timeout="5s")
    checkout.configure(defaults=defaults, suites={"s": {"matrix": {"n": [1, 2, 3]}}})
    process = checkout.start("matrixkit", "run", "-j", 1)
    wait_for(lambda: (remote.hub / "ticks").exists() or process.poll() is not None)
    sshd.cut(for_good=True)
    finished(process).exits(3)

    assert {(c["status"], c["cause"]) for c in checkout.cells().values()} == {
        ("error", "transport")
    }
    wait_for(lambda: remote.is_clear(place), "the work to stop")


def test_a_crash_in_the_agent_keeps_its_traceback(checkout, sshd):
    check_a_remote_crash_keeps_its_traceback(checkout, {"ssh": sshd.setting()})


# The agent gets code that cannot remove a job's artifacts, or its own.
STUCK = '''
import io, runpy, zipfile
from matrixkit.backends.ssh import session

NAME = "matrixkit/executors/host/trees.py"
PATCH = b"""
_remove = remove
def remove(path):
    if os.path.exists(os.path.join(path, "stuck")) or os.path.exists(os.path.join(path, "wanted")):
        raise OSError(16, "Device or resource busy", str(path))
    _remove(path)
"""
packed = io.BytesIO()
with zipfile.ZipFile(io.BytesIO(session.agent_code())) as old, zipfile.ZipFile(packed, "w") as new:
    for name in old.namelist():
        new.writestr(name, old.read(name) + (PATCH if name == NAME else b""))
session.agent_code = packed.getvalue
runpy.run_module("matrixkit", run_name="__main__")
'''


def test_what_cannot_be_removed_there_is_named_and_the_cell_still_passes(checkout, sshd):
    suite = {"ssh": sshd.setting(), "run": 'cd "$MATRIXKIT_ARTIFACTS"; touch stuck; pwd'}
    checkout.write({"stuck.py": STUCK}).configure(suites={"s": suite})
    done = finished(checkout.start("stuck", "run")).exits(0)

    artifacts = checkout.cells()["s"]["output"].strip()
    assert re.search(f"warning: .* left in {artifacts}: .*busy.*on board", done.text), done.text
    agent = re.search(r"warning: .*board.* (/tmp/matrixkit-agent-\w+)", done.text)
    assert agent, done.text
    shutil.rmtree(agent[1], ignore_errors=True)
