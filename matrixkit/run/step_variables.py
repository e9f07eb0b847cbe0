"""Warning about a set-up step that may have read a variable whose value is not the cell's.

A step gets the cell's value of each variable that its own text uses. This covers the rest: a
script that the step calls may read one, and so may the installer itself.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from matrixkit.model.variables import variables_used
from matrixkit.prepare.host_environment import HostEnvironment
from matrixkit.prepare.recipe import Layer, Recipe
from matrixkit.prepare.runtimes import Placement
from matrixkit.source.index import SourceIndex, source_index

_INSTALLERS = r"pip[3x]?|uv|poetry|pdm"
_BUILDERS = rf"{_INSTALLERS}|setup\.py|build|make|cmake|ninja|meson|configure"
# Variables that tools read for themselves, and the words that show that a step starts such a tool.
_READ_BY_TOOLS = {
    r"PIP_\w+": r"pip[3x]?|build",
    r"UV_\w+": r"uvx?",
    r"(?:CONDA|MAMBA)_\w+": r"conda|(?:micro)?mamba",
    r"POETRY_\w+": "poetry",
    r"CC|CXX|FC|(?:C|CXX|CPP|LD|NVCC_\w+_?)FLAGS|CMAKE_\w+|CUDA_HOME|CUDACXX"
    r"|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH|FORCE_CUDA|DS_BUILD_\w+": _BUILDERS,
    r"HF_HOME|HF_HUB_CACHE|HF_DATASETS_CACHE": r"load_dataset|from_pretrained|\w+_download|hf",
}
# They change how a tool talks or waits, and not what it installs.
_HARMLESS = re.compile(r"\w+_(?:TIMEOUT|RETRIES|QUIET|VERBOSE|PROGRESS(?:_BAR)?|VERSION_CHECK)")
# Files that a tool reads without being told their names.
_IMPLIED_FILES = {
    r"\bmake\b": ("Makefile", "makefile", "GNUmakefile"),
    r"\bcmake\b": ("CMakeLists.txt",),
    r"\binstall\b.*\s[\"']?\.(?:[\s\[/\"']|$)|\buv sync\b|\b(?:build|wheel)\b": ("setup.py",),
}
_SCRIPT_NAMES = re.compile(r".*\.(?:sh|bash|ps1|py|mk|txt|in|cmake)|(?:.*/)?[^./]+")
_MOST_FILES = 50


def step_variable_warnings(
    placement: Placement, recipe: Recipe, host_environment: HostEnvironment
) -> list[str]:
    settings = placement.settings
    if not settings.setup:
        return []
    cell_env = {**host_environment.passed_to_step(settings.pass_env), **settings.env}
    cell_env |= placement.cell.variables
    used_by_steps = {name for step in settings.setup for name in variables_used(step.run)}
    index = host_environment.host_inputs.index
    warnings: dict[str, str] = {}
    # Cells with equal keys share a recipe, so its steps may be another cell's.
    layers = [layer for layer in recipe.layers if layer.step]
    for step, layer in zip(settings.setup, layers[: len(settings.setup)], strict=True):
        names = {*cell_env, *layer.env} - {*step.own_env, *settings.all_secrets}
        # A step that names this one gets the cell's value, which is no variable of the config.
        names.discard("MATRIXKIT_DEVICES")
        step_has, cell_has = {**index, **layer.env}, {**index, **cell_env}
        differing = sorted(name for name in names if step_has.get(name) != cell_has.get(name))
        texts = _texts_of(step.run, source_index(recipe.source)) if differing else {}
        for name in differing:
            reader = _reader_of(name, texts)
            # A variable that another step uses is most likely meant for that one alone.
            if reader or (name in layer.env and name not in used_by_steps):
                warnings.setdefault(name, _warning(name, layer, reader, name in cell_env))
    return list(warnings.values())


def _warning(name: str, layer: Layer, reader: str | None, cell_has_it: bool) -> str:
    """It holds no value, so that it is the same for all cells and shows no password."""
    if name not in layer.env:
        what = f"without the cell's {name}"
    elif cell_has_it:
        what = f"with an earlier layer's {name}, not the cell's"
    else:
        what = f"with {name}, which the cell does not have"
    why = f", and {reader}" if reader else ""
    return (
        f"the set-up step {layer.title!r} ran {what}{why}; write ${name} in the step to give it "
        f"the cell's value, or set {name} in the step's own env"
    )


def _reader_of(name: str, texts: Mapping[str, str]) -> str | None:
    """Says what would read the variable, if anything is known to."""
    mention = re.compile(rf"\b{re.escape(name)}\b(?!=)")
    for path, text in texts.items():
        if name not in text:
            continue
        # In a script, a word in capitals may be read in ways that we do not know.
        is_script_word = name.isupper() and not path.endswith(".py") and mention.search(text)
        is_quoted = name.isupper() and (f'"{name}"' in text or f"'{name}'" in text)
        if name in variables_used((text,)) or (path and is_script_word) or is_quoted:
            return f"{path or 'the step'} names it"
    if _HARMLESS.fullmatch(name):
        return None
    for variables, tools in _READ_BY_TOOLS.items():
        if re.fullmatch(variables, name):
            for text in texts.values():
                if tool := re.search(rf"\b(?:{tools})\b", text):
                    return f"{tool[0]} may read it"
    return None


@lru_cache(maxsize=64)
def _texts_of(commands: tuple[str, ...], source: SourceIndex) -> dict[str, str]:
    """The step's text, under "", and by path those of the source's scripts that it leads to."""
    texts = {"": "\n".join(commands)}
    pending = [""]
    while pending:
        caller = pending.pop(0)
        for path in _files_named(caller, texts[caller], source):
            if path not in texts and len(texts) <= _MOST_FILES:
                texts[path] = source.text(path)
                pending.append(path)
    return texts


def _files_named(caller: str, text: str, source: SourceIndex) -> Iterator[str]:
    # A Python file names the files that it packages or opens, far more often than it runs them.
    if caller.endswith(".py"):
        return
    words = list(dict.fromkeys(re.findall(r"[\w./+-]+", text)))
    implied = (
        name
        for pattern, names in _IMPLIED_FILES.items()
        if re.search(pattern, text, re.MULTILINE)
        for name in names
    )
    modules = (name.replace(".", "/") + ".py" for name in re.findall(r"-m\s+([\w.]+)", text))
    # Any folder that the text names may be where it goes first, as with `cd` or `make -C`.
    folders = ["", posixpath.dirname(caller)]
    folders += [word for word in words if posixpath.normpath(word) in source.folders]
    yield from _existing([*words, *implied, *modules], folders[:_MOST_FILES], source)


def _existing(names: Iterable[str], folders: list[str], source: SourceIndex) -> Iterator[str]:
    for name in names:
        for folder in folders:
            # What follows a variable, as in "$HERE/install.sh", starts with a slash or its name.
            for relative in (name.lstrip("/"), name.partition("/")[2]):
                path = posixpath.normpath(posixpath.join(folder, relative))
                if path in source.files and _SCRIPT_NAMES.fullmatch(path):
                    yield path
