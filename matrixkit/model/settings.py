"""A cell's settings after every layer has been applied. Records store them as they are."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

Shell = Literal["bash", "sh", "pwsh", "python"]
DeviceCount = int | Literal["all"]
DEFAULT_WORKSPACE = "/workspace"
# No image has files here, so `init` and messages suggest it.
FREE_WORKSPACE = "/matrixkit/workspace"


class Value(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An immutable value. Defaults are left out of records, so changing one is a format change."""


class Mount(Value, frozen=True, kw_only=True):
    source: str
    target: str
    read_only: bool = False


class Step(Value, frozen=True, kw_only=True):
    """A set-up step, with all that it sees of its own and earlier layers."""

    run: tuple[str, ...]
    inputs: tuple[str, ...] | None = None
    env: dict[str, str] = {}
    # The variables that the step's own `env` sets or removes, which no later layer changes.
    own_env: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    secrets: tuple[str, ...] = ()
    devices: DeviceCount | None = None


class LogRule(Value, frozen=True, kw_only=True):
    """What a line in a failed attempt's output says about the cause."""

    pattern: str
    cause: str
    fix: str | None = None
    fault: Literal["code", "machine", "transient"] = "code"


class Metric(Value, frozen=True, kw_only=True):
    pattern: str
    min: float | None = None
    max: float | None = None


class Quarantine(Value, frozen=True, kw_only=True):
    reason: str
    # The first day, in UTC and as year-month-day, on which a failure counts again.
    until: str

    def holds_on(self, day: str) -> bool:
        return day < self.until


class Model(Value, frozen=True, kw_only=True):
    repo: str
    revision: str = "main"
    type: Literal["model", "dataset", "space"] = "model"
    files: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """As in the Hub's own URLs."""
        return self.repo if self.type == "model" else f"{self.type}s/{self.repo}"

    @property
    def pin(self) -> str:
        return f"{self.name}@{self.revision}"


class Pool(Value, frozen=True, kw_only=True):
    """Hardware declared under `accelerators`."""

    ids: tuple[str, ...]
    env: str | None = None
    files: tuple[str, ...] = ()


class Ssh(Value, frozen=True, kw_only=True):
    host: str
    config: str | None = None
    dir: str = "~/.cache/matrixkit"
    python: str = "python3"
    reconnect_timeout: float = 60.0


class TpuVm(Value, frozen=True, kw_only=True):
    type: str
    zone: str
    version: str
    project: str
    reserved: bool = False
    spot: bool = False
    network: str | None = None
    subnetwork: str | None = None
    internal_ips: bool = False
    wait: float = 3600.0


class Slurm(Value, frozen=True, kw_only=True):
    partition: str | None = None
    account: str | None = None
    options: tuple[str, ...] = ()
    dir: str | None = None
    scratch: str | None = None
    max_jobs: int = 50


class Keep(Value, frozen=True, kw_only=True):
    runs: int = 50
    snapshots: int = 10


class Settings(Value, frozen=True, kw_only=True):
    runtime: str | None = None
    image: str | None = None
    build: str | None = None
    ssh: Ssh | None = None
    tpu_vm: TpuVm | None = None
    slurm: Slurm | None = None
    setup: tuple[Step, ...] = ()
    preflight: tuple[str, ...] = ()
    run: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    shell: Shell = "bash"
    pipefail: bool = True
    workdir: str = "."
    workspace: str = DEFAULT_WORKSPACE
    entrypoint: bool = False
    env: dict[str, str] = {}
    pass_env: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    accelerator: str | None = None
    devices: DeviceCount = 1
    exclusive: tuple[str, ...] = ()
    timeout: float | None = 3600.0
    setup_timeout: float | None = 7200.0
    silence_timeout: float | None = None
    busy_timeout: float | None = 600.0
    retries: int = 0
    infra_retries: int = 2
    log_rules: tuple[LogRule, ...] = ()
    expect: tuple[str, ...] = ()
    forbid: tuple[str, ...] = ()
    metrics: dict[str, Metric] = {}
    skip: str | None = None
    manual: bool = False
    quarantine: Quarantine | None = None
    only_if_changed: tuple[str, ...] = ()
    owners: tuple[str, ...] = ()
    # Several labels are joined with commas.
    runner: str | None = None
    models: tuple[Model, ...] = ()
    offline: bool = False
    ref: str | None = None
    repo: str | None = None
    git: bool = False
    # Not a key of the config: the package versions that `repro` and `blame` hold pip and uv to.
    constraints: tuple[str, ...] = ()
    caches: dict[str, str] = {}
    tags: tuple[str, ...] = ()
    network: str | None = None
    mounts: tuple[Mount, ...] = ()
    shm_size: int | None = None
    memory: int | None = None
    privileged: bool = False
    docker: dict[str, Any] = {}

    @property
    def in_container(self) -> bool:
        return bool(self.image or self.build)

    @property
    def runtime_name(self) -> str:
        local = self.image or self.build or "host"
        if self.tpu_vm:
            return self.runtime or f"{local} on {self.tpu_vm.type}"
        if self.slurm:
            return self.runtime or f"{local} under Slurm"
        return self.runtime or (f"{local} on {self.ssh.host}" if self.ssh else local)

    @property
    def caveats(self) -> list[str]:
        """The settings that cannot take effect where the cell runs."""
        if self.slurm:
            unheeded = ["shm_size", "privileged", "docker", *([] if self.image else ["mounts"])]
            given = [name for name in unheeded if getattr(self, name)]
            heeded = (None, "host", "none") if self.image else (None, "host")
            given += [] if self.network in heeded else [f"network: {self.network}"]
            return [f"{name} has no effect under Slurm" for name in given]
        if self.in_container:
            return []
        given = [name for name in ("mounts", "shm_size", "memory", "docker") if getattr(self, name)]
        given += ["network"] if self.network not in (None, "host") else []
        return [f"{name} has no effect on the host" for name in given]

    @property
    def all_secrets(self) -> tuple[str, ...]:
        of_steps = (name for step in self.setup for name in step.secrets)
        return tuple(dict.fromkeys([*self.secrets, *of_steps]))
