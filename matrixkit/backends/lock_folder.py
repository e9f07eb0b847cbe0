"""Opening the ledger of the machine that this process runs on."""

from __future__ import annotations

import getpass
import os
from contextlib import suppress

from matrixkit.agent.ledger import Ledger
from matrixkit.agent.locks import SharedFolder, lock_folder_path
from matrixkit.model.errors import MachineError


def user_and_process() -> str:
    user = "an unnamed user"
    with suppress(ImportError, KeyError, OSError):
        user = getpass.getuser()
    return f"{user}, process {os.getpid()}"


def open_ledger(who: str) -> tuple[SharedFolder, Ledger]:
    try:
        folder = SharedFolder(lock_folder_path())
        return folder, Ledger(folder, who)
    except OSError as error:
        raise lock_folder_fault(error) from None


def lock_folder_fault(error: OSError) -> MachineError:
    return MachineError(
        f"cannot keep leases in {lock_folder_path()}: {error.strerror}",
        "let every user write there, or point MATRIXKIT_LOCK_DIR at a folder that they all can",
        cause="lease",
    )
