"""Mistakes that show in a script's text, wherever in it they are."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from tree_sitter import Node

from matrixkit.check.findings import Location, Problem, Rule
from matrixkit.model.syntax import (
    Site,
    Source,
    and_or_list,
    between,
    descendants,
    statements,
    text_of,
)


@lru_cache(maxsize=4096)
def lint(source: Source) -> tuple[Problem, ...]:
    if source.path and has_crlf(source.text):
        return (crlf_problem(source.path),)
    if source.root.has_error:
        return ()
    return (*_unquoted_versions(source), *_negated_statuses(source))


def has_crlf(text: str) -> bool:
    return text.partition("\n")[0].endswith("\r")


def crlf_problem(path: str) -> Problem:
    return Problem(
        Rule.CRLF_SCRIPT,
        Location(path),
        "the script has Windows (CRLF) line endings",
        "bash takes the CR for part of each line, so it rejects 'set -e' and carries on",
        "save it with LF, and add '*.sh text eol=lf' to .gitattributes",
    )


def _unquoted_versions(source: Source) -> Iterator[Problem]:
    for redirect in descendants(source.root, "file_redirect"):
        sign = next(child.type for child in redirect.children if not child.is_named)
        target = text_of(redirect.child_by_field_name("destination"))
        statement = text_of(redirect.parent)
        installs = re.search(r"\b(?:install|create|add)\b", statement)
        is_bound = target.startswith("=") or (installs and re.fullmatch(r"\d[\d.*]*", target))
        if sign in (">", "<") and is_bound:
            effect = "writes the output to" if sign == ">" else "reads its input from"
            yield Problem(
                Rule.UNQUOTED_VERSION,
                source.at(redirect),
                f"an unquoted {sign}{target} is a redirection",
                f"the shell drops the version bound, and {effect} a file named {target}",
                f"put the requirement in quotes: 'name{sign}{target}'",
            )


def _negated_statuses(source: Source) -> Iterator[Problem]:
    for _, read in _negated_reads(source):
        yield Problem(
            Rule.NEGATED_STATUS,
            source.at(read),
            "$? is read inside 'if !'",
            "there it is always 0, whatever the command's own status was",
            "write 'command || status=$?', then test $status",
        )


def reads_negated_status(site: Site) -> bool:
    """Whether this is the condition of such an `if !`."""
    return any(
        condition.start_byte <= site.offset < condition.end_byte
        for condition, _ in _negated_reads(site.source)
    )


def _negated_reads(source: Source) -> Iterator[tuple[Node, Node]]:
    for clause in descendants(source.root, "if_statement", "elif_clause"):
        conditions = [node for node, _ in statements(between(clause, None, "then"))]
        if not conditions or not and_or_list(conditions[-1])[-1].negated:
            continue
        for statement, _ in statements(between(clause, "then", "elif_clause", "else_clause")):
            first, *others = and_or_list(statement)
            if first.stages and (read := _status_read(first.stages[0].node)):
                yield conditions[-1], read
            # After a mere message, it is still 0.
            elif not others and text_of(statement).startswith(("echo ", "printf ")):
                continue
            break


def _status_read(statement: Node) -> Node | None:
    if statement.type.endswith("_statement") or statement.type == "subshell":
        return None
    # After a substitution, $? is that of the substitution.
    parts = descendants(statement, "special_variable_name", "command_substitution", enter=False)
    first = next((p for p in parts if text_of(p) == "?" or p.type == "command_substitution"), None)
    return first if text_of(first) == "?" else None
