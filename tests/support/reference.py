"""The pages of docs/reference. Each function yields one page's paragraphs, from declarations."""

import argparse
import ast
import inspect
import re
import textwrap
from itertools import pairwise
from typing import get_args

from matrixkit.check.findings import Rule
from matrixkit.cli.notes import NOTES
from matrixkit.cli.parser import EXAMPLES, build_parser
from matrixkit.config import parser as config_parser
from matrixkit.config.ci import Workflow
from matrixkit.config.include import MAX_FILES, MAX_INCLUDED_BYTES, Command
from matrixkit.config.kinds import SETTING_KINDS, keys_of
from matrixkit.config.schema import schema
from matrixkit.config.suite import MAX_CELLS
from matrixkit.judge.logs.rules import BUILT_IN
from matrixkit.model import causes, indexes, public_variables
from matrixkit.model.declaration import Merge, declared_fields
from matrixkit.model.result import Status
from matrixkit.model.settings import SETTINGS, Block, Keep, Pool, Settings
from matrixkit.model.text import duration
from matrixkit.model.variables import TOOLCHAIN_VARIABLES
from matrixkit.prepare.host_environment import CA_FILES
from matrixkit.report.json_fields import OUTPUTS

_MERGES = {
    Merge.APPEND: "A later layer appends to it.",
    Merge.UNION: "A later layer adds the items that are new.",
    Merge.KEYS: "Layers merge key by key.",
}
_PROXIES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
_FAULTS = {"code": "`failed`", "machine": "`error`", "transient": "`error`, retried"}
_INCLUDE = """\
One item or a list. An item is a path, a glob, or a command with the keys below.

- Items apply in order, a glob's files by name, and the main file last. A file is read only once.
- A glob finds no hidden or git-ignored file, and never the main file. It must find something.
- An override's pattern may be written in only one place, like the name of a suite or a runtime.
- Anchors work inside one file. The main file's schema checks an included file too.
- In JSON and in a command's output, `null` is an empty value.
- A command runs once for each invocation that needs the cells. Printing no suites is an error,
  unless it prints only runtimes or overrides. It must give every shard the same cells.
- Under `--changed`, a file that holds only suites selects those. Any other selects every cell."""

_REGISTRY = """\
A repository's name, such as `ghcr.io/acme/snapshots`, with no scheme, tag or login. It may hold
`${{ env.NAME }}`. If that is unset, or the result is empty, there is no registry.

- A run asks it before it runs a set-up step or builds a Dockerfile. That holds for containers here,
  over SSH and on TPU VMs. Host and Slurm cells have no image snapshots. Trials of `blame` build
  their own.
- Only `prepare --push` and Kubernetes cells write there. Set a retention rule on the registry, as
  matrixkit removes nothing from it.
- It uses this machine's `docker login`, also for an SSH host's engine.
- If it is down, refuses, or is silent for 20 s, the run warns once and builds its own.
  Kubernetes cells cannot run without it.
- A snapshot is taken only for the same base image, platform, steps and files. Its labels and layers
  are checked after the pull. That guards against mistakes, not against someone who can push.
- A `build` image is pushed too, and so is an `image` that no registry has. A machine that lacks
  such an `image`, and cannot pull it, gets that copy under the image's name.
- Sharing stops before a step that has `devices` or `mounts`, or that may build in one of the
  `caches`. What a step puts in the Hub cache is in no snapshot, so use `models`.
- A pushed snapshot holds the source, with its untracked files.
- Before a push, new layers are searched for the values of `secrets` and `HF_TOKEN`, and for the
  passwords of indexes and proxies. If one is there, nothing is pushed. Compressed files are not
  opened. A secret of under 12 characters counts only if a step names it, and only in the layers of
  steps."""


def settings():
    yield "# Settings"
    yield (
        "A setting can go under `defaults`, a runtime, a suite, an axis value or `overrides`. "
        "A later [layer](../config.md#share-and-override-settings) replaces its value, unless this "
        "page says otherwise. Where a list is expected, one item will do."
    )
    names = sorted(SETTING_KINDS)
    yield " · ".join(f"[{name}](#{name})" for name in names)
    for name in names:
        yield from _setting(name)


def _setting(name):
    setting = SETTINGS[name]
    yield f"## {name}"
    yield _from_reference(setting.help)
    facts = []
    if default := default_of(name):
        facts.append(f"Default: `{default}`.")
    if setting.merge in _MERGES:
        facts.append(_MERGES[setting.merge])
    if facts:
        yield " ".join(facts)
    field = "build_options" if name == "build" else name
    for block in blocks_in(declared_fields(Settings)[field][0]):
        yield _keys(block)
    if setting.details:
        yield _from_reference(textwrap.dedent(setting.details).strip())


