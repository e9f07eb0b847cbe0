"""Defaults and cross-checks that need all of a cell's settings at once."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from functools import cache

from matrixkit.config.document import Node
from matrixkit.model.errors import SettingError, suggest
from matrixkit.model.settings import BACKEND_SETTINGS, Settings
from matrixkit.model.shell import takes_arguments
from matrixkit.plan.discover import Discovered
from matrixkit.plan.resolve import Resolved
from matrixkit.source.listing import Listing, PatternError


class Validator:
    """Makes merged layers into Settings, or says what is wrong with them."""

    def __init__(self, pools: Iterable[str], source: Listing) -> None:
        self._accelerators = ("gpu", "tpu", "none", *pools)
        self.source = source
        # Thousands of cells may ask the same question.
        self._names_files = cache(lambda pattern: bool(source.matching([pattern])))
        self._takes_arguments = cache(takes_arguments)

    def settings(
        self,
        cell_id: str,
        resolved: Resolved,
        runtime: str | None,
        found: Discovered | None,
        suite: Node,
    ) -> Settings:
        values = resolved.completed()
        host = values.pop("host", None)
        if found:
            default_run = found.run_from(values.setdefault("workdir", found.workdir))
            if default_run and "run" not in values:
                values["run"] = (default_run,)
                # The default is a shell command, also for a Python script.
                if values.get("shell") == "python":
                    del values["shell"]
        # A later layer's revision of a model replaces an earlier one's.
        values["models"] = tuple({m.name: m for m in values.get("models", ())}.values())
        if found and values.get("repo"):
            raise resolved.origin("repo").error(
                f"{cell_id} has repo, but discover looks at this work tree",
                "list the other repository's examples as an axis of a matrix",
            )
        backends = [name for name in BACKEND_SETTINGS if values.get(name)]
        for name in backends:
            values = values[name].defaults(values) | values
        settings = Settings(runtime=runtime, **values)
        who = f"{cell_id} (runtime {runtime})" if runtime else cell_id
        if host is False and not settings.in_container:
            raise resolved.origin("host").error(f"{who} has nowhere to run", "give it an image")
        if settings.skip is None:
            self._check_script(who, settings, resolved, suite)
            self._check_files(settings, resolved)
        self._check_devices(who, settings, resolved)
        if backends and settings.skip is None:
            _check_backend(who, backends, settings, resolved)
        return settings

    def _check_script(self, who: str, settings: Settings, resolved: Resolved, suite: Node) -> None:
        if not settings.run:
            raise suite.error(
                f"{who} has nothing to run",
                "give it run; discovery supplies one only for a script, or for .sh and .py files",
            )
        if settings.args and not self._takes_arguments(settings.run, settings.shell):
            raise resolved.origin("args").error(
                f"{who} has args, but its run is not one simple command",
                'write "$@" in run where the arguments belong',
            )

    def _check_devices(self, who: str, settings: Settings, resolved: Resolved) -> None:
        if settings.accelerator is None:
            fix = "add accelerator: gpu (or tpu), or accelerator: none to rehearse on CPUs"
            if "devices" in resolved.values:
                raise resolved.origin("devices").error(f"{who} has devices but no accelerator", fix)
            for step, origin in zip(settings.setup, resolved.step_origins, strict=True):
                if step.devices:
                    raise origin.error(f"a step of {who} has devices but no accelerator", fix)
            return
        pool, _, model = settings.accelerator.partition(":")
        origin = resolved.origin("accelerator")
        if pool not in self._accelerators:
            raise origin.error(f"unknown accelerator {pool!r}", suggest(pool, self._accelerators))
        if model and pool not in ("gpu", "tpu"):
            raise origin.error(f"{pool} has no models", f"write accelerator: {pool}")

    def _check_files(self, settings: Settings, resolved: Resolved) -> None:
        if settings.build:
            dockerfile = posixpath.normpath(f"{settings.build}/Dockerfile")
            if dockerfile not in self.source.file_set:
                raise resolved.origin("build").error(
                    f"the source has no {dockerfile}", "name a folder that holds a Dockerfile"
                )
        for step, origin in zip(settings.setup, resolved.step_origins, strict=True):
            for pattern in step.inputs or ():
                try:
                    names_files = self._names_files(pattern)
                except PatternError as error:
                    raise origin.error(error.problem, error.fix) from None
                # Another revision has other files.
                if not (names_files or settings.ref or settings.repo):
                    raise origin.error(
                        f"the set-up input {pattern!r} matches no source file",
                        "give a path or glob from the project root that git does not ignore",
                    )


def _check_backend(who: str, backends: list[str], settings: Settings, resolved: Resolved) -> None:
    first, *others = backends
    if others:
        fix = getattr(settings, others[0]).CONFLICT_FIX.format(other=first)
        raise resolved.origin(others[0]).error(f"{who} has both {first} and {others[0]}", fix)
    try:
        getattr(settings, first).check_cell(settings)
    except SettingError as error:
        raise resolved.origin(error.key).error(f"{who} {error.problem}", error.fix) from None
