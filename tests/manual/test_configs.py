"""The manual's configs load."""

import re
import textwrap
from pathlib import Path

import pytest
from support.planning import planned

from matrixkit.config import parser
from matrixkit.config.document import Table
from matrixkit.config.file import TOP_LEVEL, parse_config

ROOT = Path(__file__).parents[2]


def config_blocks():
    """Blocks with none of our top-level keys are workflows or single settings."""
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]:
        blocks = re.findall(r"```ya?ml\n(.*?)```", page.read_text(), re.DOTALL)
        for number, block in enumerate(map(textwrap.dedent, blocks), 1):
            if re.search(rf"^({'|'.join(TOP_LEVEL)}):", block, re.MULTILINE):
                yield pytest.param(block, id=f"{page.relative_to(ROOT)}-{number}")


def a_path_like(glob):
    return re.sub(r"\*+", "sample", re.sub(r"\{([^,}]*)[^}]*\}", r"\1", glob))


def files_named_by(config):
    layers = [config.defaults, *config.runtimes.values(), *(o.layer for o in config.overrides)]
    for suite in config.suites:
        layers.append(suite.layer)
        layers += [v.layer for m in suite.matrices for axis in m.axes.values() for v in axis]
        if not (found := suite.discovery):
            continue
        prefix = f"{suite.name}/"
        patterns = [override.pattern.text for override in config.overrides]
        named = [each.removeprefix(prefix) for each in patterns if each.startswith(prefix)]
        for folder in [*found.dirs, *named] if found.dirs else ():
            yield f"{found.root}/{folder}/{found.script or 'file'}"
        for glob in found.files:
            yield f"{found.root}/{glob}"
            yield from (f"{found.root}/{name}{Path(glob).suffix}" for name in named)
    for layer in layers:
        if "build" in layer:
            yield f"{layer['build'].node.text}/Dockerfile"
        if "setup" in layer and not layer["setup"].clears:
            yield from (name for step in layer["setup"].value({}) for name in step.inputs or ())


@pytest.mark.parametrize("block", list(config_blocks()))
def test_a_documented_config_loads(checkout, block):
    root = parser.parse(block, "block")
    assert isinstance(root, Table)
    if "suites" not in root.entries:
        assert parse_config(block + "suites: {sample: {run: x}}").suites
        return
    for name in sorted(map(a_path_like, files_named_by(parse_config(block))), reverse=True):
        if not (checkout.root / name).exists():
            checkout.write({name: "true"})
    assert planned(checkout, block).cells
