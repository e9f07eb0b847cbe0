"""The manual's command lines parse."""

import re
import shlex

import nox._options
import pytest
from support import manual

from matrixkit.cli import arguments, main
from matrixkit.model.errors import UsageError

_STARTS = re.compile(r"(?:^|[;|(] ?|&& )(?:\$ )?(?:\./dev |python -m )?((?:matrixkit|nox) .*)")
# What a sentence writes in the place of a value that the parser would refuse.
_PLACEHOLDERS = {"FORMAT": "json", "K/N": "1/2", "N": "2", "SHELL": "bash"}


def words_of(line):
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for word in lexer:
        if word[:1] in tuple("|&;<>)"):
            return
        yield _PLACEHOLDERS.get(word, word)


def command_lines(page):
    """Each, and whether it is whole. A sentence may name a command without its arguments."""
    for block in manual.blocks(page, "sh|bash|console|shell|powershell|pwsh"):
        for line in block.replace("\\\n", "").splitlines():
            if found := _STARTS.search(line.strip()):
                yield re.sub(r'(completion \w+)\)"', r"\1", found[1]), True
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for span in re.findall(r"`([^`]+)`", prose):
        if found := _STARTS.match(" ".join(span.split())):
            yield re.sub(r"\[(--[^]]*)\]", r"\1", found[1]), False


def parse(program, *words):
    if program == "matrixkit":
        return main.parse(list(words))
    parser = nox._options.options.parser()
    parser.error = arguments.Parser().error
    given = parser.parse_args(words)
    if given.posargs and any(word.startswith("examples") for word in words):
        main.parse(["run", *(word for word in given.posargs if word != "--")])
    return given


def refusal(line, is_whole=True):
    try:
        parse(*words_of(line))
    except SystemExit as end:
        return end.code or None
    except UsageError as error:
        is_cut_short = re.search("are required|expected (at least )?one argument", error.problem)
        return error.problem if is_whole or not is_cut_short else None
    return None


def test_every_command_line_parses():
    lines = [(page.name, *each) for page in manual.pages() for each in command_lines(page)]
    assert len(lines) > 80
    assert {(page, line): why for page, line, whole in lines if (why := refusal(line, whole))} == {}


@pytest.mark.parametrize(
    "line",
    ["matrixkit run --fast", "matrixkit show", "nox --sesion x", "nox -s examples -- --shard 3/2"],
)
def test_a_wrong_one_would_be_noticed(line):
    assert refusal(line)
