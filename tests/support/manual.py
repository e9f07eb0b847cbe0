"""The parts of the manual that are made from the code. Run this file to write them again."""

import argparse
import json
import re
import textwrap
from pathlib import Path

from matrixkit.cli.helping import EXAMPLES, every_command
from matrixkit.cli.main import build_parser
from matrixkit.config.schema.whole import schema

ROOT = Path(__file__).parents[2]
MARK = "<!-- The rest is made from the parser: python tests/support/manual.py -->\n"
STALE = "run: python tests/support/manual.py"


def pages():
    return [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, languages):
    found = re.findall(rf"```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def generated():
    reference = ROOT / "docs/commands.md"
    commands = list(every_command(build_parser()).items())[1:]
    sections = [line for name, parser in commands for line in _section(name, parser)]
    return {
        ROOT / "docs/matrixkit.schema.json": json.dumps(schema(), indent=1) + "\n",
        reference: reference.read_text().split(MARK)[0] + MARK + "\n".join(sections) + "\n",
    }


def _section(name, parser):
    yield from ("", f"## {name}", "", _sentence(parser.description) + ".")
    rows = [_row(action) for action in parser._actions if _is_listed(action)]
    if rows:
        yield from ("", "| Argument | Meaning |", "|---|---|", *rows)
    yield from ("", "```sh")
    for words, remark in EXAMPLES[name].items():
        yield from (f"# {remark}", f"matrixkit {words}")
    yield "```"
    if statuses := re.search("exit status.*", parser.epilog):
        yield from ("", _sentence(statuses[0]) + ".")


def _is_listed(action):
    is_common = action.dest in ("help", "config") or action.help == argparse.SUPPRESS
    return not is_common and not isinstance(action, argparse._SubParsersAction)


def _row(action):
    assert action.help, f"{action.dest} has no help"
    value = "\\|".join(action.choices or ()) or action.metavar or action.dest.upper()
    value = {0: "", "*": f"[{value}…]", "?": f"[{value}]"}.get(action.nargs, value)
    written = f"{', '.join(action.option_strings)} {value}".strip()
    meaning = _sentence(action.help).replace("*", "\\*").replace("|", "\\|")
    return f"| `{written}` | {meaning} |"


def _sentence(text):
    return text[0].upper() + text[1:]


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
