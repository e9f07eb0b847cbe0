"""The SSH host's copies of the outputs that a run's cells need. They last as long as the agent."""

from __future__ import annotations

import itertools
import tempfile
from pathlib import Path

from matrixkit.agent.cleanup import claim_folder, remove_quietly
from matrixkit.agent.rpc import Channel
from matrixkit.executors.outputs import unpack


class InputsService:
    def __init__(self, project: Path) -> None:
        """It removes the copies that a killed agent left."""
        self._folder = Path(tempfile.mkdtemp(prefix="matrixkit-inputs-", dir=project))
        claim_folder(self._folder)
        self._numbers = itertools.count()

    def receive(self, channel: Channel) -> Path:
        """Unpack a tar stream, and say where it is."""
        folder = self._folder / str(next(self._numbers))
        try:
            unpack(channel.chunks(), folder)
        except BaseException:
            remove_quietly(folder)
            raise
        return folder

    def close(self) -> None:
        remove_quietly(self._folder)
