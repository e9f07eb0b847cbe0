"""Finding where a repository's code runs: its images, and the hardware that each is for."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator

from matrixkit.check.settings import is_floating
from matrixkit.config.document import Items, Node, Scalar, Table
from matrixkit.config.parser import parse
from matrixkit.executors.docker import dockerfile
from matrixkit.executors.docker.build_context import paths_read
from matrixkit.init.draft import Commented, Draft
from matrixkit.init.repository import Repository
from matrixkit.model.errors import UsageError
from matrixkit.model.settings import FREE_WORKSPACE, IMAGE_REFERENCE, Build
from matrixkit.model.text import some

_WORKFLOW = re.compile(r"\.github/workflows/[^/]+\.ya?ml")
_IMAGE = re.compile(IMAGE_REFERENCE.regex, re.ASCII)
_PROCESSES = re.compile(r"^[^#\n]*--(?:nproc[-_]per[-_]node|num_gpus)[= ]+([1-8])\b", re.MULTILINE)
_RUNS_TESTS = re.compile(r"pytest|unittest|\b[nt]ox\b|test\w*\.sh|make test|example")
_USES_GPUS = re.compile(r"^[\s\"']*(?:torch|jax|tensorflow|cupy)\b", re.MULTILINE)
# In order: a ROCm or Ascend runner is often labelled "gpu" too. matrixkit finds only NVIDIA's.
_SIGNS = {
    "other": r"ascend|cann|npu|910[a-c]|rocm|amd(?!64)|amdgpu|mi[23]\d\dx?|kfd|xpu|oneapi|habana"
    r"|habanalabs|gaudi|hpu|neuronx?|musa|mthreads|mlu|cambricon|ipu|metax|maca|dcu|iluvatar",
    "tpu": r"tpus?|libtpu",
    "gpu": r"cuda|cudnn|cu1\d\d|nvidia|nvcr|gpus?|[abh][12]00",
    "cpu": r"cpu",
}


def add_runtimes(draft: Draft, repository: Repository) -> None:
    """Add runtimes in order of preference. The last is the host, which any machine has."""
    counts = _process_counts(draft, repository)
    hardware: dict[str, dict[str, object]] = {
        "gpu": {"accelerator": "gpu", "devices": max(counts, default=1)},
        "tpu": {"accelerator": "tpu", "devices": "all"},
        "cpu": {},
    }
    for settings in hardware.values():
        if settings.get("devices", 1) != 1:
            # If one process dies, the others would hold their devices until the timeout.
            settings["crash_timeout"] = "60s"
    used = Counter(_containers(draft, repository))
    if foreign := sorted(image for image, kind in used if kind == "other"):
        draft.left.append(
            f"{some(foreign, 2)} is not for NVIDIA GPUs or TPUs: to use it, declare its devices "
            "under accelerators, and add a runtime"
        )
    kind = "gpu" if counts else "cpu"
    if usable := [pair for pair, _ in used.most_common() if pair[1] != "other"]:
        image, image_kind = min(usable, key=lambda pair: pair[1] == "cpu")
        kind = kind if image_kind == "cpu" else image_kind
        draft.found.append(f"the image {image} in .github/workflows/")
        settings = {"image": image, "workspace": FREE_WORKSPACE, **hardware[image_kind]}
        name = "container" if image_kind == "cpu" else image_kind
        draft.runtimes[name] = Commented(settings, "The image of your workflows.")
        if is_floating(image):
            draft.left.append(f"the tag of {image} floats: pin it with 'matrixkit lock'")
    if kind != "cpu":
        on_host = Commented({"host": True, **hardware[kind]}, "No container.")
        draft.runtimes[f"host-{kind}"] = on_host
    comment = "CPUs only, and no container: a copy of the source, with its own virtual environment."
    draft.runtimes["host"] = Commented({"host": True}, comment)
    draft.preferred = sorted(draft.runtimes, key=lambda name: name in ("container", "host"))
    if kind == "cpu" and _may_use_gpus(repository):
        comment = "Cells see no GPU unless they lease one. Try it with --runtime host-gpu."
        draft.runtimes["host-gpu"] = Commented({"host": True, **hardware["gpu"]}, comment)
        draft.left.append("cells run on CPUs: for a GPU, make host-gpu the runtime under defaults")
    _add_dockerfile(draft, repository, hardware)


def _process_counts(draft: Draft, repository: Repository) -> list[int]:
    """List the numbers of processes that the cells' own shell scripts launch."""
    scripts = []
    for suite in draft.suites.values():
        name = suite.settings.get("discover", {}).get("script")
        scripts += [f"{path}/{name}" if name else path for path in suite.paths.values()]
    texts = [repository.text(path) for path in scripts if path.endswith(".sh")]
    return [int(count) for text in texts for count in _PROCESSES.findall(text)]


