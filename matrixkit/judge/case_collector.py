"""Gathering an attempt's tests from pytest's sessions and from JUnit files."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import IO

from matrixkit.agent.masking import Secrets
from matrixkit.model.settings import Settings
from matrixkit.model.testcases import Tests


@dataclass(frozen=True)
class Collected:
    tests: Tests | None = None
    # JUnit files that could not be read.
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class CaseCollector:
    def __init__(self, settings: Settings, secrets: Secrets, scratch: Path) -> None:
        self._scratch = scratch

    def __enter__(self) -> CaseCollector:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def add_pytest(self, content: IO[bytes], worker: int) -> None:
        """Read the file of one pytest session."""

    def add_junit(self, path: str, content: IO[bytes], worker: int) -> None:
        """Read one JUnit file."""

    def finish(self, record_folder: Path, file_name: str) -> Collected:
        """Write every test to `file_name` in the record, and sum them up."""
        return Collected()
