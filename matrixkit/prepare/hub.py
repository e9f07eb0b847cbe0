"""Asking the Hugging Face Hub. Run as a program, it downloads one model."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from matrixkit.model.errors import MachineError
from matrixkit.model.settings import Model
from matrixkit.model.text import one_line

_TRANSIENT = (408, 429, 500, 502, 503, 504)
_TOKEN = "and set HF_TOKEN to a token that can read it"


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision))


def resolve(model: Model) -> str:
    """The commit that its revision stands for now."""
    if is_commit(model.revision):
        return model.revision
    from huggingface_hub import HfApi

    with _asking(model):
        info = HfApi().repo_info(
            model.repo, revision=model.revision, repo_type=model.type, timeout=30
        )
    return str(info.sha)


@contextmanager
def _asking(model: Model) -> Iterator[None]:
    try:
        yield
    except MachineError:
        raise
    # Which HTTP library raises underneath depends on the version of huggingface_hub.
    except Exception as error:
        raise _fault(model, error) from None


def _fault(model: Model, error: BaseException) -> MachineError:
    from huggingface_hub import constants, errors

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
    if constants.HF_HUB_OFFLINE:
        return fault("is not in the cache, and HF_HUB_OFFLINE is set", "unset that for one run")
    status = getattr(getattr(error, "response", None), "status_code", None)
    said = f"cannot be fetched: {one_line(str(error), 200) or type(error).__name__}"
    if status is None and isinstance(error, OSError) and error.filename:
        return fault(said, "check the Hub cache's permissions and free space")
    if status is None or status in _TRANSIENT:
        return fault(said, "try again later, or raise infra_retries", transient=True)
    return fault(said, f"check its name, {_TOKEN}")


def _download(model: Model) -> str:
    from huggingface_hub import constants, snapshot_download

    with _asking(model):
        # With no network, the cache's own idea of the revision is all that there is.
        revision = model.revision if constants.HF_HUB_OFFLINE else resolve(model)
        folder = snapshot_download(
            model.repo,
            repo_type=model.type,
            revision=revision,
            allow_patterns=list(model.files) or None,
            tqdm_class=_progress_bar(),
        )
    if not any(files for _, _, files in os.walk(folder)):
        problem = f"the {model.type} {model.repo} has no file that matches {', '.join(model.files)}"
        raise MachineError(problem, "correct files", cause="hub")
    return os.path.basename(folder)


def _progress_bar() -> Any:
    from tqdm import tqdm

    class Progress(tqdm):  # type: ignore[type-arg]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **{**options, "disable": False, "mininterval": 0.5})

        def display(self, *_: Any, **__: Any) -> bool:
            if self.unit == "B" and self.total:
                _tell({"progress": f"{self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB"})
            return False

    return Progress


def _tell(message: dict[str, Any]) -> None:
    os.write(1, msgspec.json.encode(message) + b"\n")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _tell({"commit": _download(msgspec.json.decode(sys.argv[1], type=Model))})
    except MachineError as error:
        _tell({"problem": error.problem, "fix": error.fix, "transient": error.transient})
