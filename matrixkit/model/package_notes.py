"""What the set-up step for `packages` leaves for the cell. The paths are from its home."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matrixkit.model.settings import Settings

# A line for each Python that it installed for.
PYTHONS = ".matrixkit-pythons"
# It has done the work of `uv run`, which would now only put the lock file's versions back.
NO_SYNC = ".matrixkit-no-sync"


def has_package_step(settings: Settings) -> bool:
    """Whether the cell may have one. `repro` and `blame` use it too."""
    return bool(settings.packages or settings.constraints or settings.url_constraints)
