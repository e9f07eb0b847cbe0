"""The source's files, as text."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from matrixkit.check.programs import SHELLS, program_name, unwrapped
from matrixkit.config.parser import MAX_BYTES
from matrixkit.source.listing import Listing


class SourceReader:
    def __init__(self, files: Listing) -> None:
        self.files = files
        # The files that were asked for, and are binary or in UTF-16.
        self.not_utf8: list[str] = []
        self.on_disk = cache(self._load)

    def may_have(self, path: str) -> bool:
        """Whether the path is in the source, or may lie behind a link or an absent submodule."""
        parts = path.split("/")
        starts = {"/".join(parts[: count + 1]) for count in range(len(parts))}
        return bool(starts & self.files.file_set or starts & set(self.files.empty_folders))

    def read(self, path: str) -> str | None:
        return self.on_disk(path) if self.may_have(path) else None

    def _load(self, path: str) -> str | None:
        """Read a file, also one that git ignores. None if it is not text of a script's size."""
        full = self.files.root / path
        try:
            if not full.is_file() or full.stat().st_size > MAX_BYTES:
                return None
            # A comment in another encoding does not keep a script from running.
            text = full.read_bytes().decode("utf-8-sig", errors="replace")
        except OSError:
            return None
        if "\0" in text:
            self.not_utf8.append(path)
            return None
        return text

    def interpreter(self, path: str) -> list[str]:
        """Return the shell, with its options, that runs a file when it is named as a command."""
        text = self.read(path)
        if text is None:
            return []
        if not text.startswith("#!"):
            return ["bash"] if path.endswith(".sh") else []
        words, _ = unwrapped(text[2:].partition("\n")[0].split())
        return words if program_name(words[0]) in SHELLS else []


class UnavailableSource(SourceReader):
    """The source of another revision or repository: it may hold any file, and none can be read."""

    def __init__(self, root: Path) -> None:
        super().__init__(Listing(root, ()))

    def may_have(self, path: str) -> bool:
        return True

    def _load(self, path: str) -> str | None:
        return None
