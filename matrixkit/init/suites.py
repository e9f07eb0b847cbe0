"""Finding what a repository has to run."""

from __future__ import annotations

import posixpath
import re

from matrixkit.init import examples
from matrixkit.init.draft import Draft, Suite
from matrixkit.init.repository import EXAMPLE_ROOTS, Repository, parents
from matrixkit.init.scripts import examine
from matrixkit.model.text import counted

_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py")
_PYTEST_CONFIGS = ("pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")


def add_suites(draft: Draft, repository: Repository, is_package: bool) -> None:
    files = repository.visible
    roots = [root for root in EXAMPLE_ROOTS if root in repository.folders]
    for root in roots:
        _add_examples(draft, repository, root)
    marked = {path.partition("/")[0] for path in files if re.search(r"/.+/test_ci\.sh$", path)}
    for root in sorted(marked - set(roots)):
        # The folders of a Python package are its modules, whatever scripts lie among them.
        if f"{root}/__init__.py" not in repository.files:
            examples.add_script_folders(draft, repository, root)
    if not draft.suites and not is_package and len(examples.program_folders(repository, ".")) > 1:
        examples.add_program_folders(draft, repository, ".")
    owned = {*roots, *(path for suite in draft.suites.values() for path in suite.paths.values())}
    _add_tests(draft, repository, [path for path in files if owned.isdisjoint(parents(path))])
    if not draft.suites:
        _add_lone_script(draft, repository)
    if not draft.suites:
        draft.left.append("no examples or tests were found: replace the run of the cell smoke")
        run = f"{draft.launcher}python -m platform"
        draft.suites["smoke"] = Suite("Replace this with a command of yours.", {"run": run})
    if others := [path for path in files if re.fullmatch(r"scripts/[^/]+\.(?:sh|py)", path)]:
        draft.left.append(f"{counted(len(others), 'file')} in scripts/: add those that are tests")


def _add_examples(draft: Draft, repository: Repository, root: str) -> None:
    if examples.add_script_folders(draft, repository, root):
        return
    programs = set(examples.program_folders(repository, root))
    code = [path for path in repository.under(root) if path.endswith((".py", ".sh"))]
    are_all_programs = all(programs.intersection(parents(path)) for path in code)
    if are_all_programs and examples.add_program_folders(draft, repository, root):
        return
    if not examples.add_scripts(draft, repository, root):
        draft.found.append(f"{root}/, but no script in it to run")


def _add_tests(draft: Draft, repository: Repository, files: list[str]) -> None:
    tests = [path for path in files if _TEST_FILE.fullmatch(posixpath.basename(path))]
    folder = next((f for f in ("tests", "test") if any(p.startswith(f"{f}/") for p in tests)), "")
    tests = [path for path in tests if not folder or path.startswith(f"{folder}/")]
    if not any(re.search(r"def test|TestCase", repository.text(path)) for path in tests):
        return
    draft.found.append(f"{counted(len(tests), 'test file')}" + (f" in {folder}/" if folder else ""))
    if any(re.search(r"^testpaths\b", repository.text(name), re.M) for name in _PYTEST_CONFIGS):
        folder = ""
    settings = {"run": f"{draft.launcher}python -m pytest {folder}".strip()}
    name = "unit" if "tests" in draft.suites else "tests"
    draft.suites[name] = Suite("All in one cell.", settings, runs_pytest=True)


def _add_lone_script(draft: Draft, repository: Repository) -> None:
    folders = ("", "ci/", "scripts/", "tests/")
    paths = [folder + name for folder in folders for name in examples.CI_SCRIPTS]
    for path in paths:
        if path in repository.files and not (verdict := examine(repository, path)).no_test:
            draft.found.append(path)
            draft.suites["tests"] = Suite("One cell.", {"run": draft.launcher + verdict.command})
            if verdict.edit:
                examples.skip_until(draft, "tests", verdict.edit)
            return
