"""Every setting of a cell, declared once. Records store these values as they are.

To add a setting, add a field to `Settings`. Its reader, its merging and its part in snapshots
follow from the field. Then run `manual.py` and `surface.py` in tests/support, which write the
schema, the reference and the pinned output again. The docstring of a block's key is its text in the
reference.
"""

# Annotations are read at run time, so they are not postponed here.
import posixpath
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

from msgspec import Struct, structs

from matrixkit.model.declaration import Merge, Pattern, Scope, Setting, declared_fields
from matrixkit.model.errors import SettingError
from matrixkit.model.python_version import is_version
from matrixkit.model.text import counted, duration
from matrixkit.model.tpu_vm import shape_of
from matrixkit.model.workers import WORKER_VARIABLES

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
_STAGE = Pattern(r"\w[\w.-]*", "a stage's name", "write the name that follows AS in a FROM line")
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
_KUBERNETES_NAME = Pattern(
    r"[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?", "a Kubernetes name", "write it as kubectl shows it"
)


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


class Build(Block, frozen=True, kw_only=True):
    EXAMPLE = '{dir: ., file: docker/Dockerfile, target: test, args: {CUDA: "12.8"}}'

    dir: Annotated[str, "path"] = "."
    """The build context, from the project root."""
    # Once a cell is planned, this is from the project root, and None if it is the default.
    file: Annotated[str | None, "dockerfile"] = None
    """The Dockerfile, from the project root or from `dir`. It may lie outside `dir`. A path that
    fits two files is an error. By default, `Dockerfile` in `dir`."""
    target: Annotated[str | None, _STAGE] = None
    """The stage to build. By default, the last."""
    args: Annotated[dict[str, str], "build_arguments"] = {}
    """Values for the Dockerfile's `ARG`s. The image and the record keep them, so give no secret."""

    @property
    def dockerfile(self) -> str:
        return self.file or posixpath.normpath(f"{self.dir}/Dockerfile")

    @property
    def ignore_files(self) -> tuple[str, str]:
        """The first that exists counts."""
        return f"{self.dockerfile}.dockerignore", posixpath.normpath(f"{self.dir}/.dockerignore")

    @property
    def name(self) -> str:
        return self.file or self.dir

    @property
    def variant(self) -> tuple[object, ...]:
        """What tells it from other builds of the same folder. Empty for a plain folder."""
        parts = (self.file, self.target, tuple(sorted(self.args.items())))
        return parts if any(parts) else ()

    def as_settings(self) -> dict[str, Any]:
        """Return the values of the two fields of `Settings` that hold it."""
        options = structs.replace(self, dir=".") if self.variant else None
        return {"build": self.dir, "build_options": options}


class Step(Block, frozen=True, kw_only=True):
    """A set-up step, with all that it sees of its own and earlier layers."""

    EXAMPLE = "{run: pip install -r requirements.txt, inputs: requirements.txt}"

    run: Annotated[tuple[str, ...], "script"]
    """The script, or a list of commands."""
    inputs: Annotated[tuple[str, ...] | None, "path"] = None
    """The files, folders or globs that the step sees, besides earlier steps' inputs. `[]` means
    none. Without this key, it sees the whole source."""
    env: Annotated[dict[str, str], "environment"] = {}
    """Variables for this step alone. They win over all layers."""
    # The variables that the step's own `env` sets or removes, which no later layer changes.
    own_env: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    secrets: Annotated[tuple[str, ...], "variable"] = ()
    """The secrets that the step gets. It gets no others."""
    devices: Annotated[DeviceCount | None, "devices"] = None
    """How many devices to lease while the step runs."""


class ScriptStep(Block, frozen=True, kw_only=True):
    """One of a cell's `steps`."""

    EXAMPLE = "{name: lint, run: ruff check ., timeout: 5m, keep_going: true}"

    name: Annotated[str, "label"]
    """A name that is unique in the cell. By default, the start of the step's first command."""
    run: Annotated[tuple[str, ...], "script"]
    """The script. It uses the cell's `shell`, `env` and `workdir`."""
    timeout: Annotated[float | None, "duration"] = None
    """The step's own time limit. The cell's `timeout` still holds."""
    keep_going: Annotated[bool, "boolean"] = False
    """Run the later steps even if this one is red. The cell is red either way."""


class Service(Block, frozen=True, kw_only=True):
    EXAMPLE = "{api: {run: python -m server, ready: curl -fs localhost:8000, timeout: 10m}}"

    run: Annotated[tuple[str, ...], "script"]
    """The script. It must stay in the foreground, with no `&` and no `--daemon`."""
    ready: Annotated[tuple[str, ...], "script"] = ()
    """A script that is tried every 0.2 s until it exits 0. Without it, the wait is 1 s."""
    timeout: Annotated[float | None, "duration"] = 600.0
    """How long the service may take to be ready."""


class LogRule(Block, frozen=True, kw_only=True):
    """What a line in a failed attempt's output says about the cause."""

    EXAMPLE = "{pattern: licence server is down, cause: licence, fault: transient}"

    pattern: Annotated[str, "regex"]
    """A regular expression. It is searched for in each line of the log's last 256 KiB."""
    cause: Annotated[str, "word"]
    """The word to report as the cause."""
    fix: Annotated[str | None, "text"] = None
    """The advice to show."""
    fault: Annotated[Literal["code", "machine", "transient"], "choice"] = "code"
    """`code` makes the cell `failed`. `machine` makes it an `error`, unless the log also shows a
    failed assertion after the line, or a plain bug before it. `transient` is like `machine`, and is
    retried."""


class Metric(Block, frozen=True, kw_only=True):
    EXAMPLE = r"{loss: {pattern: 'loss: (\S+)', max: 2.5}}"

    pattern: Annotated[str, "capturing_regex"]
    """A regular expression with a group that captures the number. A second group, written
    `(?P<step>...)`, gives the step that a reason names."""
    min: Annotated[float | None, "number"] = None
    """The lowest value that passes."""
    max: Annotated[float | None, "number"] = None
    """The highest value that passes."""
    every: Annotated[bool, "boolean"] = False
    """Check that every match is finite and within the bounds, not only the last."""
    tolerance: Annotated[str | None, "tolerance"] = None
    """How far each match may be from its value in the `golden` file: a difference such as `0.01`,
    or a share of the golden value such as `1%`. `0` demands the same number."""


class Quarantine(Block, frozen=True, kw_only=True):
    EXAMPLE = "{reason: hangs on H100, until: 2030-01-31}"

    reason: Annotated[str, "text"]
    """Why the cell is in quarantine."""
    until: Annotated[str, "date"]
    """The first day, in UTC, on which a failure counts again."""

    def holds_on(self, day: str) -> bool:
        return day < self.until


class Model(Block, frozen=True, kw_only=True):
    EXAMPLE = '{repo: org/name, revision: main, type: dataset, files: ["*.json"]}'

    repo: Annotated[str, _HUB_REPOSITORY]
    """The repository, as `org/name`."""
    revision: Annotated[str, _HUB_REVISION] = "main"
    """A branch, a tag or a whole commit id."""
    type: Annotated[Literal["model", "dataset", "space"], "choice"] = "model"
    """`model`, `dataset` or `space`."""
    files: Annotated[tuple[str, ...], "label"] = ()
    """Names or globs, in which `*` crosses `/`. A plain name must exist, and at least one file must
    match. By default, all files."""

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
    """The ids of the devices. Projects that share hardware must use the same name and ids."""
    env: Annotated[str | None, VARIABLE_NAME] = None
    """The variable that gets the leased ids, joined by commas. It is empty in other cells."""
    files: Annotated[tuple[str, ...], _DEVICE_FILE] = ()
    """The device files to give a container, with `{id}` for the id. A device whose files are absent
    does not count."""

    def check(self) -> None:
        if not self.ids or len(set(self.ids)) < len(self.ids):
            raise SettingError("ids", "ids is empty or repeats a device", "list each device once")


class Keep(Block, frozen=True, kw_only=True):
    EXAMPLE = "{runs: 50, snapshots: 10}"

    runs: Annotated[int, "count"] = 50
    """How many records to keep."""
    snapshots: Annotated[int, "count"] = 10
    """How many snapshots to keep. Container and host snapshots are counted apart."""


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
    """An alias from your SSH config, or `user@host`."""
    config: Annotated[str | None, "label"] = None
    """An SSH config file to use in place of your own, from the project root."""
    dir: Annotated[str, "label"] = "~/.cache/matrixkit"
    """Where the other machine keeps the source, snapshots and caches. Each user needs one."""
    python: Annotated[str, "label"] = "python3"
    """The Python on the other machine: 3.10 or later, or 3.9 with `ensurepip`."""
    reconnect_timeout: Annotated[float, "reconnect_timeout"] = 60.0
    """How long matrixkit tries to reconnect. Cells go on meanwhile."""

    @property
    def location(self) -> str:
        return f"on {self.host}"


