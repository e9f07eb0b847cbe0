"""The JSON Schema accepts what matrixkit does, and refuses the usual mistakes."""

import re

import pytest
import yaml
from jsonschema import Draft7Validator
from support import manual

from matrixkit.config.file import TOP_LEVEL, parse_config
from matrixkit.config.kinds import SETTING_KINDS
from matrixkit.config.schema import schema
from matrixkit.model.errors import UsageError

VALIDATOR = Draft7Validator(schema())


class Loader(yaml.SafeLoader):
    """As in editors, a date is text and a key is a name."""

    def construct_mapping(self, node, deep=False):
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


Loader.add_constructor("tag:yaml.org,2002:timestamp", Loader.construct_scalar)


def objections(text):
    return [error.json_path for error in VALIDATOR.iter_errors(yaml.load(text, Loader))]


def test_it_is_a_schema_that_explains_every_setting():
    Draft7Validator.check_schema(schema())
    assert all(schema()["definitions"][f"setting.{name}"]["description"] for name in SETTING_KINDS)


def test_every_documented_config_validates():
    files = [manual.ROOT / "matrixkit.yaml", *(manual.ROOT / "recipes").glob("*.yaml")]
    blocks = [block for page in manual.pages() for block in manual.blocks(page, "ya?ml")]
    ours = [b for b in blocks if re.search(rf"^({'|'.join(TOP_LEVEL)}):", b, re.MULTILINE)]
    assert len(ours) > 10
    texts = [*ours, *(file.read_text() for file in files)]
    assert {text: found for text in texts if (found := objections(text))} == {}


@pytest.mark.parametrize(
    "settings",
    [
        *(f"{name}: {empty}" for empty in ("", "[]") for name in ("setup", "timeout", "env")),
        "timeout: 1 H 30 min, silence_timeout: off, shm_size: 16GiB, host: Yes, retries: '2'",
        "devices: ALL, args: [3.10, no, null], env: {A: 1, B: }, tags: one, x-note: {any: thing}",
        "matrix: {n: [1]}, devices: '${{ matrix.n }}', retries: '${{ matrix.n }}'",
        "matrix: [{n: {1: , 2: {skip: slow}}, m: a, exclude: {n: [1]}}], run: [a, true]",
        "metrics: {a: 'x(.)', b: {max: 1e-3}, c: }, quarantine: {until: 2030-01-31}",
        "golden: g.json, metrics: {a: {every: on, tolerance: 1.5%}, b: {tolerance: 1e-3}}",
        "models: [a/b@main, {repo: a/b, type: dataset, files: '*.json'}], docker: {user: 1}",
        "ssh: {dir: /data}, tpu_vm: {type: v6e-4}, slurm: {account: a}",
        "setup: [a, [b, c], {run: d, inputs: [], devices: all}], log_rules: {pattern: a, cause: b}",
    ],
)
def test_what_matrixkit_reads_validates(settings):
    text = f"suites: {{s: {{{settings} }}}}"
    assert parse_config(text).suites
    assert objections(text) == []


@pytest.mark.parametrize(
    "mistake",
    [
        *("timout: 1h", "timeout: 600", "timeout: 10 mimutes", "devices: 0", "devices: many"),
        *("skip: false", "shell: fish", "retries: -1", "manual: maybe", "memory: 16", "gpus: 1"),
        *("env: [A=1]", "env: {A-B: 1}", "secrets: [A=1]", "mounts: data", "image: [a, b]"),
        *("run: 'x ${{ matrix.n }}'", "setup: {inputs: a}", "setup: {run: a, input: b}"),
        *("discover: {root: a}", "discover: {dir: a}", "matrix: {n: [1], include: [a]}"),
        *("matrix: {n: [{a: b}]}", "matrix: {n: {a: {timout: 1h}}}", "docker: {image: a}"),
        *("models: {revision: a}", "metrics: {a: {maximum: 1}}", "quarantine: flaky"),
        *("metrics: {a: {tolerance: -1}}", "metrics: {a: {tolerance: tight}}"),
        *("/timeout: 1h", "/suite: {}", "/max_parallel: 0", "/keep: {run: 1}"),
        *("/notify: {slack: 'https://example.invalid'}", "/notify: {when: always}"),
        *("/ci: {a: {cron: x}}", "/ci: {a: {schedule: daily}}", "/accelerators: {a: {env: A}}"),
    ],
)
def test_what_matrixkit_refuses_does_not(mistake):
    top, own = (mistake[1:], "") if mistake.startswith("/") else ("", mistake)
    text = f"suites: {{s: {{{own}}}}}\n{top}"
    with pytest.raises(UsageError):
        parse_config(text)
    assert objections(text)
