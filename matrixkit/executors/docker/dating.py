"""The calls of `times.sh` that give a container's files their times."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping

from matrixkit.executors.file_times import PROJECT_FILES, Dating, has_uv_cache, inside
from matrixkit.model.settings import Settings
from matrixkit.source.frozen import MICROSECONDS

_FILES_IN_A_CALL = 200


def dating_calls(dating: Dating, settings: Settings, caches: Mapping[str, str]) -> Iterator[str]:
    """To run in the workspace."""
    for time in sorted({*dating.exactly, *dating.at_least}):
        yield "mk_use_time {} {:06}".format(*divmod(time, MICROSECONDS))
        yield from _calls("mk_date_exactly", dating.exactly.get(time, []))
        yield from _calls("mk_date_at_least", dating.at_least.get(time, []))
    if dating.has_changes:
        for folder in inside(settings.workspace, caches.values()):
            yield shlex.join(["mk_age_files_from_the_future", f"./{folder}"])
    for folder in inside(settings.workspace, caches.values()):
        for start in range(0, len(dating.leftovers), _FILES_IN_A_CALL):
            patterns = dating.leftovers[start : start + _FILES_IN_A_CALL]
            tests = [word for pattern in patterns for word in ("-o", "-path", pattern)]
            yield shlex.join(["mk_remove_leftovers", f"./{folder}", *tests[1:]])
    if has_uv_cache(settings.caches):
        yield shlex.join(["mk_renew", *PROJECT_FILES])


def _calls(function: str, paths: list[str]) -> Iterator[str]:
    for start in range(0, len(paths), _FILES_IN_A_CALL):
        yield shlex.join([function, *(f"./{p}" for p in paths[start : start + _FILES_IN_A_CALL])])
