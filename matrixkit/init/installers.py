"""The set-up steps with which pip, uv or Poetry installs a project and its dependencies."""

from __future__ import annotations

import ast
import re
import shlex
from typing import Any

from matrixkit.init.draft import Commented, Draft, step
from matrixkit.init.package import Package, find_package
from matrixkit.init.repository import Repository, strings, table
from matrixkit.init.requirements import Requirements, project_requirements, read_requirements
from matrixkit.source.listing import joined

_FOR_TESTS = ("test", "tests", "testing")
_FOR_EXAMPLES = ("examples", "example")
_DEPENDENCIES = "Dependencies. This runs again only when one of its inputs changes."
_READ_TOML = "import tomli; p = tomli.load(open('pyproject.toml', 'rb'))['project']"
_PRINT_FROM_SETUP_CFG = (
    "import configparser; c = configparser.RawConfigParser(); c.read('setup.cfg', 'utf-8-sig'); "
    "print(c['options']['install_requires'])"
)
_PRINT_FROM_SETUP_PY = (
    "import ast; nodes = ast.walk(ast.parse(open('setup.py', 'rb').read())); "
    "[r] = [n.value for n in nodes if getattr(n, 'arg', '') == 'install_requires']; "
    "print(*ast.literal_eval(r), sep='\\n')"
)
_LOCAL_SOURCE = re.compile(r'^source = \{ (editable|virtual|directory|path) = "(.*)" \}', re.M)


def installer_for(repository: Repository) -> Installer:
    if "uv.lock" in repository.files:
        return Uv(repository)
    poetry = table(repository.toml("pyproject.toml"), "tool", "poetry")
    if "poetry.lock" in repository.files or poetry.keys() & {"dependencies", "group"}:
        return Poetry(repository)
    return Pip(repository)


class Installer:
    launcher = ""
    # The command that adds packages to the project's environment.
    install = "pip install"

    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self.package = find_package(repository)
        self.toml = repository.toml("pyproject.toml")
        project = table(self.toml, "project")
        # All the requirements that its steps name.
        self.required = list(strings(project.get("dependencies")))
        self.extras = dict(table(project, "optional-dependencies"))
        self.groups = dict(table(self.toml, "dependency-groups"))
        # The names of the extras and groups that it installs.
        self.chosen: set[str] = set()

    def add_steps(self, draft: Draft) -> None:
        raise NotImplementedError

    def requirements_step(self, found: Requirements, comment: str, folder: str = ".") -> Commented:
        """Make a step for requirements files whose paths count from that folder."""
        if found.has_paths and folder != ".":
            commands = [f"cd {shlex.quote(folder)}", f"{self.install} {found.options(folder)}"]
        else:
            commands = [f"{self.install} {found.options()}"]
        if found.copies_project or (found.links_project and not self.package):
            return step(commands, None, f"{comment} They name this project, so it sees all of it.")
        if found.links_project and self.package:
            inputs = self.package.inputs and [*found.inputs, *self.package.inputs]
            command = commands[0] if len(commands) == 1 else f"({' && '.join(commands)})"
            return step(self.package.around(command), inputs, comment, env=self.package.env)
        return step(commands, found.inputs, comment)

    def _choose(self, draft: Draft, *, always_dev: bool = False) -> tuple[list[str], list[str]]:
        """Choose the extras and the groups that the suites need."""
        wanted = [*_FOR_TESTS]
        if always_dev or not any(name.lower() in wanted for name in (*self.extras, *self.groups)):
            wanted.append("dev")
        if any(suite.paths for suite in draft.suites.values()):
            wanted += _FOR_EXAMPLES
        extras = [name for name in self.extras if name.lower() in wanted]
        groups = [name for name in self.groups if name.lower() in wanted]
        if always_dev and len(extras + groups) > 1 and "dev" in extras:
            extras.remove("dev")
        self.chosen |= {*extras, *groups}
        self.required += strings([self.extras[name] for name in extras])
        self._require_groups(groups)
        named = [f"the extra {name}" for name in extras] + [f"the group {name}" for name in groups]
        if named:
            draft.found.append(" and ".join(named))
        return extras, groups

    def _require_groups(self, names: list[str]) -> None:
        names = list(names)
        for name in names:
            self.chosen.add(name)
            for item in strings(self.groups.get(name)):
                # The name of a group that this one includes, or else a requirement.
                if item in self.groups and item not in names:
                    names.append(item)
                self.required.append(item)

    def _add_package_step(self, draft: Draft, package: Package, command: str) -> None:
        if package.reads_source:
            comment = f"The project. An edit to what it sees repeats this: {package.reads_source}."
            draft.found.append(f"that some edits install the project again: {package.reads_source}")
        else:
            comment = "The project, as a link to the source. So an edit installs nothing."
        draft.setup.append(step(package.around(command), package.inputs, comment, env=package.env))


