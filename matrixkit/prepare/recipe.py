"""What a cell's snapshot is made of: its base, and the layers on it, each with its key."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import dropwhile

from msgspec import structs

from matrixkit.model import requirements
from matrixkit.model.cell import Cell
from matrixkit.model.indexes import without_passwords
from matrixkit.model.package_notes import has_package_step
from matrixkit.model.settings import DEFAULT_WORKSPACE, Settings, Step
from matrixkit.model.shell import Script, script
from matrixkit.model.text import digest, one_line
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.packages.steps import package_steps
from matrixkit.prepare.patching import EarlierSources, is_small
from matrixkit.prepare.sources import Sources
from matrixkit.source.frozen import Files
from matrixkit.source.index import source_index

# The raw arguments that say who runs set-up and what it can reach. Limits are the cell's alone.
_DOCKER_FOR_SETUP = (
    *("user", "group_add", "platform", "runtime", "userns_mode", "security_opt"),
    *("dns", "dns_search", "dns_opt", "extra_hosts", "network", "network_mode"),
)
_ONLY_UV_SYNC = re.compile(r"uv sync[\w =.,/-]*\s*")
# Cells that share a piece of set-up give it the highest of each. None is no limit.
LIMITS = ("setup_timeout", "busy_timeout", "infra_retries")
_MAKES_STAND_INS = re.compile(r"(?:mkdir|touch) [^;&|\n]*")


@dataclass(frozen=True)
class Layer:
    """Files laid on the snapshot before it, then perhaps a step."""

    key: str
    title: str
    settings: Settings
    files: Files | None = None
    step: Step | None = None
    script: Script | None = None
    env: dict[str, str] = field(default_factory=dict)
    # For a last layer that only copies the source, where a patch may take its place.
    earlier: EarlierSources | None = None
    # For a step: its key less its files, and the paths that it is the first to see. None stands
    # for all the rest.
    command_key: str = ""
    given: tuple[str, ...] | None = None
    # See `Job.empties`.
    empties: tuple[str, ...] | None = None

    @property
    def conditions(self) -> str:
        """A name for what can make it fail, though its snapshot does not depend on that."""
        return digest(structs.replace(self.settings, **dict.fromkeys(LIMITS)))


@dataclass(frozen=True)
class Recipe:
    key: str
    # Names the base.
    settings: Settings
    layers: tuple[Layer, ...]
    # The source, where it is laid on for each attempt rather than kept in the snapshot.
    overlay: Files | None
    # What `ref` or `repo` stands for.
    commit: str | None
    # All of it. Each layer has only the files that no earlier one had.
    source: Files

    @property
    def pool_key(self) -> str:
        """Recipes that begin alike are built in the same slots, to share what they can."""
        first = self.layers[0].step if self.layers else None
        run = first.run if first else None
        # A slot has one virtual environment to start from.
        return digest(run, self.settings.python) if self.settings.python else digest(run)


def helper_script(commands: Iterable[str], settings: Settings) -> Script:
    """Make a set-up or preflight script. It is a shell script also where `run` is Python."""
    shell = "bash" if settings.shell == "python" else settings.shell
    return script(tuple(commands), shell, pipefail=settings.pipefail)


def variables_named(commands: Iterable[str], variables: dict[str, str]) -> dict[str, str]:
    words = set(re.findall(r"\w+", "\n".join(commands)))
    return {name: value for name, value in variables.items() if name in words}


class Recipes:
    def __init__(
        self, sources: Sources, host_environment: HostEnvironment, earlier: EarlierSources
    ) -> None:
        self._earlier = earlier
        self._sources = sources
        self._inputs: dict[tuple[str, tuple[str, ...]], tuple[Files, Files]] = {}
        self._passed = cache(host_environment.passed_to_step)

    def of(self, cell: Cell, settings: Settings, device_count: int) -> Recipe:
        variables = {**cell.variables, "MATRIXKIT_DEVICES": str(device_count)}
        layers = []
        whole = self._sources.files(settings)
        # What no step has had yet. The rest is not laid on again, which would undo a step's edits.
        source: Files | None = whole
        files: Files | None
        for step, runs in self._steps(settings, whole, variables):
            if source is not None and step.inputs is not None:
                files, source = self._split(whole, source, step.inputs)
                given = tuple(file.path for file in files.files)
            else:
                files, source, given = source, None, None
            # The engine would copy the files into what is mounted, which may be the checkout.
            if files and settings.in_container and (step.mounts or _workspace_caches(settings)):
                layers.append(_copy_layer(files, settings))
                files = _in_caches(files, settings)
            layer = self._layer(step, runs, files, settings, variables)
            layers.append(replace(layer, given=given))
        # An image of the source starts any number of containers; a host slot copies it anyway.
        if (
            source is not None
            and settings.in_container
            and not self._uses_overlay(source, settings)
        ):
            # With history, sources of one digest differ in their files.
            may_patch = _takes_overlay(settings) and not (settings.git or is_small(source))
            layers.append(_copy_layer(source, settings, self._earlier if may_patch else None))
            source = _in_caches(whole, settings)
        elif source is None:
            source = _in_caches(whole, settings)
        commit = self._sources.commit(settings)
        beside = (commit, source.digest if source else None, settings.models, settings.offline)
        keys = [(layer.key, layer.conditions, bool(layer.earlier)) for layer in layers]
        base = (*settings.image_source, settings.network if settings.build else None)
        key = digest(base, keys, beside, settings.workspace, settings.python)
        return Recipe(key, settings, tuple(layers), source, commit, whole)

    def _steps(
        self, settings: Settings, source: Files, variables: dict[str, str]
    ) -> list[tuple[Step, Script | None]]:
        """List the cell's own steps, and then ours, which bring their scripts."""
        steps: list[tuple[Step, Script | None]] = [(step, None) for step in settings.setup]
        if has_package_step(settings):
            passed = self._passed(settings.pass_env)
            ours = package_steps(settings, variables, passed, source_index(source))
            steps += [(each.step, each.script) for each in ours]
        return steps

    def _split(self, whole: Files, rest: Files, inputs: tuple[str, ...]) -> tuple[Files, Files]:
        """The part of `rest` that a step with these inputs gets, and what is left then."""
        key = (digest(whole.digest, rest.digest), inputs)
        if key not in self._inputs:
            paths = {file.path for file in whole.matching(inputs).files}
            self._inputs[key] = (rest.only(paths), rest.without(paths))
        return self._inputs[key]

    def _uses_overlay(self, source: Files, settings: Settings) -> bool:
        """Whether to skip the source's snapshot, which costs a lone cell more than it saves."""
        return self._earlier.cells == 1 and _takes_overlay(settings) and is_small(source)

    def _layer(
        self,
        step: Step,
        runs: Script | None,
        files: Files | None,
        settings: Settings,
        variables: dict[str, str],
    ) -> Layer:
        named = variables_named(step.run, variables)
        env = {**self._passed(step.pass_env), **step.env, **named}
        own = _for_setup(settings, step)
        if runs is None:
            runs = helper_script(step.run, settings)
            own = structs.replace(own, constraints=_constraints_for(step, settings))
        command_key = digest(
            (runs.program, runs.text, runs.pipefail),
            sorted(without_passwords(env).items()),
            sorted(step.secrets),
            [(mount.source, mount.target, mount.read_only) for mount in step.mounts],
            _caches_in_key(settings),
            step.devices,
            own.docker.get("user"),
            own.snapshot_inputs(),
        )
        key = digest(command_key, files.digest if files else None)
        # Commands that only make stand-ins would push the installer out of the title.
        telling = list(dropwhile(_MAKES_STAND_INS.fullmatch, step.run)) or step.run
        title = one_line("; ".join(telling), 80)
        return Layer(key, title, own, files, step, runs, env, command_key=command_key)