def default_of(name):
    value = getattr(Settings(), name, None)
    return "off" if value is None and SETTINGS[name].kind == "duration" else _written(value)


def _written(value):
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return duration(value)
    if isinstance(value, tuple):
        return ", ".join(value)
    return "" if value in (None, {}) else str(value)


def blocks_in(field_type):
    if Block in getattr(field_type, "__mro__", ()):
        return [field_type]
    return [block for part in get_args(field_type) for block in blocks_in(part)]


def docstrings(owner):
    """Return the docstring below each of a class's fields, by the field's name."""
    [definition] = ast.parse(inspect.getsource(owner)).body
    found = {}
    for field, below in pairwise(definition.body):
        if isinstance(field, ast.Assign | ast.AnnAssign) and isinstance(below, ast.Expr):
            target = field.target if isinstance(field, ast.AnnAssign) else field.targets[0]
            found[target.id] = " ".join(below.value.value.split())
    return found


def _keys(block):
    meanings = docstrings(block)
    parameters = inspect.signature(block).parameters
    rows = []
    for name in keys_of(block):
        default = parameters[name].default
        if default is inspect.Parameter.empty:
            shown = "" if "By default" in meanings.get(name, "") else "required"
        else:
            is_plain = isinstance(default, str | int | float | tuple)
            shown = _code(_written(default)) if is_plain else ""
        rows.append((_code(name), meanings.get(name, ""), shown))
    return _table(("Key", "Meaning", "Default"), rows)


def config_file():
    whole = schema()
    yield "# The config file"
    yield "The keys of `matrixkit.yaml` that are not [settings](settings.md) of a cell."
    yield "## Top-level keys"
    yield _descriptions(whole, "suites")
    yield "## include"
    yield _INCLUDE
    yield _keys(Command)
    yield from ("## registry", _REGISTRY)
    yield "## discover"
    yield _descriptions(whole, "dirs")
    yield from ("## accelerators", _keys(Pool))
    yield from ("## keep", _keys(Keep))
    yield from ("## notify", _descriptions(whole, "signing_key"))
    yield from ("## ci", "The keys of each workflow. None may hold `${{ }}`.", _keys(Workflow))
    yield "## Limits"
    values = "Keys and values of a file, with aliases expanded and one more per 100 characters"
    limits = {
        "Size of the main file": f"{config_parser.MAX_BYTES >> 20} MiB",
        "Included files": f"{MAX_FILES:,}",
        "Included files and commands' output, in all": f"{MAX_INCLUDED_BYTES >> 20} MiB",
        "Nesting, also through aliases": f"{config_parser.MAX_DEPTH} deep",
        values: f"{config_parser.MAX_VALUES:,}",
        "Cells, before exclusions": f"{MAX_CELLS:,}",
    }
    yield _table(("Limit", "At most"), limits.items())


def _schemas_in(part):
    if isinstance(part, dict):
        yield part
        part = list(part.values())
    if isinstance(part, list):
        for inner in part:
            yield from _schemas_in(inner)


def _descriptions(whole, sample_key):
    """Describe the keys of the mapping, anywhere in the schema, that has the sample key."""
    mappings = (each.get("properties", {}) for each in _schemas_in(whole))
    keys = next(each for each in mappings if sample_key in each)
    meanings = {name: key["description"] for name, key in keys.items() if name != "<<"}
    return _meanings("Key", meanings)


def commands():
    parsers = build_parser().all_commands()
    del parsers[""]
    yield "# Commands"
    yield (
        "Each command's `--help` prints the same text. `python -m matrixkit` is the same "
        "program. Commands use the nearest `matrixkit.yaml` in or above the current folder, or "
        "the file given to `--config`."
    )
    yield _bullets(NOTES[""])
    yield " · ".join(f"[{name}](#{name.replace(' ', '-')})" for name in parsers)
    for name, parser in parsers.items():
        yield from _command(name, parser)


def _command(name, parser):
    yield f"## {name}"
    yield _sentence(parser.description) + "."
    examples = [f"# {remark}\nmatrixkit {words}" for words, remark in EXAMPLES[name].items()]
    yield "\n".join(["```sh", *examples, "```"])
    if rows := [_argument(action) for action in parser._actions if _is_listed(action)]:
        yield _table(("Argument", "Meaning"), rows)
    if statuses := re.search("^exit status:.*", parser.epilog, re.MULTILINE):
        yield _sentence(statuses[0]) + "."
    if name in NOTES:
        yield _bullets(NOTES[name])


