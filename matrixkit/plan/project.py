"""A project: its config, its source and its cells."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matrixkit.config.document import Scalar
from matrixkit.config.file import Config, MainFile, build_config, find_config, load_main_file
from matrixkit.config.generator import GeneratorRunner, run_once
from matrixkit.config.habits import misread
from matrixkit.config.include import Generator
from matrixkit.config.included import masking_outputs
from matrixkit.config.layer import PLACES, Entry, Layer, read_assignment
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError, suggest
from matrixkit.model.gc import without_garbage_collection
from matrixkit.model.settings import Keep, Pool
from matrixkit.plan.discover import link_warnings
from matrixkit.plan.expand import Planner
from matrixkit.plan.host_variables import refuse_secrets
from matrixkit.plan.includes import read_included
from matrixkit.source.listing import STATE_FOLDER, Listing, list_source


@dataclass(frozen=True)
class ProjectContext:
    """What a run needs of its project. A recorded cell can be run with no more than a folder."""

    root: Path
    pools: Mapping[str, Pool]
    max_parallel: int | None = None
    # Without it, nothing is removed.
    keep: Keep | None = None
    cells: Collection[Cell] = ()
    source: Listing | None = None
    # About the config.
    warnings: tuple[str, ...] = ()
    # The repository that holds snapshots.
    registry: str | None = None

    @property
    def state(self) -> Path:
        """The one folder of the checkout that matrixkit writes to."""
        return self.root / STATE_FOLDER


@dataclass(frozen=True)
class Project:
    root: Path
    config_name: str
    config: Config
    source: Listing
    planner: Planner
    cells: dict[str, Cell]

    @property
    def context(self) -> ProjectContext:
        config, cells = self.config, self.cells.values()
        return ProjectContext(
            self.root,
            config.accelerators,
            config.max_parallel,
            config.keep,
            cells,
            self.source,
            self.warnings,
            config.registry,
        )

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        of_includes = (text for each in self.config.included for text in each.warnings)
        discoveries = (suite.discovery for suite in self.config.suites if suite.discovery)
        of_links = (text for each in discoveries for text in link_warnings(each, self.source))
        return (*of_includes, *misread(self.config.layers, self.config.suites), *of_links)

    @property
    def state(self) -> Path:
        return self.root / STATE_FOLDER

    def altered(
        self, ids: Iterable[str], assignments: Sequence[str], runtime: str | None
    ) -> list[Cell]:
        """Return the cells with `--set` and `--runtime` applied."""
        layers = self.last_layers(assignments, runtime)
        return [self.planner.cell(each, layers) if layers else self.cells[each] for each in ids]

    def last_layers(self, assignments: Sequence[str], runtime: str | None) -> list[Layer]:
        layers = [read_assignment(assignment) for assignment in assignments]
        refuse_secrets(layers, self.config, self.cells.values())
        if runtime is not None:
            if runtime not in self.config.runtimes:
                raise UsageError(
                    f"--runtime: there is no runtime {runtime!r}",
                    suggest(runtime, self.config.runtimes),
                )
            # Else a suite's own image would keep its cells away from where they were sent.
            place = {k: entry for k, entry in self.config.runtimes[runtime].items() if k in PLACES}
            layers = [place, *layers, {"runtime": Entry("runtime", Scalar("--runtime", runtime))}]
        return layers


def config_path(given: str | Path | None) -> Path:
    path = Path(given) if given else find_config(Path.cwd())
    return path.parent.resolve() / path.name


def load_project(given: str | Path | None = None, run: GeneratorRunner = run_once) -> Project:
    """Load the config and resolve every cell, so that a fault anywhere is found at once."""
    path = config_path(given)
    with without_garbage_collection():
        return _project(path, load_main_file(path), run)


def load_context_without_generators(given: str | Path | None = None) -> ProjectContext:
    """Load what the rerun of a recorded cell needs. Only a fault in the main file is an error.

    Where the cells cannot be known, there is no `keep`, which would remove their last passes.
    """
    path = config_path(given)
    with without_garbage_collection():
        main = load_main_file(path)
        if not _generators(main):
            with suppress(UsageError):
                return _project(path, main, run_once).context
        config = build_config(main)
    return ProjectContext(
        path.parent, config.accelerators, config.max_parallel, registry=config.registry
    )


def _project(path: Path, main: MainFile, run: GeneratorRunner) -> Project:
    outputs = {each.script: run(each, path.parent) for each in _generators(main)}
    # After the commands, which may write files that their suites run.
    source = list_source(path.parent)
    with masking_outputs(main.includes):
        config = build_config(main, read_included(main.includes, outputs, source, path))
        planner = Planner(config, source)
        cells = planner.cells()
    refuse_secrets(config.layers, config, cells.values())
    return Project(path.parent, path.name, config, source, planner, cells)


def _generators(main: MainFile) -> list[Generator]:
    return [each for each in main.includes if isinstance(each, Generator)]