def _constraints_for(step: Step, settings: Settings) -> tuple[str, ...]:
    """Pick the constraints for one of the cell's own steps."""
    if all(map(_ONLY_UV_SYNC.fullmatch, step.run)):
        # It ignores them, so a search's trials can share its snapshot.
        return tuple(line for line in settings.constraints if line.startswith("#"))
    # The recorded version of one of `packages` is not the one that earlier steps had.
    names = set(map(requirements.name_of, filter(None, settings.packages)))
    return tuple(pin for pin in settings.constraints if pin.partition("==")[0] not in names)


def emptying_layer(recipe: Recipe) -> Layer:
    """Make the layer that removes an image's own files from the workspace, if it has any."""
    paths = (file.path.partition("/") for file in recipe.source.files)
    folders = tuple(sorted({first for first, slash, _ in paths if slash}))
    plain = Settings(image=recipe.settings.image, workspace=recipe.settings.workspace)
    key = digest("empty", plain.workspace, folders)
    return Layer(key, "empty the workspace", plain, empties=folders)


def source_key(source_digest: str, for_setup: Settings) -> str:
    """Give the key of the layer that only copies that source."""
    return digest("source", source_digest, for_setup.docker.get("user"), for_setup.workspace)


def _copy_layer(files: Files, settings: Settings, earlier: EarlierSources | None = None) -> Layer:
    plain = _for_setup(settings, None)
    return Layer(source_key(files.digest, plain), "copy the source", plain, files, earlier=earlier)