def _is_listed(action):
    is_common = (
        action.dest in ("help", "config", "verbose", "quiet") or action.help == argparse.SUPPRESS
    )
    return not is_common and not isinstance(action, argparse._SubParsersAction)


def _argument(action):
    assert action.help, f"{action.dest} has no help"
    value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
    value = {0: "", "*": f"[{value}…]", "?": f"[{value}]"}.get(action.nargs, value)
    written = f"{', '.join(action.option_strings)} {value}".strip()
    return _code(written), _sentence(action.help).replace("*", "\\*")


def variables():
    yield "# Environment variables"
    yield "## Set in a cell"
    yield _meanings("Variable", public_variables.SET_IN_CELLS)
    yield "## Passed on from your environment"
    yield "Cells and set-up steps get only these, and what `pass_env` and `secrets` name."
    index_settings = (*indexes.LOCATION_VARIABLES, *indexes.OPTION_VARIABLES)
    groups = {
        "Proxies": f"{_codes(_PROXIES)}, in either case",
        "CA bundles": _codes(CA_FILES),
        "The Hub": "`HF_ENDPOINT`, and `HF_HUB_*` and `HF_XET_*` except for paths and tokens",
        "[Package indexes](../setup.md#use-a-private-package-index)": _codes(
            (*index_settings, "UV_INDEX_<NAME>_USERNAME", "UV_INDEX_<NAME>_PASSWORD")
        ),
        "Host cells": "`PATH`, `TZ`, `SSL_CERT_DIR`, the locale and the user's name",
        "Host cells; after a change, run with `--fresh`": _codes(TOOLCHAIN_VARIABLES),
    }
    yield _table(("For", "Variables"), groups.items())
    yield "## Read by matrixkit"
    yield _meanings("Variable", public_variables.READ_BY_MATRIXKIT)


def results():
    yield "# Statuses and causes"
    yield "## Statuses"
    yield _members("Status", Status)
    yield "## Causes in the code"
    yield "The cell is `failed` or `timeout`, unless the table says otherwise."
    yield _meanings("Cause", causes.CODE_CAUSES)
    yield "## Causes in the machine"
    yield "The cell is an `error`, unless the table says otherwise."
    yield _meanings("Cause", causes.MACHINE_CAUSES)
    yield "## Built-in log rules"
    yield "A failed cell's first error is matched against these expressions. Earlier rules win."
    rows = [
        (_code(rule.cause), _FAULTS[rule.fault], _sentence(rule.fix), _code(rule.pattern))
        for rule in BUILT_IN
    ]
    yield _table(("Cause", "Status", "Fix", "The error matches"), rows)


def check_rules():
    yield "# Rules of check"
    yield "What [`matrixkit check`](../check.md) can find."
    yield _members("Rule", Rule)


def json_fields():
    yield "# JSON output"
    yield (
        "Later releases may add fields, but do not change or remove them. A field that does not "
        "apply is `null` or empty. `cells.id` means the field `id` of each item of `cells`."
    )
    for words, fields in OUTPUTS.items():
        yield from (f"## `matrixkit {words}`", _meanings("Field", fields))


def _from_reference(markdown):
    """Declarations link from docs/, and these pages are one folder deeper."""
    return re.sub(r"\]\((?!#)", "](../", markdown).replace("../reference/", "")


def _members(title, enum):
    meanings = docstrings(enum)
    return _meanings(title, {member.value: meanings.get(member.name, "") for member in enum})


def _meanings(title, meanings):
    return _table((title, "Meaning"), [(_code(name), text) for name, text in meanings.items()])


def _table(head, rows):
    escaped = ([text.replace("|", "\\|") for text in row] for row in (head, *rows))
    lines = [f"| {' | '.join(row)} |" for row in escaped]
    lines.insert(1, "|---" * len(head) + "|")
    return "\n".join(lines)


def _bullets(items):
    return "\n".join(f"- {item}" for item in items)


def _code(text):
    return f"`{text}`" if text else ""


def _codes(names):
    return ", ".join(map(_code, names))


def _sentence(text):
    return text[0].upper() + text[1:]


PAGES = {
    "settings.md": settings,
    "config-file.md": config_file,
    "commands.md": commands,
    "variables.md": variables,
    "results.md": results,
    "check-rules.md": check_rules,
    "json.md": json_fields,
}
