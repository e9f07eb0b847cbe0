"""The computation's input, and its right result."""

from __future__ import annotations

import hashlib
import random

_COUNT = 1 << 16


def inputs(seed: str) -> list[int]:
    generator = random.Random(seed)
    return [generator.getrandbits(31) for _ in range(_COUNT)]


def checksum(values: list[int]) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()


def expected_checksum(seed: str) -> str:
    return checksum([(value * value + index) % 2**32 for index, value in enumerate(inputs(seed))])
