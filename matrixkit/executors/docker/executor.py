"""The Docker executor."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from docker.errors import NotFound

from matrixkit.executors.artifacts import ArtifactWriter
from matrixkit.executors.docker import dockerfile, images, metadata, options, payload
from matrixkit.executors.docker.accounts import Account, account_in
from matrixkit.executors.docker.build import build
from matrixkit.executors.docker.caches import VolumeLock, instance_volumes
from matrixkit.executors.docker.container import (
    Container,
    created,
    has_stopped,
    remove_container,
    remove_lost_containers,
    remove_or_warn,
)
from matrixkit.executors.docker.empty_workspace import emptied
from matrixkit.executors.docker.engine import (
    ENGINE_ERRORS,
    LABEL,
    Engine,
    MemlockError,
    MissingMountError,
)
from matrixkit.executors.docker.shell import shell_in
from matrixkit.executors.docker.snapshots import OWNER, SnapshotImages
from matrixkit.executors.file_times import FileTimes, step_name
from matrixkit.executors.protocol import (
    Executor,
    Garbage,
    Job,
    Process,
    Sandbox,
    Shell,
    ShellRequest,
    Slot,
    Snapshot,
    StartTask,
    children_first,
)
from matrixkit.executors.running import Reports
from matrixkit.model.errors import MachineError, UsageError
from matrixkit.model.settings import Settings
from matrixkit.model.text import digest, one_line
from matrixkit.source.frozen import Files, folder_archive
from matrixkit.source.listing import STATE_FOLDER

_DAY = 24 * 3600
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
    ) -> None:
        """`note` tells the user something once, at that moment and again in the summary."""
        self._note = note
        self._engine = engine or Engine()
        self._engine.note = note
        self._root = root
        self._labels = {LABEL: run_id, OWNER: self._engine.owner}
        self._snapshots = SnapshotImages(self._engine, root)
        self._hub_as_volume = not self._engine.is_local
        self._accounts: dict[tuple[str, str], Account] = {}
        self._lock = threading.Lock()
        # Keeps this run's jobs from racing each other for a cache.
        self._choosing_caches = threading.Lock()

    def base(self, settings: Settings, source: Files, start: StartTask, *, fresh: bool) -> Snapshot:
        limit = settings.setup_timeout
        if settings.build is None:
            assert settings.image is not None
            pulled = images.pull(self._engine, settings.image, start, limit, fresh=fresh)
            return images.as_base(self._engine, pulled, settings.image)
        tag = f"matrixkit-build:{digest(str(self._root), settings.build)}"
        network = None if settings.network == "none" else settings.network
        with start(f"build {settings.build}") as task:
            context = source.under(settings.build)
            built = build(
                self._engine, context, tag, task, limit, nocache=fresh, network_mode=network
            )
        named = dockerfile.bases(dockerfile.text_in(source, settings.build))
        found = {name: images.as_base(self._engine, name, name).pullable for name in named}
        bases = {
            name.partition("@")[0]: ref.partition("@")[2] for name, ref in found.items() if ref
        }
        return replace(images.as_base(self._engine, built, tag), pullable=None, bases=bases)

    @property
    def snapshots(self) -> SnapshotImages:
        return self._snapshots

    def has_image(self, image_id: str) -> bool:
        return self._engine.image(image_id) is not None

    def slots(self, pool_key: str) -> list[Slot]:
        return [SLOT]

    def clean(self, what: Garbage, *, dry_run: bool = False) -> list[str]:
        if what == "dead_runs":
            return self._remove_dead_runs_containers(dry_run=dry_run)
        if what == "unused":
            return self._remove_unused_images(dry_run=dry_run)
        self._remove_own_containers()
        return []

    def _remove_unused_images(self, *, dry_run: bool) -> list[str]:
        abandoned = children_first(self._snapshots.abandoned())
        gone = [each.id for each in abandoned if dry_run or self._snapshots.remove(each.id)]
        with self._engine.doing("list images"):
            wanted = {"dangling": True, "label": f"{LABEL}=build"}
            untagged = self._engine.api.images(filters=wanted)
        # A build under way has no tag yet either.
        builds = [each["Id"] for each in untagged if time.time() - each["Created"] > _DAY]
        replaced = [each for each in builds if dry_run or self._snapshots.remove(each)]
        return [
            *(f"snapshot {each[7:19]} of a checkout that no longer exists" for each in gone),
            *(f"image {each[7:19]}, which a later build replaced" for each in replaced),
        ]

    def open(self, slot: Slot, job: Job) -> AbstractContextManager[Sandbox]:
        if job.empties is not None:
            marks = self._root / STATE_FOLDER / "empty-workspaces"
            return emptied(self._engine, job, self._labels, self._snapshots, marks)
        return _launch_with_memlock_fallback(self._engine, self._launch, job)

    @contextmanager
    def _launch(self, job: Job) -> Iterator[Sandbox]:
        remove_lost_containers(self._engine)
        account = self._account(job)
        caches = options.cache_paths(job.settings, account.home)
        with ExitStack() as stack:
            # What the supervisor reported, for each time that the container was started.
            started: list[Reports] = []
            stack.callback(self._give_back_after_kill, job, account, started)
            hints = self._root / STATE_FOLDER / "cache-volumes"
            cache_lock = (
                VolumeLock(self._engine, job.inputs, job.settings, hints) if job.inputs else None
            )
            with self._choosing_caches if cache_lock else nullcontext():
                container = self._create(stack, job, account.uid, caches, cache_lock)
                times = cache_lock.admit(container.id) if cache_lock else FileTimes()
            ready_at = time.monotonic() + times.wait_seconds
            self._populate(container, job, account, caches)
            time.sleep(max(0, ready_at - time.monotonic()))
            job = replace(job, env={**account.added_env, **job.env})
            program = partial(
                payload.for_job,
                image_env=account.image_env,
                caches=caches,
                borrowed=self._borrowed(job),
                entrypoint=self._entrypoint(job),
                end_mark=container.end_mark,
            )
            if job.script is not None:
                container.start(program(job, times=times))
                started.append(container.reports)

            @contextmanager
            def shell(request: ShellRequest) -> Iterator[Shell]:
                held = replace(job, script=request.script, env={**request.env, **job.env})
                holding = program(held, hold=True, times=None if started else times)
                with shell_in(self._engine, container, holding, request) as opened:
                    started.append(container.reports)
                    yield opened

            yield _ContainerSandbox(
                container, shell, partial(self._commit, container, job, cache_lock)
            )

    def _commit(
        self,
        container: Container,
        job: Job,
        cache_lock: VolumeLock | None,
        key: str,
        seconds: float,
    ) -> Snapshot:
        if job.source_follows:
            metadata.save_step_output(self._engine, container.id, job.settings.workspace)
        if cache_lock:
            with self._choosing_caches:
                cache_lock.add_step(container.id, step_name(key, seconds))
        return self._snapshots.commit(container.id, key, job.snapshot, seconds)

    def _populate(
        self, container: Container, job: Job, account: Account, caches: dict[str, str]
    ) -> None:
        volumes = list(caches.values())
        if job.host_inputs.hub_cache and self._hub_as_volume:
            self._note(
                f"the Docker engine cannot see {job.host_inputs.hub_cache}, so containers use its "
                f"volume {options.HUB_VOLUME} as their Hub cache and download models into that; "
                "to share the cache, give it the same path on the engine's machine"
            )
            volumes.append(payload.HUB_CACHE)
        workspace = job.settings.workspace
        folders = [path[1:] for path in account.own_folders(workspace, volumes)]
        owner = (account.uid, account.gid)
        if (files := job.files) is not None:
            if job.follows_step:
                copy = self._root / STATE_FOLDER / "step-outputs" / digest(job.snapshot.id)
                files = metadata.source_after_step(self._engine, container.id, files, copy)
            self._engine.put_files(container.id, files, workspace[1:], owner, folders)
        elif account.uid and volumes:
            self._engine.put(container.id, folder_archive(folders, owner))

    def _create(
        self,
        stack: ExitStack,
        job: Job,
        uid: int,
        caches: dict[str, str],
        cache_lock: VolumeLock | None,
    ) -> Container:
        hub_as_volume = self._hub_as_volume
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
                    self._labels,
                    root=self._root,
                    uid=uid,
                    caches=caches,
                    hub_as_volume=hub_as_volume,
                )
            if cache_lock:
                cache_lock.choose(wanted)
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
            if hub_as_volume or error.source != str(job.host_inputs.hub_cache):
                raise
        # The engine does not see our files, as when matrixkit itself runs in a container.
        self._hub_as_volume = True
        return self._create(stack, job, uid, caches, cache_lock)

    def _account(self, job: Job) -> Account:
        user = str(job.settings.docker.get("user", ""))
        key = (job.snapshot.id, user)
        with self._lock, self._engine.doing("look at the image"):
            if key not in self._accounts:
                config = self._engine.api.inspect_image(job.snapshot.id)["Config"] or {}
                ask = partial(self._run_helper, job.snapshot, payload.asking_user(), user=user)
                self._accounts[key] = account_in(config, user, ask)
            return self._accounts[key]

    def _entrypoint(self, job: Job) -> list[str]:
        """The base image's ENTRYPOINT, if the job asks for it. Snapshots are saved without one."""
        if not job.settings.entrypoint:
            return []
        image: str | None = job.snapshot.id
        with self._engine.doing("look at the image"):
            while image:
                config = self._engine.api.inspect_image(image)["Config"] or {}
                if words := [word for word in config.get("Entrypoint") or () if word]:
                    return words
                image = (config.get("Labels") or {}).get(f"{LABEL}.parent")
        return []

    def _run_helper(self, snapshot: Snapshot, program: bytes, **extra: Any) -> bytes:
        wanted = {**options.supervised(snapshot.id, self._labels), "network_mode": "none", **extra}
        with created(self._engine, wanted) as container:
            container.start(program)
            output = b"".join(iter(container.read, b""))
            container.wait()
        return output

    def _borrowed(self, job: Job) -> dict[str, Path]:
        """The folders of this machine that must hold nothing of the container's user afterwards."""
        if self._hub_as_volume:
            return {}
        hub = {payload.HUB_CACHE: job.host_inputs.hub_cache} if job.host_inputs.hub_cache else {}
        return {**hub, **options.checkout_mounts(job.settings, self._root)}

    def _give_back_after_kill(self, job: Job, account: Account, started: list[Reports]) -> None:
        """The supervisor gives files to their folder's owner, unless it was killed or not root."""
        if not started or (account.uid == 0 and started[-1].get("exit") is not None):
            return
        lines = [line.split() for line in started[0].lines if line.startswith("earlier")]
        if not lines:
            # Its user owns the folders, or the script never started.
            return
        earlier = [int(word) for line in lines for word in line if word.isdecimal()]
        borrowed = self._borrowed(job)
        try:
            if any(map(self._engine.has_foreign_files, borrowed.values())):
                program = payload.giving_back(borrowed, account.uid, earlier)
                self._run_helper(job.snapshot, program, user="0", mounts=options.binds(borrowed))
        except (MachineError, OSError) as error:
            folders = " or ".join(map(str, borrowed.values()))
            self._note(
                f"warning: files in {folders} may still belong to user {account.uid}: {error}"
            )

    def clear_cache(self, name: str) -> list[str]:
        with self._engine.doing(f"clear the cache {name}"):
            for volume in instance_volumes(self._engine, name):
                with suppress(NotFound):
                    self._engine.api.remove_volume(volume)
        return []

    def _remove_dead_runs_containers(self, *, dry_run: bool) -> list[str]:
        """Remove what killed runs left. Raises MachineError if any may still use its devices."""
        with self._engine.doing("remove the containers of dead runs"):
            listed = self._engine.api.containers(all=True, filters={"label": OWNER})
            dead = [each for each in listed if self._engine.is_dead(each["Labels"][OWNER])]
        removed, running = [], []
        for container in dead:
            name = f"container {container['Id'][:12]} of run {container['Labels'][LABEL]}"
            if dry_run or remove_or_warn(self._engine, container["Id"]):
                removed.append(name)
            elif not has_stopped(self._engine, container["Id"]):
                running.append(name)
        if running:
            problem = f"the Docker engine could not end {', '.join(running)}"
            raise MachineError(problem, "check the engine's own log", cause="daemon")
        return removed

    def _remove_own_containers(self) -> None:
        """Remove this run's containers. Raises MachineError, naming those that are left."""
        labels = [f"{name}={value}" for name, value in self._labels.items()]
        with self._engine.doing("list this run's containers"):
            listed = self._engine.api.containers(all=True, filters={"label": labels})
        left = []
        for container in listed:
            try:
                remove_container(self._engine, container["Id"])
            except ENGINE_ERRORS:
                left.append(container["Id"][:12])
        if left:
            problem = f"the Docker engine did not remove the containers {', '.join(left)}"
            raise MachineError(problem, "'matrixkit clean' tries again", cause="daemon")


