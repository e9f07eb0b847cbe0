"""Finding the files that `build` names."""

from __future__ import annotations

import posixpath

from msgspec.structs import replace

from matrixkit.config.document import Node
from matrixkit.model.errors import BuildError
from matrixkit.model.settings import Build
from matrixkit.source.dockerignore import Dockerignore
from matrixkit.source.listing import Listing


def with_file_found(build: Build, source: Listing, origin: Node) -> Build:
    """Settle where `file` starts from. For `docker build` it is the root, for Compose `dir`."""
    if build.file is None:
        return build
    from_dir = posixpath.normpath(f"{build.dir}/{build.file}")
    readings = list(dict.fromkeys((build.file, from_dir)))
    found = [path for path in readings if path in source.file_set]
    if not found:
        raise origin.error(
            f"the source has no file {' or '.join(readings)}",
            "name a Dockerfile in the project that git does not ignore",
        )
    if len(found) > 1:
        climbing = "../" * len(build.dir.split("/")) + build.file
        raise origin.error(
            f"file could mean {build.file} or {from_dir}, as the source has both",
            f"write {climbing} for the first, or {from_dir} for the second",
        )
    is_default = found[0] == Build(dir=build.dir).dockerfile
    return replace(build, file=None if is_default else found[0])


def check_build(build: Build, source: Listing, origin: Node) -> None:
    if build.dir in source.file_set:
        raise origin.error(
            f"{build.dir} is not a folder",
            f"if it is the Dockerfile, write build: {{dir: ., file: {build.dir}}}",
        )
    if build.dockerfile not in source.file_set:
        fix = "name a folder that holds a Dockerfile, or write build: {dir: FOLDER, file: PATH}"
        raise origin.error(f"the source has no {build.dockerfile}", fix)
    if build.dir != "." and build.dir not in source.folders:
        fix = "under dir, name a folder with files that git does not ignore"
        raise origin.error(f"the source has no folder {build.dir}", fix)


def build_paths(build: Build, source: Listing) -> list[str]:
    """List the files and folders that the build can see. `source` may hold deleted files too."""
    own = [path for path in (build.dockerfile, *build.ignore_files) if path in source.file_set]
    name = next((path for path in build.ignore_files if path in source.file_set), None)
    if name is None:
        return [*own, build.dir]
    try:
        rules = Dockerignore((source.root / name).read_text("utf-8", "surrogateescape"), name)
    except (OSError, BuildError):
        return [*own, build.dir]
    start = 0 if build.dir == "." else len(build.dir) + 1
    return [*own, *(path for path in source.under(build.dir) if not rules.ignores(path[start:]))]
