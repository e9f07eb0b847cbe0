"""An error with the rule that applies to it, and whether it may be a cause at all."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from matrixkit.judge.logs import phrases, rules
from matrixkit.judge.logs.downloads import context_of
from matrixkit.judge.logs.log_error import Fate, LogError
from matrixkit.judge.logs.log_lines import Line
from matrixkit.judge.logs.outages import trouble_in
from matrixkit.model.settings import LogRule

_WAITS = re.compile(
    r"all_?(?:reduce|gather|to_?all)|reduce_scatter|broadcast|barrier|\brecv|\.wait\(|\bwait$"
    r"|init_process_group|rendezvous",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Finding:
    error: LogError
    rule: LogRule | None = None

    @classmethod
    def of(cls, error: LogError, lines: Sequence[Line]) -> Finding:
        if phrases.ASSERTION.match(error.chain[-1].title):
            return cls(error)
        # An earlier link that a library turned into another error may be of any class.
        links = [each for each in error.chain if not phrases.BUG.match(each.title)]
        if not links:
            return cls(error, rules.rule_for(error.title))
        # Each link is cut, so that a long one cannot crowd out the others.
        text = "\n".join(each.message[: 4000 // len(links)] for each in links)
        return cls(error, rules.rule_for(text, context_of(error, lines)))

    @property
    def blames_code(self) -> bool:
        return self.rule is None or self.rule.fault == "code"

    @property
    def is_transient(self) -> bool:
        return self.rule is not None and self.rule.fault == "transient"

    @cached_property
    def is_consequence(self) -> bool:
        """Whether it only passes on, or follows from, a failure somewhere else."""
        if self.rule and self.rule.cause != "nccl":
            return False
        return self.blames_peer or phrases.is_consequence(self._opening)

    @cached_property
    def blames_peer(self) -> bool:
        """Whether it says that another process of the job did not answer."""
        text = self._opening
        if phrases.OWN_FAULT.search(text):
            return False
        if phrases.BUG.match(text):
            return bool(phrases.ASSERTION.match(text) and phrases.PEER.search(text))
        if self.error.fate is Fate.MENTIONED:
            return bool(phrases.PEER.search(text) or "NCCL" in self.error.line.raw)
        return bool(phrases.PEER.search(text) or trouble_in(text))

    @property
    def was_waiting(self) -> bool:
        """Whether it came of waiting for other ranks, whatever its words are."""
        if self.rule or re.match(r"ValueError", self.error.title):
            return False
        calls = [f"{frame.code} {frame.function}" for frame in self.error.frames[-2:]]
        return not phrases.BUG.match(self.error.title) and any(map(_WAITS.search, calls))

    @property
    def _opening(self) -> str:
        title, more = self.error.title[:600], self.error.more
        is_bare = len(title) < 40 and title.endswith(":")
        return f"{title} {more[0].text[:600]}" if is_bare and more else title
