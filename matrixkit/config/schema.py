"""A JSON Schema of matrixkit.yaml, for editors. It must accept all that the readers do."""

from __future__ import annotations

import re

from matrixkit.config import forms
from matrixkit.config.ci import Workflow
from matrixkit.config.file import TOP_LEVEL
from matrixkit.config.forms import Schema, described, either, fields, list_of, mapping_of, ref
from matrixkit.config.include import Command
from matrixkit.config.kinds import SETTING_KINDS, keys_of, record_schema
from matrixkit.config.notify import SERVICES, WHEN
from matrixkit.config.suite import Discovery
from matrixkit.model.declaration import Merge
from matrixkit.model.settings import SETTINGS, Keep, Pool

_MERGE_HELP = {
    Merge.REPLACE: "",
    Merge.APPEND: " Adds to earlier layers.",
    Merge.UNION: " Adds to earlier layers.",
    Merge.KEYS: " Merges with earlier layers.",
}


def schema() -> Schema:
    settings = {name: _setting(name) for name in SETTING_KINDS}
    layer = {name: ref(f"setting.{name}") for name in settings}
    suite = {
        "discover": described(_discover(), "One cell for each folder or file that is found."),
        "matrix": described(list_of(_matrix()), "Axes. A list of matrices is their union."),
        **layer,
    }
    keys = _top_level(fields(suite))
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "matrixkit.yaml",
        **fields({key: described(forms.optional(keys[key][0]), keys[key][1]) for key in TOP_LEVEL}),
        "definitions": {
            **forms.DEFINITIONS,
            "layer": forms.optional(fields(layer)),
            **{f"setting.{name}": form for name, form in settings.items()},
        },
    }


def _setting(name: str) -> Schema:
    setting = SETTINGS[name]
    plain_help = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", setting.help).replace("`", "")
    return described(
        forms.optional(SETTING_KINDS[name].schema), plain_help + _MERGE_HELP[setting.merge]
    )


def _top_level(suite: Schema) -> dict[str, tuple[Schema, str]]:
    accepted = fields({"ignore": mapping_of(forms.TEXTS)})
    workflows = {**mapping_of(forms.optional(_workflow())), "patternProperties": {"^x-": {}}}
    return {
        "defaults": (ref("layer"), "Settings for every cell."),
        "runtimes": (mapping_of(ref("layer")), "Named settings that say where cells run."),
        "suites": (
            mapping_of(forms.optional(suite)),
            "Named groups of cells: settings, with optional discover and matrix.",
        ),
        "overrides": (
            mapping_of(ref("layer")),
            "Settings for the cells whose id matches a pattern.",
        ),
        "accelerators": (mapping_of(record_schema(Pool)), "Hardware other than GPUs and TPUs."),
        "max_parallel": (forms.integer(1), "The most cells that run at once."),
        "keep": (record_schema(Keep), "How many runs and snapshots stay on disk."),
        "notify": (list_of(_webhook()), "The webhooks that 'matrixkit notify' sends to."),
        "ci": (workflows, "The pipelines that 'matrixkit ci github' and 'ci plan' write."),
        "check": (accepted, "Findings of 'matrixkit check' to accept: id pattern to rules."),
        "include": (
            list_of(either(ref("text"), record_schema(Command))),
            "Files, globs and commands that give more suites, runtimes and overrides.",
        ),
        "registry": (
            {"type": "string"},
            "The image repository through which machines share snapshots.",
        ),
    }


def _discover() -> Schema:
    meanings = {
        "root": "Where to look, from the project root.",
        "dirs": "Globs. Each matching folder is a cell, and is its default workdir.",
        "script": "With dirs: the file to run in each folder. Optional beside run or steps.",
        "files": "Globs, in place of dirs. Each file is a cell, whose id has no extension.",
        "exclude": "Paths to leave out, as in .gitignore, from root.",
    }
    keys = keys_of(Discovery)
    found = fields({name: described(kind.schema, meanings[name]) for name, kind in keys.items()})
    return found | _needs_one_of("dirs", "files")


def _matrix() -> Schema:
    axes = mapping_of(either(forms.TEXTS, mapping_of(ref("layer"))))
    exclude = described(list_of(mapping_of(forms.TEXTS)), "Combinations to drop. A part is enough.")
    return {**axes, "properties": {**axes["properties"], "exclude": exclude, "include": False}}


def _webhook() -> Schema:
    meanings = {
        "lark": "The name of the variable that holds the URL of a Lark or Feishu webhook.",
        "slack": "The name of the variable that holds the URL of a Slack webhook.",
        "signing_key": "The name of the variable that holds a Lark bot's signing key.",
    }
    variables = {key: described(ref("variable"), meaning) for key, meaning in meanings.items()}
    when = described({"enum": list(WHEN)}, "When to send: failure (the default), change or always.")
    found = fields({**variables, "when": when})
    return found | _needs_one_of(*SERVICES)


def _workflow() -> Schema:
    return fields({name: forms.optional(kind.schema) for name, kind in keys_of(Workflow).items()})


def _needs_one_of(*keys: str) -> Schema:
    return either(*({"required": [key]} for key in (*keys, "<<")))
