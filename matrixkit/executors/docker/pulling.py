"""Pulling an image, and saying what a failed pull means."""

from __future__ import annotations

import re
from typing import Any

from matrixkit.executors.docker import credentials
from matrixkit.executors.docker.engine import Engine, refusal
from matrixkit.executors.docker.following import Progress, follow
from matrixkit.executors.protocol import StartTask
from matrixkit.model.errors import MachineError, MatrixkitError, UnavailableError
from matrixkit.model.text import one_line

# The registry is there but unwell, which is no reason to move on to another runtime.
_REGISTRY_TROUBLE = re.compile(
    r"toomanyrequests|\b(?:429|50[0234]) [A-Z]|unexpected EOF|connection reset", re.IGNORECASE
)


def pull(
    engine: Engine, reference: str, start: StartTask, limit: float | None, *, fresh: bool
) -> str:
    """The image's id. A copy that is already here is used, unless `fresh` can renew it."""
    local = engine.image(reference)
    if local and not (fresh and is_pulled_tag(reference, local)):
        return str(local["Id"])
    try:
        with start(f"pull {reference}") as task:
            progress = Progress(task)
            login = credentials.for_pull(engine, reference)
            failure = follow(
                engine,
                lambda api: api.pull(reference, stream=True, decode=True, auth_config=login),
                progress,
                task.cancel,
                limit,
            )
            if failure is not None:
                task.log.note(failure)
                raise pull_error(reference, failure)
    except UnavailableError as error:
        if not local:
            raise
        if not engine.gives_all_images_digests:
            raise MachineError(error.problem, error.fix, cause=error.cause) from None
    if (pulled := engine.image(reference)) is None:
        raise pull_error(reference, "the pull ended early: unexpected EOF")
    return str(pulled["Id"])


def is_pulled_tag(reference: str, image: dict[str, Any]) -> bool:
    """An image that `docker tag` gave a new name has digests, but of another repository."""

    def repository(name: str) -> str:
        short = re.sub(r"^(?:(?:index\.)?docker\.io/)?(?:library/)?", "", name)
        return repository_of(short)

    sources = map(repository, image.get("RepoDigests") or ())
    return not re.search(r"sha256:\w+$", reference) and repository(reference) in sources


def repository_of(reference: str) -> str:
    """Its name, less any tag and digest."""
    return re.sub(r":[^:/]*$", "", reference.partition("@")[0])


def pull_error(reference: str, failure: str) -> MatrixkitError:
    if "no space left on device" in failure.lower():
        return refusal(f"pull {reference}", failure)
    problem = f"cannot pull {reference}: {one_line(failure)}"
    if _REGISTRY_TROUBLE.search(failure) or failure.startswith("not finished"):
        return MachineError(problem, "try again later", cause="pull", transient=True)
    if "invalid reference format" in failure:
        # No machine has it, so it is no reason to move on to another runtime.
        return MachineError(problem, "correct the image's name", cause="pull")
    fix = "check the name, the network and 'docker login', or build or load the image here"
    return UnavailableError(problem, fix, cause="pull")
