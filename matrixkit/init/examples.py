"""Suites of examples: folders with a test script, folders with a program, or single scripts."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from matrixkit.init.draft import Commented, Draft, Suite
from matrixkit.init.repository import NOT_THE_PRODUCT, Repository, parents
from matrixkit.init.runner_script import launches_by_folder
from matrixkit.init.scripts import Verdict, command_for, edit_for, examine, helpers
from matrixkit.model.text import counted, some
from matrixkit.source.listing import joined

CI_SCRIPTS = ("test_ci.sh", "ci_test.sh", "test.sh", "run_test.sh", "run_tests.sh", "ci.sh")
_ENTRY_POINTS = ("run_example.sh", "run.sh", "main.py", "train.py", "run.py", "example.py")


def add_script_folders(draft: Draft, repository: Repository, root: str) -> bool:
    """Add a cell for each folder whose test script tests something. False if there are none."""
    inside = repository.under(root)
    script = _usual_script(inside)
    folders = [posixpath.dirname(path) for path in inside if path.endswith(f"/{script}")]
    verdicts = {folder: examine(repository, script, f"{root}/{folder}") for folder in folders}
    called = {path for verdict in verdicts.values() for path in verdict.calls}
    left_out = {f: f"its {script} {v.no_test}" for f, v in verdicts.items() if v.no_test}
    tests = [f for f in folders if f not in left_out and f"{root}/{f}/{script}" not in called]
    if not tests:
        if folders:
            draft.found.append(f"no {script} under {root}/ that tests anything")
        return False
    depths = {folder.count("/") + 1 for folder in _outermost(folders)}
    dirs = ["**"]
    if len(depths) == 1:
        # A new folder at this depth then fails until it has a script.
        depth = depths.pop()
        level = _folders_at(depth, inside)
        dirs = ["/".join("*" * depth), *(_as_glob(f) for f in tests if f not in level)]
        left_out |= dict.fromkeys(level - set(folders), f"it has no {script}")
    else:
        left_out |= dict.fromkeys({*folders} - {*tests, *left_out}, "another script calls its own")
    if any(parent in left_out for folder in tests for parent in parents(folder)):
        # To exclude a folder is to exclude all below it.
        dirs = list(map(_as_glob, tests))
        left_out = {f: why for f, why in left_out.items() if not _holds_any(f, tests)}
    discover = {"root": root, "dirs": dirs[0] if len(dirs) == 1 else dirs, "script": script}
    settings = _discovering(discover, {f"{f}/": left_out[f] for f in _outermost(left_out)})
    if draft.launcher:
        settings["run"] = draft.launcher + command_for(script)
    paths = {f"{root}/{folder}": f"{root}/{folder}" for folder in tests}
    draft.suites[root] = Suite(f"Runs {script} in each folder.", settings, paths)
    draft.found.append(f"{counted(len(tests), 'folder')} under {root}/ whose {script} is a test")
    for folder in tests:
        apply_verdict(draft, f"{root}/{folder}", verdicts[folder], command_for(script))
    code = {posixpath.dirname(path) for path in inside if path.endswith((".py", ".sh"))} - {""}
    untested = {f for f in code if {*folders, *left_out}.isdisjoint([f, *parents(f)])}
    untested = {folder for folder in untested if not _holds_any(folder, folders)}
    if names := [f"{root}/{folder}" for folder in _outermost(untested)]:
        draft.left.append(f"there is code but no {script} in {some(names, 10)}: add one to run it")
    if names := [f for f in _outermost(left_out) if f in code or _holds_any(f, code)]:
        draft.left.append(
            f"{counted(len(names), 'folder')} under {root}/ with no test ({some(names, 3)}): "
            f"give each a {script} that runs it, and remove its line under exclude"
        )
    return True


def _usual_script(inside: list[str]) -> str:
    names = Counter(posixpath.basename(path) for path in inside if "/" in path)
    script = max(CI_SCRIPTS, key=lambda name: names[name])
    # Beside many other scripts, run.sh is no convention.
    if not names[script] and 2 * names["run.sh"] > sum(path.endswith(".sh") for path in inside):
        return "run.sh"
    return script


def program_folders(repository: Repository, root: str) -> list[str]:
    """List the folders that have code and requirements of their own, from the root."""
    inside = repository.under(root)
    folders = [posixpath.dirname(path) for path in inside if path.endswith("/requirements.txt")]
    code = {posixpath.dirname(path) for path in inside if path.endswith((".py", ".sh"))}
    return [
        folder
        for folder in folders
        if folder.partition("/")[0] not in (*NOT_THE_PRODUCT, "requirements", "scripts", "tools")
        and (folder in code or _holds_any(folder, code))
    ]


def add_program_folders(draft: Draft, repository: Repository, root: str) -> bool:
    """Add a cell for each folder that is a small project of its own."""
    name = "examples" if root == "." else root
    launches = launches_by_folder(repository)
    commands: dict[str, list[str]] = {}
    unknown = []
    for folder in program_folders(repository, root):
        launch = launches.get(folder.replace("/", "_"))
        verdicts = _entry_points(repository, joined(root, folder))
        if launch and launch.commands:
            commands[folder] = launch.commands
            edit = edit_for(repository, launch.commands, joined(root, folder))
        elif verdicts:
            commands[folder] = [verdict.command for verdict in verdicts]
            edit = next((verdict.edit for verdict in verdicts if verdict.edit), "")
            if launch:
                edit = f"{launch.script} prepares {folder} first; copy those lines into its run"
        else:
            unknown.append(folder)
            continue
        if edit:
            skip_until(draft, f"{name}/{folder}", edit)
    if not commands:
        return False
    runs = {folder: [draft.launcher + each for each in run] for folder, run in commands.items()}
    [(usual, _)] = Counter(map(tuple, runs.values())).most_common(1)
    for folder, run in runs.items():
        if tuple(run) != usual:
            draft.override(f"{name}/{folder}", run=run[0] if len(run) == 1 else run)
    settings = {
        "discover": {"root": root, "dirs": list(map(_as_glob, runs))},
        "run": usual[0] if len(usual) == 1 else list(usual),
    }
    paths = {f"{name}/{folder}": joined(root, folder) for folder in runs}
    draft.suites[name] = Suite("Runs each folder's program, in that folder.", settings, paths)
    draft.found.append(f"{counted(len(runs), 'example')} with requirements of their own")
    if unknown:
        draft.left.append(
            f"no program was found in {some(unknown, 10)}: add each under dirs, with a run"
        )
    if plain := [folder for folder in runs if folder.replace("/", "_") not in launches]:
        draft.left.append(f"add arguments that make a short run to {some(plain, 3)}")
    return True


def _entry_points(repository: Repository, folder: str) -> list[Verdict]:
    """Find the folder's main script, or else all that can be run."""
    names = [name for name in repository.under(folder) if "/" not in name]
    for name in _ENTRY_POINTS:
        if name in names and not (verdict := examine(repository, name, folder)).no_test:
            return [verdict]
    paths = [f"{folder}/{name}" for name in names if name.endswith(".py")]
    scripts = sorted(set(paths) - set(helpers(repository, paths)))
    verdicts = [examine(repository, posixpath.basename(path), folder) for path in scripts]
    return [verdict for verdict in verdicts if not verdict.no_test]


