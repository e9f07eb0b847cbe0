"""Sharing a script's simulation among the cells in which it would go the same way."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from matrixkit.check.budget import TooComplexError
from matrixkit.check.simulation import Simulation
from matrixkit.check.state import State, Text

# By the names of the variables that were used, and then by their values at the start.
# None for a script that was too complex to follow.
_Results = dict[tuple[str, ...], dict[tuple[Text | None, ...], Simulation | None]]


class SimulationCache:
    """Each cell has variables of its own, but a shared script uses few of them or none."""

    def __init__(self) -> None:
        self._results: dict[Hashable, _Results] = defaultdict(dict)
        # For each cell's `Budget`.
        self.given_up: Counter[str] = Counter()

    def simulation(
        self, key: Hashable, start: State, follow: Callable[[], Simulation]
    ) -> Simulation:
        """`follow` goes from `start`. `key` is all that it depends on, apart from variables."""
        found = self._find(self._results[key], start, follow)
        if found is None:
            raise TooComplexError
        return found

    def _find(
        self, results: _Results, start: State, follow: Callable[[], Simulation]
    ) -> Simulation | None:
        for names, by_values in results.items():
            values = tuple(map(start.variables.get, names))
            if values in by_values:
                return by_values[values]
        try:
            simulation = follow()
        except (TooComplexError, RecursionError):
            simulation = None
        names = tuple(sorted(start.used_names))
        values = tuple(map(start.variables.get, names))
        results.setdefault(names, {})[values] = simulation
        return simulation
