"""A job without an image: the host executor, in a slot that lasts for this one job."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from matrixkit.backends.slurm.node import tree
from matrixkit.backends.slurm.node.request import LaunchRequest
from matrixkit.executors.host import launch as host
from matrixkit.executors.host.caches import Caches
from matrixkit.executors.host.slot import HostSlot, virtualenv_in
from matrixkit.executors.protocol import Sandbox, Snapshot


class _TemporarySlot(HostSlot):
    def __init__(self, folder: Path, request: LaunchRequest) -> None:
        super().__init__(folder, virtualenv_in, 0.0)
        self._request = request
        self._seeds = folder / "seeds"

    def begin(self, snapshot: Snapshot) -> None:
        tree.unpack(self._request, self.folder)
        if self._seeds.exists():
            return
        (self.live / "home").mkdir()
        virtualenv_in(self)
        # Only the names matter: they tell what came with the virtual environment.
        self._seeds.mkdir()
        for seed in self.live.glob("venv/lib/python*/site-packages/*.*-info"):
            (self._seeds / seed.relative_to(self.live)).mkdir(parents=True)

    def came_with_base(self, path: Path) -> bool:
        return (self._seeds / path.relative_to(self.live)).exists()

    def restore(self, snapshot: Snapshot) -> None:
        """No other job will use it."""

    def save(self, key: str, parent: Snapshot, seconds: float) -> Snapshot:
        tree.pack(self.folder, self._request.draft, self.live.name, self._seeds.name)
        return parent


@contextmanager
def launch(request: LaunchRequest, folder: Path, note: Callable[[str], None]) -> Iterator[Sandbox]:
    slot = _TemporarySlot(folder, request)
    # So that no .gitignore above the folder hides the workspace from tools such as ruff.
    (folder / ".git").mkdir()
    with (folder / "lock").open("w") as lock:
        slot.lock = lock.fileno()
        with host.launch(slot, request.job, Caches(request.caches), note=note) as sandbox:
            yield sandbox
