"""Finding, in a failed job's output, the error that explains it."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from matrixkit.agent.masking import Secrets
from matrixkit.judge.context import RankNote
from matrixkit.judge.excerpt import Excerpt, around_match, masked_text
from matrixkit.judge.logs import phrases, quoting
from matrixkit.judge.logs.findings import Finding
from matrixkit.judge.logs.first_error import LogErrors
from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import PIPE_MESSAGE, Line, split_lines
from matrixkit.judge.logs.log_pieces import TAIL_BYTES
from matrixkit.judge.logs.ranks import rank_of
from matrixkit.judge.search import Findings, Query, search
from matrixkit.model.errors import MachineError, StoppedError
from matrixkit.model.settings import LogRule
from matrixkit.model.text import one_line

LED_TO = ", which led to "


@dataclass(frozen=True)
class Evidence:
    """All of its text is masked."""

    # The error, or else the last line.
    line: str | None
    rule: LogRule | None = None
    # One of the user's rules that had to be given up.
    too_slow: Query | None = None
    # Where a pipe hid the failure, and what to do if that was meant.
    pipe: str | None = None
    is_error: bool = False
    rank: int | None = None
    frame: str | None = None
    # What the error was turned into on its way up.
    effects: tuple[str, ...] = ()
    excerpt: tuple[str, ...] = ()

    @property
    def reason(self) -> str | None:
        if not self.line:
            return self.line
        return LED_TO.join([with_place(self.line, self.rank, self.frame), *self.effects])


def with_place(message: str, rank: int | str | None, frame: str | None) -> str:
    """Such as `KeyError: 'tail' (rank 1, train.py:52 in step)`."""
    place = ", ".join(filter(None, [None if rank is None else f"rank {rank}", frame]))
    return f"{message} ({place})" if place else message


class Output:
    """What a job printed, or the pieces of it that matter. `workspace` is as for `describe`."""

    def __init__(
        self,
        pieces: Sequence[Excerpt],
        secrets: Secrets,
        workspace: str = "",
        ranks: Sequence[RankNote] = (),
    ) -> None:
        last = pieces[-1]
        self._tail = last._replace(start=max(last.start, last.end - TAIL_BYTES))
        self._secrets = secrets
        self._workspace = workspace
        self._ranks = ranks
        self._lines = split_lines(pieces)
        self._errors = LogErrors(self._lines)

    def evidence(
        self, user_rules: Sequence[LogRule], cancel: threading.Event | None = None
    ) -> Evidence:
        """Explain why the job failed."""
        messages = PIPE_MESSAGE.findall(self._tail.unmasked)
        pipe = one_line(self._secrets.mask_text(messages[-1]), 500) if messages else None
        found = self._errors.first()
        matches = _search(user_rules, self._tail.unmasked, cancel)
        evidence = self._by_user_rules(user_rules, matches, found)
        if evidence is None and found:
            evidence = self._described(found)
        # With no error to show, a writer whose reader stopped early has only cut-off output.
        is_cut_off = found is None or "BrokenPipe" in found.error.title
        if pipe and "stopped early" in pipe and is_cut_off and not (evidence and evidence.rule):
            return Evidence(pipe, too_slow=matches.too_slow)
        evidence = evidence or self._last_line()
        if evidence is None:
            return Evidence(pipe, too_slow=matches.too_slow)
        return replace(evidence, too_slow=matches.too_slow, pipe=pipe)

    def first_error(self) -> Finding | None:
        return self._errors.first()

    def first_uncaught(self) -> Evidence | None:
        found = self._errors.first_uncaught()
        return self._described(found) if found else None

    def last_crash(self) -> Evidence | None:
        found = self._errors.last_crash()
        return self._described(found) if found else None

    def _described(self, found: Finding) -> Evidence:
        error, secrets = found.error, self._secrets
        frame = quoting.own_frame(error)
        return Evidence(
            quoting.message_of(error, found.rule, secrets),
            found.rule,
            is_error=True,
            rank=rank_of(error, self._lines, self._ranks),
            frame=quoting.place_of(frame, self._workspace, secrets) if frame else None,
            effects=quoting.effects_of(error, found.rule, secrets),
            excerpt=quoting.lines_around(error, self._lines, secrets),
        )

    def _last_line(self) -> Evidence | None:
        last = self._errors.last_line()
        if last is None:
            return None
        return Evidence(one_line(last.quote_whole(self._secrets)), excerpt=self._around(last))

    def _around(self, line: Line) -> tuple[str, ...]:
        return quoting.lines_around(LogError(line, Fate.MENTIONED), self._lines, self._secrets)

    def _by_user_rules(
        self, rules: Sequence[LogRule], matches: Findings, found: Finding | None
    ) -> Evidence | None:
        for rule in reversed(rules):
            for match in matches.found.get(("log_rules", rule.pattern), []):
                start, end = self._tail.start + match.start, self._tail.start + match.end
                line = self._line_at(start)
                if line and rule.fault != "code" and self._would_excuse_the_code(line, found):
                    continue
                quoted = masked_text(around_match(self._tail.text, start, end), self._secrets)
                evidence = Evidence(None, excerpt=self._around(line) if line else ())
                if line and found and found.error.first <= line.index <= found.error.last:
                    evidence = replace(self._described(Finding(found.error)), effects=())
                return replace(evidence, line=one_line(quoted), rule=rule, is_error=True)
        return None

    def _line_at(self, offset: int) -> Line | None:
        in_tail = (line for line in reversed(self._lines) if line.piece.text is self._tail.text)
        return next((line for line in in_tail if line.start <= offset), None)

    def _would_excuse_the_code(self, line: Line, found: Finding | None) -> bool:
        if self._errors.has_assertion_after(line.index):
            return True
        # After any other error, the line may be more of its message, or a script's word on it.
        is_bug = found is not None and phrases.BUG.match(found.error.title)
        return bool(found and is_bug and found.error.last < line.index)


def _search(rules: Sequence[LogRule], text: str, cancel: threading.Event | None) -> Findings:
    # Later layers are more specific, so their rules go first.
    queries = [("log_rules", rule.pattern) for rule in reversed(rules)]
    try:
        return search(queries, [PIPE_MESSAGE.sub(_blank, text).encode()], cancel)
    except (StoppedError, MachineError, OSError):
        # The job has failed, whatever the rules would have called it.
        return Findings()


def _blank(found: re.Match[str]) -> str:
    return "\n" * len(found[0])
