"""A quarantine keeps a known failure from turning the run red, until its date."""

from __future__ import annotations

from msgspec.structs import replace

from matrixkit.model.result import Result, Status
from matrixkit.model.settings import Quarantine
from matrixkit.model.text import utc_day


def under_quarantine(result: Result, quarantine: Quarantine | None, started: float) -> Result:
    if quarantine is None or result.status is Status.SKIPPED:
        return result
    if not quarantine.holds_on(utc_day(started)):
        remark = f"its quarantine ended on {quarantine.until} ({quarantine.reason})"
        return replace(result, remarks=(*result.remarks, remark))
    if result.status is Status.PASSED:
        remark = f"it passed while in quarantine ({quarantine.reason}); if it is fixed, lift that"
        result = replace(result, remarks=(*result.remarks, remark))
    return replace(result, quarantined=True)
