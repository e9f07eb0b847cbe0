"""Finding what a repository has to run."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections import Counter
from collections.abc import Iterable

from matrixkit.check.source_reader import SourceReader
from matrixkit.init.draft import Draft, Section
from matrixkit.model.text import counted, some

_ROOTS = ("examples", "example", "samples", "demos", "tutorials", "recipes")
_CI_SCRIPTS = ("test_ci.sh", "ci_test.sh", "test.sh", "run_test.sh", "run_tests.sh", "ci.sh")
_HELPER = re.compile(
    r"_.*|conftest\.py|test_.*\.py|(?:.*[_-])?"
    r"(?:install|setup|download|prepare|env|common|utils?|helpers?|lib|clean|cleanup)(?:[_.-].*)?"
)
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py")
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+import\s+(.*)|import\s+(.*))", re.MULTILINE)


def add_suites(draft: Draft, reader: SourceReader) -> None:
    files = [path for path in reader.files.files if not re.search(r"(?:^|/)\.", path)]
    roots = [root for root in _ROOTS if root in reader.files.folders]
    marked = {path.partition("/")[0] for path in files if re.search(r"/.+/test_ci\.sh$", path)}
    for root in dict.fromkeys([*roots, *sorted(marked)]):
        inside = [path.removeprefix(f"{root}/") for path in files if path.startswith(f"{root}/")]
        if not _add_folders(draft, root, inside):
            _add_files(draft, root, inside, reader)
    _add_tests(draft, [path for path in files if path.partition("/")[0] not in roots], reader)
    if not draft.suites:
        _add_lone_script(draft, files)
    if not draft.suites:
        draft.found.append("no examples or tests, so the config has one cell for you to replace")
        draft.suites.append(
            Section("smoke", "Replace this with a command of yours.", {"run": "python -m platform"})
        )
    if others := [path for path in files if re.fullmatch(r"scripts/[^/]+\.(?:sh|py)", path)]:
        draft.found.append(f"{counted(len(others), 'file')} in scripts/: add those that are tests")


def _add_folders(draft: Draft, root: str, inside: list[str]) -> bool:
    names = Counter(posixpath.basename(path) for path in inside if "/" in path)
    script = max(_CI_SCRIPTS, key=lambda name: names[name])
    if not names[script]:
        script = "run.sh"
        # Beside many other scripts, it is no convention.
        if 2 * names[script] <= sum(path.endswith(".sh") for path in inside):
            return False
    with_script = {posixpath.dirname(path) for path in inside if path.endswith(f"/{script}")}
    outermost = {folder for folder in with_script if not with_script & set(_parents(folder))}
    depths = {folder.count("/") + 1 for folder in outermost}
    discover: dict[str, object] = {"root": root, "dirs": "**", "script": script}
    count, remark = len(with_script), ""
    not_examples: set[str] = set()
    if len(depths) == 1:
        depth = depths.pop()
        discover["dirs"] = "/".join("*" * depth)
        code = [path for path in inside if path.endswith((".py", ".sh"))]
        lacking = _folders_at(depth, code) - outermost
        shared = {folder for folder in lacking if _HELPER.fullmatch(posixpath.basename(folder))}
        if not_examples := _folders_at(depth, inside) - _folders_at(depth, code) | shared:
            discover["exclude"] = [f"{_literal(folder)}/" for folder in sorted(not_examples)]
        count = len(outermost)
        if lacking := lacking - shared:
            remark = f", and {len(lacking)} without, which will fail until given one or a skip"
    draft.found.append(f"{counted(count, 'folder')} with {script} under {root}/{remark}")
    if discover["dirs"] == "**" and (passed_over := _without_script(inside, with_script)):
        shown = some([f"{root}/{folder}" for folder in passed_over], 10)
        draft.found.append(f"code but no {script} in {shown}: not run until given one")
    if not_examples:
        draft.found.append(f"no example in {', '.join(sorted(not_examples))}: excluded")
    draft.suites.append(Section(root, f"Runs {script} in each folder.", {"discover": discover}))
    return True


def _without_script(inside: list[str], with_script: set[str]) -> list[str]:
    """List the outermost folders that hold code and belong to no example."""
    code = {posixpath.dirname(path) for path in inside if path.endswith((".py", ".sh"))} - {""}
    loose = {folder for folder in code if with_script.isdisjoint([folder, *_parents(folder)])}
    return sorted(folder for folder in loose if loose.isdisjoint(_parents(folder)))


def _add_files(draft: Draft, root: str, inside: list[str], reader: SourceReader) -> None:
    for extension, kind in ((".sh", "shell script"), (".py", "Python script")):
        every = [path for path in inside if path.endswith(extension)]
        contents = {path: reader.read(f"{root}/{path}") or "" for path in every}
        helpers = _helpers(contents)
        if count := len(every) - len(helpers):
            discover: dict[str, object] = {"root": root, "files": f"**/*{extension}"}
            left_out = f" ({counted(len(helpers), 'helper')} left out)" if helpers else ""
            if helpers:
                discover["exclude"] = sorted({_excluding(path) for path in helpers})
            draft.found.append(f"{counted(count, kind)} under {root}/{left_out}")
            comment = f"Runs each {kind}, from the project root."
            draft.suites.append(Section(root, comment, {"discover": discover}))
            return
    draft.found.append(f"{root}/, but no script in it to run")


def _helpers(contents: dict[str, str]) -> list[str]:
    """List the scripts that are named like helpers, or that another imports or sources."""
    used = set()
    for path, text in contents.items():
        if path.endswith(".py"):
            lines = [" ".join(parts) for parts in _IMPORT.findall(text)]
            used |= {f"{word}.py" for line in lines for word in re.findall(r"\w+", line)}
        else:
            used |= set(re.findall(r"^\s*(?:source|\.)\s.*?([\w.-]+\.sh)", text, re.MULTILINE))

    def is_helper(path: str) -> bool:
        name = posixpath.basename(path)
        if _HELPER.fullmatch(name):
            return True
        return name in used and "__main__" not in contents[path]

    return [path for path in contents if is_helper(path)]


def _add_tests(draft: Draft, files: list[str], reader: SourceReader) -> None:
    tests = [path for path in files if _TEST_FILE.fullmatch(posixpath.basename(path))]
    folder = next((f for f in ("tests", "test") if any(p.startswith(f"{f}/") for p in tests)), "")
    tests = [path for path in tests if not folder or path.startswith(f"{folder}/")]
    if not any(re.search(r"def test|TestCase", reader.read(path) or "") for path in tests):
        return
    draft.found.append(f"{counted(len(tests), 'test file')}" + (f" in {folder}/" if folder else ""))
    settings = {"setup": "pip install pytest", "run": f"python -m pytest {folder}".strip()}
    taken = any(suite.name == "tests" for suite in draft.suites)
    draft.suites.append(Section("unit" if taken else "tests", "All in one cell.", settings))


def _add_lone_script(draft: Draft, files: list[str]) -> None:
    for folder in ("", "ci/", "scripts/", "tests/"):
        if path := next((folder + name for name in _CI_SCRIPTS if folder + name in files), None):
            draft.found.append(path)
            draft.suites.append(Section("tests", "One cell.", {"run": f"bash {shlex.quote(path)}"}))
            return


def _parents(path: str) -> Iterable[str]:
    while path := posixpath.dirname(path):
        yield path


def _folders_at(depth: int, paths: Iterable[str]) -> set[str]:
    return {"/".join(path.split("/")[:depth]) for path in paths if path.count("/") >= depth}


def _literal(path: str) -> str:
    return "/" + re.sub(r"[][*?\\]", r"\\\g<0>", path)


def _excluding(path: str) -> str:
    return "__init__.py" if posixpath.basename(path) == "__init__.py" else _literal(path)
