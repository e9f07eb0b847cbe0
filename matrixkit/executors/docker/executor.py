"""The Docker executor."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from docker.errors import APIError, NotFound
from docker.types import Mount
from msgspec import structs

from matrixkit.executors import downloads
from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.docker import (
    edits,
    images,
    metadata,
    options,
    payload,
    shared_image,
    workers,
)
from matrixkit.executors.docker.build_tags import replaced_builds
from matrixkit.executors.docker.caches import VolumeLock, instance_volumes
from matrixkit.executors.docker.container import (
    Container,
    created,
    has_stopped,
    lost_container,
    remove_container,
    remove_or_warn,
)
from matrixkit.executors.docker.downloads import DownloadVolumes
from matrixkit.executors.docker.empty_workspace import empty_workspace
from matrixkit.executors.docker.engine import (
    ENGINE_ERRORS,
    LABEL,
    Engine,
    MemlockError,
    MissingMountError,
)
from matrixkit.executors.docker.options import Account, account_in
from matrixkit.executors.docker.shell import shell_in
from matrixkit.executors.docker.snapshots import OWNER, PARENT, SnapshotImages
from matrixkit.executors.docker.unused_copies import remove_unused_copies
from matrixkit.executors.environment import cache_variables
from matrixkit.executors.file_times import CACHE_BUSY, FileTimes, step_name
from matrixkit.executors.multi_node.executor import PerWorkerAttachment
from matrixkit.executors.outputs import pack
from matrixkit.executors.protocol import (
    Executor,
    Folder,
    Garbage,
    Job,
    Process,
    Registry,
    Sandbox,
    Shell,
    ShellRequest,
    Slot,
    Snapshot,
    StartTask,
)
from matrixkit.executors.running import Reports
from matrixkit.model.errors import LeftoverError, MachineError, UsageError
from matrixkit.model.settings import Settings
from matrixkit.model.text import digest, one_line
from matrixkit.source.frozen import Files, folder_archive
from matrixkit.source.listing import STATE_FOLDER

# Containers do not get in each other's way, so one slot serves them all.
SLOT = Slot("docker")
_MEMLOCK_WARNING = (
    "warning: the engine may not give containers unlimited locked memory, so cells run with its "
    "own limit; if NCCL or libtpu then cannot pin memory, start it with LimitMEMLOCK=infinity"
)


class DockerExecutor(Executor):
    def __init__(
        self,
        root: Path,
        run_id: str,
        engine: Engine | None = None,
        note: Callable[[str], None] = lambda _: None,
        registry: Registry | None = None,
    ) -> None:
        """`note` tells the user something once, at that moment and again in the summary."""
        self.engine = engine or Engine()
        self.engine.note = note
        self.root = root
        self.registry = registry
        self.labels = {LABEL: run_id, OWNER: self.engine.owner}
        self._snapshots = SnapshotImages(self.engine, root)
        self._shared_bases: SharedBases | None = None
        self._pusher: Pusher | None = None
        if registry:
            # Most runs have no registry and no build, and start sooner without their modules.
            from matrixkit.executors.docker.pulling import Puller, SharedSnapshots
            from matrixkit.executors.docker.pushing import Pusher
            from matrixkit.executors.docker.shared_bases import SharedBases

            puller = Puller(self.engine, registry)
            self._snapshots = SharedSnapshots(self.engine, root, registry, puller)
            self._shared_bases = SharedBases(self.engine, root, registry, puller)
            self._pusher = Pusher(self.engine, registry, self._shared_bases)
        self.downloads = DownloadVolumes(self.engine, self._snapshots.project)
        self.hub_as_volume = not self.engine.is_local
        self.copies_inputs = not self.engine.is_local
        self._accounts: dict[tuple[str, str], Account] = {}
        self._lock = threading.Lock()
        # Keeps this run's jobs from racing each other for a cache.
        self.choosing_caches = threading.Lock()

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        if self._shared_bases:
            return self._shared_bases.base(settings, source, start, fresh=fresh)
        limit = settings.setup_timeout
        if settings.build is None:
            assert settings.image is not None
            pulled = images.pull(self.engine, settings.image, start, limit, fresh=fresh)
            return images.as_base(self.engine, pulled, settings.image)
        from matrixkit.executors.docker.built_base import built_base

        return built_base(self.engine, self.root, settings, source, start, fresh=fresh)

    @property
    def snapshots(self) -> SnapshotImages:
        return self._snapshots

    def push(self, snapshot: Snapshot, start: StartTask, limit: float | None) -> str:
        if self._pusher is None:
            raise MachineError(
                "the snapshot cannot be pushed, as the config names no registry",
                "add one at its top level, such as registry: ghcr.io/acme/snapshots",
                cause="push",
            )
        return self._pusher.push(snapshot, start, limit)

    def has_image(self, image_id: str) -> bool:
        return self.engine.image(image_id) is not None

    def slots(self, pool_key: str) -> list[Slot]:
        return [SLOT]

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "dead_runs":
            removed = self._remove_dead_runs_containers(dry_run=dry_run)
            return [*removed, *workers.remove_dead_runs_networks(self.engine, dry_run=dry_run)]
        if what == "unused":
            removed = self._remove_replaced_builds(dry_run=dry_run)
            repository = self.registry.repository if self.registry else None
            removed += remove_unused_copies(self.engine, repository, dry_run=dry_run)
            return [*removed, *self.downloads.remove_abandoned(dry_run=dry_run)]
        if what == "downloads":
            return self.downloads.remove_own(dry_run=dry_run)
        self._remove_own_containers()
        workers.remove_own_networks(self.engine, self.labels)
        return []

    def _remove_replaced_builds(self, *, dry_run: bool) -> list[str]:
        builds = replaced_builds(self.engine)
        replaced = [each for each in builds if dry_run or self._snapshots.remove(each)]
        return [f"image {each[7:19]}, which a later build replaced" for each in replaced]

    @contextmanager
    def open(self, slot: Slot, job: Job) -> Iterator[Sandbox]:
        if job.saves_caches:
            job = self._with_plain_folders_for_caches(job)
        if job.empties is not None:
            marks = self.root / STATE_FOLDER / "empty-workspaces"
            with empty_workspace(self.engine, job, self.labels, self._snapshots, marks) as sandbox:
                yield sandbox
            return
        if isinstance(job.attachment, PerWorkerAttachment):
            open_one = partial(self.open, slot)
            with workers.open_containers(self.engine, self.labels, job, open_one) as sandbox:
                yield sandbox
            return
        # One that outlived its engine may still be at work, on the devices that a retry gets.
        for container_id in list(self.engine.lost):
            with self.engine.doing("remove a container that it had lost"):
                is_gone = remove_container(self.engine, container_id)
            if not (is_gone or has_stopped(self.engine, container_id)):
                raise lost_container(f"the container {container_id[:12]} has not ended yet")
            self.engine.lost.discard(container_id)
        with ExitStack() as stack:
            try:
                sandbox = _ContainerSandbox(self, job, stack)
            except MemlockError:
                # Only a start shows what the engine can grant, and limits cannot be changed.
                if not job.attachment.lock_memory:
                    raise
                stack.close()
                self.engine.refuses_memlock = True
                # This fails too if the job's own settings ask for the limit.
                sandbox = _ContainerSandbox(self, job, stack)
                self.engine.note(_MEMLOCK_WARNING)
            yield sandbox

    def _with_plain_folders_for_caches(self, job: Job) -> Job:
        if not job.settings.caches:
            return job
        paths = payload.cache_paths(job.settings, self.account(job).home)
        return replace(
            job,
            settings=structs.replace(job.settings, caches={}),
            inputs=None,
            env={**cache_variables(paths), **job.env},
            new_folders=tuple(paths.values()),
        )

    def account(self, job: Job) -> Account:
        """Find out who the job is inside its image."""
        user = str(job.settings.docker.get("user", ""))
        key = (job.snapshot.id, user)
        with self._lock:
            if key not in self._accounts:
                ask = partial(self.run_helper, job.snapshot, payload.print_user(), user=user)
                config = self.engine.image_config(job.snapshot.id)
                self._accounts[key] = account_in(config, user, ask)
            return self._accounts[key]

    def entrypoint(self, job: Job) -> list[str]:
        """Find the base image's ENTRYPOINT, if the job asks for it. Snapshots have none."""
        image = job.snapshot.id if job.settings.entrypoint else None
        while image:
            config = self.engine.image_config(image)
            if words := [word for word in config.get("Entrypoint") or () if word]:
                return words
            image = (config.get("Labels") or {}).get(PARENT)
        return []

    def run_helper(self, snapshot: Snapshot, program: bytes, **extra: Any) -> bytes:
        """Run a short program of ours in a container of its own, and return its output."""
        wanted = {**options.supervised(snapshot.id, self.labels), "network_mode": "none", **extra}
        with created(self.engine, wanted) as container:
            container.start(program)
            output = b"".join(iter(container.read, b""))
            container.wait()
        return output

    def clear_cache(self, name: str) -> list[str]:
        in_use = []
        with self.engine.doing(f"clear the cache {name}"):
            for volume in instance_volumes(self.engine, name):
                try:
                    self.engine.api.remove_volume(volume)
                except NotFound:
                    pass
                except APIError as error:
                    if error.status_code != HTTPStatus.CONFLICT:
                        raise
                    in_use.append(volume)
        if in_use:
            problem = f"{', '.join(in_use)} is not cleared, as a container uses it"
            raise MachineError(problem, cause=CACHE_BUSY)
        return []

    def _remove_dead_runs_containers(self, *, dry_run: bool) -> list[str]:
        """Remove what killed runs left. Raises LeftoverError if any may still use its devices."""
        with self.engine.doing("remove the containers of dead runs"):
            listed = self.engine.api.containers(all=True, filters={"label": OWNER})
            dead = [each for each in listed if self.engine.is_dead(shared_image.owner_of(each))]
        removed, running = [], []
        for container in dead:
            name = f"container {container['Id'][:12]} of run {container['Labels'][LABEL]}"
            if dry_run or remove_or_warn(self.engine, container["Id"]):
                removed.append(name)
            elif not has_stopped(self.engine, container["Id"]):
                running.append(name)
        if running:
            problem = f"the Docker engine could not end {', '.join(running)}"
            raise LeftoverError(problem, "check the engine's own log", cause="daemon")
        return removed

    def _remove_own_containers(self) -> None:
        """Remove this run's containers. Raises MachineError, naming those that are left."""
        labels = [f"{name}={value}" for name, value in self.labels.items()]
        with self.engine.doing("list this run's containers"):
            listed = self.engine.api.containers(all=True, filters={"label": labels})
        left = []
        for container in listed:
            try:
                remove_container(self.engine, container["Id"])
            except ENGINE_ERRORS:
                left.append(container["Id"][:12])
        if left:
            problem = f"the Docker engine did not remove the containers {', '.join(left)}"
            raise MachineError(problem, "'matrixkit clean' tries again", cause="daemon")


