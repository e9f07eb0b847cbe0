"""Applying layers, in order, to get one cell's settings, and checking that those fit together."""

from __future__ import annotations

import glob
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from msgspec.structs import replace

from matrixkit.config.document import ConfigError, Node
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.layer import PLACES, SCRIPTS, Entry, Layer
from matrixkit.config.templates import Variable
from matrixkit.model.declaration import Merge
from matrixkit.model.errors import SettingError, suggest
from matrixkit.model.settings import BACKEND_SETTINGS, Build, Settings, Step
from matrixkit.model.variables import is_passed, variables_used
from matrixkit.plan.arguments import why_no_arguments
from matrixkit.plan.builds import check_build, with_file_found
from matrixkit.plan.discover import Discovered
from matrixkit.plan.nodes import check_nodes
from matrixkit.source.listing import Listing, PatternError

# What selecting and sharding need of a cell whose other settings cannot be checked.
_SELECTING = ("tags", "manual", "skip", "runner", "only_if_changed", "secrets")


class Resolved:
    """The values that the layers add up to, and where each was last written."""

    def __init__(
        self,
        layers: Sequence[Layer],
        matrix: Mapping[str, str],
        start: Mapping[str, Any] | None = None,
    ) -> None:
        self._start = start or {}
        self.values: dict[str, Any] = dict(self._start)
        self._origins: dict[str, Node] = {}
        # Where each of `values["setup"]` was written.
        self.step_origins: list[Node] = []
        # Read at the end: a value that is replaced may name an axis that this cell lacks.
        self._pending: dict[str, Entry] = {}
        # By setting: the host variables that it lacks, and whether it could be read without.
        self._lacking: defaultdict[str, list[tuple[Variable, bool]]] = defaultdict(list)
        for layer in layers:
            for entry in layer.values():
                if entry.name not in ("setup", "runtime"):
                    self._apply(entry, matrix)
            # Last, so that steps see the `env` that is written below them in their own layer.
            if "setup" in layer:
                self._add_steps(layer["setup"], matrix)
        recorded_steps = len(self.values.get("setup", ())) - len(self.step_origins)
        self.step_origins[:0] = [self.origin("setup") for _ in range(recorded_steps)]
        for name, entry in self._pending.items():
            if self._can_read(entry, matrix):
                self.values[name] = entry.value(matrix)
        if "setup" in self.values:
            self.values["setup"] = tuple(map(self._with_final_values, self.values["setup"]))

    def origin(self, name: str) -> Node:
        """Say where the setting was last written or, if a record gave it, the last `--set`."""
        return self._origins.get(name) or list(self._origins.values())[-1]

    def lacking_variable(self) -> Variable | None:
        """Find a host variable that is needed and absent. A later layer may have replaced it."""
        for name, lacking in self._lacking.items():
            for variable, was_read in lacking:
                if not was_read or variable.expression in repr(self.values.get(name)):
                    return variable
        return None

    def undo_unknown_selection(self) -> None:
        """Keep an absent variable from leaving the cell out, which would hide its refusal."""
        if any(self.values.get("skip") == each.expression for each, _ in self._lacking["skip"]):
            del self.values["skip"]
        written = repr(self.values.get("only_if_changed"))
        if any(each.expression in written for each, _ in self._lacking["only_if_changed"]):
            self.values["only_if_changed"] = ("*",)

    def note_lacking(self, setting: str, variable: Variable) -> None:
        """Note that the setting could not be read without the variable."""
        self._lacking[setting].append((variable, False))

    def _can_read(self, entry: Entry, matrix: Mapping[str, str]) -> bool:
        """Note the variables that it lacks. Only a cell that is to run is refused for those."""
        absent = [each for each in entry.variables if each.is_absent]
        if not absent:
            return True
        try:
            entry.value(matrix)
        except ConfigError:
            self.note_lacking(entry.name, absent[0])
            return False
        self._lacking[entry.name] += [(each, True) for each in absent]
        return True

    def completed(self) -> dict[str, Any]:
        """Return the values, with the merged keys of each mapping made into its type."""
        values = dict(self.values)
        for name, given in self.values.items():
            kind = SETTING_KINDS.get(name)
            if kind and kind.complete:
                values[name] = kind.complete(given, self.origin(name))
        return values

    def _with_final_values(self, step: Step) -> Step:
        """Give the step the cell's value of each variable that its text uses.

        It gets no other variable of a later layer, so that cells go on sharing its snapshot.
        """
        env, pass_env = dict(step.env), list(step.pass_env)
        cell_env, cell_pass_env = self.values.get("env", {}), self.values.get("pass_env", ())
        for name in sorted(variables_used(step.run).difference(step.own_env)):
            # A step from a record stays as it ran, but for what these layers change.
            if self._start and _source_of(name, self._start) == _source_of(name, self.values):
                continue
            if name in cell_env:
                env[name] = cell_env[name]
                continue
            env.pop(name, None)
            if not is_passed(name, cell_pass_env):
                pass_env = [pattern for pattern in pass_env if pattern != name]
            elif not is_passed(name, pass_env):
                pass_env.append(name)
        return replace(step, env=env, pass_env=tuple(pass_env))

    def _apply(self, entry: Entry, matrix: Mapping[str, str]) -> None:
        name = entry.name
        self._origins[name] = entry.node
        if entry.clears:
            self._remove([name])
        elif entry.merge is not Merge.REPLACE and not self._can_read(entry, matrix):
            return
        elif entry.merge is Merge.APPEND:
            self.values[name] = self.values.get(name, ()) + entry.value(matrix)
        elif entry.merge is Merge.UNION:
            items = self.values.get(name, ()) + entry.value(matrix)
            self.values[name] = tuple(dict.fromkeys(items))
        elif entry.merge is Merge.KEYS:
            self.values[name] = _merged(self.values.get(name, {}), entry.value(matrix))
        else:
            if name in PLACES and (name != "host" or self._is_true(entry, matrix)):
                self._remove(PLACES)
            if name in SCRIPTS:
                self._remove(SCRIPTS)
            self._pending[name] = entry

    def _is_true(self, entry: Entry, matrix: Mapping[str, str]) -> bool:
        return self._can_read(entry, matrix) and bool(entry.value(matrix))

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._lacking.pop(name, None)
            self._pending.pop(name, None)
            self.values.pop(name, None)
            if name == "build":
                # A record has this part apart.
                self.values.pop("build_options", None)

    def _add_steps(self, entry: Entry, matrix: Mapping[str, str]) -> None:
        self._origins["setup"] = entry.node
        if entry.clears:
            self._remove(["setup"])
            self.step_origins = []
            return
        if not self._can_read(entry, matrix):
            return
        steps: tuple[Step, ...] = entry.value(matrix)
        with_context = (
            replace(
                step,
                env=_merged(self.values.get("env", {}), step.env),
                own_env=tuple(step.env),
                pass_env=self.values.get("pass_env", ()),
                mounts=self.values.get("mounts", ()),
            )
            for step in steps
        )
        self.values["setup"] = (*self.values.get("setup", ()), *with_context)
        self.step_origins += [entry.node] * len(steps)


