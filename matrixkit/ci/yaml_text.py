"""YAML for a CI system to read: in the order given, with scripts as blocks."""

from __future__ import annotations

from typing import Any

import yaml

YamlMap = dict[str, Any]
_TEXT = "tag:yaml.org,2002:str"


class Quoted(str):
    """Users' text. Bare, the parsers of Ruby and Go would take `1e3` or `:a` for another type."""


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TEXT, data, "|" if "\n" in data else None)

    def represent_quoted(self, data: Quoted) -> yaml.ScalarNode:
        return self.represent_scalar(_TEXT, str(data), '"')


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(Quoted, _Dumper.represent_quoted)


def as_yaml(document: YamlMap, *, allow_unicode: bool) -> str:
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, width=1 << 20, allow_unicode=allow_unicode
    )
