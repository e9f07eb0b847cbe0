"""Options, config keys and JSON output change only on purpose, and only by growing."""

import json

import pytest
from support import surface


def assert_as_pinned(name, checkout):
    captured = surface.CAPTURES[name](surface.new_project(checkout))
    pinned = (surface.PINS / f"{name}.json").read_text()
    assert json.loads(pinned) == captured, surface.STALE


@pytest.mark.parametrize("name", surface.PLANNING)
def test_output_is_as_pinned(name, checkout):
    assert_as_pinned(name, checkout)


@pytest.mark.parametrize("name", surface.RUNNING)
def test_output_about_a_new_run_is_as_pinned(name, checkout):
    assert_as_pinned(name, checkout)


@pytest.mark.parametrize("release", sorted(surface.RELEASES.iterdir()), ids=lambda path: path.stem)
def test_the_pins_keep_every_promise_of_a_release(release):
    """Renewing the pins cannot hide a removal: a release's file is never written again."""
    kept = set()
    for name in surface.CAPTURES:
        kept |= surface.promises(name, json.loads((surface.PINS / f"{name}.json").read_text()))
    assert set(release.read_text().splitlines()) - kept == set()


def test_every_command_with_json_output_is_pinned():
    commands = json.loads((surface.PINS / "help.json").read_text())
    with_json = {name for name, parser in commands.items() if "--json" in parser["arguments"]}
    assert with_json <= {f"matrixkit {name}" for name in surface.CAPTURES}
