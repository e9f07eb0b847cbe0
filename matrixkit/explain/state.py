"""What a cell ran with, in parts that can be compared and swapped one at a time."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.model.cell import Cell
from matrixkit.model.change import Change, Kind
from matrixkit.model.provenance import Packages
from matrixkit.model.settings import Build, Settings
from matrixkit.record.uncommitted import SourceState
from matrixkit.source.revision import without_login

# Other parts of the state stand for these.
_TRACKED_SEPARATELY = ("image", "build", "build_options", "ref", "constraints", "url_constraints")
_BY_KEY = ("env", "docker", "caches", "metrics")
# Their items have names, but also an order, so each is swapped as a whole.
_NAMED_ITEMS = ("steps", "services")
# In a step's `env`: whatever the cell's own `env` has under the same name.
_INHERITED = "\0"
_AXIS, _PATH = "matrix.", "path"
# Starts the names of changes to the keys of `build`, which belong to the image.
BUILD_KEYS = "build."
_ARGS = "build.args."
_Values = Mapping[str, str | None]


@dataclass(frozen=True)
class Source:
    commit: str | None
    # The record that holds its uncommitted changes.
    record: Path | None = field(default=None, compare=False)
    state: SourceState | None = field(default=None, compare=False)
    changes: str | None = None

    @classmethod
    def of(cls, original: RecordedCell) -> Source:
        commit, stamp = original.record.plan.origin.commit, original.result.stamp
        if commit and stamp and stamp.commit and not commit.startswith(stamp.commit):
            # `ci history` carried its result over from an earlier run, as when its need failed.
            return cls(stamp.commit)
        state = original.source
        return cls(commit, original.record.folder, state, state.changes if state else None)

    @property
    def label(self) -> str:
        if self.commit is None:
            return f"files {self.changes or 'unknown':.12}"
        return f"{self.commit}+uncommitted.{self.changes:.8}" if self.changes else self.commit


@dataclass(frozen=True)
class Image:
    # As the config names it. With neither, the cell ran on the host.
    reference: str | None
    build: Build | None
    id: str | None
    digest: str | None
    bases: dict[str, str]
    # It is built from whichever source is tried, so only its bases are its own.
    follows_source: bool = False

    @property
    def name(self) -> str:
        return self.reference or (self.build.name if self.build else "host")

    @property
    def label(self) -> str:
        return self.digest or self.id or self.name

    def is_same(self, other: Image) -> bool:
        if self.follows_source and other.follows_source:
            return self.bases == other.bases
        # Ids differ between image stores, and digests between registries, so either will do.
        if self.id and other.id:
            return self.id == other.id or (self.digest is not None and self.digest == other.digest)
        return self.name == other.name

    @property
    def build_keys(self) -> _Values:
        if self.build is None:
            return {}
        args = {_ARGS + name: value for name, value in self.build.args.items()}
        return {"build.file": self.build.dockerfile, "build.target": self.build.target, **args}

    def with_build_key(self, name: str, other: Image) -> Image:
        """Take one key of `build` from the other. No recorded image has that, so it is built."""
        value = other.build_keys.get(name)
        if not (self.build and other.build) or value == self.build_keys.get(name):
            return self
        if name.startswith(_ARGS):
            argument = name.removeprefix(_ARGS)
            args = {key: each for key, each in self.build.args.items() if key != argument}
            changed: dict[str, Any] = {"args": args if value is None else {**args, argument: value}}
        else:
            key = name.removeprefix(BUILD_KEYS)
            changed = {key: getattr(other.build, key)}
        build = msgspec.structs.replace(self.build, **changed)
        # The key may choose a base that only the other end had.
        bases = {**other.bases, **self.bases}
        return replace(self, build=build, id=None, bases=bases, follows_source=True)


@dataclass(frozen=True)
class State:
    # The project's source, which also holds the `build` folder.
    source: Source
    # For a cell with `ref` or `repo`, the commit that it ran instead.
    pinned: str | None
    image: Image
    packages: Packages
    models: dict[str, str]
    # Flat, as `timeout` or `env.SEED`. With them, `matrix.AXIS` and the discovered `path`.
    settings: dict[str, Any]
    # Those of all the cells that it needs, directly or not. They run with this state's source.
    needs: dict[str, State] = field(default_factory=dict)
    recorded: RecordedCell | None = field(default=None, compare=False)

    @classmethod
    def of(cls, original: RecordedCell) -> State:
        needs = {cell_id: cls._alone(need) for cell_id, need in original.needs.items()}
        return replace(cls._alone(original), needs=needs)

    @classmethod
    def _alone(cls, original: RecordedCell) -> State:
        settings, known = original.settings, original.provenance
        build, image_id = settings.image_build, original.result.image
        return cls(
            source=Source.of(original),
            pinned=known.commit or settings.ref,
            image=Image(settings.image, build, image_id, known.image_digest, known.bases),
            packages=original.packages or {},
            models=known.models,
            settings=flatten(settings) | _place_in_suite(original.cell),
            recorded=original,
        )

    def of_cell(self, need: str | None) -> State:
        """Return the state of a cell that it needs, or else its own."""
        return self if need is None else self.needs[need]

    def with_cell(self, need: str | None, state: State) -> State:
        return state if need is None else replace(self, needs={**self.needs, need: state})

    @property
    def matrix(self) -> dict[str, str]:
        items = self.settings.items()
        return {name.removeprefix(_AXIS): value for name, value in items if name.startswith(_AXIS)}

    @property
    def path(self) -> str | None:
        return self.settings.get(_PATH)

    @property
    def code(self) -> Source:
        """The source that the cell's scripts come from."""
        return Source(self.pinned) if self.pinned else self.source

    @property
    def pinnable_packages(self) -> Packages:
        """The packages whose versions neither the image nor the source decides."""
        packages = self.packages.items()
        return {name: each for name, each in packages if not each.preinstalled and not each.local}

    def without_packages(self, names: Collection[str]) -> State:
        kept = {name: each for name, each in self.packages.items() if name not in names}
        return replace(self, packages=kept)