class TpuVm(BackendOptions, frozen=True, kw_only=True):
    EXAMPLE = "{type: v6e-8, zone: us-east5-b, version: v2-alpha-tpuv6e, project: my-project}"

    type: Annotated[str, "tpu_type"]
    """`v2`, `v3`, `v4`, `v5p`, `v5litepod` or `v6e` with a size, such as `v6e-8`."""
    zone: Annotated[str, _ZONE]
    """The zone in which to create the VM."""
    version: Annotated[str, "word"]
    """The runtime version, such as `v2-alpha-tpuv6e`."""
    project: Annotated[str, _PROJECT]
    """The id of the Google Cloud project."""
    reserved: Annotated[bool, "boolean"] = False
    """Use the project's reservation."""
    spot: Annotated[bool, "boolean"] = False
    """Use capacity that can be preempted."""
    network: Annotated[str | None, _NETWORK] = None
    """The network's name, or its path from `projects/`. Without it, `default`."""
    subnetwork: Annotated[str | None, _NETWORK] = None
    """The subnetwork, in the same form."""
    internal_ips: Annotated[bool, "boolean"] = False
    """Give the workers no external address, and log in to their internal ones."""
    wait: Annotated[float, "tpu_wait"] = 3600.0
    """How long the request may stay in the queue. This counts toward no other limit."""

    @property
    def location(self) -> str:
        return f"on {self.type}"

    @property
    def workers(self) -> int:
        shape = shape_of(self.type)
        return shape.workers if shape else 1

    def check(self) -> None:
        if self.reserved and self.spot:
            raise SettingError("spot", "a VM cannot be both reserved and spot", "keep one")

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # Else a cell that rents chips would pass on the VM's CPUs.
        if given.get("accelerator", "tpu").partition(":")[0] == "tpu":
            return {"accelerator": "tpu", "devices": "all"}
        return {}

    def check_cell(self, settings: "Settings") -> None:
        if settings.has_nodes and settings.nodes != self.workers:
            raise SettingError(
                "nodes",
                f"has nodes: {settings.nodes}, but a {self.type} has "
                f"{counted(self.workers, 'worker')}",
                "remove nodes, or choose a type of that size",
            )


class Slurm(BackendOptions, frozen=True, kw_only=True):
    EXAMPLE = (
        "{partition: gpu, account: research, options: [--qos=high]}, "
        "or true for the cluster's defaults"
    )
    CONFLICT_FIX = "run matrixkit on the login node, and remove {other}"

    partition: Annotated[str | None, _SLURM_NAME] = None
    """The partition, as for `sbatch`."""
    account: Annotated[str | None, _SLURM_NAME] = None
    """The account, as for `sbatch`."""
    options: Annotated[tuple[str, ...], "sbatch_option"] = ()
    """More options for `sbatch`, each as `--name=value`. Set-up jobs get them too. Options that
    would undo a setting, such as `--time` or `--gres`, are refused."""
    dir: Annotated[str | None, "label"] = None
    """A folder that all nodes share, for snapshots, images and caches. It may use `~` and
    variables. By default, `.matrixkit/slurm`."""
    scratch: Annotated[str | None, "label"] = None
    """A folder on each node's own disk, for the job's copy. It may use the job's variables. By
    default, `$SLURM_TMPDIR`, `$TMPDIR` or `/tmp`."""
    max_jobs: Annotated[int, "positive_count"] = 50
    """How many cells may be in the queue at once, running or not. `max_parallel` replaces it."""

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
        if settings.pool not in ("gpu", "none"):
            raise SettingError(
                "accelerator",
                f"has accelerator: {settings.accelerator}, but Slurm is asked only for GPUs",
                "write gpu, gpu:TYPE or none",
            )
        if settings.nodes > 1 and settings.image and settings.network == "none":
            raise SettingError(
                "network",
                "has network: none, so its nodes could not reach each other under Slurm",
                "remove network",
            )

    def caveats(self, settings: "Settings") -> list[str]:
        ignored = settings.ignored_on("slurm")
        if settings.mounts and not settings.image:
            ignored.append("mounts")
        networks = (None, "host", "none") if settings.image else (None, "host")
        if settings.network not in networks:
            ignored.append(f"network: {settings.network}")
        return [f"{name} has no effect under Slurm" for name in ignored]


class Kubernetes(BackendOptions, frozen=True, kw_only=True):
    EXAMPLE = "{context: prod, namespace: ci}, or true for the current context"

    context: Annotated[str | None, "label"] = None
    """A context in your kubeconfig. By default, the current one, or that of matrixkit's own pod."""
    namespace: Annotated[str | None, _KUBERNETES_NAME] = None
    """Where the Jobs are made. By default, the context's namespace."""
    node_selector: Annotated[dict[str, str], "string_map"] = {}
    """Labels that the pod's node must have."""
    tolerations: Annotated[tuple[dict[str, Any], ...], "manifest"] = ()
    """The pod's tolerations, as Kubernetes has them. matrixkit adds one for the accelerator."""
    service_account: Annotated[str | None, _KUBERNETES_NAME] = None
    """The pod's service account. Without it, the pod gets no token for the API."""
    queue: Annotated[str | None, _KUBERNETES_NAME] = None
    """A Kueue LocalQueue. The Job is suspended until Kueue admits it."""
    pod: Annotated[dict[str, Any], "manifest"] = {}
    """A patch for the pod, with `metadata` and `spec`, or with the keys of `spec` alone. Lists are
    merged by `name`. The cell's container is `cell`. A container without a name also means that
    one."""
    resource: Annotated[str | None, "label"] = None
    """The extended resource for `devices`. By default, `nvidia.com/gpu` or `google.com/tpu`."""
    hub_cache: Annotated[str | None, _KUBERNETES_NAME] = None
    """A PersistentVolumeClaim for the Hub cache. Without it, each pod starts with an empty one."""
    max_jobs: Annotated[int, "positive_count"] = 50
    """How many cells may have a Job at once, running or not. `max_parallel` replaces it."""

    @property
    def location(self) -> str:
        return "on Kubernetes"

    @property
    def pod_spec(self) -> dict[str, Any]:
        """The part of `pod` that patches the spec."""
        spec = self.pod.get("spec", self.pod)
        return spec if isinstance(spec, dict) else {}

    def __hash__(self) -> int:
        return hash((self.context, self.namespace))

    def check_cell(self, settings: "Settings") -> None:
        pool, model = settings.pool, settings.device_model
        if not settings.in_container:
            raise SettingError("kubernetes", "has no image for its pod", "give it image or build")
        if model and not self.node_selector:
            problem = f"has accelerator: {settings.accelerator}, but Kubernetes knows no models"
            raise SettingError("accelerator", problem, "choose it with kubernetes.node_selector")
        if pool not in ("gpu", "tpu", "none") and not self.resource:
            problem = f"has accelerator: {pool}, which has no name in Kubernetes"
            raise SettingError("accelerator", problem, "name it with kubernetes.resource")
        if pool != "none" and settings.devices == "all":
            problem = "has devices: all, but a pod must ask for a number"
            raise SettingError("devices", problem, "write how many one node has")
        if any(step.devices for step in settings.setup):
            problem = "has a set-up step with devices, but set-up runs outside the cluster"
            raise SettingError("setup", problem, "move that command to steps, or drop its devices")
        if not all(mount.source.startswith("/") for mount in settings.mounts):
            problem = "mounts a folder of this machine, which its pod cannot see"
            raise SettingError("mounts", problem, "give a node's path, or use kubernetes.pod")
        containers = self.pod_spec.get("containers")
        for each in containers if isinstance(containers, list) else ():
            is_ours = isinstance(each, dict) and each.get("name", "cell") in ("cell", "relay")
            if is_ours and "command" in each:
                problem = "replaces the command of its pod, through which matrixkit runs scripts"
                raise SettingError("kubernetes", problem, "remove command, and put it under run")

    def caveats(self, settings: "Settings") -> list[str]:
        ignored = [f"docker.{name}" for name in settings.docker if name != "user"]
        if settings.network:
            ignored.append("network")
        found = [f"{name} has no effect on a pod; use kubernetes.pod" for name in ignored]
        if settings.caches:
            found.append("on Kubernetes, caches keep only what set-up put there")
        for name in ("hostPID", "shareProcessNamespace"):
            if self.pod_spec.get(name):
                found.append(f"with {name}, a cell lasts until its background processes end")
        return found


