"""Opening the ledger of the machine that this process runs on."""

from __future__ import annotations

import os
from contextlib import closing

from matrixkit.agent.identity import user_name
from matrixkit.agent.ledger import Entry, Ledger, current_entries
from matrixkit.agent.locks import SharedFolder, lock_folder_path
from matrixkit.model.errors import MachineError


def user_and_process() -> str:
    return f"{user_name()}, process {os.getpid()}"


def open_ledger(who: str) -> tuple[SharedFolder, Ledger]:
    try:
        folder = SharedFolder(lock_folder_path())
        return folder, Ledger(folder, who)
    except OSError as error:
        raise lock_folder_fault(error) from None


def machine_entries() -> list[Entry]:
    """Read the ledger without joining it, or creating it."""
    try:
        if not (lock_folder_path() / "leases").is_dir():
            return []
        with closing(SharedFolder(lock_folder_path())) as folder:
            return current_entries(folder)
    except OSError as error:
        raise lock_folder_fault(error) from None


def lock_folder_fault(error: OSError) -> MachineError:
    return MachineError(
        f"cannot keep leases in {lock_folder_path()}: {error.strerror}",
        "let every user write there, or point MATRIXKIT_LOCK_DIR at a folder that they all can",
        cause="lease",
    )
