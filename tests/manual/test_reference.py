"""The generated reference is fresh, and what it is made from agrees with the product."""

import json
import re

import pytest
from support import manual, reference, surface
from support.planning import planned

from matrixkit.check.findings import Rule
from matrixkit.cli.notes import NOTES
from matrixkit.cli.parser import build_parser
from matrixkit.config.ci import Workflow
from matrixkit.config.kinds import SETTING_KINDS, keys_of
from matrixkit.model import causes, public_variables
from matrixkit.model.result import Status
from matrixkit.model.settings import Block, Settings
from matrixkit.report.json_fields import OUTPUTS

SOURCE = "\n".join(
    path.read_text()
    for path in (manual.ROOT / "matrixkit").rglob("*.py")
    if path.name not in ("causes.py", "public_variables.py", "json_fields.py", "notes.py")
)
# These never reach a cell's result.
OTHER_CAUSES = {"webhook"}
# Workflows and the pipe traps pass these among themselves.
PRIVATE_VARIABLES = re.compile(
    r"MATRIXKIT_(BASE|CLEAR|PATTERNS|PLAN_WITHHELD|RUNNER|SHARDS?|TAG_|UNSET|PYTEST_ONLY|BASH_ENV|PIPE_\w+)"
)
# The keys inside these are the user's own words.
FREE_KEYS = re.compile(r"(^|\.)(matrix|metrics|totals|settings)\.")


def test_the_generated_pages_are_fresh():
    generated = manual.generated()
    for path, text in generated.items():
        assert path.read_text() == text, manual.STALE
    assert set(manual.REFERENCE.iterdir()) <= set(generated)


def test_the_documented_defaults_are_the_defaults(checkout):
    written = {name: value for name in SETTING_KINDS if (value := reference.default_of(name))}
    suite = {**written, "run": "x", "accelerator": "none"}
    assert "timeout" in written
    assert planned(checkout, suites={"s": suite}).cells["s"].settings == Settings(
        run=("x",), accelerator="none", has_nodes=True
    )


def blocks(base=Block):
    for block in base.__subclasses__():
        if block.__module__.startswith("matrixkit."):
            yield from (block, *blocks(block))


def test_every_key_status_and_rule_has_a_docstring():
    names = {owner: keys_of(owner) for owner in (*blocks(), Workflow)}
    names |= {owner: owner.__members__ for owner in (Status, Rule)}
    for owner, keys in names.items():
        assert set(keys) - set(reference.docstrings(owner)) == set(), owner


def test_notes_are_about_commands_and_options_that_exist():
    commands = build_parser().all_commands()
    options = {name for each in commands.values() for name in each._option_string_actions}
    named = re.findall(r"`(--[a-z-]+)", " ".join(sum(NOTES.values(), ())))
    assert set(NOTES) <= set(commands)
    assert set(named) - options == set()


def test_the_declared_causes_are_those_in_the_source():
    declared = {*causes.CODE_CAUSES, *causes.MACHINE_CAUSES}
    used = set(re.findall(r'(?:cause ?= ?|_failed\()"([a-z-]+)"', SOURCE))
    assert used - declared == OTHER_CAUSES
    assert [cause for cause in declared if f'"{cause}"' not in SOURCE] == []


def test_the_declared_variables_are_those_in_the_source():
    declared = {*public_variables.SET_IN_CELLS, *public_variables.READ_BY_MATRIXKIT}
    prefixes = {name.partition("<")[0] for name in declared}
    used = set(re.findall(r"\bMATRIXKIT_[A-Z_]+", SOURCE))
    assert [name for name in used - prefixes if not PRIVATE_VARIABLES.fullmatch(name)] == []
    assert [name for name in prefixes if name not in SOURCE] == []


def pinned_fields(command):
    """Return the dotted names in every pinned JSON output of the command."""
    names = set()
    for path in surface.PINS.glob(f"{command}*.json"):
        pin = json.loads(path.read_text())
        for line in pin.get("fields") or surface.fields_of(pin["output"]):
            names.add(line.partition(":")[0].replace("[]", "").strip("."))
    return {name for name in names if name and not FREE_KEYS.search(name)}


@pytest.mark.parametrize("words", OUTPUTS)
def test_the_declared_json_fields_are_those_that_are_printed(words):
    declared = OUTPUTS[words]
    printed = pinned_fields("-".join(re.match(r"[a-z ]+", words)[0].split()))

    def is_described(name):
        parent, _, own = name.rpartition(".")
        text = declared.get(parent, "") if parent else " ".join(declared.values())
        return name in declared or f"`{own}`" in text

    assert [name for name in printed if not is_described(name)] == []
    # No pinned run has tests.
    assert set(declared) - printed <= {"cells.tests.failures"}


def test_every_json_output_is_declared():
    commands = build_parser().all_commands()
    with_json = [name for name, each in commands.items() if "--json" in each._option_string_actions]
    assert set(with_json) - {words.split()[0] for words in OUTPUTS} == set()