class _ContainerSandbox(Sandbox):
    def __init__(
        self,
        container: Container,
        shell: Callable[[ShellRequest], AbstractContextManager[Shell]],
        commit: Callable[[str, float], Snapshot],
    ) -> None:
        self._container = container
        self._shell = shell
        self._commit = commit

    @property
    def process(self) -> Process:
        return self._container

    def collect(self, artifacts: ArtifactWriter) -> None:
        self._container.collect(artifacts)

    def report(self) -> list[str]:
        return self._container.reports.lines

    def commit(self, key: str, seconds: float) -> Snapshot:
        return self._commit(key, seconds)

    def shell(self, request: ShellRequest) -> AbstractContextManager[Shell]:
        return self._shell(request)


@contextmanager
def _launch_with_memlock_fallback(
    engine: Engine, start: Callable[[Job], AbstractContextManager[Sandbox]], job: Job
) -> Iterator[Sandbox]:
    """Only a start shows whether the engine can, and a container's limits cannot be changed."""
    with ExitStack() as stack:
        try:
            sandbox = stack.enter_context(start(job))
        except MemlockError:
            if not job.attachment.lock_memory:
                raise
            engine.refuses_memlock = True
            # This fails too if the job's own settings ask for the limit.
            sandbox = stack.enter_context(start(job))
            engine.note(_MEMLOCK_WARNING)
        yield sandbox
