"""Reading matrixkit.lock, which pins images and models."""

from __future__ import annotations

from pathlib import Path

from matrixkit.config import values
from matrixkit.config.document import Scalar, Table
from matrixkit.config.parser import parse, read_text
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import Value

LOCK_FILE = "matrixkit.lock"
FORMAT = 1
_RESTORE = "restore the file from git, or delete it"
_digest = values.matching(r"sha256:[0-9a-f]{64}", "an image digest", _RESTORE)
_commit = values.matching(r"[0-9a-f]{40}", "a commit id", _RESTORE)


class Lock(Value, frozen=True, kw_only=True):
    # From a reference, as the config writes it, to its digest.
    images: dict[str, str] = {}
    # References that no registry has, and that so have no digest.
    local_images: tuple[str, ...] = ()
    # From `org/name@revision` to its commit.
    models: dict[str, str] = {}

    def covers(self, image: str) -> bool:
        return image in self.images or image in self.local_images

    def pinned(self, image: str) -> str:
        return f"{image}@{self.images[image]}" if image in self.images else image


def is_fixed(reference: str) -> bool:
    """Whether it names its image by digest or id, and so cannot move."""
    return "@" in reference or reference.startswith("sha256:")


def read_lock(root: Path) -> Lock:
    """Read the project's lock, which is empty if there is no file."""
    try:
        document = values.table(parse(read_text(root / LOCK_FILE), LOCK_FILE), "")
        version = values.integer(1)(values.required(document.entries, "format", document, ""))
        if version == FORMAT:
            return _lock(document)
    except FileNotFoundError:
        return Lock()
    except OSError as error:
        raise UsageError(f"cannot read {LOCK_FILE}: {error.strerror}", _RESTORE) from None
    except UsageError as error:
        raise UsageError(f"the lock file is damaged: {error.problem}", _RESTORE) from None
    raise UsageError(
        f"{LOCK_FILE} has format {version}, and this matrixkit reads only format {FORMAT}",
        "upgrade matrixkit",
    )


def _lock(document: Table) -> Lock:
    found = values.fields(document, ("format", "images", "local_images", "models"), "")
    blank = Scalar(document.where, "")
    images, models = (values.table(found.get(key, blank), "") for key in ("images", "models"))
    return Lock(
        images={reference: _digest(node) for reference, node in images.entries.items()},
        local_images=values.list_of(values.label)(found.get("local_images", blank)),
        models={name: _commit(node) for name, node in models.entries.items()},
    )