class Pip(Installer):
    def add_steps(self, draft: Draft) -> None:
        files, for_tests = project_requirements(self.repository)
        # Where it is the only suite's, it is simplest among the rest.
        if not any(suite.paths for suite in draft.suites.values()):
            files += for_tests
        self.extras |= self._extras_of_setuptools()
        extras, groups = self._choose(draft)
        package, setup_py = self.package, self.repository.text("setup.py")
        if groups:
            options = " ".join(f"--group {name}" for name in groups)
            commands = ["pip install 'pip>=25.1'", f"pip install {options}"]
            draft.setup.append(step(commands, ["pyproject.toml"], _DEPENDENCIES))
        if not package or package.reads_source:
            self._add_declared(draft, extras)
        if files:
            draft.found.append(", ".join(files))
            found = read_requirements(self.repository, files)
            self.required += found.lines
            draft.setup.append(self.requirements_step(found, _DEPENDENCIES))
            if found.copies_project:
                draft.left.append(
                    f"{' or '.join(files)} installs a copy of this project, so each edit installs "
                    "again: write -e before that line, remove the config, and run init again"
                )
                if package:
                    package.add(Package(inputs=None))
        if not package:
            return
        draft.found.append("a package to install with pip")
        if package.reads_source and not draft.setup and "install_requires" in setup_py:
            draft.left.append(
                "the dependencies in setup.py are installed with the project each time: "
                "list them in a requirements.txt, and install that in a step before it"
            )
        target = shlex.quote(f".[{','.join(extras)}]") if extras else "."
        if package.builds_with:
            command = shlex.join(["pip", "install", *package.builds_with])
            draft.setup.append(step([command], [], "What the project is built with."))
            target += " --no-build-isolation"
        self._add_package_step(draft, package, f"pip install -e {target}")

    def _extras_of_setuptools(self) -> dict[str, Any]:
        """Find extras by name alone, as setup.py is code. pip only warns of one that is absent."""
        text = self.repository.text("setup.py")
        names = re.findall(r"""["'](\w+)["'](?:\s*:|\]\s*=)""", text) if "extras" in text else []
        section = r"^\[options\.extras_require\](.*?)(?=^\[|\Z)"
        for body in re.findall(section, self.repository.text("setup.cfg"), re.M | re.S):
            names += re.findall(r"^(\w+)\s*=", body, re.MULTILINE)
        names += table(self.toml, "tool", "setuptools", "dynamic", "optional-dependencies")
        return {name: [] for name in names if name not in self.extras}

    def _add_declared(self, draft: Draft, extras: list[str]) -> None:
        """Install what the project declares. pip itself would build the project to learn that."""
        project = table(self.toml, "project")
        lists = ["*p['dependencies']"] if project.get("dependencies") else []
        itself = re.compile(rf"{re.escape(str(project.get('name')))}\s*\[", re.IGNORECASE)
        for name in extras:
            # An extra that names the project would fetch a release of it.
            if self.extras[name] and not any(map(itself.match, strings(self.extras[name]))):
                lists.append(f"*p['optional-dependencies']['{name}']")
        first = []
        if lists:
            first, path = ["pip install tomli"], "pyproject.toml"
            code = f"{_READ_TOML}; print({', '.join(lists)}, sep='\\n')"
        elif re.search(r"^install_requires\s*=\s*$", self.repository.text("setup.cfg"), re.M):
            path, code = "setup.cfg", _PRINT_FROM_SETUP_CFG
        elif _lists_requirements(self.repository.python("setup.py")):
            path, code = "setup.py", _PRINT_FROM_SETUP_PY
        else:
            return
        commands = [*first, f'python -c "{code}" > ~/declared.txt', "pip install -r ~/declared.txt"]
        draft.setup.append(step(commands, [path], _DEPENDENCIES))


