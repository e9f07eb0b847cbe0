"""From a recorded state to a run of just that cell, without touching the checkout."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

import msgspec
from msgspec.structs import replace

from matrixkit.agent.masking import MASK
from matrixkit.backends.registry import open_backends
from matrixkit.config.lock import Lock
from matrixkit.executors.docker.build_context import inputs_digest
from matrixkit.explain.recorded_cell import RecordedCell
from matrixkit.explain.state import Image, Source, State, unflatten
from matrixkit.model.cell import Cell
from matrixkit.model.defect import HEAD_BYTES, Defect, DefectKind, defect_in
from matrixkit.model.errors import MatrixkitError, UsageError
from matrixkit.model.provenance import Packages
from matrixkit.model.settings import Settings
from matrixkit.plan.needs import with_needs
from matrixkit.plan.project import ProjectContext
from matrixkit.record.uncommitted import content_digest, restore_source
from matrixkit.source.frozen import Files
from matrixkit.source.revision import Repositories, Tree, tree_at

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restored:
    cell: Cell
    tree: Tree
    # Stands in for today's lock file.
    pins: Lock
    # What could not be brought back.
    gaps: tuple[str, ...]
    # The cells that run before it.
    needs: tuple[Cell, ...] = ()

    def with_each(self, alter: Callable[[Cell], Cell]) -> Restored:
        return dataclasses.replace(self, cell=alter(self.cell), needs=tuple(map(alter, self.needs)))


@dataclass
class Restorer:
    project: ProjectContext
    original: RecordedCell
    _trees: dict[Source, tuple[Tree, list[str]]] = field(default_factory=dict)

    @cached_property
    def repositories(self) -> Repositories:
        return Repositories(self.project.root, self.project.state / "git")

    def restore(self, state: State) -> Restored:
        """Restore the cell, and those that the state has of the cells that it needs."""
        own = self._restore_alone(state)
        images, gaps = dict(own.pins.images), list(own.gaps)

        def restore_need(cell_id: str) -> Cell | None:
            need = state.needs.get(cell_id)
            if need is None or need.recorded is None:
                return None
            restorer = dataclasses.replace(self, original=need.recorded)
            restored = restorer._restore_alone(dataclasses.replace(need, source=state.source))
            images.update(restored.pins.images | images)
            gaps.extend(f"for {cell_id}, {gap}" for gap in restored.gaps if gap not in own.gaps)
            return restored.cell

        *needs, _ = with_needs([own.cell], cache(restore_need))
        return Restored(own.cell, own.tree, Lock(images=images), tuple(gaps), tuple(needs))

    def _restore_alone(self, state: State) -> Restored:
        _log.debug("restoring source %s on image %s", state.code.label, state.image.label)
        tree, gaps = self._tree(state.source)
        settings = unflatten(state.settings)
        settings, image_gaps = self._with_image(settings, state.image)
        gaps = [*gaps, *_gaps_in(settings)]
        models = (
            replace(m, revision=state.models.get(m.name, m.revision)) for m in settings.models
        )
        settings = replace(settings, ref=state.pinned, models=tuple(models), manual=False)
        settings = _with_packages(settings, state.pinnable_packages)
        if settings.devices == "all" and (count := self.original.host.get("device count")):
            # Or it would quietly take however many this machine has.
            ran_with = self.original.settings
            # A TPU slice records the devices of one worker, and other cells those of all.
            workers = 1 if ran_with.tpu_vm else ran_with.nodes
            settings = replace(settings, devices=int(count) // workers)
        defect = self._defect_in(tree) if state.path == self.original.cell.path else None
        cell = replace(self.original.cell, settings=settings, fallbacks=(), defect=defect)
        cell = replace(cell, matrix=state.matrix, path=state.path, needs=settings.needs)
        return Restored(cell, tree, Lock(images=state.image.bases), (*gaps, *image_gaps))

    def with_builds_following(self, good: State, bad: State) -> tuple[State, State]:
        """Make each trial build the image from its source, if commits changed what that reads."""
        builds = [end.image.build for end in (good, bad) if end.image.build]
        if len(builds) < 2 or builds[0].dir != builds[1].dir or good.pinned or bad.pinned:
            return good, bad
        try:
            sources = [self._tree(end.source)[0].files for end in (good, bad)]
            old, new = ([inputs_digest(files, each) for each in builds] for files in sources)
        except MatrixkitError:
            # The first trial will say what is wrong with the source.
            return good, bad
        if old == new or (good.image.id and good.image.id == bad.image.id):
            return good, bad

        def following(end: State, other: State) -> State:
            bases = {**other.image.bases, **end.image.bases}
            image = dataclasses.replace(end.image, bases=bases, follows_source=True)
            return dataclasses.replace(end, image=image)

        return following(good, bad), following(bad, good)

    def _defect_in(self, tree: Tree) -> str | None:
        """The recorded defect, unless the script is in another state in this tree."""
        cell = self.original.cell
        if cell.script_defect is None:
            return cell.defect
        recorded, _ = self._tree(State.of(self.original).source)
        script = cell.script_defect.script
        if _script_state(tree.files, script) != _script_state(recorded.files, script):
            return None
        return cell.defect

    def _tree(self, source: Source) -> tuple[Tree, list[str]]:
        if source not in self._trees:
            # Each holds a copy of the source on disk, and a search visits most just once.
            for old in list(self._trees)[:-2]:
                del self._trees[old]
            self._trees[source] = self._export(source)
        return self._trees[source]

    def _export(self, source: Source) -> tuple[Tree, list[str]]:
        # If the record holds all of it, the commit may not even have the project's folder.
        is_whole = source.record and source.state and "." in source.state.replaced
        revision = None
        if source.commit and not is_whole:
            revision = self.repositories.find(None, source.commit)
        if source.record is None:
            return tree_at(self.repositories, revision), []
        if source.state is None:
            if revision is None:
                raise UsageError(f"{source.record} does not hold its source", "copy all of it")
            gap = "any uncommitted changes: the record does not say whether there were some"
            return tree_at(self.repositories, revision), [gap]
        converted = None if source.state.converted is None else set(source.state.converted)
        alter = partial(restore_source, source.record, source.state)
        tree = tree_at(self.repositories, revision, alter, converted)
        tree = dataclasses.replace(tree, commit=source.commit)
        if content_digest(tree.files) == source.state.digest:
            return tree, []
        gaps = [f"the uncommitted {path}: {why}" for path, why in source.state.left_out.items()]
        gaps += [
            f"the submodule {path}: its commit cannot be fetched" for path in tree.absent_submodules
        ]
        return tree, _truncated(gaps) or [
            "the exact source: git checks some files out differently here"
        ]

    def _with_image(self, settings: Settings, image: Image) -> tuple[Settings, list[str]]:
        without_build = settings
        settings = replace(settings, image=image.reference)
        if image.build:
            settings = replace(settings, **image.build.as_settings())
        if image.follows_source:
            return settings, [f"the image: {image.name} is built again from its Dockerfile"]
        if image.id is None:
            return settings, []
        if self._has_image(settings, image.id):
            return replace(without_build, image=image.id), []
        if image.digest:
            return replace(without_build, image=image.digest), []
        instead = "built again from its Dockerfile" if image.build else "used as it is here"
        gap = f"the image {image.id:.19}, which no registry has: {image.name} is {instead}"
        return settings, [gap]

    def _has_image(self, settings: Settings, image_id: str) -> bool:
        try:
            with open_backends(self.project, note=lambda _: None) as backends:
                return backends.machine(settings).executor(containers=True).has_image(image_id)
        except MatrixkitError:
            # The run itself will say what is wrong with the engine.
            return False


def package_gaps(wanted: Packages, found: Packages | None) -> list[str]:
    """How the packages that a restored cell ended up with differ from the recorded ones."""
    if found is None:
        return []
    gaps = []
    for name, package in wanted.items():
        label = found[name].label if name in found else "absent"
        if not package.local and label != package.label:
            gaps.append(f"{name} {package.label}: it is {label}")
    return _truncated(gaps)


def _script_state(files: Files, script: str) -> Defect | None:
    """What is wrong with the script in those files, as far as they can show."""
    for file in files.files:
        if file.path == script:
            return defect_in(script, next(files.content(file), b"")[:HEAD_BYTES])
    return Defect(script, DefectKind.ABSENT)


def _with_packages(settings: Settings, packages: Packages) -> Settings:
    pinned = tuple(
        f"{name}=={each.version}" for name, each in sorted(packages.items()) if not each.url
    )
    # A constraint cannot overrule a requirement that names a URL, so those are put back afterwards.
    urls = tuple(f"{name} @ {each.url}" for name, each in sorted(packages.items()) if each.url)
    return replace(settings, constraints=pinned, url_constraints=urls)


def _gaps_in(settings: Settings) -> list[str]:
    gaps = []
    if settings.pass_env:
        gaps.append(f"the values of pass_env ({', '.join(settings.pass_env)}): today's are passed")
    if settings.mounts:
        paths = ", ".join(mount.source for mount in settings.mounts)
        gaps.append(f"what was in the mounts ({paths}): today's content is there")
    if settings.caches:
        gaps.append(f"what was in the caches ({', '.join(settings.caches)}): today's is there")
    written = [settings.env, settings.args, settings.scripts, settings.build_options]
    if MASK in msgspec.json.encode(written):
        gaps.append(f"any secret that was written into a setting: it reads {MASK.decode()}")
    return gaps


def _truncated(gaps: Sequence[str], most: int = 8) -> list[str]:
    if len(gaps) <= most:
        return list(gaps)
    return [*gaps[:most], f"and {len(gaps) - most} more"]
