"""The groups of a metric's pattern. The search process imports this on a bare Python."""

from __future__ import annotations

import re

# Beside the value's group, one of this name gives the step. Alone, it gives the value.
STEP_GROUP = "step"


def value_group(pattern: re.Pattern[str]) -> int:
    """Return the group that captures the value. With no group, that is the whole match."""
    return 1 if pattern.groupindex.get(STEP_GROUP) == 2 else pattern.groups