def _source_of(name: str, values: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Return a variable's value under `env`, and whether `pass_env` carries it."""
    return values.get("env", {}).get(name), is_passed(name, values.get("pass_env", ()))


def _merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(earlier)
    for name, value in later.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict) and isinstance(result.get(name), dict) and value:
            result[name] = _merged(result[name], value)
        else:
            result[name] = value
    return result


class Validator:
    """Makes merged layers into Settings, or says what is wrong with them."""

    def __init__(self, pools: Iterable[str], source: Listing) -> None:
        self._accelerators = ("gpu", "tpu", "none", *pools)
        self.source = source
        # Thousands of cells may ask the same question.
        self._names_files = cache(lambda pattern: bool(source.matching([pattern])))

    def settings(
        self,
        cell_id: str,
        resolved: Resolved,
        runtime: str | None,
        found: Discovered | None,
        suite: Node,
    ) -> Settings:
        variable = resolved.lacking_variable()
        if variable is None:
            return self._checked(cell_id, resolved, runtime, found, suite)
        resolved.undo_unknown_selection()
        try:
            settings = self._checked(cell_id, resolved, runtime, found, suite)
        except ConfigError:
            known = {name: resolved.values[name] for name in _SELECTING if name in resolved.values}
            settings = Settings(runtime=runtime, **known)
        error = variable.absence()
        return replace(settings, refusal=(error.problem, error.fix or ""))

    def _checked(
        self,
        cell_id: str,
        resolved: Resolved,
        runtime: str | None,
        found: Discovered | None,
        suite: Node,
    ) -> Settings:
        values = resolved.completed()
        host = values.pop("host", None)
        # From a record it is a folder, and its file has been found.
        if isinstance(build := values.get("build"), Build):
            if values.get("skip") is None:
                build = with_file_found(build, self.source, resolved.origin("build"))
            values |= build.as_settings()
        if found:
            default_run = found.run_from(values.setdefault("workdir", found.workdir))
            if default_run and not any(name in values for name in SCRIPTS):
                values["run"] = (default_run,)
                # The default is a shell command, also for a Python script.
                if values.get("shell") == "python":
                    if values.get("services") or values.get("teardown"):
                        raise resolved.origin("shell").error(
                            f"{cell_id} has shell: python, but discovery gives it a shell command",
                            "write its services and teardown for bash and remove shell, "
                            "or give it run",
                        )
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
        if "nodes" in values:
            values["has_nodes"] = True
        settings = Settings(runtime=runtime, **values)
        who = f"{cell_id} (runtime {runtime})" if runtime else cell_id
        if host is False and not settings.in_container:
            raise resolved.origin("host").error(f"{who} has nowhere to run", "give it an image")
        if settings.skip is None:
            self._check_script(who, settings, resolved, suite)
            self._check_files(settings, resolved, found)
        self._check_devices(who, settings, resolved)
        if settings.skip is None:
            _check_backend(who, backends, settings, resolved)
        return settings

    def _check_script(self, who: str, settings: Settings, resolved: Resolved, suite: Node) -> None:
        if not settings.main_scripts:
            raise suite.error(
                f"{who} has nothing to run",
                "give it run or steps; discovery supplies a run only for a script, "
                "or for .sh and .py files",
            )
        if not settings.args:
            return
        if obstacle := why_no_arguments(settings):
            problem, fix = obstacle
            raise resolved.origin("args").error(f"{who} has args, but {problem}", fix)

    def _check_devices(self, who: str, settings: Settings, resolved: Resolved) -> None:
        if settings.accelerator is None:
            fix = "add accelerator: gpu (or tpu), or accelerator: none to rehearse on CPUs"
            if "devices" in resolved.values:
                raise resolved.origin("devices").error(f"{who} has devices but no accelerator", fix)
            for step, origin in zip(settings.setup, resolved.step_origins, strict=True):
                if step.devices:
                    raise origin.error(f"a step of {who} has devices but no accelerator", fix)
            return
        pool, model = settings.pool, settings.device_model
        origin = resolved.origin("accelerator")
        if pool not in self._accelerators:
            raise origin.error(f"unknown accelerator {pool!r}", suggest(pool, self._accelerators))
        if model and pool not in ("gpu", "tpu"):
            raise origin.error(f"{pool} has no models", f"write accelerator: {pool}")

    def _check_files(
        self, settings: Settings, resolved: Resolved, found: Discovered | None
    ) -> None:
        if build := settings.image_build:
            check_build(build, self.source, resolved.origin("build"))
        for step, origin in zip(settings.setup, resolved.step_origins, strict=True):
            for pattern in step.inputs or ():
                try:
                    names_files = self._names_files(pattern)
                except PatternError as error:
                    raise origin.error(error.problem, error.fix) from None
                # Another revision has other files, and only some examples have requirements.
                is_own = found is not None and pattern.startswith(f"{glob.escape(found.path)}/")
                if not (names_files or is_own or settings.ref or settings.repo):
                    raise origin.error(
                        f"the set-up input {pattern!r} matches no source file",
                        "give a path or glob from the project root that git does not ignore",
                    )


def _check_backend(who: str, backends: list[str], settings: Settings, resolved: Resolved) -> None:
    if len(backends) > 1:
        first, second = backends[:2]
        fix = getattr(settings, second).CONFLICT_FIX.format(other=first)
        raise resolved.origin(second).error(f"{who} has both {first} and {second}", fix)
    try:
        for name in backends:
            getattr(settings, name).check_cell(settings)
        check_nodes(settings)
    except SettingError as error:
        raise resolved.origin(error.key).error(f"{who} {error.problem}", error.fix) from None
