"""How far one cell's scripts are followed."""

from __future__ import annotations

from collections import Counter

_MAX_STEPS = 60_000
# Using up the steps takes seconds, which hundreds of cells with one script cannot each have.
# So once a file has done that to a few cells, later ones get only enough for a short way through.
_TRIES = 3
_MAX_STEPS_IN_COSTLY_FILE = 500


class TooComplexError(Exception):
    """Following the script any further would take too long."""

    def __init__(self, why: str = "it has too many paths to follow") -> None:
        super().__init__(why)


class Budget:
    def __init__(self, given_up: Counter[str] | None = None) -> None:
        """`given_up` counts the cells that each script file has kept from being checked."""
        self.steps = 0
        self._steps_in: Counter[str] = Counter()
        self._given_up = Counter() if given_up is None else given_up

    def spend(self, steps: int, path: str | None = None) -> None:
        self.steps += steps
        if self.steps > _MAX_STEPS:
            self._note_costliest_file()
            raise TooComplexError
        if path is None:
            return
        self._steps_in[path] += steps
        if self._steps_in[path] > _MAX_STEPS_IN_COSTLY_FILE and self._given_up[path] >= _TRIES:
            self._note_costliest_file()
            raise TooComplexError(f"{path} had too many paths to follow in other cells")

    def _note_costliest_file(self) -> None:
        for path, steps in self._steps_in.most_common(1):
            # With fewer, it is set-up or the config's own text that took the steps.
            if steps > _MAX_STEPS // 10:
                self._given_up[path] += 1
