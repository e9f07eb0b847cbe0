"""Reads the manual's pages. Run this file to write the generated ones again."""

import json
import re
import sys
import textwrap
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from matrixkit.config.schema import schema
from support import reference

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs/reference"
MARK = "<!-- Generated from the code. Do not edit; run: python tests/support/manual.py -->"
STALE = "run: python tests/support/manual.py"


def pages():
    readmes = (
        ROOT / each / "README.md" for each in ("", "containers", "example_checks", "recipes")
    )
    return [*readmes, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, languages):
    found = re.findall(rf"```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def generated():
    files = {ROOT / "docs/matrixkit.schema.json": json.dumps(schema(), indent=1) + "\n"}
    for name, paragraphs in reference.PAGES.items():
        files[REFERENCE / name] = "\n\n".join([MARK, *paragraphs()]) + "\n"
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