def _takes_overlay(settings: Settings) -> bool:
    # Other raw arguments may mount something, or make the container read-only.
    is_plain = settings.docker.keys() <= set(_DOCKER_FOR_SETUP)
    # A pod gets only what is in the registry.
    return is_plain and not (settings.mounts or _workspace_caches(settings) or settings.kubernetes)


def _in_caches(files: Files, settings: Settings) -> Files | None:
    """Pick the files that lie in a cache. A volume would go on showing its first copies."""
    is_docker = settings.in_container and not settings.slurm
    has_raw_mounts = "volumes" in settings.docker or "mounts" in settings.docker
    if not is_docker or has_raw_mounts or not _workspace_caches(settings):
        return None
    caches = tuple(posixpath.join(settings.workspace, p, "") for p in _workspace_caches(settings))
    mounts = tuple(f"{mount.target}/" for mount in settings.mounts)
    # What is laid under a mount would be written into the user's own folder.
    places = {file.path: f"{settings.workspace}/{file.path}/" for file in files.files}
    paths = [p for p, at in places.items() if at.startswith(caches) and not at.startswith(mounts)]
    return files.only(paths) if paths else None


def _caches_in_key(settings: Settings) -> list[str]:
    if settings.kubernetes:
        # There they are plain folders, whose content is in the snapshot.
        return sorted(f"plain {path}" for path in settings.caches.values())
    return _workspace_caches(settings)


def _workspace_caches(settings: Settings) -> list[str]:
    """List the caches in the workspace. What a step writes there is not in its snapshot."""
    if settings.kubernetes:
        return []
    paths, inside = settings.caches.values(), f"{settings.workspace}/"
    return sorted(p for p in paths if f"{p}/".startswith(inside) or not p.startswith(("/", "~/")))


def _for_setup(settings: Settings, step: Step | None) -> Settings:
    """Return the settings of a set-up job: those of its scope, narrowed to what it needs."""
    on_devices = step is not None and step.devices is not None
    docker = {name: value for name, value in settings.docker.items() if name in _DOCKER_FOR_SETUP}
    return structs.replace(
        settings.for_setup(),
        image=settings.image,
        build=settings.build,
        build_options=settings.build_options,
        workspace=settings.workspace if settings.in_container else DEFAULT_WORKSPACE,
        entrypoint=settings.entrypoint and settings.in_container and step is not None,
        accelerator=settings.accelerator if on_devices else None,
        privileged=settings.privileged and on_devices,
        caches=settings.caches if step else {},
        # A cell that must not reach the network still has to be installed.
        network=None if settings.network == "none" else settings.network,
        mounts=step.mounts if step else (),
        docker={name: value for name, value in docker.items() if value != "none"},
    )
