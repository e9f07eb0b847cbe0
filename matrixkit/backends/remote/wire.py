"""The types that travel both to an SSH host and to a Slurm node. Each of those adds a few.

Both ends import this module. An error that is not listed, and has no listed base class, is a crash.
"""

from __future__ import annotations

import os
from functools import partial
from types import SimpleNamespace
from typing import Any

from matrixkit.agent import rpc
from matrixkit.agent.granting import Lease, Request
from matrixkit.agent.ledger import Update, View
from matrixkit.agent.processes import ProcessInfo
from matrixkit.backends.hub_cache import CachedFile, CachedModel
from matrixkit.executors.file_times import Inputs, StepOutdatedError
from matrixkit.executors.protocol import (
    Attachment,
    Exit,
    HostInputs,
    Job,
    ShellRequest,
    Slot,
    Snapshot,
    Stored,
)
from matrixkit.model.errors import BuildError, MachineError, MatrixkitError, UnavailableError
from matrixkit.model.shell import Script
from matrixkit.source.frozen import File

_DATACLASSES = (
    Attachment,
    CachedFile,
    CachedModel,
    Exit,
    File,
    HostInputs,
    Inputs,
    Job,
    Lease,
    Request,
    Script,
    ShellRequest,
    Slot,
    Snapshot,
    Stored,
    Update,
    View,
)
# Each arrives with its class and its attributes.
_ERRORS = (BuildError, MachineError, StepOutdatedError, UnavailableError)


def _rebuild_error(kind: type[MatrixkitError], attributes: dict[str, Any]) -> MatrixkitError:
    """Make the error without its own constructor, since those differ."""
    error = kind.__new__(kind)
    MatrixkitError.__init__(error, attributes["problem"])
    for name, value in attributes.items():
        # The other machine gets no say in our exit status, or in which of our files is shown.
        if not hasattr(kind, name) and name != "log":
            setattr(error, name, value)
    return error


for _dataclass in _DATACLASSES:
    rpc.register_dataclass(_dataclass)
for _error in _ERRORS:
    rpc.register(_error, lambda error: [vars(error)], partial(_rebuild_error, _error))
rpc.register(ProcessInfo, iter, ProcessInfo)
rpc.register(os.terminal_size, iter, lambda *size: os.terminal_size(size))
# What a job's settings become, since an SSH host has no msgspec.
rpc.register(SimpleNamespace, lambda value: [vars(value)], lambda fields: SimpleNamespace(**fields))