def _place_in_suite(cell: Cell) -> dict[str, Any]:
    """Scripts read these from variables, so two cells can differ in nothing else."""
    axes = {_AXIS + axis: value for axis, value in cell.matrix.items()}
    # As ids, since a pattern means something only among a config's cells.
    return {_PATH: cell.path, **axes, "needs": list(cell.needs)}


def flatten(settings: Settings) -> dict[str, Any]:
    names = (name for name in Settings.__struct_fields__ if name not in _TRACKED_SEPARATELY)
    flat = {name: msgspec.to_builtins(getattr(settings, name)) for name in names}
    for step in flat["setup"]:
        # Or one edit under `env` would be two differences, of which neither is whole.
        env = step.pop("env", {})
        step["env"] = {k: _INHERITED if settings.env.get(k) == v else v for k, v in env.items()}
    for name in _BY_KEY:
        flat |= {f"{name}.{key}": value for key, value in flat.pop(name).items()}
    return flat


def unflatten(flat: dict[str, Any]) -> Settings:
    nested: dict[str, Any] = {name: {} for name in _BY_KEY}
    for name, value in flat.items():
        if name == _PATH or name.startswith(_AXIS):
            continue
        outer, dot, key = name.partition(".")
        if dot:
            nested[outer][key] = value
        else:
            nested[name] = value
    env = nested["env"]

    def inherit(step: dict[str, Any]) -> dict[str, Any]:
        own = {k: v for k, v in step["env"].items() if v != _INHERITED or k in env}
        return {**step, "env": {k: env[k] if v == _INHERITED else v for k, v in own.items()}}

    return msgspec.convert({**nested, "setup": list(map(inherit, nested["setup"]))}, Settings)


def _comparable(name: str, value: Any) -> Any:
    """Strip from a setting the parts that other differences already state."""
    if name == "setup":
        steps = []
        for step in value:
            own_env = {key: text for key, text in step["env"].items() if text != _INHERITED}
            steps.append({**step, "env": own_env})
        return [{key: part for key, part in step.items() if part != {}} for step in steps]
    if name == "models":
        return [{key: part for key, part in each.items() if key != "revision"} for each in value]
    if name == "services":
        return [{"name": key, **service} for key, service in value.items()]
    return value


