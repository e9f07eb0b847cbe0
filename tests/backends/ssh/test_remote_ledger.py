"""The ledger of an SSH host, as the scheduler's thread sees it. The ledgers are real."""

from types import SimpleNamespace

from support.checkout import wait_for

from matrixkit.agent.granting import Request
from matrixkit.agent.ledger import Ledger, Update
from matrixkit.agent.locks import SharedFolder
from matrixkit.backends.ssh.leases import RemoteLedger


def test_a_run_with_nothing_to_ask_still_hears_that_a_withheld_device_is_free(tmp_path):
    folder = SharedFolder(tmp_path)
    ours, theirs = Ledger(folder, "ours"), Ledger(folder, "theirs")
    rpc = SimpleNamespace(call=lambda _, update: ours.exchange(update))
    session = SimpleNamespace(rpc=rpc, is_lost=False)
    remote = RemoteLedger(SimpleNamespace(live=session, get=lambda: session), lambda: None)
    theirs.exchange(Update((Request("job", required=("gpu",)),)))
    theirs.exchange(Update(withheld=(("job", "kept"),)))
    idle = Update(pinned=("snapshot",))
    wait_for(lambda: remote.exchange(idle).withheld)

    theirs.exchange(Update(released=("kept",)))

    wait_for(lambda: not remote.exchange(idle).withheld, seconds=20)
