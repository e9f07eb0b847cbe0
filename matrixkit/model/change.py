"""One difference between two runs of a cell."""

from __future__ import annotations

from typing import Literal

from matrixkit.model.settings import Value

Kind = Literal["commit", "package", "image", "model", "setting", "host"]


class Change(Value, frozen=True):
    kind: Kind
    name: str
    # None where it was absent.
    before: str | None
    after: str | None
    # The needed cell in which it was made, if not in the cell itself.
    cell: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name} in {self.cell}" if self.cell else self.name

    def as_json(self) -> dict[str, str | None]:
        fields = {"kind": self.kind, "name": self.name, "before": self.before, "after": self.after}
        return {**fields, "cell": self.cell} if self.cell else fields
