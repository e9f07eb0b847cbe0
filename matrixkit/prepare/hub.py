"""Asking the Hugging Face Hub, and the process that downloads one model."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from matrixkit.agent.files import read_chunks, sha256
from matrixkit.backends.hub_cache import CachedFile, CachedModel
from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Model
from matrixkit.model.text import duration, one_line

T = TypeVar("T")
_RATE_LIMIT_RETRIES = 3
# The Hub counts requests in windows of five minutes.
_LONGEST_PAUSE = 301
_TRANSIENT = (408, 429, 500, 502, 503, 504)
_TOKEN = "and set HF_TOKEN to a token that can read it"


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def resolve(model: Model, note: Callable[[str], None] = lambda _: None) -> str:
    """Look up the commit that its revision stands for now."""
    if is_commit(model.revision):
        return model.revision
    from huggingface_hub import HfApi

    request = partial(
        HfApi().repo_info, model.repo, revision=model.revision, repo_type=model.type, timeout=30
    )
    with _hub_errors(model):
        return str(_retry_on_rate_limit(request, note).sha)


def _retry_on_rate_limit(request: Callable[[], T], note: Callable[[str], None]) -> T:
    """Wait out a rate limit. The library does so for files, but not for other requests."""
    from huggingface_hub.errors import HfHubHTTPError

    for retries in range(_RATE_LIMIT_RETRIES):
        try:
            return request()
        except HfHubHTTPError as error:
            if error.response.status_code != 429:
                raise
            headers = error.response.headers
        asked = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
        asked = asked or re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        pause = min(_LONGEST_PAUSE, int(asked[1]) + 1 if asked else 2**retries)
        note(f"the Hub's rate limit is reached; trying again in {duration(pause)}")
        time.sleep(pause)
    return request()


@contextmanager
def _hub_errors(model: Model) -> Iterator[None]:
    try:
        yield
    except MachineError:
        raise
    # Which HTTP library raises underneath depends on the version of huggingface_hub.
    except Exception as error:
        raise _hub_error(model, error) from None


def _hub_error(model: Model, error: BaseException) -> MachineError:
    from huggingface_hub import errors, is_offline_mode

    def fault(problem: str, fix: str, *, transient: bool = False) -> MachineError:
        return MachineError(
            f"the {model.type} {model.repo} {problem}", fix, cause="hub", transient=transient
        )

    # A failed first request is reported as a miss in the cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return fault("is gated", f"accept its terms on the Hub, {_TOKEN}")
    if isinstance(error, errors.RevisionNotFoundError):
        return fault(
            f"has no revision {model.revision}", "correct it, or run 'matrixkit lock --update'"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return fault("does not exist, or is private", f"check its name, {_TOKEN}")
    if is_offline_mode():
        fix = "unset that for 'matrixkit lock' and one run"
        return fault("is not in the cache, and HF_HUB_OFFLINE is set", fix)
    status = getattr(getattr(error, "response", None), "status_code", None)
    problem = f"cannot be fetched: {one_line(str(error), 200) or type(error).__name__}"
    if status is None and isinstance(error, OSError) and error.filename:
        return fault(problem, "check the Hub cache's permissions and free space")
    if status is None or status in _TRANSIENT:
        return fault(problem, "try again later, or raise infra_retries", transient=True)
    return fault(problem, f"check its name, {_TOKEN}")


def _download(model: Model) -> str:
    from huggingface_hub import is_offline_mode, snapshot_download

    with _hub_errors(model):
        # With no network, the cache's own idea of the revision is all that there is.
        revision = model.revision if is_offline_mode() else resolve(model, _progress)
        listed = None if is_offline_mode() else _listing(model, revision)
        wanted = _wanted(model, listed) if listed is not None else []
        folder = Path(
            snapshot_download(
                model.repo,
                repo_type=model.type,
                revision=revision,
                allow_patterns=list(model.files) or None,
                tqdm_class=_progress_bar(),
            )
        )
    here = _files_in(folder)
    # When the Hub fails, the library returns whatever part the cache has, and says nothing.
    if absent := sorted(set(wanted or _wanted(model, list(here))) - here):
        problem = f"the Hub did not deliver {absent[0]} of {model.repo}"
        raise MachineError(problem, "try again later", cause="hub", transient=True)
    return folder.name


def folder_of(model: Model) -> str:
    """Name the repository's folder in a cache."""
    return f"{model.type}s--{model.repo.replace('/', '--')}"


def in_cache(cache: Path, model: Model, commit: str) -> CachedModel:
    """Describe a model that has been fetched."""
    snapshot = cache / folder_of(model) / "snapshots" / commit
    files = []
    for name in _wanted(model, sorted(_files_in(snapshot))):
        path = snapshot / name
        files.append(CachedFile(name, _blob_name(path), path.stat().st_size))
    return CachedModel(model.name, folder_of(model), commit, tuple(files))


def _blob_name(path: Path) -> str:
    """A cache that was made or copied without links has lost the names of its contents."""
    target = Path(os.readlink(path)) if path.is_symlink() else path
    is_named = path.is_symlink() and target.parent.name == "blobs"
    return target.name if is_named else sha256(read_chunks(path))


def _files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _listing(model: Model, commit: str) -> list[str]:
    import huggingface_hub as library

    # Older versions keep no listing.
    if cached := getattr(library, "get_cached_repo_tree", None):
        with suppress(library.errors.CachedRepoTreeNotFoundError):
            return [file.path for file in cached(model.repo, repo_type=model.type, revision=commit)]
    request = partial(library.list_repo_files, model.repo, repo_type=model.type, revision=commit)
    return _retry_on_rate_limit(request, _progress)


def _wanted(model: Model, files: list[str]) -> list[str]:
    """One list of globs may serve several models, so only all of them together must match."""

    def matching(*patterns: str) -> list[str]:
        # As allow_patterns is documented: fnmatch's globs, where `folder/` means all below it.
        globs = [each + "*" if each.endswith("/") else each for each in patterns or ["*"]]
        return [name for name in files if any(fnmatchcase(name, glob) for glob in globs)]

    wanted = matching(*model.files)
    misspelt = [
        name for name in model.files if not re.search(r"[*?[]", name) and not matching(name)
    ]
    if misspelt or not wanted:
        names = ", ".join(misspelt or model.files or "*")
        problem = f"the {model.type} {model.repo} has no file that matches {names}"
        raise MachineError(problem, "correct files", cause="hub")
    return wanted


def _progress_bar() -> Any:
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **{**options, "disable": False, "mininterval": 0.5})

        def display(self, *_: Any, **__: Any) -> bool:
            if self.unit == "B" and self.total:
                _progress(f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")
            return False

    return Progress


def _send(message: dict[str, Any]) -> None:
    os.write(1, msgspec.json.encode(message) + b"\n")


def _progress(text: str) -> None:
    # After a kill, nobody listens.
    with suppress(OSError):
        _send({"progress": text})


def _exit_when_input_closes() -> None:
    """End with the run, and remove partial files, from which the library would never resume."""
    partial_files: list[str] = []

    def notice(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).endswith(".incomplete"):
            partial_files.append(str(arguments[0]))

    def end() -> None:
        os.read(0, 1)
        for path in partial_files:
            with suppress(OSError):
                os.unlink(path)
        os._exit(1)

    sys.addaudithook(notice)
    threading.Thread(target=end, daemon=True).start()


def main(model: str) -> None:
    _exit_when_input_closes()
    try:
        _send({"commit": _download(msgspec.json.decode(model, type=Model))})
    except MachineError as error:
        _send({"problem": error.problem, "fix": error.fix, "transient": error.transient})
