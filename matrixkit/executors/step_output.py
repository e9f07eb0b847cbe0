"""What a set-up step with `inputs` left in the workspace, for when more source is laid on it."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass

from matrixkit.model.text import one_line, some
from matrixkit.source.frozen import Files

_NAMES_SHOWN = 10


@dataclass(frozen=True)
class StepOutput:
    # The first whole second after the step.
    after: int
    paths: list[str]

    @classmethod
    def parse(cls, stored: bytes) -> StepOutput:
        return cls(**json.loads(stored))

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def dated(self, files: Files) -> Files:
        """Newer than all that the step built without them, or from stand-ins for them."""
        return files.not_before(self.after)

    def warning(self, files: Files) -> str | None:
        replaced = sorted({file.path for file in files.files}.intersection(self.paths))
        if not replaced:
            return None
        return (
            f"set-up wrote {some(replaced, _NAMES_SHOWN, one_line)}, but the checkout's copy took "
            "its place; to keep set-up's, add the file to that step's inputs"
        )


def await_next_second(now: float) -> int:
    """Returns that second, once a file can have it without being in the future."""
    time.sleep(1.01 - now % 1)
    return int(now) + 1
