"""What jobs get from the environment in which matrixkit was started. Nothing else leaks in."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from matrixkit.agent.masking import Secrets
from matrixkit.backends import hub_cache
from matrixkit.executors.protocol import HostInputs, Secret
from matrixkit.model.cell import Cell
from matrixkit.model.errors import UsageError
from matrixkit.model.indexes import passwords_in
from matrixkit.model.settings import Settings
from matrixkit.model.variables import is_passed
from matrixkit.prepare.index_settings import after_project_indexes, read_index_settings

HUB_TOKEN = "HF_TOKEN"
_PROXY = re.compile(r"(?:https?|ftp|all|no)_proxy", re.IGNORECASE)
_HUB_SETTING = re.compile(r"HF_ENDPOINT|HF_(?:HUB|XET)_(?!.*(?:CACHE|PATH|DIR|TOKEN$))\w+")
CA_FILES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO"),
    *("NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
    "CARGO_HTTP_CAINFO",
)
_URL_PASSWORD = re.compile(r"^(?:\w+://)?[^/:]*:([^/]+)@")
# A shorter value, such as a region's name, is in many a package by chance.
_SHORTEST_TELLING = 12


class HostEnvironment:
    def __init__(self, *cells: Iterable[Cell]) -> None:
        """The secrets of all the given cells are masked, whichever of them run."""
        self._environ = dict(os.environ)
        variants = [each for group in cells for cell in group for each in cell.variants]
        steps = (step for each in variants for step in each.setup)
        self._secrets_of_steps = {name for step in steps for name in step.secrets}
        self._secret_names = {HUB_TOKEN, *(name for each in variants for name in each.all_secrets)}
        self._settings = {
            name: value
            for name, value in self._environ.items()
            if _PROXY.fullmatch(name) or _HUB_SETTING.fullmatch(name)
        }
        passwords = [m[1] for value in self._settings.values() if (m := _URL_PASSWORD.match(value))]
        self.index = read_index_settings(self._environ)
        passwords += passwords_in(self.index.variables)
        # The checkout, whose indexes come before this machine's. Set it before `host_inputs`.
        self.project_root: Path | None = None
        values = self.secrets(self._secret_names).values()
        self._passwords = [*passwords, *map(unquote, passwords)]
        self.hidden = Secrets([*values, *self._passwords])

    @property
    def kept_out_of_images(self) -> list[Secret]:
        found = []
        for name, value in sorted(self.secrets(self._secret_names).items()):
            is_short = len(value.strip()) < _SHORTEST_TELLING
            if name in self._secrets_of_steps or not is_short:
                found.append(Secret(f"the value of {name}", value, only_in_steps=is_short))
        for password in self._passwords:
            written = password if len(password) >= _SHORTEST_TELLING else f":{password}@"
            found.append(Secret("the password of a proxy or a package index", written))
        return found

    @cached_property
    def host_inputs(self) -> HostInputs:
        named = {"PIP_CERT": self.index.pip_cert, **self._environ}
        bundles = {name: Path(named.get(name, "")).absolute() for name in CA_FILES}
        readable = {
            name: path
            for name, path in bundles.items()
            if os.path.isfile(path) and os.access(path, os.R_OK)
        }
        cache = hub_cache.folder()
        tokens = hub_cache.tokens_in(cache) if cache else ()
        # A declared secret goes only to the jobs that name it.
        index = {n: v for n, v in self.index.variables.items() if n not in self._secret_names}
        if self.project_root:
            index = after_project_indexes(index, self.project_root)
        return HostInputs(self._settings, readable, cache, tokens, index=index)

    def secrets(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._environ[name] for name in names if self._environ.get(name, "").strip()}

    def require_secrets(self, cell_id: str, settings: Settings) -> None:
        present = self.secrets(settings.all_secrets)
        if missing := [name for name in settings.all_secrets if name not in present]:
            raise UsageError(
                f"{cell_id} needs the secret {' and '.join(missing)}, which is unset or empty",
                f"export {missing[0]} before the run",
            )

    def passed(self, patterns: Sequence[str]) -> dict[str, str]:
        """The variables that `pass_env` names, less those that travel by other means."""

        def is_named(name: str) -> bool:
            if name in self._settings or name in CA_FILES:
                return False
            return is_passed(name, patterns)

        names = filter(is_named, self._environ) if patterns else ()
        return {n: self._environ[n] for n in names if n.isidentifier() and n.isascii()}

    def passed_to_step(self, patterns: Sequence[str]) -> dict[str, str]:
        """A step gets a secret only by naming it, so that none is ever part of a key."""
        return {n: v for n, v in self.passed(patterns).items() if n not in self._secret_names}
