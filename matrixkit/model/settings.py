"""Every setting of a cell, declared once. Records store these values as they are.

To add a setting, add a field to `Settings`. Its reader, its merging and its part in snapshots
follow from the field. Then run `manual.py` and `surface.py` in tests/support, which write the
schema, the reference table and the pinned output again.
"""

# Annotations are read at run time, so they are not postponed here.
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Struct

from matrixkit.model.declaration import Merge, Pattern, Scope, Setting, declared_fields
from matrixkit.model.errors import SettingError
from matrixkit.model.text import duration

Shell = Literal["bash", "sh", "pwsh", "python"]
DeviceCount = int | Literal["all"]
# The back end of a cell that has no setting for one.
LOCAL = "local"
DEFAULT_WORKSPACE = "/workspace"
# No image has files here, so `init` and messages suggest it.
FREE_WORKSPACE = "/matrixkit/workspace"

VARIABLE_NAME = Pattern(
    r"[A-Za-z_]\w*", "a variable's name", "give the name alone: letters, digits and _"
)
_VARIABLE_GLOB = Pattern(
    r"[\w*?\[\]!-]+", "a variable's name or a glob", "write one such as WANDB_*; env sets values"
)
IMAGE_REFERENCE = Pattern(
    r"\w[\w.:/@+-]*", "an image reference", "write one such as python:3.12-slim"
)
_GIT_REVISION = Pattern(r"[^\s:-][^\s:]*", "a git revision", "write a commit id, a tag or a branch")
_GIT_REPOSITORY = Pattern(
    r"(?!-|https?://[^/]*@).+",
    "a repository without credentials",
    "write a git URL or a clone's path, and leave the token to git's credential helper",
)
_HUB_REPOSITORY = Pattern(
    r"(?!.*(?:--|\.\.))(?:\w[\w.-]*/)?\w[\w.-]*", "a Hub repository", "write it as org/name"
)
_HUB_REVISION = Pattern(
    r"(?!.*\.\.)\w[\w./+-]*", "a revision", "write a branch, a tag or a whole commit id"
)
_DEVICE_ID = Pattern(r"[\w.:-]+", "a device id", "list the ids one by one, as [0, 1]")
_DEVICE_FILE = Pattern(r"/[^:]+", "a device file", 'write one such as "/dev/rpu{id}"')
# Never a leading dash, which ssh would read as an option.
_SSH_HOST = Pattern(
    r"[\w\[][\w.@:/%+\[\]-]*",
    "an SSH host",
    "write an alias from your SSH config, or user@host; ports and keys belong in that config",
)
_ZONE = Pattern(r"[a-z]+-[a-z0-9]+-[a-z0-9]+", "a zone", "write one like us-east5-b")
_PROJECT = Pattern(r"[a-z0-9][a-z0-9.:-]*", "a project's id", "write its id, not its display name")
_NETWORK = Pattern(
    r"[a-z][\w.:/-]*", "a network's name", "write its name, or its path from projects/"
)
_SLURM_NAME = Pattern(r"\w[\w.,+-]*", "a Slurm name", "write it as sinfo shows it")


