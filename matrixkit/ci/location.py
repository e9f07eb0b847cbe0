"""Where a project is in its repository. Jobs start at the top of that."""

from __future__ import annotations

import posixpath
from dataclasses import dataclass

from matrixkit.config.file import FILE_NAMES
from matrixkit.model.text import file_name
from matrixkit.plan.project import Project
from matrixkit.source.git import repository_top


@dataclass(frozen=True)
class Location:
    folder: str
    # None if matrixkit finds it unaided.
    config: str | None

    @classmethod
    def of(cls, project: Project) -> Location:
        top = repository_top(project.root) or project.root
        config = None if project.config_name in FILE_NAMES else project.config_name
        return cls(project.root.relative_to(top).as_posix(), config)

    @property
    def suffix(self) -> str:
        """For names, since several projects in one repository may each have a `weekly`."""
        if self.folder == "." and self.config is None:
            return ""
        return f"-{file_name(posixpath.join(self.folder, self.config or ''))}"