def add_scripts(draft: Draft, repository: Repository, root: str) -> bool:
    """Add a cell for each shell script, or else for each Python script."""
    for extension, kind in ((".sh", "shell script"), (".py", "Python script")):
        every = [f"{root}/{path}" for path in repository.under(root) if path.endswith(extension)]
        left_out = dict.fromkeys(helpers(repository, every), "a helper")
        verdicts = {path: examine(repository, path) for path in every if path not in left_out}
        left_out |= {path: f"it {v.no_test}" for path, v in verdicts.items() if v.no_test}
        paths = {path.removesuffix(extension): path for path in every if path not in left_out}
        if not paths:
            continue
        excluded = {path.removeprefix(f"{root}/"): why for path, why in left_out.items()}
        settings = _discovering({"root": root, "files": f"**/*{extension}"}, excluded)
        if draft.launcher:
            program = command_for(extension).split()[0]
            settings["run"] = f'{draft.launcher}{program} "$MATRIXKIT_PATH"'
        draft.suites[root] = Suite(f"Runs each {kind}, from the project root.", settings, paths)
        remark = f", and {len(left_out)} that are no tests" if left_out else ""
        draft.found.append(f"{counted(len(paths), kind)} under {root}/{remark}")
        for cell_id, path in paths.items():
            apply_verdict(draft, cell_id, verdicts[path], command_for(path))
        return True
    return False


def apply_verdict(draft: Draft, cell_id: str, verdict: Verdict, usual_command: str) -> None:
    if verdict.command != usual_command:
        comment = "Without -e, the script would go on after a failure."
        draft.override(cell_id, run=Commented(draft.launcher + verdict.command, comment))
    if verdict.edit:
        skip_until(draft, cell_id, verdict.edit)


def skip_until(draft: Draft, cell_id: str, edit: str) -> None:
    draft.override(cell_id, skip=edit)
    draft.left.append(f"{edit}, and remove the skip of {cell_id}")


def _discovering(discover: dict[str, Any], excluded: dict[str, str]) -> dict[str, Any]:
    patterns = {_as_pattern(path): why for path, why in excluded.items()}
    if patterns:
        discover["exclude"] = [Commented(*pair) for pair in sorted(patterns.items())]
    return {"discover": discover}


def _outermost(folders: Collection[str]) -> list[str]:
    every = set(folders)
    return sorted(folder for folder in every if every.isdisjoint(parents(folder)))


def _holds_any(folder: str, others: Iterable[str]) -> bool:
    return any(other.startswith(f"{folder}/") for other in others)


def _folders_at(depth: int, paths: Iterable[str]) -> set[str]:
    return {"/".join(path.split("/")[:depth]) for path in paths if path.count("/") >= depth}


def _as_glob(path: str) -> str:
    return re.sub(r"[\[*?{}]", r"[\g<0>]", path)


def _as_pattern(path: str) -> str:
    """Write a path as a line of .gitignore."""
    if posixpath.basename(path) == "__init__.py":
        return "__init__.py"
    return "/" + re.sub(r"[][*?\\]", r"\\\g<0>", path)