class Value(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An immutable value. Defaults are left out of records, so changing one is a format change."""


class Block(Value, frozen=True, kw_only=True):
    """A mapping in the config. Each field that is annotated with a kind is one of its keys."""

    # For error messages.
    EXAMPLE: ClassVar[str]

    def check(self) -> None:
        """Raise SettingError if the keys do not fit together."""


class Mount(Value, frozen=True, kw_only=True):
    source: str
    target: str
    read_only: bool = False


class Step(Block, frozen=True, kw_only=True):
    """A set-up step, with all that it sees of its own and earlier layers."""

    EXAMPLE = "{run: pip install -r requirements.txt, inputs: requirements.txt}"

    run: Annotated[tuple[str, ...], "script"]
    inputs: Annotated[tuple[str, ...] | None, "path"] = None
    env: Annotated[dict[str, str], "environment"] = {}
    # The variables that the step's own `env` sets or removes, which no later layer changes.
    own_env: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    secrets: Annotated[tuple[str, ...], "variable"] = ()
    devices: Annotated[DeviceCount | None, "devices"] = None


class ScriptStep(Block, frozen=True, kw_only=True):
    """One of a cell's `steps`."""

    EXAMPLE = "{name: lint, run: ruff check ., timeout: 5m, keep_going: true}"

    # Unique in the cell. A step that the config does not name is named after its script.
    name: Annotated[str, "label"]
    run: Annotated[tuple[str, ...], "script"]
    timeout: Annotated[float | None, "duration"] = None
    keep_going: Annotated[bool, "boolean"] = False


class Service(Block, frozen=True, kw_only=True):
    EXAMPLE = "{api: {run: python -m server, ready: curl -fs localhost:8000, timeout: 10m}}"

    run: Annotated[tuple[str, ...], "script"]
    ready: Annotated[tuple[str, ...], "script"] = ()
    # The limit on becoming ready.
    timeout: Annotated[float | None, "duration"] = 600.0


class LogRule(Block, frozen=True, kw_only=True):
    """What a line in a failed attempt's output says about the cause."""

    EXAMPLE = "{pattern: licence server is down, cause: licence, fault: transient}"

    pattern: Annotated[str, "regex"]
    cause: Annotated[str, "word"]
    fix: Annotated[str | None, "text"] = None
    fault: Annotated[Literal["code", "machine", "transient"], "choice"] = "code"


class Metric(Block, frozen=True, kw_only=True):
    EXAMPLE = r"{loss: {pattern: 'loss: (\S+)', max: 2.5}}"

    pattern: Annotated[str, "capturing_regex"]
    min: Annotated[float | None, "number"] = None
    max: Annotated[float | None, "number"] = None


class Quarantine(Block, frozen=True, kw_only=True):
    EXAMPLE = "{reason: hangs on H100, until: 2030-01-31}"

    reason: Annotated[str, "text"]
    # The first day, in UTC and as year-month-day, on which a failure counts again.
    until: Annotated[str, "date"]

    def holds_on(self, day: str) -> bool:
        return day < self.until


class Model(Block, frozen=True, kw_only=True):
    EXAMPLE = '{repo: org/name, revision: main, type: dataset, files: ["*.json"]}'

    repo: Annotated[str, _HUB_REPOSITORY]
    revision: Annotated[str, _HUB_REVISION] = "main"
    type: Annotated[Literal["model", "dataset", "space"], "choice"] = "model"
    files: Annotated[tuple[str, ...], "label"] = ()

    @property
    def name(self) -> str:
        """The repository as the Hub's own URLs name it."""
        return self.repo if self.type == "model" else f"{self.type}s/{self.repo}"

    @property
    def pin(self) -> str:
        return f"{self.name}@{self.revision}"


class Pool(Block, frozen=True, kw_only=True):
    """Hardware declared under `accelerators`."""

    EXAMPLE = '{ids: [0, 1], env: RPU_VISIBLE_DEVICES, files: ["/dev/rpu{id}"]}'

    ids: Annotated[tuple[str, ...], _DEVICE_ID]
    env: Annotated[str | None, VARIABLE_NAME] = None
    files: Annotated[tuple[str, ...], _DEVICE_FILE] = ()

    def check(self) -> None:
        if not self.ids or len(set(self.ids)) < len(self.ids):
            raise SettingError("ids", "ids is empty or repeats a device", "list each device once")


class Keep(Block, frozen=True, kw_only=True):
    EXAMPLE = "{runs: 50, snapshots: 10}"

    runs: Annotated[int, "count"] = 50
    snapshots: Annotated[int, "count"] = 10


class BackendOptions(Block, frozen=True, kw_only=True):
    """A setting of such a type selects the back end of its name, and excludes the others."""

    CONFLICT_FIX: ClassVar[str] = "undo one by giving it an empty value"

    @property
    def location(self) -> str:
        """Where cells run, to follow an image's name in messages: "on board"."""
        raise NotImplementedError

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return this back end's own defaults for a cell that has the given settings."""
        return {}

    def check_cell(self, settings: "Settings") -> None:
        """Raise SettingError if the cell cannot run here. Its problem follows the cell's id."""

    def caveats(self, settings: "Settings") -> list[str]:
        """Warn of the cell's settings that have no effect here."""
        return _host_caveats(settings)


class Ssh(BackendOptions, frozen=True, kw_only=True):
    EXAMPLE = "{host: board, config: ci/ssh_config, dir: /data/matrixkit}"

    host: Annotated[str, _SSH_HOST]
    config: Annotated[str | None, "label"] = None
    dir: Annotated[str, "label"] = "~/.cache/matrixkit"
    python: Annotated[str, "label"] = "python3"
    reconnect_timeout: Annotated[float, "reconnect_timeout"] = 60.0

    @property
    def location(self) -> str:
        return f"on {self.host}"


class TpuVm(BackendOptions, frozen=True, kw_only=True):
    EXAMPLE = "{type: v6e-8, zone: us-east5-b, version: v2-alpha-tpuv6e, project: my-project}"

    type: Annotated[str, "tpu_type"]
    zone: Annotated[str, _ZONE]
    version: Annotated[str, "word"]
    project: Annotated[str, _PROJECT]
    reserved: Annotated[bool, "boolean"] = False
    spot: Annotated[bool, "boolean"] = False
    network: Annotated[str | None, _NETWORK] = None
    subnetwork: Annotated[str | None, _NETWORK] = None
    internal_ips: Annotated[bool, "boolean"] = False
    wait: Annotated[float, "tpu_wait"] = 3600.0

    @property
    def location(self) -> str:
        return f"on {self.type}"

    def check(self) -> None:
        if self.reserved and self.spot:
            raise SettingError("spot", "a VM cannot be both reserved and spot", "keep one")

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # Else a cell that rents chips would pass on the VM's CPUs.
        if given.get("accelerator", "tpu").partition(":")[0] == "tpu":
            return {"accelerator": "tpu", "devices": "all"}
        return {}


class Slurm(BackendOptions, frozen=True, kw_only=True):
    EXAMPLE = (
        "{partition: gpu, account: research, options: [--qos=high]}, "
        "or true for the cluster's defaults"
    )
    CONFLICT_FIX = "run matrixkit on the login node, and remove {other}"

    partition: Annotated[str | None, _SLURM_NAME] = None
    account: Annotated[str | None, _SLURM_NAME] = None
    options: Annotated[tuple[str, ...], "sbatch_option"] = ()
    dir: Annotated[str | None, "label"] = None
    scratch: Annotated[str | None, "label"] = None
    max_jobs: Annotated[int, "positive_count"] = 50

    @property
    def location(self) -> str:
        return "under Slurm"

    def check_cell(self, settings: "Settings") -> None:
        if settings.build:
            raise SettingError(
                "build",
                "has build, but Slurm's nodes have no Docker to build with",
                "push the image to a registry, and name it under image",
            )
        if (settings.accelerator or "none").partition(":")[0] not in ("gpu", "none"):
            raise SettingError(
                "accelerator",
                f"has accelerator: {settings.accelerator}, but Slurm is asked only for GPUs",
                "write gpu, gpu:TYPE or none",
            )

    def caveats(self, settings: "Settings") -> list[str]:
        ignored = settings.ignored_on("slurm")
        if settings.mounts and not settings.image:
            ignored.append("mounts")
        networks = (None, "host", "none") if settings.image else (None, "host")
        if settings.network not in networks:
            ignored.append(f"network: {settings.network}")
        return [f"{name} has no effect under Slurm" for name in ignored]


class Settings(Value, frozen=True, kw_only=True):
    """A cell's settings after every layer has been applied.

    A record's fingerprint depends on the order of the fields, so existing ones must keep theirs.
    """

    # Each has the same layout, which the formatter would break up in several ways.
    # fmt: off
    # The config gives a list. Each variant of the cell holds one name from it.
    runtime: Annotated[str | None, Setting(
        "labels", Scope.SELECTION,
        help="A name under `runtimes`, or a list in order of preference.",
    )] = None
    image: Annotated[str | None, Setting(
        IMAGE_REFERENCE, Scope.SNAPSHOT, indirect=True,
        help="The image to run in.",
    )] = None
    build: Annotated[str | None, Setting(
        "path", Scope.SNAPSHOT, indirect=True,
        help="A folder with a Dockerfile, to build the image from.",
    )] = None
    # Not stored, as it only takes `image` and `build` away. Ask `in_container`.
    host: ClassVar[Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT, indirect=True,
        help="No container: a private copy of the source, with its own virtual environment.",
    )]]
    ssh: Annotated[Ssh | None, Setting(
        "ssh", Scope.SETUP, merge=Merge.KEYS, indirect=True,
        help="Run on [another machine](ssh.md): an alias from your SSH config, "
        "or `{host, config, dir}`.",
        details="It also takes `python` and `reconnect_timeout`.",
    )] = None
    tpu_vm: Annotated[TpuVm | None, Setting(
        "block", Scope.SETUP, merge=Merge.KEYS, indirect=True,
        help="Run on a [Cloud TPU VM](tpu-vm.md) that is created for the run, "
        "and deleted after it.",
        details="It takes `{type, zone, version, project, ...}`.",
    )] = None
    slurm: Annotated[Slurm | None, Setting(
        "block", Scope.SETUP, merge=Merge.KEYS, indirect=True,
        help="Run as a [Slurm job](slurm.md): `true`, "
        "or `{partition, account, options, dir, scratch, max_jobs}`.",
    )] = None
    setup: Annotated[tuple[Step, ...], Setting(
        "step", Scope.SNAPSHOT, merge=Merge.APPEND, indirect=True,
        help="Steps baked into the snapshot: scripts, or `{run, inputs, env, secrets, devices}`.",
    )] = ()
    preflight: Annotated[tuple[str, ...], Setting(
        "script", Scope.ATTEMPT,
        help="A script run on the leased devices before the cell. Its failure is an `error`.",
    )] = ()
    run: Annotated[tuple[str, ...], Setting(
        "script", Scope.ATTEMPT,
        help="The script. A list is its commands, in one shell, each checked.",
        details="`discover` may give a default.",
    )] = ()
    args: Annotated[tuple[str, ...], Setting(
        "text", Scope.ATTEMPT, merge=Merge.APPEND,
        help='Its arguments: `"$@"` if it names them, else appended if it is one simple command.',
        details="Of several `steps`, only those that name them get them.",
    )] = ()
    shell: Annotated[Shell, Setting(
        "choice", Scope.SNAPSHOT, indirect=True,
        help="What runs the script. `bash` has `-e`.",
        details="The others are `sh`, `python` and [`pwsh`](windows.md).",
    )] = "bash"
    pipefail: Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT,
        help="A failure that a [pipe](pipes.md) hides counts, "
        "also in bash scripts that the cell starts.",
    )] = True
    workdir: Annotated[str, Setting(
        "path", Scope.ATTEMPT,
        help="From the project root.",
        details="`discover` may give another default.",
    )] = "."
    workspace: Annotated[str, Setting(
        "workspace", Scope.SNAPSHOT,
        help="Where a container has its [copy of the source](files.md#the-workspace). "
        "The default is `/workspace`.",
        details="No effect on the host.",
    )] = DEFAULT_WORKSPACE
    entrypoint: Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT,
        help="Start set-up, `preflight` and the script through the image's "
        "[`ENTRYPOINT`](files.md#entry-points).",
        details="No effect on the host.",
    )] = False
    env: Annotated[dict[str, str], Setting(
        "environment", Scope.SNAPSHOT, merge=Merge.KEYS, indirect=True,
        help="Variables to set. A name with no value removes an earlier layer's.",
    )] = {}
    pass_env: Annotated[tuple[str, ...], Setting(
        _VARIABLE_GLOB, Scope.SNAPSHOT, merge=Merge.UNION, indirect=True,
        help="Names or globs of host variables to pass on.",
        details="Proxy, CA, index and Hub settings pass by default.",
    )] = ()
    secrets: Annotated[tuple[str, ...], Setting(
        "variable", Scope.ATTEMPT, merge=Merge.UNION,
        help="Required host variables, masked in all output.",
        details="`HF_TOKEN` passes by default, if it is set.",
    )] = ()
    accelerator: Annotated[str | None, Setting(
        "accelerator", Scope.SNAPSHOT,
        help="`gpu`, `tpu`, `gpu:H100`, a name under `accelerators`, "
        "or `none` to rehearse on CPUs.",
    )] = None
    devices: Annotated[DeviceCount, Setting(
        "devices", Scope.ATTEMPT,
        help="A count, or `all`. Needs `accelerator`.",
    )] = 1
    exclusive: Annotated[tuple[str, ...], Setting(
        "label", Scope.ATTEMPT, merge=Merge.UNION,
        help="Names that only one cell on the machine may hold at a time.",
    )] = ()
    timeout: Annotated[float | None, Setting(
        "duration", Scope.ATTEMPT,
        help="Limit on the script.",
        details="It covers all `steps` together, and the wait for `services`.",
    )] = 3600.0
    setup_timeout: Annotated[float | None, Setting(
        "duration", Scope.SETUP,
        help="Limit on each set-up step, pull, build and download.",
    )] = 7200.0
    silence_timeout: Annotated[float | None, Setting(
        "duration", Scope.ATTEMPT,
        help="Limit on time without output.",
    )] = None
    busy_timeout: Annotated[float | None, Setting(
        "duration", Scope.SETUP, blameless=True,
        help="Limit on waiting for a device that a process outside matrixkit is using.",
        details="It also covers one that a lost container may still hold.",
    )] = 600.0
    retries: Annotated[int, Setting(
        "count", Scope.ATTEMPT, blameless=True,
        help="More attempts after `failed` or `timeout`.",
    )] = 0
    infra_retries: Annotated[int, Setting(
        "count", Scope.SETUP, blameless=True,
        help="More attempts after a transient fault of the machine.",
    )] = 2
    log_rules: Annotated[tuple[LogRule, ...], Setting(
        "record", Scope.SETUP, merge=Merge.UNION, blameless=True,
        help="What a line of a failed attempt's output says about the cause.",
        details="Each is `{pattern, cause, fix, fault}`.",
    )] = ()
    expect: Annotated[tuple[str, ...], Setting(
        "regex", Scope.ATTEMPT, merge=Merge.UNION,
        help="Regular expressions that the output must hold.",
    )] = ()
    forbid: Annotated[tuple[str, ...], Setting(
        "regex", Scope.ATTEMPT, merge=Merge.UNION,
        help="Regular expressions that the output must not hold.",
    )] = ()
    metrics: Annotated[dict[str, Metric], Setting(
        "metrics", Scope.ATTEMPT, merge=Merge.KEYS,
        help="`name: {pattern, min, max}`. The last capture is recorded and checked.",
    )] = {}
    skip: Annotated[str | None, Setting(
        "skip_reason", Scope.SELECTION,
        help="A reason: the cell is listed and reported, not run.",
    )] = None
    manual: Annotated[bool, Setting(
        "boolean", Scope.SELECTION,
        help="Selected only by its exact id or by one of its tags.",
    )] = False
    quarantine: Annotated[Quarantine | None, Setting(
        "block", Scope.REPORT, merge=Merge.KEYS,
        help="`{reason, until}`: its failure cannot turn the run red before that date.",
    )] = None
    only_if_changed: Annotated[tuple[str, ...], Setting(
        "ignore_patterns", Scope.SELECTION,
        help="Gitignore-style patterns that narrow `--changed`.",
    )] = ()
    owners: Annotated[tuple[str, ...], Setting(
        "label", Scope.REPORT,
        help="Named in [notifications](notifications.md).",
    )] = ()
    # Several labels are joined with commas.
    runner: Annotated[str | None, Setting(
        "runner", Scope.SELECTION,
        help="The [CI](ci.md) runner's label, or a list of labels.",
    )] = None
    models: Annotated[tuple[Model, ...], Setting(
        "model", Scope.ATTEMPT, merge=Merge.UNION,
        help="Hub repositories to [fetch first](pinning.md): `org/name@revision`, or a mapping.",
        details="That is `{repo, revision, type, files}`.",
    )] = ()
    offline: Annotated[bool, Setting(
        "boolean", Scope.ATTEMPT,
        help="A read-only Hub cache, in which each of `models` has its pinned revision as `main`.",
    )] = False
    ref: Annotated[str | None, Setting(
        _GIT_REVISION, Scope.SNAPSHOT, indirect=True,
        help="Run the source of this [git revision](pinning.md), not the work tree.",
    )] = None
    # `blame` swaps it along with the commit.
    repo: Annotated[str | None, Setting(
        _GIT_REPOSITORY, Scope.SNAPSHOT, indirect=True, blameless=True,
        help="Run the source of another repository. Excludes `discover`.",
    )] = None
    git: Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT, indirect=True,
        help="Add the history as `.git`, without credentials.",
    )] = False
    constraints: Annotated[tuple[str, ...], Setting(
        None, Scope.SNAPSHOT,
        help="The versions that `repro` and `blame` hold pip and uv to.",
    )] = ()
    caches: Annotated[dict[str, str], Setting(
        "caches", Scope.SNAPSHOT, merge=Merge.KEYS, indirect=True,
        help="`name: path`. Folders that [persist between cells](files.md#caches-and-build-tools).",
    )] = {}
    tags: Annotated[tuple[str, ...], Setting(
        "tag", Scope.SELECTION, merge=Merge.UNION,
        help="For `--tag` and `nox -t`.",
    )] = ()
    network: Annotated[str | None, Setting(
        "label", Scope.SETUP,
        help="The container's network.",
    )] = None
    mounts: Annotated[tuple[Mount, ...], Setting(
        "mount", Scope.SNAPSHOT, merge=Merge.UNION, indirect=True, ignored_on=("host",),
        help="`host:container`, or `host:container:ro`.",
    )] = ()
    shm_size: Annotated[int | None, Setting(
        "size", Scope.ATTEMPT, ignored_on=("host", "slurm"),
        help="The size of `/dev/shm`.",
        details="The default is ample.",
    )] = None
    memory: Annotated[int | None, Setting(
        "size", Scope.ATTEMPT, ignored_on=("host",),
        help="The container's memory limit.",
    )] = None
    privileged: Annotated[bool, Setting(
        "boolean", Scope.SETUP, ignored_on=("slurm",),
        help="A privileged container, which leases every device.",
    )] = False
    docker: Annotated[dict[str, Any], Setting(
        "docker", Scope.SNAPSHOT, merge=Merge.KEYS, indirect=True, ignored_on=("host", "slurm"),
        help="Raw arguments for docker-py's `containers.create`.",
    )] = {}
    steps: Annotated[tuple[ScriptStep, ...], Setting(
        "steps", Scope.ATTEMPT,
        help="In place of `run`: scripts, or `{name, run, timeout, keep_going}`. "
        "Each has its own shell and status.",
    )] = ()
    services: Annotated[dict[str, Service], Setting(
        "services", Scope.ATTEMPT, merge=Merge.KEYS,
        help="`name: {run, ready, timeout}`. Servers that run beside the script.",
        details="`timeout` limits the wait for `ready`, and is `10m` by default.",
    )] = {}
    teardown: Annotated[tuple[str, ...], Setting(
        "script", Scope.ATTEMPT,
        help="A script run after a pass, a failure or a timeout. Its failure is a warning.",
    )] = ()
    junit: Annotated[tuple[str, ...], Setting(
        "project_glob", Scope.ATTEMPT, merge=Merge.UNION,
        help="Globs, from the project root, of JUnit files that the cell writes.",
    )] = ()
    collect_tests: Annotated[bool, Setting(
        "boolean", Scope.ATTEMPT,
        help="Collect the result of each test that pytest runs.",
    )] = True
    refusal: Annotated[tuple[str, ...], Setting(
        None, Scope.SELECTION,
        help="If a host variable that a setting names is absent: the problem and the fix.",
    )] = ()
    # fmt: on

    @property
    def main_scripts(self) -> tuple[tuple[str, ...], ...]:
        """`run`, or each step's."""
        return (self.run,) if self.run else tuple(step.run for step in self.steps)

    @property
    def scripts(self) -> tuple[tuple[str, ...], ...]:
        """Every script that an attempt runs, apart from `preflight`."""
        of_services = (each for one in self.services.values() for each in (one.run, one.ready))
        return tuple(filter(None, (*self.main_scripts, *of_services, self.teardown)))

    @property
    def in_container(self) -> bool:
        return bool(self.image or self.build)

    @property
    def backend(self) -> str:
        """The name of the setting that selects the cell's back end, or "local"."""
        for name in reversed(BACKEND_SETTINGS):
            if getattr(self, name):
                return name
        return LOCAL

    @property
    def backend_options(self) -> BackendOptions | None:
        return None if self.backend == LOCAL else getattr(self, self.backend)

    @property
    def runtime_name(self) -> str:
        if self.runtime:
            return self.runtime
        base = self.image or self.build or "host"
        options = self.backend_options
        return f"{base} {options.location}" if options else base

    @property
    def caveats(self) -> list[str]:
        """Warnings of the cell's settings that have no effect."""
        options = self.backend_options
        of_place = options.caveats(self) if options else _host_caveats(self)
        return [*of_place, *_timeout_caveats(self)]

    @property
    def all_secrets(self) -> tuple[str, ...]:
        of_steps = (name for step in self.setup for name in step.secrets)
        return tuple(dict.fromkeys([*self.secrets, *of_steps]))

    def for_setup(self) -> "Settings":
        """Keep only the settings that set-up jobs get as they are."""
        return Settings(**{name: getattr(self, name) for name in _GIVEN_TO_SETUP})

    def snapshot_inputs(self) -> list[tuple[str, Any]]:
        """List what a step's snapshot key takes as it is. Defaults are left out, as in records."""
        inputs = [(name, getattr(self, name)) for name in _IN_SNAPSHOT_KEY]
        return [(name, value) for name, value in inputs if value != getattr(_DEFAULTS, name)]

    def ignored_on(self, place: str) -> list[str]:
        """Name the cell's settings that are declared to have no effect in that place."""
        return [
            name
            for name, setting in SETTINGS.items()
            if place in setting.ignored_on and getattr(self, name) != getattr(_DEFAULTS, name)
        ]


