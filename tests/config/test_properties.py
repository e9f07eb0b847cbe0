"""Seeded, so that a failure names the seed that repeats it."""

import itertools
import json
import random

import pytest
import yaml

from matrixkit.config.file import parse_config
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.parser import decode
from matrixkit.model.errors import UsageError
from matrixkit.plan import patterns
from matrixkit.plan.expand import Planner
from matrixkit.source.listing import Listing

SEEDS = range(3)
WORDS = ["a", "b", "3.1", "3.10", "010", "no", "null", "a b", "é", "x/y", "[z]", "*", "(", "'", '"']
VALID = """\
x-base: &base {image: "py:${{ matrix.v }}", env: {A: 1}}
runtimes: {box: {<<: *base, accelerator: gpu, setup: [{run: make, inputs: []}]}}
suites:
  s:
    runtime: box
    run: |
      echo "$@"
    args: [--x, 'y z']
    timeout: 1h30m
    matrix:
      v: {1: {devices: 2}, 2: }
      w: [a, b]
      exclude: [{v: 1, w: a}]
overrides: {"s/2/*": {skip: slow}}
"""


def cells(text, root):
    planner = Planner(parse_config(text), Listing(root, ("a/b.sh",)))
    return planner.cells()


def loads_or_is_refused(data, root):
    try:
        return bool(cells(decode(data, "matrixkit.yaml"), root))
    except UsageError as error:
        return error.problem.startswith("matrixkit.yaml:") and bool(error.fix)


def anything(rng, depth=0):
    keys = [*SETTING_KINDS, "pattern", "inputs", "until", "min", "dirs", "files", "root", "exclude"]
    kind = rng.random() if depth < 3 else 1
    if kind < 0.3:
        return {rng.choice(keys + WORDS): anything(rng, depth + 1) for _ in range(rng.randrange(3))}
    if kind < 0.5:
        return [anything(rng, depth + 1) for _ in range(rng.randrange(3))]
    odd = [None, "", " ", 0, -1, 1e999, True, "9" * 5000, "²", "1m", "!", "\\", "${{ matrix.a }}"]
    return rng.choice(WORDS + odd)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_loads_or_is_refused_with_its_line(seed, tmp_path):
    rng = random.Random(seed)
    assert list(cells(VALID, tmp_path)) == ["s/1/b", "s/2/a", "s/2/b"]
    for _ in range(400):
        data = bytearray(VALID.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            noise = rng.choices(b"\n\t\r :-[]{},*&!|>'\"#%?\0\xff0a", k=rng.randrange(3))
            data[at : at + rng.randrange(4)] = noise
        assert loads_or_is_refused(bytes(data), tmp_path), bytes(data)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_value_for_any_key_loads_or_is_refused_with_its_line(seed, tmp_path):
    rng = random.Random(seed)
    for name in [*SETTING_KINDS, "matrix", "discover"] * 20:
        text = json.dumps({"suites": {"s": {"run": "x", name: anything(rng)}}}, ensure_ascii=False)
        assert loads_or_is_refused(text.encode(), tmp_path), text
    for name in ["defaults", "runtimes", "overrides", "accelerators", "max_parallel", "keep"] * 20:
        text = json.dumps({"suites": {"s": {"run": "x"}}, name: anything(rng)}, ensure_ascii=False)
        assert loads_or_is_refused(text.encode(), tmp_path), text


@pytest.mark.parametrize("seed", SEEDS)
def test_ids_are_the_product_less_the_exclusion_and_each_selects_itself(seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(40):
        axes = {name: rng.sample(WORDS, rng.randint(2, 3)) for name in "pqr"[: rng.randint(1, 3)]}
        dropped = {name: rng.choice(axes[name]) for name in rng.sample(list(axes), len(axes))[:2]}
        config = {"suites": {"s": {"run": "x", "matrix": {**axes, "exclude": [dropped]}}}}
        text = yaml.safe_dump(config, sort_keys=False, default_flow_style=rng.random() < 0.5)
        product = (dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values()))
        expected = {
            "/".join(["s", *each.values()]): each
            for each in product
            if not dropped.items() <= each.items()
        }

        found = cells(text, tmp_path)

        assert [(cell.id, cell.matrix) for cell in found.values()] == list(expected.items())
        for each in found:
            assert patterns.matches(each, found) == [each]
            assert patterns.matches(patterns.session_name(each), found) == [each]
        assert patterns.matches("s", found) == patterns.matches("*", found) == list(found)


def fits(pattern, text):
    if pattern[:1] == "*":
        return any(fits(pattern[1:], text[at:]) for at in range(len(text) + 1))
    if not pattern or not text:
        return pattern == text
    return pattern[0] in ("?", text[0]) and fits(pattern[1:], text[1:])


@pytest.mark.parametrize("seed", SEEDS)
def test_patterns_agree_with_their_definition(seed):
    rng = random.Random(seed)

    def path(letters):
        parts = ("".join(rng.choices(letters, k=rng.randint(1, 2))) for _ in range(3))
        return "/".join(itertools.islice(parts, rng.randint(1, 3)))

    for _ in range(500):
        ids, pattern = sorted({path("ab.") for _ in range(20)}), path("ab.*?")
        under = [each for each in ids if fits(pattern, each) or each.startswith(pattern + "/")]
        assert patterns.matches(pattern, ids) == ([pattern] if pattern in ids else under)
        assert any(f"id is {each};" in patterns.nearest(pattern, ids) for each in ids)
