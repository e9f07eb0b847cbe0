"""Whether a script is a test, and how to run it so that its failure shows."""

from __future__ import annotations

import ast
import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from matrixkit.check.analyzer import Analysis, Analyzer
from matrixkit.check.findings import Location, Problem, Rule
from matrixkit.config.file import parse_config
from matrixkit.init.repository import Repository, parents
from matrixkit.model.syntax import Site
from matrixkit.plan.expand import Planner
from matrixkit.source.listing import joined

_NO_TEST = {
    Rule.EMPTY_SCRIPT: "is empty",
    Rule.ONLY_ECHOES: "only prints",
    Rule.ONLY_INSTALLS: "only installs",
}
_HELPER = re.compile(
    r"_.*|conftest\.py|test_.*\.py|(?:.*[_-])?"
    r"(?:install|setup|download|prepare|env|common|utils?|helpers?|lib|clean|cleanup)(?:[_.-].*)?"
)
_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+)?import\s+(.*)", re.MULTILINE)
_SOURCED = re.compile(r"^\s*(?:source|\.)\s.*?([\w.-]+\.sh)", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Verdict:
    command: str
    # Why it tests nothing, as in "is empty".
    no_test: str = ""
    # What the user must do before it can be a cell that is run.
    edit: str = ""
    # The other scripts that it calls.
    calls: frozenset[str] = frozenset()


def command_for(script: str) -> str:
    word = shlex.quote(f"./{script}" if script.startswith(("-", "+")) else script)
    return f"python {word}" if script.endswith(".py") else f"bash {word}"


def examine(repository: Repository, script: str, workdir: str = ".") -> Verdict:
    """Ask `check` about a script, whose path is from the folder in which it runs."""
    path, command = joined(workdir, script), command_for(script)
    if not repository.text(path).strip():
        return Verdict(command, no_test="is empty")
    analysis = _analyze(repository, [command], workdir)
    calls = frozenset(analysis.reached - {path})
    problems = analysis.problems
    for problem in problems:
        if problem.rule in _NO_TEST:
            return Verdict(command, no_test=_NO_TEST[problem.rule])
    if script.endswith(".py"):
        return _examine_python(repository, path, command)
    if problems:
        strict = command.replace("bash", "bash -e", 1)
        if not _analyze(repository, [strict], workdir).problems:
            return Verdict(strict, calls=calls)
    return Verdict(command, edit=_described(problems[0]) if problems else "", calls=calls)


def edit_for(repository: Repository, commands: list[str], workdir: str) -> str:
    """Say what `check` would have the user change, if anything."""
    problems = _analyze(repository, commands, workdir).problems
    return _described(problems[0]) if problems else ""


def _analyze(repository: Repository, commands: list[str], workdir: str) -> Analysis:
    text = json.dumps({"suites": {"a": {"run": commands, "workdir": workdir}}}, ensure_ascii=False)
    cell = Planner(parse_config(text, "init"), repository.listing).cell("a")
    return Analyzer(cell, cell.settings, repository.scripts).analyze()


def _described(problem: Problem) -> str:
    where = problem.where
    place = f"{where}: " if isinstance(where, Location) else ""
    if isinstance(where, Site) and where.source.path:
        place = f"{where.source.path}:{where.line}: "
    return f"{place}{problem.what}; {problem.fix}"


def _examine_python(repository: Repository, path: str, command: str) -> Verdict:
    module = repository.python(path)
    if module is None:
        return Verdict(command)
    defines = any(isinstance(statement, _DEFINITIONS) for statement in module.body)
    if defines and not any(map(_acts, module.body)):
        return Verdict(command, no_test="only defines things")
    calls = [node for node in ast.walk(module) if isinstance(node, ast.Call)]
    needed = [name for call in calls if (name := _required_argument(call))]
    if needed:
        return Verdict(command, edit=f"{path} needs {', '.join(needed)}; give the cell args")
    text = repository.text(path)
    if re.search(r"sys\.argv\[[1-9]\]", text) and "len(sys.argv)" not in text:
        return Verdict(command, edit=f"{path} needs arguments; give the cell args")
    return Verdict(command)


def _acts(statement: ast.stmt) -> bool:
    if isinstance(statement, (*_DEFINITIONS, ast.Import, ast.ImportFrom)):
        return False
    return any(isinstance(node, ast.Call | ast.Assert | ast.Raise) for node in ast.walk(statement))


def _required_argument(call: ast.Call) -> str | None:
    """Name the argument, if this is a call of argparse's that declares a required one."""
    if not (isinstance(call.func, ast.Attribute) and call.func.attr == "add_argument"):
        return None
    if not (call.args and isinstance(call.args[0], ast.Constant)):
        return None
    name = str(call.args[0].value)
    options = {each.arg: ast.unparse(each.value) for each in call.keywords}
    if name.startswith("-"):
        return name if options.get("required") == "True" else None
    return name if options.get("nargs", "1") in ("1", "2", "'+'") else None


def helpers(repository: Repository, paths: list[str]) -> list[str]:
    """List the scripts that are named like helpers, or that another imports or sources."""
    texts = {path: repository.text(path) for path in paths}
    sourced = {name for text in texts.values() for name in _SOURCED.findall(text)}
    imported = {each for path, text in texts.items() for each in _importable(path, text)}

    def is_helper(path: str) -> bool:
        name = posixpath.basename(path)
        is_used = name in sourced or path in imported
        return bool(_HELPER.fullmatch(name)) or (is_used and "__main__" not in texts[path])

    return list(filter(is_helper, paths))


def _importable(path: str, text: str) -> Iterator[str]:
    """Yield the files that a script's imports could mean, from its folder or one above."""
    for package, names in _IMPORT.findall(text):
        for name in ("", *re.findall(r"[\w.]+", names)):
            module = f"{package}.{name}".strip(".").replace(".", "/")
            yield from (joined(folder, f"{module}.py") for folder in (*parents(path), "."))
