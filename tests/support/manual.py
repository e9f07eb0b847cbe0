"""The parts of the manual that are made from the code. Run this file to write them again."""

import argparse
import json
import re
import textwrap
from pathlib import Path

from matrixkit.cli.parser import EXAMPLES, build_parser
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.schema import schema
from matrixkit.model.declaration import Merge
from matrixkit.model.settings import SETTINGS, Settings
from matrixkit.model.text import duration

ROOT = Path(__file__).parents[2]
MARK = "<!-- The rest is made from the parser: python tests/support/manual.py -->\n"
TABLE_START = "<!-- Made from matrixkit/model/settings.py: python tests/support/manual.py -->\n\n"
TABLE_END = "\n\n<!-- End of the table -->"
STALE = "run: python tests/support/manual.py"


def pages():
    return [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, languages):
    found = re.findall(rf"```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def generated():
    reference = ROOT / "docs/commands.md"
    config = ROOT / "docs/config.md"
    commands = list(build_parser().all_commands().items())[1:]
    sections = [line for name, parser in commands for line in _section(name, parser)]
    return {
        ROOT / "docs/matrixkit.schema.json": json.dumps(schema(), indent=1) + "\n",
        config: _with_settings_table(config.read_text()),
        reference: reference.read_text().split(MARK)[0] + MARK + "\n".join(sections) + "\n",
    }


def _with_settings_table(page):
    before, _, rest = page.partition(TABLE_START)
    after = rest.partition(TABLE_END)[2]
    head = ["| Setting | Meaning | Default | Layers | Scope |", "|---|---|---|---|---|"]
    rows = [_setting_row(name) for name in SETTING_KINDS]
    return before + TABLE_START + "\n".join([*head, *rows]) + TABLE_END + after


def _setting_row(name):
    setting = SETTINGS[name]
    meaning = f"{setting.help} {setting.details}".strip().removesuffix(".").replace("|", "\\|")
    merge = "" if setting.merge is Merge.REPLACE else setting.merge.value
    columns = [f"`{name}`", meaning, _default(name), merge, setting.scope.value]
    return "|" + "".join(f" {column} |" if column else " |" for column in columns)


def _default(name):
    value = getattr(Settings(), name, None)
    if SETTINGS[name].kind == "duration":
        return f"`{duration(value) if value else 'off'}`"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return "" if value in (None, (), {}) else f"`{value}`"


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
    is_common = action.dest in ("help", "config", "verbose") or action.help == argparse.SUPPRESS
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
