"""Whether a cell's script can fail: follow it with no launch failing, with all, and with each."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from matrixkit.check.findings import Location, Problem, Rule, SettingRef
from matrixkit.check.lint_rules import crlf_problem, has_crlf, lint, reads_negated_status
from matrixkit.check.programs import (
    Role,
    ignores_arguments,
    only_prints,
    program_name,
    python_script,
)
from matrixkit.check.shell import Shell
from matrixkit.check.simulation import Launch, Loss, Simulation, TooComplexError
from matrixkit.check.source_reader import SourceReader, UnavailableSource
from matrixkit.check.state import ROOT, UNKNOWN, Context, Process, State, Text
from matrixkit.check.syntax import Site, Source, parse
from matrixkit.model.cell import Cell
from matrixkit.model.defect import Defect, DefectKind
from matrixkit.model.settings import Settings
from matrixkit.model.shell import script

_MAX_SIMULATIONS = 40
_IDLE_FIX = "make it run the example, or give the cell a skip with the reason"


@dataclass
class Analysis:
    problems: list[Problem] = field(default_factory=list)
    # The script files that the cell runs.
    reached: set[str] = field(default_factory=set)
    has_blind_spot: bool = False
    # Why some of it could not be judged.
    unread: list[tuple[Site | SettingRef, str]] = field(default_factory=list)


class Analyzer:
    def __init__(self, cell: Cell, settings: Settings, reader: SourceReader) -> None:
        self._cell = cell
        self._settings = settings
        is_elsewhere = settings.ref or settings.repo
        self._reader = UnavailableSource(reader.files.root) if is_elsewhere else reader
        self._analysis = Analysis()
        self._steps = 0
        steps = [command for step in settings.setup for command in step.run]
        targets = [*(mount.target for mount in settings.mounts), *settings.caches.values()]
        self._setup_text = "\n".join([*steps, *settings.preflight, *targets])

    def analyze(self) -> Analysis:
        settings, analysis = self._settings, self._analysis
        if settings.shell == "pwsh":
            analysis.has_blind_spot = True
            analysis.unread.append((SettingRef("run"), "it is PowerShell"))
            return analysis
        try:
            for step in settings.setup:
                self._collect(self._follow(step.run, ".", lambda _: False))
            if settings.shell == "python":
                analysis.problems += self._python_problems("\n".join(settings.run))
                return analysis
            if settings.preflight:
                self._collect(self._follow(settings.preflight, settings.workdir, lambda _: False))
            clean = self._run(lambda _: False)
            self._collect(clean)
            analysis.problems += self._run_problems(clean)
            if clean.has_blind_spot and isinstance(self._reader, UnavailableSource):
                analysis.unread.append((SettingRef("run"), "its scripts are not the work tree's"))
        except (TooComplexError, RecursionError):
            analysis.has_blind_spot = True
            analysis.unread.append((SettingRef("run"), "it has too many paths to follow"))
        return analysis

    def _run(self, fails: Callable[[Launch], bool]) -> Simulation:
        return self._follow(self._settings.run, self._settings.workdir, fails, self._settings.args)

    def _follow(
        self,
        commands: Sequence[str],
        workdir: str,
        fails: Callable[[Launch], bool],
        args: tuple[str, ...] = (),
    ) -> Simulation:
        settings = self._settings
        variables: dict[str, Text] = {
            **dict.fromkeys((*settings.pass_env, *settings.secrets), UNKNOWN),
            **settings.env,
            **self._cell.variables,
            "MATRIXKIT_WORKSPACE": ROOT,
        }
        folder = posixpath.normpath(f"{ROOT}/{workdir}")
        state = State(variables, args, folder, errexit=True, pipefail=settings.pipefail)
        text = script(commands, "bash", pipefail=settings.pipefail, args=args).text
        simulation = Simulation(fails, steps=self._steps)
        shell = Shell(
            self._reader, simulation, pipefail=settings.pipefail, setup_text=self._setup_text
        )
        simulation.ends = shell.start(state, Context(parse(text), Process(UNKNOWN, set(variables))))
        self._steps = simulation.steps
        return simulation

    def _collect(self, simulation: Simulation) -> None:
        analysis = self._analysis
        analysis.has_blind_spot |= simulation.has_blind_spot
        for source in simulation.sources:
            analysis.reached.update([source.path] if source.path else [])
            analysis.problems += lint(source)
            if source.root.has_error:
                analysis.unread.append((_first_error(source), "the shell parser stops here"))

    def _run_problems(self, clean: Simulation) -> Iterator[Problem]:
        if defect := self._cell.script_defect:
            yield _defect_problem(defect)
            return
        for site, path in clean.absent.items():
            yield self._absent(site, path)
        if any(source.path and has_crlf(source.text) for source in clean.sources):
            return
        if not clean.launches:
            if clean.is_green:
                yield self._runs_nothing(clean)
            return
        yield from self._ignored_args(clean)
        # A script that is red when all goes well expects something to fail.
        if not all(end.status for end in clean.ends):
            yield from self._lost_failures(clean)

    def _absent(self, site: Site, path: str) -> Problem:
        is_ignored = self._reader.on_disk(path) is not None
        return Problem(
            Rule.ABSENT_SCRIPT,
            site,
            f"{path} is {'ignored by git' if is_ignored else 'not in the source'}",
            "what it should test never runs",
            "add it to git" if is_ignored else "correct the path, or the cell's workdir",
        )

    def _runs_nothing(self, clean: Simulation) -> Problem:
        files = [source for source in clean.sources if source.path]
        where = Location(files[0].path) if files and files[0].path else SettingRef("run")
        if not files and self._cell.path in self._reader.files.file_set:
            where = Location(self._cell.path)
        called = ", ".join(str(source.path) for source in files[1:])
        subject = f"the script, with what it calls ({called})," if called else "the script"
        why = "the cell passes without running any of the project's code"
        if clean.installs:
            return Problem(Rule.ONLY_INSTALLS, where, f"{subject} only installs", why, _IDLE_FIX)
        if files and all(n.type == "comment" for n in files[0].root.named_children):
            return Problem(Rule.EMPTY_SCRIPT, where, "the script has no command", why, _IDLE_FIX)
        return Problem(Rule.ONLY_ECHOES, where, f"{subject} only echoes", why, _IDLE_FIX)

    def _python_problems(self, text: str) -> Iterator[Problem]:
        if only_prints(text):
            yield self._runs_nothing(Simulation(lambda _: False))
        elif self._settings.args and ignores_arguments(text):
            yield _ignored_args_problem(SettingRef("run"), "sys.argv")

    def _ignored_args(self, clean: Simulation) -> Iterator[Problem]:
        args = set(self._settings.args)
        for launch in clean.launches:
            at = python_script(launch.words)
            ignores_args = at and launch.words[at + 1 :] in clean.ignored_args.values()
            if args <= set(launch.words) and not ignores_args:
                return
        for path, given in clean.ignored_args.items():
            if args <= set(given):
                argv = "sys.argv" if path.endswith(".py") else '"$@"'
                yield _ignored_args_problem(Location(path), argv)

    def _lost_failures(self, clean: Simulation) -> Iterator[Problem]:
        # Unknown programs are taken for helpers, unless there is nothing else.
        known = [each for each in clean.launches if each.role is not Role.OTHER]
        suspects = {launch.site: launch for launch in reversed(known or clean.launches)}
        cannot_fail = self._run(lambda _: True).is_green
        usual = {launch.site for launch in clean.launches}
        settings = self._settings
        why = "the cell stays green when that command fails"
        if cannot_fail and not (settings.expect or settings.forbid or settings.metrics):
            why = "the cell cannot fail: it stays green even if all that it launches fails"
        reported = set()
        for launch in [*suspects.values()][::-1][:_MAX_SIMULATIONS]:
            simulation = self._run(_failing(launch, usual))
            if not simulation.is_green or not any(end.has_failed for end in simulation.ends):
                continue
            loss, site = simulation.loss or (Loss.HANDLED, launch.site)
            if (site, loss) in reported or not (cannot_fail or _is_accidental(launch, loss, site)):
                continue
            reported.add((site, loss))
            # That has a finding of its own.
            if not reads_negated_status(site):
                yield _lost_failure_problem(launch, loss, site, why)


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
