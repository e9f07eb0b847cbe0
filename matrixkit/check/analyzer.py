"""Whether a cell's script can fail: follow it with no launch failing, with all, and with each."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from matrixkit.check.budget import Budget, TooComplexError
from matrixkit.check.findings import Location, Place, Problem, Rule, SettingRef
from matrixkit.check.lint_rules import crlf_problem, has_crlf, lint, reads_negated_status
from matrixkit.check.programs import (
    Role,
    ignores_arguments,
    only_prints,
    program_name,
    python_script,
)
from matrixkit.check.scripts import CellScript, main_scripts, preparing_scripts, side_scripts
from matrixkit.check.shell import Shell
from matrixkit.check.simulation import Launch, Loss, Simulation
from matrixkit.check.simulation_cache import SimulationCache
from matrixkit.check.source_reader import SourceReader, UnavailableSource
from matrixkit.check.state import UNKNOWN, Context, Process, State, Text
from matrixkit.model.cell import Cell
from matrixkit.model.defect import Defect, DefectKind
from matrixkit.model.settings import DEFAULT_WORKSPACE, Settings
from matrixkit.model.shell import script
from matrixkit.model.syntax import Site, Source, parse

_MAX_SIMULATIONS = 40
_IDLE_FIX = "make it run the example, or give the cell a skip with the reason"
# Each script, with its simulation in which nothing fails.
_Followed = dict[CellScript, Simulation]


@dataclass
class Analysis:
    problems: list[Problem] = field(default_factory=list)
    # The script files that the cell runs.
    reached: set[str] = field(default_factory=set)
    has_blind_spot: bool = False
    # Why some of it could not be judged.
    unread: list[tuple[Place, str]] = field(default_factory=list)


class Analyzer:
    def __init__(
        self,
        cell: Cell,
        settings: Settings,
        reader: SourceReader,
        simulations: SimulationCache | None = None,
    ) -> None:
        """Analyzers with the same `reader` can share `simulations`."""
        self._cell = cell
        self._settings = settings
        is_elsewhere = settings.ref or settings.repo
        self._reader = UnavailableSource(reader.files.root) if is_elsewhere else reader
        self._simulations = simulations or SimulationCache()
        self._analysis = Analysis()
        self._budget = Budget(self._simulations.given_up)
        steps = [command for step in settings.setup for command in step.run]
        targets = [*(mount.target for mount in settings.mounts), *settings.caches.values()]
        self._setup_text = "\n".join([*steps, *settings.preflight, *targets])
        self._main = main_scripts(settings)
        # Where a problem of the whole cell is reported.
        self._whole = SettingRef("steps" if settings.steps else "run")

    def analyze(self) -> Analysis:
        settings, analysis = self._settings, self._analysis
        if settings.shell == "pwsh":
            self._leave_unread("it is PowerShell")
            return analysis
        if settings.refusal and not self._main:
            self._leave_unread("a variable that its settings name is not set")
            return analysis
        try:
            for each in preparing_scripts(settings):
                self._lint(each, self._follow_shared(each))
            if settings.shell == "python":
                analysis.problems += self._python_problems()
                return analysis
            side = self._follow_and_lint(side_scripts(settings))
            main = self._follow_and_lint(self._main)
            analysis.problems += self._run_problems(main, side)
            is_blind = any(clean.has_blind_spot for clean in (*main.values(), *side.values()))
            if is_blind and isinstance(self._reader, UnavailableSource):
                analysis.unread.append((self._whole, "its scripts are not the work tree's"))
        except (TooComplexError, RecursionError) as error:
            why = error if isinstance(error, TooComplexError) else TooComplexError()
            self._leave_unread(str(why))
        return analysis

    def _leave_unread(self, why: str) -> None:
        self._analysis.has_blind_spot = True
        self._analysis.unread.append((self._whole, why))

    def _start(self, followed: CellScript) -> State:
        settings = self._settings
        # The setting has no effect on the host.
        workspace = settings.workspace if settings.in_container else DEFAULT_WORKSPACE
        variables: dict[str, Text] = {
            **dict.fromkeys((*settings.pass_env, *settings.secrets), UNKNOWN),
            **settings.env,
            **self._cell.variables,
            "MATRIXKIT_WORKSPACE": workspace,
        }
        folder = posixpath.normpath(f"{workspace}/{followed.workdir}")
        return State(
            variables, workspace, folder, followed.args, errexit=True, pipefail=settings.pipefail
        )

    def _follow(self, followed: CellScript, fails: Callable[[Launch], bool]) -> Simulation:
        simulation = Simulation(fails, self._budget)
        start = self._start(followed)
        return _simulate(followed, start, simulation, self._reader, self._setup_text)

    def _follow_shared(self, followed: CellScript) -> Simulation:
        """Follow a script that many cells have, with nothing failing. Its `absent` is not valid."""
        start = self._start(followed)
        is_elsewhere = isinstance(self._reader, UnavailableSource)
        key = (followed, start.workspace, start.pipefail, is_elsewhere)
        follow = partial(_simulate, followed, start, Simulation(_never, Budget()), self._reader, "")
        simulation = self._simulations.simulation(key, start, follow)
        # A cell is checked as far, whether or not it was the first to follow the script.
        self._budget.spend(simulation.budget.steps)
        return simulation

    def _follow_and_lint(self, scripts: Iterable[CellScript]) -> _Followed:
        followed = {}
        for each in scripts:
            followed[each] = self._follow(each, _never)
            self._lint(each, followed[each])
        return followed

    def _lint(self, linted: CellScript, clean: Simulation) -> None:
        """Lint all that a script reaches when nothing fails."""
        analysis = self._analysis
        analysis.has_blind_spot |= clean.has_blind_spot
        for source in clean.sources:
            analysis.reached.update([source.path] if source.path else [])
            analysis.problems += _placed(linted, lint(source))
            if source.root.has_error:
                where = linted.place(_first_error(source))
                analysis.unread.append((where, "the shell parser stops here"))

    def _run_problems(self, main: _Followed, side: _Followed) -> Iterator[Problem]:
        if defect := self._cell.script_defect:
            yield _defect_problem(defect)
            return
        yield from self._absent_scripts(main, side)
        sources = [source for clean in main.values() for source in clean.sources]
        if any(source.path and has_crlf(source.text) for source in sources):
            return
        if not any(clean.launches for clean in main.values()):
            # A service that crashes or is never ready fails the cell, whatever its client is.
            serves = any(side[each].launches for each in side if each.ref.setting == "services")
            if not serves and all(clean.is_green for clean in main.values()):
                yield self._runs_nothing(sources, any(each.installs for each in main.values()))
            return
        launching = {each: clean for each, clean in main.items() if clean.launches}
        for each, clean in launching.items():
            if each.args or not self._settings.args:
                yield from _ignored_args(each.args, clean)
        yield from self._lost_failures(launching)

    def _absent_scripts(self, main: _Followed, side: _Followed) -> Iterator[Problem]:
        touched = {name for clean in (*main.values(), *side.values()) for name in clean.touched}
        followed = dict(side)
        for each, clean in main.items():
            followed[each] = clean
            # As within one script, whatever has been launched or unpacked may make any file.
            if clean.launches or clean.may_have_unpacked:
                break
        for each, clean in followed.items():
            for site, path in clean.absent.items():
                if posixpath.basename(path) not in touched:
                    yield from _placed(each, [self._absent(site, path)])

    def _absent(self, site: Site, path: str) -> Problem:
        is_ignored = self._reader.on_disk(path) is not None
        return Problem(
            Rule.ABSENT_SCRIPT,
            site,
            f"{path} is {'ignored by git' if is_ignored else 'not in the source'}",
            "what it should test never runs",
            "add it to git" if is_ignored else "correct the path, or the cell's workdir",
        )

    def _runs_nothing(self, sources: Sequence[Source], installs: bool) -> Problem:
        files = [source for source in sources if source.path]
        where = Location(files[0].path) if files and files[0].path else self._whole
        if not files and self._cell.path in self._reader.files.file_set:
            where = Location(self._cell.path)
        called = ", ".join(str(source.path) for source in files[1:])
        subject = f"the script, with what it calls ({called})," if called else "the script"
        why = "the cell passes without running any of the project's code"
        if installs:
            return Problem(Rule.ONLY_INSTALLS, where, f"{subject} only installs", why, _IDLE_FIX)
        if files and all(n.type == "comment" for n in files[0].root.named_children):
            return Problem(Rule.EMPTY_SCRIPT, where, "the script has no command", why, _IDLE_FIX)
        return Problem(Rule.ONLY_ECHOES, where, f"{subject} only echoes", why, _IDLE_FIX)

    def _python_problems(self) -> Iterator[Problem]:
        texts = {each: "\n".join(each.commands) for each in self._main}
        served = ["\n".join(each.run) for each in self._settings.services.values()]
        if all(map(only_prints, (*texts.values(), *served))):
            yield self._runs_nothing([], installs=False)
        # Every step gets the arguments, and one that reads them is enough.
        elif self._settings.args and all(map(ignores_arguments, texts.values())):
            yield _ignored_args_problem(self._whole, "sys.argv")

    def _lost_failures(self, launching: _Followed) -> Iterator[Problem]:
        launches = [launch for clean in launching.values() for launch in clean.launches]
        # Unknown programs are taken for helpers, unless there is nothing else.
        has_known = any(launch.role is not Role.OTHER for launch in launches)
        cannot_fail = all(self._follow(each, lambda _: True).is_green for each in launching)
        for each, clean in launching.items():
            # A script that is red when all goes well expects something to fail.
            if all(end.status for end in clean.ends):
                continue
            known = [launch for launch in clean.launches if launch.role is not Role.OTHER]
            suspects = known if has_known else clean.launches
            for launch, loss, site in self._losses(each, clean, suspects, cannot_fail):
                why = self._why_green(launch, launches, cannot_fail)
                yield from _placed(each, [_lost_failure_problem(launch, loss, site, why)])

    def _losses(
        self, followed: CellScript, clean: Simulation, suspects: list[Launch], cannot_fail: bool
    ) -> Iterator[tuple[Launch, Loss, Site]]:
        """Make each suspect fail in turn, and yield where the script loses its status."""
        by_site = {launch.site: launch for launch in reversed(suspects)}
        usual = {launch.site for launch in clean.launches}
        reported = set()
        for launch in [*by_site.values()][::-1][:_MAX_SIMULATIONS]:
            simulation = self._follow(followed, _failing(launch, usual))
            if not simulation.is_green or not any(end.has_failed for end in simulation.ends):
                continue
            loss, site = simulation.loss or (Loss.HANDLED, launch.site)
            if (site, loss) in reported or not (cannot_fail or _is_accidental(launch, loss, site)):
                continue
            reported.add((site, loss))
            # That has a finding of its own.
            if not reads_negated_status(site):
                yield launch, loss, site

    def _why_green(self, launch: Launch, launches: list[Launch], cannot_fail: bool) -> str:
        settings = self._settings

        def gives_tests(each: Launch) -> bool:
            is_pytest = any(program_name(word) in ("pytest", "py.test") for word in each.words)
            return bool(settings.junit) or (is_pytest and settings.collect_tests)

        if gives_tests(launch):
            return "the cell stays green when that command fails, unless it reports a failed test"
        other_checks = (settings.expect, settings.forbid, settings.metrics, settings.services)
        if cannot_fail and not any(other_checks) and not any(map(gives_tests, launches)):
            return "the cell cannot fail: it stays green even if all that it launches fails"
        return "the cell stays green when that command fails"


def _simulate(
    followed: CellScript,
    start: State,
    simulation: Simulation,
    reader: SourceReader,
    setup_text: str,
) -> Simulation:
    text = script(followed.commands, "bash", pipefail=start.pipefail, args=start.args).text
    shell = Shell(reader, simulation, pipefail=start.pipefail, setup_text=setup_text)
    process = Process(UNKNOWN, set(start.variables))
    simulation.ends = shell.start(start, Context(parse(text), process))
    return simulation


def _never(_: Launch) -> bool:
    return False


def _placed(within: CellScript, problems: Iterable[Problem]) -> Iterator[Problem]:
    return (replace(problem, where=within.place(problem.where)) for problem in problems)


def _ignored_args(given_args: Sequence[str], clean: Simulation) -> Iterator[Problem]:
    args = set(given_args)
    for launch in clean.launches:
        at = python_script(launch.words)
        ignores_args = at and launch.words[at + 1 :] in clean.ignored_args.values()
        if args <= set(launch.words) and not ignores_args:
            return
    for path, given in clean.ignored_args.items():
        if args <= set(given):
            argv = "sys.argv" if path.endswith(".py") else '"$@"'
            yield _ignored_args_problem(Location(path), argv)


def _defect_problem(defect: Defect) -> Problem:
    """Report a script that discovery has already found unable to run."""
    if defect.kind is DefectKind.CRLF:
        return crlf_problem(defect.script)
    rule = Rule.EMPTY_SCRIPT if defect.kind is DefectKind.EMPTY else Rule.ABSENT_SCRIPT
    what = str(defect._replace(script="the script"))
    why = "the cell fails without starting"
    return Problem(rule, Location(defect.script), what, why, _IDLE_FIX)


def _failing(suspect: Launch, usual: set[Site]) -> Callable[[Launch], bool]:
    """Make a launch fail, with its retries and whatever is launched only to make up for it."""

    def fails(launch: Launch) -> bool:
        if launch.site != suspect.site:
            return launch.site not in usual
        return launch.retried or (launch.words, launch.items) == (suspect.words, suspect.items)

    return fails


def _is_accidental(launch: Launch, loss: Loss, site: Site) -> bool:
    """Whether a lost failure looks unintended, unlike a probe, a server or `|| true`."""
    if launch.role is Role.OTHER or loss in (Loss.BACKGROUND, Loss.SUBSTITUTION):
        return False
    if loss is not Loss.HANDLED:
        return True
    rest = site.source.text.encode(errors="replace")[site.offset :].replace(b"\\\n", b"")
    is_meant = b"||true" in rest.partition(b"\n")[0].replace(b" ", b"").replace(b"||:", b"||true")
    return launch.role is Role.RUNNER and not is_meant


def _lost_failure_problem(launch: Launch, loss: Loss, site: Site, why: str) -> Problem:
    what, fix = loss.value
    name = program_name(launch.words[0])
    target = next((w for w in launch.words[1:] if w.endswith((".py", ".sh"))), "")
    command = " ".join(word for word in (name, target) if word and UNKNOWN not in word)
    first_line = site.source.text.partition("\n")[0]
    if loss is Loss.CARRIED_ON and first_line.startswith("#!") and " -e" in first_line:
        fix += "; 'bash FILE' does not read the options on the #! line"
    # Where the same script holds the launch, its line says more than that of the loop around it.
    where = launch.site if launch.site.source is site.source and loss is Loss.CARRIED_ON else site
    rule = Rule.MASKED_PIPE if loss is Loss.PIPE else Rule.IGNORED_STATUS
    return Problem(rule, where, f"{command or 'the command'} {what}", why, fix)


def _ignored_args_problem(where: Location | SettingRef, argv: str) -> Problem:
    return Problem(
        Rule.UNREAD_ARGS,
        where,
        "the script never reads the args that it is given",
        "it runs with its own defaults, whatever the config says",
        f"pass {argv} on to the program, or remove args",
    )


def _first_error(source: Source) -> Site:
    node = source.root
    while child := next((each for each in node.children if each.has_error), None):
        node = child
    return source.at(node)