class Settings(Value, frozen=True, kw_only=True):
    """A cell's settings after every layer has been applied.

    A record's fingerprint depends on the order of the fields, so existing ones must keep theirs.
    """

    # Each has the same layout, which the formatter would break up in several ways.
    # fmt: off
    # The config gives a list. Each variant of the cell holds one name from it.
    runtime: Annotated[str | None, Setting(
        "labels", Scope.SELECTION,
        help="A name under `runtimes`, or a list of names in order of preference.",
        details="""
        - From a list, matrixkit takes the first runtime whose engine, image and hardware exist
          here. The run says why it did not take the others. A runtime that exists but is broken is
          still taken, and its cells are an `error`.
        - With `CI` set or `--require-hardware`, only the first name counts.
        - `--runtime NAME` sends every selected cell to that runtime, even if its suite names an
          image.
        """,
    )] = None
    image: Annotated[str | None, Setting(
        IMAGE_REFERENCE, Scope.SNAPSHOT, indirect=True,
        help="The container image to run in.",
        details="""
        - `image`, `build` and `host: true` replace one another. A cell with none of them runs on
          the host.
        - The image needs no Python. It needs `sh`, `head`, `id`, `stat`, `find`, `chown`, `sleep`,
          `cat`, `ln`, `rm`, `touch` and `chmod`, and `bash` for the default shell. Its `ENV` and
          `USER` apply.
        - An image that is already here is not pulled again, except with `--fresh`. A tag means one
          image for the whole run.
        - Pulls use the credentials of `docker login`. If a credential program fails, matrixkit
          warns and asks that registry without a login.
        """,
    )] = None
    build: Annotated[str | None, Setting(
        "build", Scope.SNAPSHOT, indirect=True,
        help="A folder with a Dockerfile, or a mapping. The cell runs in the "
        "[image that is built](setup.md#build-an-image) from it.",
        details="""
        matrixkit builds with `docker buildx`, on the engine's own BuildKit. Podman uses its own
        builder. A later `build` replaces the whole mapping.

        - Docker's legacy builder is used where buildx is absent or cannot build on the engine, with
          `DOCKER_BUILDKIT=0`, and with a `network` that you made. It also builds unused stages.
        - With the legacy builder, these are an `error`: heredocs, `ADD` of a git repository, any
          flag of `RUN`, and a `# syntax` other than `docker/dockerfile`. So are the flags of `COPY`
          and `ADD`, except `--from`, `--chown` and `--link`. Docker 20.10 also refuses `--link`.
        - Podman decides for itself which flags it takes, and has heredocs from version 5.
        - Before Docker 23, BuildKit needs `# syntax=docker/dockerfile:1` for heredocs. If that
          front end cannot be pulled, the engine's own is tried.
        - The context is the source as the run began. It leaves out what `<file>.dockerignore`
          lists, or else what `.dockerignore` lists. `--changed` selects the cell for any file in
          it. Under BuildKit its files have the time of the build.
        - An edit that leaves the image as it was keeps the set-up snapshots.
        - The build gets your proxy settings and `docker login`, but not your `secrets`, SSH agent,
          CA bundles or package index settings. The run warns of an arg that no `ARG` declares.
        - A failed instruction makes the cell `failed`, unless it met a network outage, which is
          retried. A base image that cannot be pulled is an `error`, or in a list of runtimes the
          next one is tried.
        - On Podman, a `RUN` that has started goes on to its end, even if the build is stopped.
        """,
    )] = None
    # Not stored, as it only takes `image` and `build` away. Ask `in_container`.
    host: ClassVar[Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT, indirect=True,
        help="Run without a container, in a private copy of the source with its own virtual "
        "environment.",
        details="""
        - The copy is under `.matrixkit/host/`. It is put back to its snapshot after each attempt,
          so what one cell installs reaches no other cell.
        - The host is not a sandbox. The cell can read and write everything that you can. A program
          from elsewhere on `PATH`, such as a global `pytest`, uses its own Python and packages.
        - A virtual environment cannot be moved, so cells that share a set-up take turns in one
          copy. matrixkit builds another copy when that is faster than waiting. Cells without set-up
          always run in parallel.
        """,
    )]]
    ssh: Annotated[Ssh | None, Setting(
        "ssh", Scope.SETUP, merge=Merge.KEYS, indirect=True,
        help="Run on [another machine](ssh.md). Give an alias from your SSH config, or a mapping.",
        details="""
        `ssh:` with no value brings a cell back to this machine. A cell may have only one of `ssh`,
        `slurm`, `tpu_vm` and `kubernetes`.

        - Ports, keys, jump hosts and host key checks come from your SSH config. Agent, X11 and port
          forwarding are off. A run uses one connection to each machine.
        - The other machine keeps the source, the snapshots, the `caches` and its own Hub cache. It
          grants the leases. `mounts` name its folders. Its own variables, such as `PATH` and
          `HF_HOME`, are those that `ssh HOST env` shows.
        - Registry credentials, `pass_env`, and proxy, CA and Hub settings come from this machine.
          If the other machine cannot use your proxy, set `https_proxy: ""` under `env`.
        - Secrets travel inside the connection. They are in no command line and no named file.
        - A first login that fails on the network is tried `infra_retries` more times. A refused key
          is not tried again.
        - In a list of runtimes, a host name that does not resolve is skipped. A host that resolves
          but does not answer is an `error`.
        - Time without a connection counts toward no time limit. Meanwhile, a cell without an image
          pauses after about 2 MB of output.
        - After `kill -9`, a watchdog process logs in once more and stops the work. If the watchdog
          is killed too, the work ends after `reconnect_timeout`.
        """,
    )] = None
    tpu_vm: Annotated[TpuVm | None, Setting(
        "block", Scope.SETUP, merge=Merge.KEYS, indirect=True,
        help="Run on a [Cloud TPU VM](tpu-vm.md) that is created for the run, and deleted after "
        "it.",
        details="""
        With this setting, `accelerator` is `tpu` and `devices` is `all` by default. `devices`
        counts the chips of each worker.

        - Cells share a VM if all keys except `wait` are equal. The longest `wait` counts.
        - After the request is granted, creating the VM may take 30 minutes, and the first login 5.
        - Each VM has its own SSH key, which is deleted with it. OS Login is off. Host keys come
          from the API. Your Google credentials are not sent to the VM.
        - Workers are named `matrixkit-TYPE-ID-wN`. So `Host matrixkit-*` in `~/.ssh/config` can
          give them a `ProxyJump`.
        - A VM has the labels `made-by: matrixkit`, `matrixkit-run` and `ttl`. The `ttl` is in
          seconds from the request. It starts as `wait` plus two hours, and a live run keeps it one
          to two hours ahead.
        - A type with several workers runs cells as [`nodes`](#nodes) does, with set-up on each
          worker. `nodes` is optional, and must match the type. Containers use the VM's network.
        - A preempted VM is replaced, and `infra_retries` applies. A script that exits 0 on SIGTERM
          can still pass if the API does not show the preemption yet. Give such a script an
          `expect`.
        """,
    )] = None
    slurm: Annotated[Slurm | None, Setting(
        "block", Scope.SETUP, merge=Merge.KEYS, indirect=True,
        help="Run as a [Slurm job](slurm.md). Give `true` for the cluster's defaults, or a "
        "mapping.",
        details="""
        `slurm: {}` turns Slurm off, like any empty value.

        - `accelerator: gpu` and `devices` become `--gres=gpu:N` on each node. `all` means the
          most GPUs that enough nodes of the partition have. `gpu:H100` picks the type in `sinfo`
          whose name holds that word. Other accelerators, and `build`, are config errors.
        - `nodes` becomes `--nodes`, and `srun` starts one worker on each. `MASTER_ADDR` is the
          first node's host name. A partition with too few nodes counts as missing hardware.
        - `timeout` or `setup_timeout` becomes `--time`, with time for `teardown` and 10 minutes
          more, up to the partition's limit. `preflight` doubles it. `memory` becomes `--mem`.
        - `exclusive` holds among the cells that start from this login node. `mounts` and `network:
          none` need `image`. `shm_size`, `privileged`, `docker` and other networks have no effect.
        - Cells get Slurm's `CUDA_VISIBLE_DEVICES`. They get no `SLURM_*` variable, because some
          frameworks would then wait for tasks from `srun`.
        - Time in the queue counts toward no limit. A job that can never start, as with
          `PartitionTimeLimit`, is cancelled, and its cell is an `error`. So is a job that waits
          over a minute with `BadConstraints`, `MaxMemPerLimit`, a hold or an invalid reservation.
        - Jobs are named `matrixkit-RUN-…`, and their comment is the cell's id. One `squeue` call
          covers them all, every 10 to 30 s.
        - After a node failure, a preemption or a suspension, `infra_retries` applies. A job that
          someone cancels, or that reaches the partition's time limit, is not tried again. Only a
          job that ran to its end can pass.
        - After `kill -9`, a watchdog process cancels the jobs. Without it, a running job ends after
          5 minutes, and the next run or `matrixkit clean` cancels the waiting ones.
        - Secrets and unmasked output pass through two files in `dir` that only you can read. They
          are not encrypted. The reader erases them within 0.5 s, unless matrixkit is suspended or
          dead. A cell pauses when 8 MiB of its output are unread.
        - Without an image, matrixkit replaces the set-up's path in every file of the job's copy. It
          cannot do so inside a compressed file.
        - With an image, GPUs are attached with `--nv`, and your home folder is not mounted. For a
          private registry, run `apptainer registry login` first.
        """,
    )] = None
    setup: Annotated[tuple[Step, ...], Setting(
        "step", Scope.SNAPSHOT, merge=Merge.APPEND, indirect=True,
        help="Steps that [install dependencies](setup.md). They run once, and cells reuse the "
        "result.",
        details="""
        A step is a script, or a mapping. Steps run in order at the project root.

        - The whole source is copied in before the first step without `inputs`. After that point,
          `inputs` saves nothing.
        - An input that matches no file is an error, unless it starts with `${{ path }}/`.
        - A step runs again when one of these changes: its text, the content or executable bit of a
          file that it sees, a variable that it sees, the names of its secrets, its devices, the
          paths of its mounts and of caches in the workspace, `shell`, `pipefail`, `workspace`,
          `entrypoint`, `docker.user`, the base image, or an earlier step.
        - It does not run again for new file times, limits, values of secrets, contents of mounts
          and caches, or proxy, CA, index and Hub settings.
        - A step sees the `env`, `pass_env` and `mounts` of its own layer and earlier ones. If its
          text uses a variable, as in `$MATRIX_JAX`, it gets the cell's value, and each value has
          its own snapshot.
        - A script or installer that the step calls may read a variable too. It does not get the
          cell's value, and the run warns where it can tell. To pass the value, write `TORCH=$TORCH
          bash install.sh`.
        - If a step changes or deletes one of its `inputs`, cells see that change. If it writes
          another file that the source also has, cells see the source's copy, with a warning.
        - A failed step makes its cells `failed`, with the cause `setup`. The next run tries it
          again. Cells that share a step give it their highest `setup_timeout`, `busy_timeout` and
          `infra_retries`.
        - A container snapshot is tagged `matrixkit-snapshot:KEY`. The same inputs give the same key
          on every machine, except for host cells, Slurm, and a `build` image that each machine
          builds itself.
        """,
    )] = ()
    preflight: Annotated[tuple[str, ...], Setting(
        "script", Scope.ATTEMPT,
        help="A script that checks the leased devices before each attempt. Its failure is an "
        "`error`.",
        details="""
        - It has its own container or copy of the source, so it cannot prepare anything for the
          cell. On Kubernetes it runs in the cell's own container, so the script sees the files that
          it wrote. `expect` and `forbid` do not see its output.
        - If it fails, matrixkit cancels the waiting cells that have the same runtime, image,
          accelerator and `preflight`, and the same values of the variables that it names.
        """,
    )] = ()
    run: Annotated[tuple[str, ...], Setting(
        "script", Scope.ATTEMPT,
        help="The cell's script, or a list of commands.",
        details="""
        - A list runs in one shell. It stops at the first command that does not exit 0, even where
          `bash -e` would go on, as after `a && b`.
        - With `discover`, the default runs the file that was found: with `python` for `.py`, and
          otherwise with `bash`.
        - `run` and `steps` replace each other. One layer may not have both.
        """,
    )] = ()
    args: Annotated[tuple[str, ...], Setting(
        "text", Scope.ATTEMPT, merge=Merge.APPEND,
        help="Arguments for the script.",
        details="""
        - If the script uses `"$@"`, they go there. Otherwise they are appended, if it is one simple
          command.
        - Of several `steps`, only those that use `"$@"` or `$1` get them. It is an error if none
          does. With `shell: python`, every step gets them. Services and `teardown` get none.
        - With `shell: pwsh`, write `@args`. Each arrives whole and as a value, so `-Name` is not a
          parameter name for a `.ps1` file. `.bat` and `.cmd` files split arguments by their own
          rules.
        """,
    )] = ()
    shell: Annotated[Shell, Setting(
        "choice", Scope.SNAPSHOT, indirect=True,
        help="What runs the script: `bash`, `sh`, `python` or `pwsh`.",
        details="""
        - `bash` and `sh` run with `-e`. With `python`, `run` is Python code, and set-up still uses
          bash.
        - `pwsh` needs [PowerShell](windows.md) 7.4 or later, and also runs `setup` and `preflight`.
          The script stops when a program exits non-zero, even in a pipeline or an `&&` list, and
          has that program's status. It stops with status 1 at a cmdlet's error, an unknown command,
          a syntax error, a `throw`, or a `.ps1` file that fails.
        """,
    )] = "bash"
    pipefail: Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT,
        help="Count a failure that a pipe hides, also in the bash scripts that the cell starts.",
        details="""
        Scripts take the same branches as under plain bash. `false` turns the setting off, and then
        a red cell does not name its failed command.

        - Red: `false | tee log` under `set -e` or an `ERR` trap, as the last command, in an `if`,
          before `|| exit 1`, or before a use of `$?`.
        - Red: `python big.py | head -1`, because Python exits 1 on a closed pipe. Write the output
          to a file first.
        - Green: `seq 500000 | head -1`, because `seq` only died of SIGPIPE.
        - Green: a pipe that is followed by `|| true`, `|| :` or `|| echo …`. That last part does
          not run. Also green: a pipe whose status the script ignores, as in `echo "$(a | b)"` or
          without `set -e`.
        - A script that reads `PIPESTATUS`, or sets `pipefail` on or off, decides for itself. For a
          retry or a fallback after a pipe, use `set -o pipefail`.

        Pipes are not watched in these places:

        - Scripts that `sh`, `make` or an interactive shell runs, and a bash without `BASH_ENV`, as
          after `env -i` or `sudo`.
        - The script's own traps. Also its functions and subshells, after it sets a `RETURN` trap or
          `set +T`.
        - A pipe that `wait -n` waits for.
        - Unless the pipe ends in `tee` or `tail`: the last pipe of an `eval`, a background pipe in
          `bash -c`, and a condition in a script that is outside the workspace or in POSIX mode.

        In an image without bash, `shell: sh` uses that shell's own `pipefail`, and fails if there
        is none.
        """,
    )] = True
    workdir: Annotated[str, Setting(
        "path", Scope.ATTEMPT,
        help="The folder in which the script starts, from the project root.",
        details="With `discover.dirs`, the default is the folder that was found.",
    )] = "."
    workspace: Annotated[str, Setting(
        "workspace", Scope.SNAPSHOT,
        help="Where a container has its copy of the source.",
        details="""
        - Many images keep their own files in `/workspace`. To use those files, choose another
          folder, such as `/matrixkit/workspace`.
        - The image's files at this path are removed before set-up, with a warning. Under Docker, a
          git clone or a virtual environment stays, unless the source has a top folder of the same
          name. Under Apptainer, all of them are hidden.
        - A system folder such as `/usr` or `/tmp` is refused. So is an image with a `VOLUME` in or
          above the workspace.
        - The targets of `mounts` do not move with it. It has no effect on the host.
        """,
    )] = DEFAULT_WORKSPACE
    entrypoint: Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT,
        help="Start set-up, `preflight`, the script and `--shell` through the image's "
        "`ENTRYPOINT`.",
        details="""
        Use it for an image that activates its environment there. It has no effect on the host.

        - The entry point gets the command as its arguments. If it never runs them, or exits before
          they end, the cell fails. It also fails if the entry point fails after the script passed.
        - A `BASH_ENV` that the entry point sets is read too.
        - An init system that must be process 1 does not work. Under Apptainer, the entry point
          starts in `/`.
        """,
    )] = False
    env: Annotated[dict[str, str], Setting(
        "environment", Scope.SNAPSHOT, merge=Merge.KEYS, indirect=True,
        help="Variables to set.",
        details="""
        `NAME:` with no value removes a variable that an earlier layer set. `NAME: ""` sets it to
        empty text.
        """,
    )] = {}
    pass_env: Annotated[tuple[str, ...], Setting(
        _VARIABLE_GLOB, Scope.SNAPSHOT, merge=Merge.UNION, indirect=True,
        help="Names or globs of your own variables to pass to the cell, such as `WANDB_*`.",
        details="""
        - `env` wins over it. [Some
          variables](reference/variables.md#passed-on-from-your-environment) pass without it.
        - A glob never passes a variable that describes this machine, such as `PATH`, `HOME`,
          `LD_LIBRARY_PATH`, `CUDA_HOME` or `CUDA_VISIBLE_DEVICES`.
        """,
    )] = ()
    secrets: Annotated[tuple[str, ...], Setting(
        "variable", Scope.ATTEMPT, merge=Merge.UNION,
        help="Names of your own variables that the cell needs, and that are masked in all output.",
        details="""
        If one is unset or empty, nothing runs, and the exit status is 2. `HF_TOKEN` goes to every
        cell if it is set. Secrets are in no command line, container configuration or image.

        - A secret is also masked when it is URL-encoded, escaped for JSON, HTML, XML, a shell or
          Python, or has colour codes inside it.
        - Each line of a key file is masked, from 4 characters. Base64 and hexadecimal forms are
          masked from 8 characters, or from 12 inside a longer base64 text. A secret that is wrapped
          over lines is masked from 12 characters. One that pytest shortens, as in `'start...end'`,
          is masked from 29.
        - A secret is not masked if it is compressed, encrypted or encoded in another way. A part of
          a secret is not masked, for example when another process prints into the middle of it.
        - Up to 3 characters may show at a line break, and up to 4 at each end inside a longer
          base64 text.
        - Cell ids are never masked. Names of variables and metrics are masked only for a secret of
          8 characters or more.
        - What a set-up step writes to disk, as a `login` command does, stays in the snapshot. What
          is written to `caches`, `mounts` or the Hub cache stays there.
        """,
    )] = ()
    accelerator: Annotated[str | None, Setting(
        "accelerator", Scope.SNAPSHOT,
        help="The kind of device: `gpu`, `tpu`, a model such as `gpu:H100`, a name under "
        "`accelerators`, or `none`.",
        details="""
        `none` leases nothing but still sets `MATRIXKIT_DEVICES`, so you can try a cell on CPUs.

        - A GPU model is a whole word of the name that `nvidia-smi` prints, in any case. `gpu:A10`
          does not match an A100.
        - A container gets its GPUs by UUID, through CDI if the engine has it.
        - A host cell gets indices, because DeepSpeed and older vLLM take nothing else. It gets
          UUIDs where CUDA may number the cards differently: with MIG, with MPS, after a faulty GPU
          or a warning, or if the cards are not in bus order. A card that breaks later can still
          shift the numbers.
        - A GPU in MIG mode is not leased. For host cells, declare its instances under
          `accelerators`, with `env: CUDA_VISIBLE_DEVICES`.
        - A GPU that is lost or needs a reset is left out. If too few remain, the cell is an
          `error`. A corrupt infoROM is only a warning.
        - GPU cells are an `error` if `nvidia-smi` fails, takes over 30 s, or finds nothing although
          a card is on the bus. To skip them instead, set `CUDA_VISIBLE_DEVICES` to empty text.
        - Jetson needs JetPack 6, for its `nvidia-smi`. Under WSL2, a container gets every GPU, and
          `CUDA_VISIBLE_DEVICES` narrows them.
        - The TPU models are `v2`, `v3`, `v4`, `v5e`, `v5p`, `v6e`, `7x`, `8t` and `8i`. Chips are
          found under `/sys` and `/dev`. A container gets the files of all chips, and variables
          choose among them. Add `privileged: true` if libtpu cannot open them.
        """,
    )] = None
    devices: Annotated[DeviceCount, Setting(
        "devices", Scope.ATTEMPT,
        help="How many devices the cell needs, or `all`. It needs `accelerator`.",
        details="""
        - For TPUs it counts chips, not cores: a v3-8 has four. A cell takes 1, 2 or 4 neighbouring
          chips, or `all`.
        - `all` means the devices that worked when the run started.
        - With `nodes`, each worker gets this many.
        """,
    )] = 1
    exclusive: Annotated[tuple[str, ...], Setting(
        "label", Scope.ATTEMPT, merge=Merge.UNION,
        help="Names that only one cell on the machine may hold at a time.",
        details="""
        Use one for cells that share a port or a folder. A cell gets its devices and names together.
        """,
    )] = ()
    timeout: Annotated[float | None, Setting(
        "duration", Scope.ATTEMPT,
        help="The time limit of the script.",
        details="""
        - It covers all `steps` together, and the wait for `services`. The wait for devices does not
          count.
        - At the limit, the log gets the process tree, the state of the devices, and the stacks of
          up to 256 Python processes. Then each process gets SIGTERM, and SIGKILL 2 s later.
        - If you suspend matrixkit with Ctrl-Z, cells keep running, and are judged by their own
          time. A suspension longer than `ssh.reconnect_timeout` ends cells over SSH. Kubernetes
          pods end after 48 s, and Slurm jobs after 5 minutes. On Windows, a cell that ends during a
          suspension is never a `timeout`.
        """,
    )] = 3600.0
    setup_timeout: Annotated[float | None, Setting(
        "duration", Scope.SETUP,
        help="The time limit of each set-up step, pull, build and download.",
    )] = 7200.0
    silence_timeout: Annotated[float | None, Setting(
        "duration", Scope.ATTEMPT,
        help="How long the script may print nothing.",
        details="Past this limit, the cell is a `timeout` with the cause `hang`.",
    )] = None
    busy_timeout: Annotated[float | None, Setting(
        "duration", Scope.SETUP, blameless=True,
        help="How long to wait for a device that a process outside matrixkit is using.",
        details="""
        After that, the cell is an `error`. matrixkit never signals the other process.

        - Only NVIDIA GPUs are watched. One is busy if it has no lease but has a compute process, or
          over a quarter of its memory is taken. A process does not count if it holds under 100 MiB
          or also draws, as a desktop does.
        - A Jetson Orin never counts as busy. Under WSL2, sometimes only memory can be seen.
        - The limit also covers a device that a lost container may still hold. A cell in a container
          waits at most 30 s for that.
        - On [Kubernetes](#kubernetes), it limits the wait for a node.
        """,
    )] = 600.0
    retries: Annotated[int, Setting(
        "count", Scope.ATTEMPT, blameless=True,
        help="How many more attempts a cell gets after `failed` or `timeout`.",
        details="""
        Each attempt starts from a new copy of the source, and has its own log. A pass after a retry
        is `flaky`. A retry that is cancelled, ends in an `error` or skips all tests does not undo
        the failure.
        """,
    )] = 0
    infra_retries: Annotated[int, Setting(
        "count", Scope.SETUP, blameless=True,
        help="How many more attempts a cell gets after a temporary fault of the machine.",
        details="""
        Examples are a network outage, a lost engine and a preempted VM. The pause starts near 2 s
        and doubles, up to 60 s. Between attempts, the cell gives up its devices but keeps its place
        in the run.
        """,
    )] = 2
    log_rules: Annotated[tuple[LogRule, ...], Setting(
        "record", Scope.SETUP, merge=Merge.UNION, blameless=True,
        help="Your own rules that give a cause to a line in a failed attempt's output.",
        details="""
        They go before the [built-in rules](reference/results.md#built-in-log-rules), and the last
        one written wins. They name a failure, and never cause one.
        """,
    )] = ()
    expect: Annotated[tuple[str, ...], Setting(
        "regex", Scope.ATTEMPT, merge=Merge.UNION,
        help="Regular expressions that the output must match, or the cell fails.",
        details="""
        These rules also hold for `forbid` and `metrics`:

        - Patterns are Python regular expressions. `^` and `$` match at each line. A match may span
          lines, up to 65,000 characters.
        - They see both output streams of the script or the steps, without colour codes and before
          secrets are masked. They do not see `preflight`, services or `teardown`.
        - Each pattern gets 5 s of processor time, and 1 s more for each million characters. If it
          needs more, a cell that exited 0 is an `error` with the cause `pattern`.
        """,
    )] = ()
    forbid: Annotated[tuple[str, ...], Setting(
        "regex", Scope.ATTEMPT, merge=Merge.UNION,
        help="Regular expressions that the output must not match, or the cell fails.",
        details="""
        - A match stops the cell within seconds, and its `teardown` runs. Later steps are skipped,
          even with `keep_going`. A pattern with `\\Z`, or with a lookahead that can cross a line,
          is checked only at the end.
        - If a cell passes, a traceback or a crash message in its output is only a warning. Name it
          under `forbid` to make it a failure.
        """,
    )] = ()
    metrics: Annotated[dict[str, Metric], Setting(
        "metrics", Scope.ATTEMPT, merge=Merge.KEYS,
        help="Numbers to read from the output, record and check. A mapping from name to "
        "`{pattern, min, max, every, tolerance}`.",
        details=r"""
        - The last match must be a finite number within the bounds. It is recorded for failed cells
          too, unless it holds a secret.
        - Capture with `(\S+)`. The pattern `([\d.]+)` would miss a final `nan`, and take the number
          before it.
        - With `every` or golden values, each match is a point. A line that several ranks print, or
          that a progress bar draws again, counts each time. The first 250,000 points are recorded.
        - A point that is not finite stops the cell, as `forbid` does, once its line has ended. With
          `every`, so does a point that is out of bounds. A cell that only differs from its golden
          values runs to its end, so that `accept` has all of them.
        """,
    )] = {}
    skip: Annotated[str | None, Setting(
        "skip_reason", Scope.SELECTION,
        help="A reason not to run the cell. The cell is still listed and reported.",
        details="To undo a `skip`, give it an empty value. `skip: false` is an error.",
    )] = None
    manual: Annotated[bool, Setting(
        "boolean", Scope.SELECTION,
        help="Select the cell only by its exact id, or by one of its tags.",
        details="""
        So `--tag "not slow"` never starts a cell that costs money. `--failed` does not start it
        either, but names it. It does run if a selected cell `needs` it.
        """,
    )] = False
    quarantine: Annotated[Quarantine | None, Setting(
        "block", Scope.REPORT, merge=Merge.KEYS,
        help="Until a date, the cell's failure does not make the run red.",
        details="""
        - The cell still runs and is reported. Its failure or timeout does not trigger `-x`. An
          `error` still counts.
        - A pass gets a warning, and so does a date that has come. A run of only quarantined cells
          exits 3.
        """,
    )] = None
    only_if_changed: Annotated[tuple[str, ...], Setting(
        "ignore_patterns", Scope.SELECTION,
        help="Patterns, as in `.gitignore`, for the files whose changes select this cell under "
        "`--changed`.",
        details="""
        - A change to the cell's discovered path, `build` folder, set-up `inputs` or `golden` file
          always selects it. So does a change to a path that its settings name, unless a `!`
          pattern matches. A bare `.`, `*` or `$NAME` is not such a path.
        - A list of only `!` patterns means all files except those. After `*`, write `!docs/**`, not
          `!docs/`. There is no `{a,b}`.
        """,
    )] = ()
    owners: Annotated[tuple[str, ...], Setting(
        "label", Scope.REPORT,
        help="People or teams to name in reports and [notifications](ci.md#send-a-message).",
        details="""
        A Slack id such as `U012AB3CD` or `S012AB3CD` is mentioned in Slack, and an id that starts
        with `ou_` in Lark. Anything else, also `@here`, stays text. A message names up to 20 for a
        cell.
        """,
    )] = ()
    # Several labels are joined with commas.
    runner: Annotated[str | None, Setting(
        "runner", Scope.SELECTION,
        help="The label of the [CI](ci.md) runner for this cell, or a list of labels.",
    )] = None
    models: Annotated[tuple[Model, ...], Setting(
        "model", Scope.ATTEMPT, merge=Merge.UNION,
        help="Hugging Face repositories to [download first](pinning.md): `org/name@revision`, or "
        "a mapping.",
        details="""
        - Each is downloaded once in a run, before set-up and before any lease. `HF_ENDPOINT`,
          `HF_TOKEN` and a saved login apply. With huggingface_hub 2.8, a pinned model that is in
          the cache needs no network.
        - For a cell on an SSH host or a TPU VM, each is downloaded here. The files that the Hub
          cache there lacks are then copied to it, on every worker, within `setup_timeout`. So both
          machines need room for them. With `offline`, only this one needs the Hub. A broken copy
          leaves no partial file. For pods, see [`kubernetes`](#kubernetes).
        - A cell has one revision of a repository. A later entry replaces an earlier one.
        - If a repository is gated, private or absent, its cells are an `error` with the cause
          `hub`.
        - When the Hub answers 429, the download waits as asked, up to five minutes at a time. When
          the Hub is down, `infra_retries` applies. A stopped download leaves no partial files.
        - It is an `error` with a remote `DOCKER_HOST`, because that engine cannot see the cache.
        """,
    )] = ()
    offline: Annotated[bool, Setting(
        "boolean", Scope.ATTEMPT,
        help="Give the cell a read-only Hub cache, in which `main` is the pinned revision of each "
        "of `models`.",
        details="""
        It sets `HF_HUB_OFFLINE=1`. Your own `refs/main` does not change. Set-up stays online. To
        cut the network, use `network: none`.

        - Other models in the cache stay visible. So a model that `models` omits may load here, and
          not on a new machine.
        - On the host, nothing stops a cell from changing a repository that is already in the cache.
        - `load_dataset` then reads only prepared data. Load the data set in a set-up step, so that
          it is in the snapshot.
        """,
    )] = False
    ref: Annotated[str | None, Setting(
        _GIT_REVISION, Scope.SNAPSHOT, indirect=True,
        help="Run the source of this git revision, not the files in your checkout.",
        details="""
        It may be a tag, a branch, a commit id, `HEAD~1` or `refs/pull/7/head`. Submodules come with
        it.

        - The settings, the discovered cells and the `build` folder still come from your checkout,
          which is only read.
        - A commit that your clone lacks is fetched from `origin` into `.matrixkit/git`, with your
          user's git configuration and credential helper. For a private repository in GitHub
          Actions, check out with `fetch-depth: 0`.
        - A revision that does not exist stops the run with status 2. Git LFS and partial clones are
          untested.
        """,
    )] = None
    # `blame` swaps it along with the commit.
    repo: Annotated[str | None, Setting(
        _GIT_REPOSITORY, Scope.SNAPSHOT, indirect=True, blameless=True,
        help="Run the source of another repository, at `ref` or at its default branch.",
        details="""
        Give a URL without a password, or a clone's path from the project root. It cannot go with
        `discover`. A repository that cannot be reached stops the run with status 3.
        """,
    )] = None
    git: Annotated[bool, Setting(
        "boolean", Scope.SNAPSHOT, indirect=True,
        help="Add a `.git` folder, for builds that take their version from `git describe`.",
        details="""
        - It holds the commit, its ancestors and their tags. It holds no remote, hook or credential.
        - A shallow clone is completed from `origin`, if that works. A project in a subfolder gets
          the history of the whole repository.
        - Each new commit or tag repeats the set-up steps that have no `inputs`.
        """,
    )] = False
    constraints: Annotated[tuple[str, ...], Setting(
        None, Scope.SNAPSHOT,
        help="The versions that `repro` and `blame` hold pip and uv to.",
    )] = ()
    caches: Annotated[dict[str, str], Setting(
        "caches", Scope.SNAPSHOT, merge=Merge.KEYS, indirect=True,
        help="Folders that last from cell to cell and from run to run. A mapping from name to "
        "path.",
        details="""
        Set-up steps get them too, and they are in no snapshot. `run --clear-cache NAME` empties
        one. On Kubernetes they do not last: a pod has only what set-up put there.

        - In a container, a cache is the volume `matrixkit-cache-NAME`, which all projects share.
          Use it with one container user only. On the host, it is under `.matrixkit/caches/`. An
          absolute path on the host is that very folder, and `--clear-cache` removes it only if
          matrixkit made it.
        - Build tools compare file times, so matrixkit sets the times of the source. A file with the
          same content as at the cache's last use keeps its time. Any other file is newer than all
          that the cache holds. A set-up step runs again if the cache may not hold what it built.
        - Cells with the same source and set-up use a cache together. A cell with another source
          gets a second, empty instance, or waits for an absolute path on the host. Give different
          names to caches that build different things.
        - All cells share one instance of caches that find their entries by content: folders named
          `pip`, `uv`, `ccache`, `.ccache` or `sccache`, and `~/.triton`, `~/.nv`, `~/.npm`,
          `~/.cache/huggingface`, `~/.cache/torch`, `~/.cargo/registry`, `~/.cargo/git` and
          `~/go/pkg/mod`.
        - Clear the cache after a change that your build tool does not notice, such as new compiler
          flags. After you build in `/path/name` yourself, delete `/path/.name.matrixkit` or
          `/path/name/.matrixkit`.
        - If two set-ups write the same file in one cache, a cell finds the one that was written
          last. On a file system without `flock`, jobs with different sources are not kept apart.
        - Source files inside a cache's folder are copied into it under Docker, and hidden by it
          elsewhere.
        """,
    )] = {}
    tags: Annotated[tuple[str, ...], Setting(
        "tag", Scope.SELECTION, merge=Merge.UNION,
        help="Words by which `--tag` and `nox -t` select the cell.",
    )] = ()
    network: Annotated[str | None, Setting(
        "label", Scope.SETUP,
        help="The container's network, such as `host` or `none`.",
        details="""
        Set-up has a network even with `none`. A proxy or package index on `localhost` needs `host`.
        """,
    )] = None
    mounts: Annotated[tuple[Mount, ...], Setting(
        "mount", Scope.SNAPSHOT, merge=Merge.UNION, indirect=True, ignored_on=("host",),
        help="Folders to mount in the container, as `host:container` or `host:container:ro`.",
        details="""
        - With a remote `DOCKER_HOST`, they are paths on that machine. A remote Podman creates a
          missing folder. Elsewhere, that is an `error`.
        - New files belong to the container's user, often root. In a mounted part of the checkout,
          they go to the folder's owner when the job ends.
        - Keep build output in `caches`, because matrixkit does not protect a mount from stale file
          times.
        """,
    )] = ()
    shm_size: Annotated[int | None, Setting(
        "size", Scope.ATTEMPT, ignored_on=("host", "slurm"),
        help="The size of the container's `/dev/shm`.",
        details="The default is half of the machine's memory, and at least 1 GiB. On Kubernetes, "
        "matrixkit sets no limit by default.",
    )] = None
    memory: Annotated[int | None, Setting(
        "size", Scope.ATTEMPT, ignored_on=("host",),
        help="The container's memory limit.",
    )] = None
    privileged: Annotated[bool, Setting(
        "boolean", Scope.SETUP, ignored_on=("slurm",),
        help="Use a privileged container.",
        details="""
        Such a container can open every device. So the cell leases every GPU, TPU chip and declared
        device. `MATRIXKIT_DEVICES` is still the number that it asked for. On Kubernetes, the pod
        asks only for `devices`.
        """,
    )] = False
    docker: Annotated[dict[str, Any], Setting(
        "docker", Scope.SNAPSHOT, merge=Merge.KEYS, indirect=True, ignored_on=("host", "slurm"),
        help="More arguments for docker-py's `containers.create`, such as `{user: root}`.",
        details="""
        A user who is neither root nor the owner of the Hub cache can read that cache, but cannot
        add to it.
        """,
    )] = {}
    steps: Annotated[tuple[ScriptStep, ...], Setting(
        "steps", Scope.ATTEMPT,
        help="Several scripts in place of `run`. Each has its own shell and status.",
        details="""
        A step is a script, or a mapping. A later `steps` replaces the whole list.

        - Files and background processes reach the next step. `export` and `cd` do not. With bash on
          Linux, a step's `kill 0` spares the other steps and the services.
        - A step is `passed`, `failed`, `timeout` or `skipped`. The first red step gives the cell
          its status and reason. A retry starts from the first step.
        - On several workers, a step must pass on each. They do not wait for each other between
          steps. When a step fails on one, the others are ended 2 s later, and then tear down.
        """,
    )] = ()
    services: Annotated[dict[str, Service], Setting(
        "services", Scope.ATTEMPT, merge=Merge.KEYS,
        help="Servers that run beside the script. A mapping from name to a script or to `{run, "
        "ready, timeout}`.",
        details="""
        All start together, in the cell's container and on its devices. The script starts when all
        are ready.

        - A service that exits, even with status 0, or is not ready in time fails the cell at once.
          The reason comes from the service's own log.
        - After `teardown`, services get SIGTERM, and SIGKILL 2 s later. To stop one yourself, do it
          in `teardown`.
        - A name has up to 100 letters, digits, `_`, `.` and `-`. It cannot be `run`, `ready` or
          `timeout`. A name with no value removes an earlier layer's service.
        - Host cells share the machine's ports. Give cells that use the same port one `exclusive`
          name.
        """,
    )] = {}
    teardown: Annotated[tuple[str, ...], Setting(
        "script", Scope.ATTEMPT,
        help="A script that runs after a pass, a failure or a timeout. Its failure is only a "
        "warning.",
        details="""
        The services are still up, and the cell still has its devices. Its time limit is the cell's
        `timeout`, but at least 10 s and at most 10 minutes. It does not run if the run is stopped
        or the job is lost.
        """,
    )] = ()
    junit: Annotated[tuple[str, ...], Setting(
        "project_glob", Scope.ATTEMPT, merge=Merge.UNION,
        help="Globs, from the project root, of JUnit files that the cell writes.",
        details="""
        - They take `*`, `?`, `[...]`, `**/` and `${{ matrix.NAME }}`. An absolute path, `..`, a
          variable, `{a,b}` and `!` are errors.
        - A file that was there before the attempt does not count. If the cell writes none, it gets
          a warning. pytest's own file is not counted twice.
        - The files are read after each step and at the end. If a later step writes a file again,
          each test's last result counts.
        - A name that comes twice is two tests, so a pass never hides a failure. Surefire's
          `flakyFailure` makes a test flaky. A suite with an error of its own is one failed test.
        - The cell fails if a file is empty, cut short or not JUnit XML, or if the files hold no
          test. It also fails if a file has over 256 MiB or 500,000 tests, a tag over 8 MiB,
          elements over 200 deep, or XML entities.
        """,
    )] = ()
    collect_tests: Annotated[bool, Setting(
        "boolean", Scope.ATTEMPT,
        help="Collect the result of each test that pytest runs.",
        details="""
        This changes neither pytest's output nor its exit status. It needs Python 3.7 or newer in
        the cell.

        - Each test counts once, also under tox, xdist, `torchrun`, `mpirun` or `srun`. It fails if
          it fails on any rank, in its teardown or in a subtest. `xfailed` counts as skipped, and
          `xpassed` as passed unless it is strict. A module that cannot be collected is one failed
          test.
        - A cell with an `xfailed` test did run a test, so it is not `no-tests`. If each failed test
          met only a fault of the machine, the cell is an `error`.
        - If a test runs several times, its last result counts. A pass after a failure is flaky. A
          skip does not undo a failure, and neither does a pass in a session that was already
          running.
        - If pytest is killed, the running test is a failure. A pytest in a test, in a service's
          `ready` or in `teardown` is not counted.
        - A pytest that dies before its first test fails the cell. If another pytest in the cell ran
          tests, that is only a warning.
        - pytest is not seen if the cell's script starts it in a container or on another machine.
          Nor is it seen in a new environment if the script also replaces `PYTHONPATH`, or after the
          script changes user. Use `--junitxml` and `junit` there. If no test was collected at all,
          pytest's summary at the end of the log decides.
        - The first 1,000 failed tests keep a traceback and a history. A name is cut at 500
          characters, a message at 300, and a traceback at 4,000.
        """,
    )] = True
    refusal: Annotated[tuple[str, ...], Setting(
        None, Scope.SELECTION,
        help="If a host variable that a setting names is absent: the problem and the fix.",
    )] = ()
    packages: Annotated[tuple[str, ...], Setting(
        "requirement", Scope.SNAPSHOT, merge=Merge.APPEND, indirect=True,
        help="Requirements, such as `numpy==1.26.*`, installed after set-up into the environment "
        "that the cell uses: pip's, uv's or Poetry's.",
        details="""
        - A later requirement for the same package wins. Cells share the set-up steps before them.
        - They go into the environment of the `python` on `PATH`, one that the script activates, or
          that of `uv run` or `poetry run`. `uv run` then does not sync again.
        - If the script has `uv sync` or `--isolated`, the cell's copy of `uv.lock` gets the
          versions, if the project allows them.
        - Every environment that the cell used is checked. Another version, an absent package, or no
          way to tell makes the cell `failed`, with the cause `packages`.
        - A Python that is started with `env -i` outside the workspace is not seen. On the host,
          nothing is installed outside the cell's own folders.
        - Only installed packages are checked. A folder of source with the package's name, in the
          working folder or on `PYTHONPATH`, is imported first and is not seen.
        """,
    )] = ()
    python: Annotated[str | None, Setting(
        "python", Scope.SNAPSHOT,
        help="For host cells: the Python's version, such as `3.10`, or its full path.",
        details="It is looked for on `PATH` and then through uv, and is never downloaded. "
        "A cell that runs another version, as an image may, is `failed` with cause `python`.",
    )] = None
    url_constraints: Annotated[tuple[str, ...], Setting(
        None, Scope.SNAPSHOT, indirect=True,
        help="The commits at which `repro` and `blame` install packages from git.",
    )] = ()
    needs: Annotated[tuple[str, ...], Setting(
        "label", Scope.SELECTION, merge=Merge.UNION,
        help="Patterns of the cells that [must pass first](config.md#connect-cells). "
        "Their outputs are this cell's inputs.",
        details="""
        - Selecting a cell selects the cells that it needs, also `manual` ones. `--changed` also
          selects the cells that need an affected one.
        - A cell that is selected only because it is needed gets `--runtime`, and any `--set` that
          changes no script or check. It does not get the arguments after `--`. A run in which only
          such cells passed is not green.
        - A pattern must match a cell. A wildcard never matches the cell itself. A cycle is an
          error. A config may have 200,000 pairs of a cell and one that it needs.
        - If a needed cell is red or cancelled, this one is `cancelled`. If it is skipped, so is
          this one. If both are in quarantine and the needed cell fails, this one is `skipped`.
        - Set-up runs while the cell waits, unless it takes devices or a TPU VM.
        - Connected cells stay in one shard, on one `runner`. If they name several runners, the
          cells with an accelerator decide. Without such cells, those at the end of the chain
          decide. If the deciding cells disagree, `--runner` and `ci plan` exit 2.
        - An output is kept only after a pass, byte for byte, with its links and executable bits.
          Secrets in it are not masked. The outputs of several workers are joined. Of two files with
          one name, that of the worker with the lower number is kept.
        - Outputs are in `.matrixkit/outputs`, which only you can read. Each cell's latest output
          stays there until `matrixkit clean`.
        - Inputs reach another machine before the cell leases devices. Some cells get their own copy
          later, as the attempt starts: those on Kubernetes or a remote `DOCKER_HOST`, and host
          cells that run as root or on Windows. Except in a pod, root can change that copy.
        """,
    )] = ()
    golden: Annotated[str | None, Setting(
        "golden_file", Scope.ATTEMPT,
        help="A JSON file of [golden values](check.md#compare-a-curve-with-golden-values), from "
        "the project root. It maps each metric's name to a list of numbers.",
        details="""
        - Each metric that has a `tolerance` must match its list in length and at each point, with
          or without `every`. A value that is exactly on the limit passes. If the tolerance is a
          percentage, only 0 matches a golden 0.
        - An absent or unreadable file fails the cell, and so does an absent or empty list. The
          cell still runs, so that `matrixkit accept` has values to write.
        - The file is read from the source as the run began, so git must not ignore it. With `ref`
          or `repo` it is that revision's file, not your checkout's. `repro` and `blame` also use
          the file of the source that they run.
        - A `tolerance` without `golden` compares nothing, and so does `golden` without a
          `tolerance`. The run warns of both.
        - A metric may have 250,000 points, and the file 32 MiB.
        """,
    )] = None
    kubernetes: Annotated[Kubernetes | None, Setting(
        "block", Scope.SETUP, merge=Merge.KEYS, indirect=True,
        help="Run as a Job on [Kubernetes](kubernetes.md). Give `true` for the current context, "
        "or a mapping.",
        details="""
        - Set-up runs on this machine's engine, so it cannot have `devices`. Each new version of the
          source adds a layer to `registry`. The image also needs `tar`, `dd`, `env`, `mkdir`,
          `mkfifo` and `mv`.
        - `devices` must be a number. A GPU or TPU model, as in `gpu:H100`, needs a `node_selector`.
        - `memory` and `shm_size` become limits. `mounts` are folders of the node. `caches` are
          plain folders. `network` and `docker` have no effect on the pod, except for `docker.user`.
          `exclusive` holds among the cells that start from this machine.
        - Jobs are labelled `matrixkit`, with the run's id. The annotation `matrixkit.cell` has the
          cell's id. Each pod has a second container, `relay`, from the same image. Output does not
          appear in `kubectl logs`. Secrets and scripts travel through `exec`, and are in no
          Kubernetes object.
        - A pod may wait up to `busy_timeout` for a node. Then the cell is an `error`. That time
          does not count in a `queue`, or while another cell of the run is running. Pulling the
          image may take `setup_timeout`.
        - Without a `queue`, some pods of a cell with `nodes` may hold their devices while the
          others wait. A run places one such cell at a time.
        - After an eviction, a preemption or a deletion, `infra_retries` applies. A broken
          connection loses no output, and the cell goes on.
        - A pod ends 48 s after it last heard from matrixkit, as after `kill -9` or Ctrl-Z. A
          watchdog process deletes the Jobs sooner, also those that still wait.
        - Inputs, and `models` that `hub_cache` lacks, are copied in through the API server. With
          `hub_cache`, an extra pod without devices receives the models. During all other copying,
          the cell already holds its devices.
        """,
    )] = None
    nodes: Annotated[int, Setting(
        "positive_count", Scope.ATTEMPT,
        help="How many [workers](hardware.md#use-several-nodes) run the script at once. Each gets "
        "`devices`.",
        details="""
        - Each worker has its own copy of the snapshot. Set-up runs once, except on a TPU VM.
          `preflight`, `services`, `steps` and `teardown` run on every worker. Services last until
          all workers are done.
        - No script starts until every worker is ready and `MASTER_ADDR` resolves. After 2 minutes
          without that, the cell is an `error`. An image without `getent` is not checked.
        - `env` cannot replace `MASTER_ADDR`, `MASTER_PORT` or the other
          [variables](reference/variables.md) of workers. With `nodes: 1` it can, and the address is
          `127.0.0.1`. A cell without `nodes` gets them only on a TPU VM.
        - When a worker fails, the others are ended 5 s later. The reason comes from the first
          worker with an error of its own, not from one that only lost contact with it. A lost
          worker is an `error`, and `infra_retries` applies.
        - `forbid` applies to every worker. One worker is enough for `expect`. Each worker that
          prints a metric must meet its bounds and golden values. The record has the values of the
          first such worker, by number.
        - Artifacts are in `worker-N/`. The recorded packages are those of worker 0. In a process
          tree, N × 10,000,000 is added to the process ids of worker N.
        - On one engine, up to 64 containers share a network of their own, and the `caches`. With
          `network: none`, they reach only each other. With `host`, `MASTER_ADDR` is `127.0.0.1`.
          `devices: all` is split evenly, and the remainder stays free. A `privileged` worker is
          kept to its GPUs only by `CUDA_VISIBLE_DEVICES`. Podman needs `aardvark-dns`.
        - Several workers need an image, except under Slurm and on a TPU VM.
        """,
    )] = 1
    # `build` stays a folder, as earlier records have it. Ask `image_build` for the whole.
    build_options: Annotated[Build | None, Setting(
        None, Scope.SNAPSHOT, indirect=True,
        help="The keys of `build` other than `dir`.",
    )] = None
    has_nodes: Annotated[bool, Setting(
        None, Scope.ATTEMPT, blameless=True,
        help="Whether `nodes` was given, if only as 1.",
    )] = False
    crash_timeout: Annotated[float | None, Setting(
        "duration", Scope.ATTEMPT,
        help="How long the script may print nothing after a traceback or a fatal error.",
        details="""
        When one rank dies, the others often wait for it until `timeout`. After this much silence,
        the cell is stopped. It is `failed`, with that error and the cause `crash`.

        - An error does not count if the cell has recovered. That means that it says so, prints
          progress, or goes on printing for half of this time.
        - An error in an earlier step or in a service does not count.
        - If the step has `keep_going`, only that step is stopped.
        """,
    )] = None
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
    def golden_metrics(self) -> list[str]:
        """The names of the metrics that are compared with the golden file."""
        return [name for name, metric in self.metrics.items() if metric.tolerance and self.golden]

    @property
    def image_build(self) -> Build | None:
        """All of `build`."""
        if not self.build:
            return None
        return structs.replace(self.build_options or Build(), dir=self.build)

    @property
    def image_source(self) -> tuple[object, ...]:
        """All that says which image it starts from. Cells that share this share their base."""
        build = self.image_build
        return (self.image, self.build, *(build.variant if build else ()))

    @property
    def workers(self) -> int:
        """How many run its script. A TPU slice's type decides that, with or without `nodes`."""
        return self.tpu_vm.workers if self.tpu_vm else self.nodes

    @property
    def has_accelerator(self) -> bool:
        return self.accelerator not in (None, "none")

    @property
    def pool(self) -> str:
        """The part of `accelerator` before its colon, as `gpu` in `gpu:H100`."""
        return (self.accelerator or "none").partition(":")[0]

    @property
    def device_model(self) -> str:
        """The part after it. Empty if any model will do."""
        return (self.accelerator or "").partition(":")[2]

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
        build = self.image_build
        base = self.image or (build.name if build else "host")
        options = self.backend_options
        return f"{base} {options.location}" if options else base

    @property
    def caveats(self) -> list[str]:
        """Warnings of the cell's settings that have no effect."""
        options = self.backend_options
        of_place = options.caveats(self) if options else _host_caveats(self)
        others = (_python_caveats, _timeout_caveats, _golden_caveats, _worker_caveats)
        return [*of_place, *(text for find in others for text in find(self))]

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


def _python_caveats(settings: Settings) -> list[str]:
    if not (settings.python and settings.in_container):
        return []
    if is_version(settings.python):
        return ["python cannot choose an image's Python, so a cell that has another version fails"]
    return ["python has no effect in a container; choose an image that has it"]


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


def _golden_caveats(settings: Settings) -> list[str]:
    if settings.golden_metrics:
        return []
    if settings.golden:
        return [f"nothing is compared with {settings.golden}, as no metric has a tolerance"]
    return [
        f"the tolerance of the metric {name!r} has no effect in a cell without golden"
        for name, metric in settings.metrics.items()
        if metric.tolerance
    ]


def _worker_caveats(settings: Settings) -> list[str]:
    names = [name for name in WORKER_VARIABLES if name in settings.env and settings.workers > 1]
    return [f"{name} under env has no effect on several workers" for name in names]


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