def _host_caveats(settings: Settings) -> list[str]:
    if settings.in_container:
        return []
    ignored = settings.ignored_on("host")
    if settings.network not in (None, "host"):
        ignored.append("network")
    return [f"{name} has no effect on the host" for name in ignored]


def _timeout_caveats(settings: Settings) -> list[str]:
    limits = {f"the step {step.name!r}": step.timeout for step in settings.steps}
    found = []
    for name, service in settings.services.items():
        if service.timeout in (None, Service(run=()).timeout):
            continue
        if service.ready:
            limits[f"the service {name!r}"] = service.timeout
        else:
            found.append(f"the timeout of the service {name!r} has no effect without ready")
    for owner, seconds in limits.items():
        if seconds and settings.timeout and seconds > settings.timeout:
            whole = duration(settings.timeout)
            found.append(f"the timeout of {owner} has no effect, as the cell's own is {whole}")
    return found


def _selects_backend(field_type: Any) -> bool:
    return any(BackendOptions in getattr(each, "__mro__", ()) for each in get_args(field_type))


def _direct(scope: Scope) -> list[str]:
    return [name for name, each in SETTINGS.items() if each.scope is scope and not each.indirect]


_FIELDS = declared_fields(Settings)
SETTINGS: dict[str, Setting] = {name: setting for name, (_, setting) in _FIELDS.items()}
BACKEND_SETTINGS = tuple(name for name, (type_, _) in _FIELDS.items() if _selects_backend(type_))
_DEFAULTS = Settings()
_IN_SNAPSHOT_KEY = _direct(Scope.SNAPSHOT)
_GIVEN_TO_SETUP = _IN_SNAPSHOT_KEY + _direct(Scope.SETUP)