def changes_between(good: RecordedCell, bad: RecordedCell) -> list[Change]:
    kinds: list[Kind] = ["commit", "image", "package", "model", "setting"]
    before, after = State.of(good), State.of(bad)
    found = []
    for kind in kinds:
        for change in changes_of_kind(kind, before, after):
            ends = [end.needs[change.cell] if change.cell else end for end in (good, bad)]
            # A cell that never started lists no packages, which does not mean that it had none.
            if kind != "package" or all(end.packages is not None for end in ends):
                found += by_item(change, before, after)
    return found + _differing_in_both("host", good.host, bad.host)


def by_item(change: Change, before: State, after: State) -> list[Change]:
    """Split a change of `steps` or `services` by name, unless their order changed."""
    if change.kind != "setting" or change.name not in _NAMED_ITEMS:
        return [change]
    ends = (before.of_cell(change.cell), after.of_cell(change.cell))
    old, new = (_items_as_text(change.name, state) for state in ends)
    if [name for name in old if name in new] != [name for name in new if name in old]:
        return [change]
    return [
        msgspec.structs.replace(each, cell=change.cell) for each in _differing("setting", old, new)
    ]


def _items_as_text(setting: str, state: State) -> _Values:
    texts = {}
    for item in _comparable(setting, state.settings[setting]):
        keys = {key: value for key, value in item.items() if key != "name"}
        texts[f"{setting}.{item['name']}"] = _as_text(keys["run"] if len(keys) == 1 else keys)
    return texts


def changes_of_kind(kind: Kind, before: State, after: State) -> list[Change]:
    """List the cell's own changes, and then those of the cells that it needs at both ends."""
    found = _own_changes(kind, before, after)
    if kind == "commit":
        return found
    for need in filter(before.needs.__contains__, after.needs):
        old, new = before.needs[need], after.needs[need]
        changes = _own_changes(kind, old, new)
        if kind == "setting":
            changes += _differing(kind, {"ref": old.pinned}, {"ref": new.pinned})
        found += [msgspec.structs.replace(change, cell=need) for change in changes]
    return found


def _own_changes(kind: Kind, before: State, after: State) -> list[Change]:
    if kind == "commit" and before.code != after.code:
        repo = after.settings["repo"]
        name = without_login(repo) if repo else "source"
        return [Change(kind, name, before.code.label, after.code.label)]
    if kind == "image" and not before.image.is_same(after.image):
        return [Change(kind, after.image.name, before.image.label, after.image.label)]
    if kind == "package":
        return package_changes(before.packages, after.packages)
    if kind == "model":
        return _differing_in_both(kind, before.models, after.models)
    if kind == "setting":
        own = _differing(kind, _settings_as_text(before), _settings_as_text(after))
        return own + _build_changes(before.image, after.image)
    return []


def _build_changes(before: Image, after: Image) -> list[Change]:
    """The keys of one folder's build mean nothing to another's, which is just another image."""
    if before.build and after.build and before.build.dir == after.build.dir:
        return _differing("setting", before.build_keys, after.build_keys)
    return []


def package_changes(before: Packages, after: Packages) -> list[Change]:
    old = {name: package.label for name, package in before.items()}
    new = {name: package.label for name, package in after.items()}
    return _differing("package", old, new)


def _differing_in_both(kind: Kind, before: _Values, after: _Values) -> list[Change]:
    both = before.keys() & after.keys()
    return [change for change in _differing(kind, before, after) if change.name in both]


def _differing(kind: Kind, before: _Values, after: _Values) -> list[Change]:
    names = [name for name in sorted({*before, *after}) if before.get(name) != after.get(name)]
    return [Change(kind, name, before.get(name), after.get(name)) for name in names]


def _settings_as_text(state: State) -> _Values:
    return {name: _as_text(_comparable(name, value)) for name, value in state.settings.items()}


def _as_text(value: Any) -> str | None:
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
