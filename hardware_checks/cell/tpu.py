"""A computation on TPU chips, through the machine's own JAX."""

from __future__ import annotations

import importlib
import re
from contextlib import suppress
from pathlib import Path


class Tpus:
    """The chips that JAX takes in this process, as its variables tell it to."""

    def __init__(self) -> None:
        # By name, since only a machine with a TPU has it.
        self._jax = importlib.import_module("jax")
        self._cores = [each for each in self._jax.local_devices() if each.platform == "tpu"]

    def count(self) -> int:
        """Count the chips. On some models JAX shows each of a chip's two cores as a device."""
        return len({tuple(core.coords) for core in self._cores})

    def identities(self) -> list[str]:
        """List the open device files. JAX's own ids start from 0 whichever chips it has."""
        paths = set()
        for descriptor in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                paths.add(str(descriptor.readlink()))
        return sorted(path for path in paths if re.search(r"/dev/(accel|vfio/)\d+$", path))

    def compute(self, values: list[int]) -> list[list[int]]:
        """Run the computation on each core."""
        numpy = self._jax.numpy
        results = []
        for core in self._cores:
            numbers = self._jax.device_put(numpy.array(values, dtype="uint32"), core)
            indices = self._jax.device_put(numpy.arange(len(values), dtype="uint32"), core)
            results.append((numbers * numbers + indices).tolist())
        return results
