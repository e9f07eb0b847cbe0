"""How far a value may be from its golden one. The search process imports this on a bare Python."""

from __future__ import annotations

import math
from decimal import Decimal
from typing import NamedTuple


class Tolerance(NamedTuple):
    amount: float
    # Whether the amount is a percentage of the golden value.
    is_relative: bool

    @classmethod
    def parse(cls, text: str) -> Tolerance:
        """Read `0.01` or `1%`. Raises ValueError for anything else."""
        amount = float(text.removesuffix("%"))
        if not 0 <= amount < math.inf:
            raise ValueError(text)
        return cls(abs(amount), text.endswith("%"))

    def __str__(self) -> str:
        return exact(self.amount) + ("%" if self.is_relative else "")

    def around(self, golden: float) -> float:
        """Return the largest difference that passes."""
        return abs(golden) / 100 * self.amount if self.is_relative else self.amount

    def distance(self, value: float, golden: float) -> float:
        """Return the signed difference in this tolerance's unit. It may be infinite."""
        difference = value - golden
        if not (self.is_relative and difference):
            return difference
        return difference / abs(golden) * 100 if golden else math.copysign(math.inf, difference)

    def allows(self, value: float, golden: float) -> bool:
        if abs(value - golden) <= self.around(golden):
            return True
        # In binary, 1.1 is a little more than 0.1 from 1. As they were written, it is not.
        found, wanted, limit = (Decimal(repr(each)) for each in (value, golden, self.amount))
        if self.is_relative:
            limit *= abs(wanted) / 100
        return abs(found - wanted) <= limit


def exact(number: float) -> str:
    """Write a number with all the digits that tell it from its neighbours, and no more."""
    return repr(number).removesuffix(".0")
