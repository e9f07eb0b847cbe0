"""Pieces of JSON Schema: the forms that values take, as an editor's YAML parser sees them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from matrixkit.config import values

Schema = dict[str, Any]

# The readers take every scalar as text, whatever type YAML would give it.
TEXT: Schema = {"type": ["string", "number", "boolean", "null"]}
_NUMBER = r"\d+(\.\d+)?"


def ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def either(*forms: Schema) -> Schema:
    choices: list[Schema] = []
    for form in forms:
        choices += form["anyOf"] if list(form) == ["anyOf"] else [form]
    return {"anyOf": choices}


def matching(pattern: str, error: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$", "patternErrorMessage": error}


def list_of(item: Schema) -> Schema:
    return either(item, {"type": "array", "items": item})


def mapping_of(value: Schema, names: Schema | None = None) -> Schema:
    """Describe a mapping whose keys the user chooses."""
    keys = {"propertyNames": either(names, {"const": "<<"})} if names else {}
    own = {"properties": {"<<": {}}, "additionalProperties": value}
    return {"type": ["object", "null"], **keys, **own}


def fields(properties: Mapping[str, Schema], required: Iterable[str] = ()) -> Schema:
    """Describe a mapping with fixed keys. Required ones may come from a merged anchor."""
    needed = list(required)
    return {
        "type": "object",
        "properties": dict(properties),
        "patternProperties": {"^(x-|<<$)": {}},
        "additionalProperties": False,
        **(either({"required": needed}, {"required": ["<<"]}) if needed else {}),
    }


def optional(form: Schema) -> Schema:
    return either(form, ref("empty"))


def templated(form: Schema) -> Schema:
    return either(form, ref("template"))


def described(form: Schema, description: str) -> Schema:
    # In this draft, whatever stands beside $ref is ignored.
    return {"description": description, **({"allOf": [form]} if "$ref" in form else form)}


def integer(minimum: int, maximum: int | None = None) -> Schema:
    bounds = {"minimum": minimum, **({"maximum": maximum} if maximum else {})}
    return either({"type": "integer", **bounds}, matching(r"\d+", "Write a whole number."))


def _any_case(words: Iterable[str]) -> str:
    return "|".join("".join(f"[{c.upper()}{c}]" for c in word) for word in words)


TEXTS = list_of(ref("text"))
TOLERANCE = either(
    {"type": "number", "minimum": 0},
    matching(r"\+?[\d_.]+([Ee][-+]?\d+)?\s*%?", "Write a tolerance such as 0.01 or 1%."),
)
DEFINITIONS: dict[str, Schema] = {
    "text": TEXT,
    "empty": {"enum": [None, "", [], {}], "doNotSuggest": True},
    "template": {"type": "string", "pattern": r"\$\{\{"},
    "script": list_of({**TEXT, "not": {"type": "string", "pattern": r"\$\{\{\s*matrix\."}}),
    "variable": templated(matching(r"[A-Za-z_]\w*", "Give the variable's name alone.")),
    "boolean": either(
        {"type": "boolean"},
        matching(_any_case([*values.TRUE, *values.FALSE]), "Write true or false."),
        ref("template"),
    ),
    "duration": either(
        matching(
            rf"({_NUMBER}\s*({_any_case(values.SECONDS)})\s*)+|{_any_case(['off'])}",
            "Write a duration with its unit, such as 90s, 10m or 1h30m, or off.",
        ),
        # YAML 1.1 reads `off` so.
        {"const": False, "doNotSuggest": True},
        ref("template"),
    ),
    "size": templated(
        matching(rf"{_NUMBER}\s*([KkMmGgTt][Ii]?[Bb]?|[Bb])", "Write a size such as 512m or 16g.")
    ),
    "devices": either(
        integer(1), {"const": "all"}, matching(_any_case(["all"]), "Write all."), ref("template")
    ),
}