def _lists_requirements(setup: ast.Module | None) -> bool:
    """Whether setup.py gives `install_requires` once, as a list that is written out."""
    keywords = [node for node in ast.walk(setup) if isinstance(node, ast.keyword)] if setup else []
    match [each.value for each in keywords if each.arg == "install_requires"]:
        case [ast.List(items)]:
            return bool(items) and all(isinstance(item, ast.Constant) for item in items)
    return False


class Uv(Installer):
    # Without --no-sync, each cell would install the project again.
    launcher = "uv run --no-sync "
    install = 'uv pip install --python "$MATRIXKIT_WORKSPACE/.venv"'

    def add_steps(self, draft: Draft) -> None:
        draft.found.append("uv.lock")
        settings = table(self.toml, "tool", "uv")
        self.groups["dev"] = [self.groups.get("dev"), settings.get("dev-dependencies")]
        by_default = list(strings(settings.get("default-groups", "dev")))
        by_default = list(self.groups) if by_default == ["all"] else by_default
        self._require_groups(by_default)
        if not any(self.groups["dev"]):
            del self.groups["dev"]
        extras, groups = self._choose(draft)
        options = "".join(f" --extra {name}" for name in extras)
        options += "".join(f" --group {name}" for name in groups if name not in by_default)
        files = ("pyproject.toml", "uv.lock", "uv.toml", ".python-version")
        inputs = [path for path in files if path in self.repository.files]
        linked = Package()
        for kind, path in _LOCAL_SOURCE.findall(self.repository.text("uv.lock")):
            if path.startswith(("/", "..")):
                draft.left.append(f"uv.lock needs {path}, which cells cannot see: move it inside")
            elif kind in ("directory", "path"):
                inputs.append(path)
            else:
                inputs.append(joined(path, "pyproject.toml"))
                if kind == "editable":
                    linked.add(find_package(self.repository, path) or Package([path]))
        draft.setup.append(step(["pip install uv"], [], "The installer."))
        if linked == Package():
            draft.setup.append(step([f"uv sync --locked{options}"], inputs, _DEPENDENCIES))
            return
        # --locked may have to build the project, so the next step checks the lock.
        command = f"uv sync --frozen --no-install-local{options}"
        draft.setup.append(step([command], inputs, _DEPENDENCIES))
        self._add_package_step(draft, linked, f"uv sync --locked{options}")


class Poetry(Installer):
    def add_steps(self, draft: Draft) -> None:
        draft.found.append("a Poetry project")
        poetry = table(self.toml, "tool", "poetry")
        tables = {name: table(g, "dependencies") for name, g in table(poetry, "group").items()}
        if legacy := table(poetry, "dev-dependencies"):
            tables["dev"] = legacy | tables.get("dev", {})
        self.groups |= {name: list(each) for name, each in tables.items()}
        self.extras |= table(poetry, "extras")
        main = table(poetry, "dependencies")
        self.required += [name for name, each in main.items() if not table(each).get("optional")]
        extras, groups = self._choose(draft, always_dev=True)
        options = "".join(f" --extras {name}" for name in extras)
        options += "".join(f" --with {name}" for name in groups)
        files = ("pyproject.toml", "poetry.lock", "poetry.toml")
        inputs = [path for path in files if path in self.repository.files]
        for each in (main, *tables.values()):
            paths = strings([table(value).get("path") for value in each.values()])
            inputs += [joined(path) for path in paths if not path.startswith(("/", ".."))]
        command = "pip install --target ~/poetry poetry poetry-plugin-export"
        draft.setup.append(step([command], [], "Poetry, apart from the project's packages."))
        export = f"PYTHONPATH=~/poetry python -m poetry export --without-hashes{options}"
        commands = [f"{export} -o ~/locked.txt", "pip install -r ~/locked.txt"]
        draft.setup.append(step(commands, inputs, _DEPENDENCIES))
        if self.package:
            self._add_package_step(draft, self.package, "pip install --no-deps -e .")
