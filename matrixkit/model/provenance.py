"""What a cell depended on, beyond its settings."""

from __future__ import annotations

from matrixkit.model.settings import Value


class Package(Value, frozen=True, kw_only=True):
    version: str
    # It came with the base image, so it changes only with that.
    preinstalled: bool = False
    # For one installed from version control: `git+URL@commit`.
    url: str | None = None
    # Installed from a folder or file, as the project itself is.
    local: bool = False

    @property
    def label(self) -> str:
        return f"{self.version} ({self.url})" if self.url else self.version


Packages = dict[str, Package]


class Provenance(Value, frozen=True, kw_only=True):
    # What `ref` or `repo` stood for. The work tree's own commit is in the plan.
    commit: str | None = None
    # `name@sha256:…`, by which another machine can pull the image. None for a local one.
    image_digest: str | None = None
    # For `build`: the digest of each image that the Dockerfile starts from.
    bases: dict[str, str] = {}
    # The commit of each of `models`, by its name there.
    models: dict[str, str] = {}
    host: dict[str, str] = {}