class _ContainerSandbox(Sandbox):
    def __init__(self, executor: DockerExecutor, job: Job, stack: ExitStack) -> None:
        """Create the job's container and start its script. `stack` gets the clean-up."""
        self._executor = executor
        self._engine = executor.engine
        self._state = executor.root / STATE_FOLDER
        self._account = executor.account(job)
        self._job = replace(job, env={**self._account.added_env, **job.env})
        self._caches = payload.cache_paths(job.settings, self._account.home)
        # What the supervisor reported, for each time that the container was started.
        self._starts: list[Reports] = []
        self._volumes: VolumeLock | None = None
        self._times = FileTimes()
        # Commands that bring the source up to date, where the engine has not.
        self._edits: list[str] = []
        self._copies_inputs = executor.copies_inputs
        stack.callback(self._restore_ownership)
        if job.inputs:
            hints = self._state / "cache-volumes"
            self._volumes = VolumeLock(self._engine, job.inputs, job.settings, hints)
            with executor.choosing_caches:
                self._container = self._create(stack)
                self._times = self._volumes.choose_times(self._container.id)
        else:
            self._container = self._create(stack)
        ready_at = time.monotonic() + self._times.wait_seconds
        self._populate()
        time.sleep(max(0, ready_at - time.monotonic()))
        if job.script is not None:
            self._container.start(self._payload(self._job))
            self._starts.append(self._container.reports)

    @property
    def process(self) -> Process:
        return self._container

    def collect(self, writer: ArtifactWriter, folder: Folder = "artifacts") -> None:
        self._container.collect(writer, folder)

    def output(self) -> Iterator[bytes]:
        return self._container.archive("output")

    def report(self) -> list[str]:
        return self._container.reports.lines

    def commit(self, key: str, seconds: float) -> Snapshot:
        job, container_id = self._job, self._container.id
        if job.source_follows:
            metadata.save_step_output(self._engine, container_id, job.settings.workspace)
        if self._volumes:
            with self._executor.choosing_caches:
                self._volumes.add_step(container_id, step_name(key, seconds))
        return self._executor.snapshots.commit(container_id, key, job.snapshot, seconds)

    @contextmanager
    def shell(self, request: ShellRequest) -> Iterator[Shell]:
        job = replace(self._job, script=request.script, env={**request.env, **self._job.env})
        program = self._payload(job, for_shell=True)
        with shell_in(self._engine, self._container, program, request) as shell:
            self._starts.append(self._container.reports)
            yield shell

    def _create(self, stack: ExitStack) -> Container:
        job, executor = self._job, self._executor
        hub_as_volume = executor.hub_as_volume
        if hub_as_volume and job.host_inputs.hub_view:
            raise MachineError(
                "the engine cannot see this machine's Hub cache, which holds the models",
                "mount the cache at the same path on both sides",
                cause="hub",
            )
        try:
            with self._engine.doing("create a container"):
                wanted = options.for_job(
                    job,
                    self._engine,
                    executor.labels,
                    root=executor.root,
                    uid=self._account.uid,
                    caches=self._caches,
                    hub_as_volume=hub_as_volume,
                )
            if downloads.tools_of(job):
                wanted["mounts"].append(executor.downloads.mount(self._account.uid))
            if job.needed_outputs and not self._copies_inputs:
                wanted["mounts"].append(
                    Mount(payload.INPUTS, str(job.needed_outputs), "bind", True)
                )
            if self._volumes:
                self._volumes.choose_volumes(wanted)
            if job.settings.entrypoint:
                # The entry point is given a program in this folder.
                wanted["tmpfs"][payload.RUN_FOLDER] += ",exec"
            return stack.enter_context(created(self._engine, wanted))
        except (TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"docker-py does not take what is under docker: {one_line(str(error))}",
                "use the arguments of docker-py's containers.create",
            ) from None
        except MissingMountError as error:
            # The engine does not see our files, as when matrixkit itself runs in a container.
            if error.source == str(job.host_inputs.hub_cache) and not hub_as_volume:
                executor.hub_as_volume = True
            elif error.source == str(job.needed_outputs) and not self._copies_inputs:
                self._copies_inputs = executor.copies_inputs = True
            else:
                raise
        return self._create(stack)

    def _populate(self) -> None:
        """Copy the job's files in, and make the folders that its user must be able to write."""
        job, account, container_id = self._job, self._account, self._container.id
        volumes = list(self._caches.values())
        # The engine puts nothing into a read-only container.
        if downloads.tools_of(job) and not job.settings.docker.get("read_only"):
            volumes.append(payload.DOWNLOADS)
        if job.host_inputs.hub_cache and self._executor.hub_as_volume:
            self._engine.note(
                f"the Docker engine cannot see {job.host_inputs.hub_cache}, so containers use its "
                f"volume {options.HUB_VOLUME} as their Hub cache and download models into that; "
                "to share the cache, give it the same path on the engine's machine"
            )
            volumes.append(payload.HUB_CACHE)
        workspace, files = job.settings.workspace, job.files
        folders = [path[1:] for path in account.own_folders(workspace, volumes)]
        owner = (account.uid, account.gid)
        if files is not None:
            if job.follows_step:
                copy = self._state / "step-outputs" / digest(job.snapshot.id)
                files = metadata.source_after_step(self._engine, container_id, files, copy)
            if files.only_edits:
                self._edits = edits.write_commands(files, workspace)
        if files is not None and not self._edits:
            self._engine.put_files(container_id, files, workspace[1:], owner, folders)
        elif account.uid and volumes:
            self._engine.put(container_id, folder_archive(folders, owner))
        if job.needed_outputs and self._copies_inputs:
            inputs = pack(job.needed_outputs, payload.INPUTS[1:], read_only=True)
            self._engine.put(container_id, inputs, "the inputs")

    def _payload(self, job: Job, *, for_shell: bool = False) -> bytes:
        return payload.for_job(
            job,
            self._account.image_env,
            self._caches,
            self._host_folders(),
            entrypoint=self._executor.entrypoint(job),
            # After the first start, the files and their times are the job's own work.
            preamble=() if self._starts else self._edits,
            times=None if self._starts else self._times,
            instead=payload.WAIT_FOR_SHELL if for_shell else (),
            end_mark=self._container.end_mark,
        )

    def _host_folders(self) -> dict[str, Path]:
        """List the mounted folders where nothing may belong to the job's user afterwards."""
        if self._executor.hub_as_volume:
            return {}
        folders = options.checkout_mounts(self._job.settings, self._executor.root)
        if hub_cache := self._job.host_inputs.hub_cache:
            folders.setdefault(payload.HUB_CACHE, hub_cache)
        return folders

    def _restore_ownership(self) -> None:
        """Give new files to their folder's owner, if the supervisor was killed or is not root."""
        uid = self._account.uid
        if not self._starts or (uid == 0 and self._starts[-1].get("exit") is not None):
            return
        lines = [line.split() for line in self._starts[0].lines if line.startswith("earlier")]
        if not lines:
            # Its user owns the folders, or the script never started.
            return
        earlier = [int(word) for line in lines for word in line if word.isdecimal()]
        folders = self._host_folders()
        mounts = [Mount(target, str(path), "bind") for target, path in folders.items()]
        try:
            if any(map(self._engine.has_foreign_files, folders.values())):
                program = payload.restore_ownership(folders, uid, earlier)
                self._executor.run_helper(self._job.snapshot, program, user="0", mounts=mounts)
        except (MachineError, OSError) as error:
            names = " or ".join(map(str, folders.values()))
            self._engine.note(f"warning: files in {names} may still belong to user {uid}: {error}")
