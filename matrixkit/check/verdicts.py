"""Whether a cell's script can fail: follow it with no launch failing, with all, and with each."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from matrixkit.check.findings import Place, Problem, Rule, Written
from matrixkit.check.programs import Role, program_name, python_script
from matrixkit.check.python import ignores_arguments, only_prints
from matrixkit.check.shell import Shell
from matrixkit.check.slips import crlf, has_crlf, reads_negated_status, slips
from matrixkit.check.state import ROOT, UNKNOWN, Context, Process, State, Text
from matrixkit.check.syntax import Site, Source, parse
from matrixkit.check.texts import Elsewhere, Texts
from matrixkit.check.trial import Launch, Loss, TooIntricateError, Trial
from matrixkit.model.cell import Cell
from matrixkit.model.defect import Defect, DefectKind
from matrixkit.model.settings import Settings
from matrixkit.model.shell import script

_MAX_TRIALS = 40
_WRITE_IT = "make it run the example, or give the cell a skip with the reason"
_CHECK_IT = "end the handler with 'exit 1', or keep the status and exit with it at the end"
_LOSSES = {
    Loss.PIPE: (
        "is piped without pipefail, so only the last command's status counts",
        "add 'set -o pipefail' to the script, and run it with bash",
    ),
    Loss.CARRIED_ON: (
        "can fail unnoticed: without -e, the script carries on",
        "add 'set -e' at the top of the script, or '|| exit' after the command",
    ),
    Loss.IN_CONDITION: (
        "can fail unnoticed: -e is off in whatever is called from if, !, && or ||",
        "add '|| return' or '|| exit' after the command",
    ),
    Loss.AND_LIST: (
        "can fail unnoticed: -e overlooks all but the last command of an && list",
        "put each command on its own line, or end the list with '|| exit'",
    ),
    Loss.HANDLED: ("has its failure caught, and the script still exits 0", _CHECK_IT),
    Loss.BACKGROUND: (
        "runs in the background, and nothing collects its status",
        'keep its id with pid=$!, then wait "$pid"',
    ),
    Loss.BARE_WAIT: (
        "runs in the background, and a bare 'wait' always succeeds",
        'keep each id with pid=$!, then wait "$pid" for each',
    ),
    Loss.SUBSTITUTION: (
        "runs inside $(...) in another command, which hides its status",
        "assign the output to a variable, on a line of its own",
    ),
}


@dataclass
class Verdict:
    problems: list[Problem] = field(default_factory=list)
    # The script files that the cell runs.
    reached: set[str] = field(default_factory=set)
    has_blind_spot: bool = False
    # Why some of it could not be judged.
    unread: list[tuple[Site | Written, str]] = field(default_factory=list)


class Examiner:
    def __init__(self, cell: Cell, settings: Settings, texts: Texts) -> None:
        self._cell = cell
        self._settings = settings
        self._texts = Elsewhere(texts.files.root) if settings.ref or settings.repo else texts
        self._verdict = Verdict()
        self._steps = 0
        steps = [command for step in settings.setup for command in step.run]
        targets = [*(mount.target for mount in settings.mounts), *settings.caches.values()]
        self._made = "\n".join([*steps, *settings.preflight, *targets])

    def verdict(self) -> Verdict:
        settings, verdict = self._settings, self._verdict
        if settings.shell == "pwsh":
            verdict.has_blind_spot = True
            verdict.unread.append((Written("run"), "it is PowerShell"))
            return verdict
        try:
            for step in settings.setup:
                self._survey(self._follow(step.run, ".", lambda _: False))
            if settings.shell == "python":
                verdict.problems += self._of_python("\n".join(settings.run))
                return verdict
            if settings.preflight:
                self._survey(self._follow(settings.preflight, settings.workdir, lambda _: False))
            clean = self._run(lambda _: False)
            self._survey(clean)
            verdict.problems += self._of_run(clean)
            if clean.has_blind_spot and isinstance(self._texts, Elsewhere):
                verdict.unread.append((Written("run"), "its scripts are not the work tree's"))
        except (TooIntricateError, RecursionError):
            verdict.has_blind_spot = True
            verdict.unread.append((Written("run"), "it has too many paths to follow"))
        return verdict

    def _run(self, fails: Callable[[Launch], bool]) -> Trial:
        return self._follow(self._settings.run, self._settings.workdir, fails, self._settings.args)

    def _follow(
        self,
        commands: Sequence[str],
        workdir: str,
        fails: Callable[[Launch], bool],
        args: tuple[str, ...] = (),
    ) -> Trial:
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
        trial = Trial(fails, steps=self._steps)
        shell = Shell(self._texts, trial, pipefail=settings.pipefail, made=self._made)
        trial.ends = shell.start(state, Context(parse(text), Process(UNKNOWN, set(variables))))
        self._steps = trial.steps
        return trial

    def _survey(self, trial: Trial) -> None:
        verdict = self._verdict
        verdict.has_blind_spot |= trial.has_blind_spot
        for source in trial.sources:
            verdict.reached.update([source.path] if source.path else [])
            verdict.problems += slips(source)
            if source.root.has_error:
                verdict.unread.append((_first_error(source), "the shell parser stops here"))

    def _of_run(self, clean: Trial) -> Iterator[Problem]:
        if defect := self._cell.script_defect:
            yield _defect_problem(defect)
            return
        for site, path in clean.absent.items():
            yield self._absent(site, path)
        if any(source.path and has_crlf(source.text) for source in clean.sources):
            return
        if not clean.launches:
            if clean.is_green:
                yield self._idle(clean)
            return
        yield from self._unread_args(clean)
        # A script that is red when all goes well expects something to fail.
        if not all(end.status for end in clean.ends):
            yield from self._lost_failures(clean)

    def _absent(self, site: Site, path: str) -> Problem:
        is_ignored = self._texts.on_disk(path) is not None
        return Problem(
            Rule.ABSENT_SCRIPT,
            site,
            f"{path} is {'ignored by git' if is_ignored else 'not in the source'}",
            "what it should test never runs",
            "add it to git" if is_ignored else "correct the path, or the cell's workdir",
        )

    def _idle(self, clean: Trial) -> Problem:
        files = [source for source in clean.sources if source.path]
        where = Place(files[0].path) if files and files[0].path else Written("run")
        if not files and self._cell.path in self._texts.files.file_set:
            where = Place(self._cell.path)
        called = ", ".join(str(source.path) for source in files[1:])
        subject = f"the script, with what it calls ({called})," if called else "the script"
        why = "the cell passes without running any of the project's code"
        if clean.installs:
            return Problem(Rule.ONLY_INSTALLS, where, f"{subject} only installs", why, _WRITE_IT)
        if files and all(n.type == "comment" for n in files[0].root.named_children):
            return Problem(Rule.EMPTY_SCRIPT, where, "the script has no command", why, _WRITE_IT)
        return Problem(Rule.ONLY_ECHOES, where, f"{subject} only echoes", why, _WRITE_IT)

    def _of_python(self, text: str) -> Iterator[Problem]:
        if only_prints(text):
            yield self._idle(Trial(lambda _: False))
        elif self._settings.args and ignores_arguments(text):
            yield _deaf(Written("run"), "sys.argv")

    def _unread_args(self, clean: Trial) -> Iterator[Problem]:
        args = set(self._settings.args)
        for launch in clean.launches:
            at = python_script(launch.words)
            is_deaf = at and launch.words[at + 1 :] in clean.deaf.values()
            if args <= set(launch.words) and not is_deaf:
                return
        for path, given in clean.deaf.items():
            if args <= set(given):
                yield _deaf(Place(path), "sys.argv" if path.endswith(".py") else '"$@"')

    def _lost_failures(self, clean: Trial) -> Iterator[Problem]:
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
        for launch in [*suspects.values()][::-1][:_MAX_TRIALS]:
            trial = self._run(_failing(launch, usual))
            if not trial.is_green or not any(end.has_failed for end in trial.ends):
                continue
            loss, site = trial.loss or (Loss.HANDLED, launch.site)
            if (site, loss) in reported or not (cannot_fail or _is_accidental(launch, loss, site)):
                continue
            reported.add((site, loss))
            # That has a finding of its own.
            if not reads_negated_status(site):
                yield _lost(launch, loss, site, why)


def _defect_problem(defect: Defect) -> Problem:
    """Report a script that discovery has already found unable to run."""
    if defect.kind is DefectKind.CRLF:
        return crlf(defect.script)
    rule = Rule.EMPTY_SCRIPT if defect.kind is DefectKind.EMPTY else Rule.ABSENT_SCRIPT
    what = str(defect._replace(script="the script"))
    return Problem(rule, Place(defect.script), what, "the cell fails without starting", _WRITE_IT)


def _failing(suspect: Launch, usual: set[Site]) -> Callable[[Launch], bool]:
    """Its retries fail too, and so does whatever is launched only to make up for it."""

    def fails(launch: Launch) -> bool:
        if launch.site != suspect.site:
            return launch.site not in usual
        return launch.retried or (launch.words, launch.items) == (suspect.words, suspect.items)

    return fails


def _is_accidental(launch: Launch, loss: Loss, site: Site) -> bool:
    """Where a cell can fail, probes, servers and `|| true` are taken to be meant."""
    if launch.role is Role.OTHER or loss in (Loss.BACKGROUND, Loss.SUBSTITUTION):
        return False
    if loss is not Loss.HANDLED:
        return True
    rest = site.source.text.encode(errors="replace")[site.offset :].replace(b"\\\n", b"")
    is_meant = b"||true" in rest.partition(b"\n")[0].replace(b" ", b"").replace(b"||:", b"||true")
    return launch.role is Role.RUNNER and not is_meant


def _lost(launch: Launch, loss: Loss, site: Site, why: str) -> Problem:
    what, fix = _LOSSES[loss]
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


def _deaf(where: Place | Written, reader: str) -> Problem:
    return Problem(
        Rule.UNREAD_ARGS,
        where,
        "the script never reads the args that it is given",
        "it runs with its own defaults, whatever the config says",
        f"pass {reader} on to the program, or remove args",
    )


def _first_error(source: Source) -> Site:
    node = source.root
    while child := next((each for each in node.children if each.has_error), None):
        node = child
    return source.at(node)