def _may_use_gpus(repository: Repository) -> bool:
    lists = [path for path in repository.visible if path.endswith("requirements.txt")]
    texts = map(repository.text, ["pyproject.toml", "setup.py", *lists])
    return any(map(_USES_GPUS.search, texts))


def _add_dockerfile(
    draft: Draft, repository: Repository, hardware: dict[str, dict[str, object]]
) -> None:
    """Offer a Dockerfile, but do not prefer it: it may have nothing that tests need."""
    for folder in (".", "docker", ".docker", ".devcontainer", "ci"):
        path = posixpath.normpath(f"{folder}/Dockerfile")
        text = repository.text(path)
        build = _build_for(folder, text, repository) if text else None
        if build is None:
            continue
        kind = _kind(" ".join(dockerfile.bases(text))) or "cpu"
        if kind != "other":
            draft.found.append(f"{path}: try it with --runtime docker")
            comment = "Try it with --runtime docker, then name it under defaults."
            settings = {"build": build, "workspace": FREE_WORKSPACE, **hardware[kind]}
            draft.runtimes["docker"] = Commented(settings, comment)
            return


def _build_for(folder: str, text: str, repository: Repository) -> str | dict[str, str] | None:
    """Choose the context that has what the Dockerfile copies: its own folder, or the root."""
    copied = paths_read(text, Build())

    def has_all(context: str) -> bool:
        paths = (posixpath.normpath(f"{context}/{path}") for path in copied - {"."})
        return all(repository.listing.matching([path]) for path in paths)

    # From a folder such as docker/, `COPY . .` most likely means the project.
    if folder == "." or ("." not in copied and has_all(folder)):
        return folder
    return {"dir": ".", "file": f"{folder}/Dockerfile"} if has_all(".") else None


def _containers(draft: Draft, repository: Repository) -> Iterator[tuple[str, str]]:
    """Yield each workflow job's image, and the kind of hardware that it is for."""
    for path in filter(_WORKFLOW.fullmatch, repository.listing.files):
        try:
            jobs = _under(parse(repository.text(path), path), "jobs")
        except UsageError as error:
            draft.found.append(f"a workflow that was not read: {error.problem}")
            continue
        for job in jobs.entries.values() if isinstance(jobs, Table) else ():
            container = _under(job, "container")
            image = _text(_under(container, "image") or container)
            machine = f"{_text(_under(container, 'options'))} {_text(_under(job, 'runs-on'))}"
            kind = _kind(image) or _kind(machine) or "cpu"
            # Most CPU images are for linters and docs.
            is_for_tests = kind != "cpu" or _RUNS_TESTS.search(_text(_under(job, "steps")))
            if _IMAGE.fullmatch(image) and is_for_tests:
                yield image, kind


def _kind(text: str) -> str | None:
    # A digest or a date could hold the name of a card.
    words = re.sub(r"\b[0-9a-f]{7,}\b", "", text.lower())
    for kind, signs in _SIGNS.items():
        if re.search(rf"(?<![a-z])(?:{signs})(?![a-z])", words):
            return kind
    return None


def _under(node: Node | None, key: str) -> Node | None:
    return node.entries.get(key) if isinstance(node, Table) else None


def _text(node: Node | None) -> str:
    """Join all the text in a node."""
    if isinstance(node, Table):
        return " ".join(map(_text, node.entries.values()))
    if isinstance(node, Items):
        return " ".join(map(_text, node.items))
    return node.text if isinstance(node, Scalar) else ""
