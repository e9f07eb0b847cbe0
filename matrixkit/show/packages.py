"""Shell commands that do, for the usual cell, what the set-up step for `packages` does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from matrixkit.model.requirements import rounds
from matrixkit.model.settings import Settings
from matrixkit.prepare.packages.steps import cell_targets
from matrixkit.source.index import SourceTexts

_ITS_PATH = "python -c 'import sys; print(sys.executable)'"


def install_commands(
    settings: Settings,
    variables: Mapping[str, str],
    source: SourceTexts,
    quote: Callable[[str], str],
) -> Iterator[str]:
    """They run in the workspace."""
    targets = cell_targets(settings, variables, source)
    for target in targets:
        folder = quote(target.folder)
        if target.folder.startswith("~/"):
            folder = f"~/{quote(target.folder[2:])}"
        for group in rounds(settings.packages):
            wanted = " ".join(map(quote, group))
            if target.kind == "uv":
                run = " ".join(map(quote, ("uv", "run", *target.sync_options)))
                exports = "".join(f"export {name}={quote(text)}; " for name, text in target.env)
                install = f'uv pip install --python "$({run} {_ITS_PATH})" {wanted}'
                yield f"(cd {folder}; {exports}{install})"
            elif target.kind == "poetry":
                yield f"(cd {folder}; poetry run python -m pip install {wanted})"
            else:
                python = f"{folder}/bin/python" if target.kind == "prefix" else "python"
                yield f"if {python} -m pip --version >/dev/null 2>&1"
                yield f"then {python} -m pip install {wanted}"
                yield f'else uv pip install --python "$(command -v {python})" {wanted}; fi'
    if any(target.kind == "uv" for target in targets):
        yield "export UV_NO_SYNC=1"
