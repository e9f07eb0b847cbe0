"""The variables of `${{ env.NAME }}`. Settings are shown and stored, so none may be a secret."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from matrixkit.config.file import Config
from matrixkit.config.layer import Layer, variables_in
from matrixkit.config.templates import Variable
from matrixkit.model.cell import Cell

# It would be stored unmasked, as nothing says that it is a secret.
_NAMED_LIKE_A_SECRET = re.compile(
    r"(?:.*_)?(?:(?<![BE]OS_)(?<!PAD_)TOKEN|SECRET|PASSWORD|(?:API|ACCESS|SECRET|PRIVATE)_KEY)",
    re.IGNORECASE,
)


def refuse_secrets(layers: Iterable[Layer], config: Config, cells: Iterable[Cell]) -> None:
    named = variables_in(layers)
    if not named:
        return
    secrets = {name for cell in cells for each in cell.variants for name in each.all_secrets}
    secrets.update(name for webhook in config.notify for name in webhook.variables)
    for variable in named:
        if variable.name in secrets or _NAMED_LIKE_A_SECRET.fullmatch(variable.name):
            raise variable.node.error(
                f"{variable.name} is a secret, and a setting would show it and store it",
                f"list it under secrets, and use ${variable.name} in the script",
            )


def over_defaults(named: Iterable[Variable]) -> tuple[tuple[str, str], ...]:
    """List the variables that replaced a default. Without them, a rerun tests something else."""
    names = sorted({each.name for each in named if each.default is not None})
    values = {name: os.environ.get(name, "") for name in names}
    # One that is not text is refused where a cell needs it, and cannot be stored.
    return tuple((name, value) for name, value in values.items() if value and value.isprintable())
