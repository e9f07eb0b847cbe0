"""What a change does to the parts of the config that are included."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePosixPath

from matrixkit.config.include import MAX_INCLUDED_BYTES, FilePattern, Generator, Included
from matrixkit.config.included import read_file
from matrixkit.model.errors import UsageError
from matrixkit.plan.includes import matched_by
from matrixkit.plan.project import Project
from matrixkit.plan.uses import References, Uses
from matrixkit.source.git import git_bytes, git_list, merge_base
from matrixkit.source.listing import Listing, follow_links


class IncludeChanges:
    def __init__(
        self,
        project: Project,
        changed: Listing,
        with_deleted: Listing,
        links: Mapping[str, str],
        ref: str | None,
    ) -> None:
        """`ref` is what `--changed` was given. Without it, a changed file affects every cell."""
        self._root = project.root
        self._source = project.source
        self._changed = changed
        self._with_deleted = with_deleted
        self._links = links
        self._ref = ref
        self._for_all = self._deleted_file(project)
        self._by_suite: dict[str, str] = {}
        # Changed files that affect their own suites, and are no shared change.
        self.suite_files: set[str] = set()
        for included in project.config.included if changed.files else ():
            if self._for_all:
                break
            if isinstance(included.origin, Generator):
                self._add_output(included, included.origin)
            else:
                self._add_file(included, included.origin)

    def reason(self, suite: str) -> str | None:
        return self._for_all or self._by_suite.get(suite)

    def _deleted_file(self, project: Project) -> str | None:
        """Find a file that was included, and is gone. It may have held overrides."""
        patterns = [each for each in project.config.includes if isinstance(each, FilePattern)]
        for pattern in patterns:
            for path in matched_by(pattern, self._changed):
                if path not in self._source.file_set:
                    return f"{path} was deleted, which the config included"
        return None

    def _add_file(self, included: Included, path: str) -> None:
        way = follow_links(path, self._links)
        changed = next((each for each in way if each in self._changed.file_set), None)
        if changed is None:
            if way[-1] not in self._source.file_set:
                self._affect(included, f"{path} is included, and git cannot tell if it changed")
        elif way == [path] and included.holds_only_suites and self._held_only_suites(path):
            self.suite_files.add(path)
            self._affect(included, f"{path} changed, which defines it")
        else:
            self._for_all = f"{changed} changed, which the config includes"

    def _add_output(self, included: Included, generator: Generator) -> None:
        if path := self._changed_input(generator):
            # Before the change, it may have printed overrides for any cell.
            self._for_all = f"{path} changed, which {generator.title} reads"
        elif generator.command.inputs is None:
            path = self._changed.files[0]
            reason = f"{path} changed, which {generator.title} may read, as it has no inputs"
            self._affect(included, reason)

    def _affect(self, included: Included, reason: str) -> None:
        if included.holds_only_suites:
            self._by_suite |= dict.fromkeys(included.suite_names, reason)
        else:
            self._for_all = reason

    def _changed_input(self, generator: Generator) -> str | None:
        source, changed = self._with_deleted, self._changed.file_set
        named = References(source, self._links).in_command(generator.script, ".", {})
        if generator.command.inputs is None:
            return Uses(source, self._links, changed).changed_behind(sorted(named), ".")
        inputs = source.reached_by(generator.command.inputs, self._links)
        return min(changed.intersection([*named, *inputs]), default=None)

    def _held_only_suites(self, path: str) -> bool:
        """Whether that was so before the change too. Removing an override affects its cells."""
        folders = list(PurePosixPath(path).parents)[:-1]
        in_submodule = any(os.path.lexists(self._root / each / ".git") for each in folders)
        if self._ref is None or in_submodule:
            return False
        try:
            if path not in self._files_before:
                return True
            data = git_bytes(self._root, "cat-file", "blob", f"{self._base}:./{path}")
            return len(data) <= MAX_INCLUDED_BYTES and read_file(data, path).holds_only_suites
        except UsageError:
            return False

    @cached_property
    def _base(self) -> str:
        assert self._ref is not None
        return merge_base(self._root, self._ref)

    @cached_property
    def _files_before(self) -> frozenset[str]:
        return frozenset(git_list(self._root, "ls-tree", "-rz", "--name-only", self._base))
