"""What an editable install of a project needs to see of its source.

Such an install only points at the source, so it can be made before the source is there, and no
edit outdates it. Build back ends do look for a package, so they are given empty stand-ins.
"""

from __future__ import annotations

import ast
import posixpath
import re
import shlex
from dataclasses import dataclass, field

from matrixkit.config.file import FILE_NAMES
from matrixkit.init.repository import (
    NOT_THE_PRODUCT,
    Repository,
    imported_names,
    parents,
    strings,
    table,
)
from matrixkit.source.listing import glob_filter, joined

_PACKAGING_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_SOURCE_FOLDERS = ("src", "python", "lib")
# Their tables in pyproject.toml, and the keys there that an editable install passes over.
_BUILD_TOOLS = ("setuptools", "hatch", "flit", "poetry", "pdm", "uv")
_NOT_READ = ("sdist", "envs", "include", "exclude", "package-data", "source-include", "hooks")
_PURE_BACKEND = re.compile(r"setuptools|hatchling|flit|poetry|pdm|uv_build")
_COMPILED_BACKEND = re.compile(r"scikit_build|mesonpy|maturin")
_COMPILES = re.compile(r"ext[-_]modules|cythonize|rust[-_]extensions|ffi_modules|skbuild")
_RUNS_CODE = re.compile(r"cmdclass|\b(?:r?glob|listdir|walk|iterdir|import_module)\(|\bpbr\b")
_READS_FILES = re.compile(r"\b(?:open|read_text|Extension|setup)\(")
_MOST_MODULES = 4
_ATTRIBUTE = re.compile(r"""\battr\s*[:=]\s*["']?([\w.]+)\.(\w+)""")
# A cell's copy of the source has no git history to take the version from.
_VERSION_VARIABLES = {
    r"setuptools[-_]scm|hatch-vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    r"poetry-dynamic-versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    r"uv-dynamic-versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
    r"""source\s*=\s*["']scm""": "PDM_BUILD_SCM_VERSION",
}


@dataclass
class Package:
    # None for all of the source.
    inputs: list[str] | None = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    # Why an edit to some source file installs it again, if one does.
    reads_source: str = ""
    # What to install first, if it can only be built in the environment that it runs in.
    builds_with: list[str] = field(default_factory=list)

    def around(self, command: str) -> list[str]:
        """Put a command between those that make and remove the stand-ins."""
        wanted = {*self.folders, *map(posixpath.dirname, self.stand_ins)} - {""}
        held = [*wanted, *(self.inputs or ())]
        folders = wanted - {parent for path in held for parent in parents(path)}
        commands = [f"mkdir -p {_words(sorted(folders))}"] if folders else []
        if not self.stand_ins:
            return [*commands, command]
        names = _words(self.stand_ins)
        # Not rm, which would take a real file once that is among the inputs.
        return [*commands, f"touch {names}", command, f"find {names} -empty -delete"]

    def add(self, other: Package) -> None:
        is_whole = self.inputs is None or other.inputs is None
        self.inputs = None if is_whole else [*(self.inputs or ()), *(other.inputs or ())]
        self.stand_ins = [] if is_whole else [*self.stand_ins, *other.stand_ins]
        self.folders += other.folders
        self.env |= other.env
        self.reads_source = self.reads_source or other.reads_source


def _words(paths: list[str]) -> str:
    return shlex.join(f"./{path}" if path.startswith(("-", "!", "(")) else path for path in paths)


def find_package(repository: Repository, folder: str = ".") -> Package | None:
    """Describe the project in that folder. None if it has nothing of its own to install."""
    project = _Project(repository, folder)
    if not project.is_installable():
        return None
    package = project.describe()
    if folder != "." and package.inputs is None:
        package.inputs = ["."]
    if package.inputs is not None:
        package.inputs = [joined(folder, path) for path in package.inputs]
    package.stand_ins = [joined(folder, path) for path in package.stand_ins]
    package.folders = [joined(folder, path) for path in package.folders]
    return package


class _Project:
    """Its paths are from its own folder."""

    def __init__(self, repository: Repository, folder: str) -> None:
        self._repository = repository
        self._folder = folder
        self._files = set(repository.under(folder))
        self._folders = {parent for path in self._files for parent in parents(path)}
        self._toml = repository.toml(joined(folder, "pyproject.toml"))
        self._tools = table(self._toml, "tool")
        self._system = table(self._toml, "build-system")
        self._backend = str(self._system.get("build-backend", "setuptools"))
        self._uses_setuptools = self._backend.startswith("setuptools")
        # Other back ends do not read setup.py, which is then a relic.
        names = _PACKAGING_FILES if self._uses_setuptools else _PACKAGING_FILES[:1]
        self._texts = {name: self._text(name) for name in names if name in self._files}
        self._all_text = "\n".join(self._texts.values())
        self._setup = ast.Module([], [])
        self._is_parsed = True
        if "setup.py" in self._texts:
            parsed = repository.python(joined(folder, "setup.py"))
            self._setup, self._is_parsed = parsed or self._setup, parsed is not None
        name = table(self._toml, "project").get("name") or table(self._tools, "poetry").get("name")
        self._name = re.sub(r"[-.]", "_", str(name or "")).lower()

    def _text(self, path: str) -> str:
        return self._repository.text(joined(self._folder, path))

    def is_installable(self) -> bool:
        uv, poetry = table(self._tools, "uv"), table(self._tools, "poetry")
        if uv.get("package") is False or poetry.get("package-mode") is False:
            return False
        if "setup.py" in self._texts or "setuptools" in self._tools:
            return True
        if self._system and not (poetry and "packages" not in poetry):
            return True
        return bool(self._name and self._module_file(self._name))

    def describe(self) -> Package:
        env = {
            variable: "0.0.0"
            for sign, variable in _VERSION_VARIABLES.items()
            if re.search(sign, self._all_text)
        }
        named = self._named_files()
        modules = self._modules_read()
        stand_ins = self._stand_ins()
        why = self._why_it_needs_source()
        if not why and (modules is None or not stand_ins):
            why = "init cannot tell which files its build reads"
        if why:
            return Package(self._all_but_tests(), [], self._listed(), env, why, self._builds_with())
        # A README changes often, and only setup.py or a plug-in would look into it.
        if "setup.py" not in self._texts and "readme" not in self._dynamic():
            stand_ins += [path for path in named if path.lower().startswith("readme")]
            named = [path for path in named if path not in stand_ins]
        inputs = list(dict.fromkeys([*self._texts, *named, *(modules or ())]))
        code = [path for path in inputs if path.endswith(".py") and path != "setup.py"]
        why = f"its build reads {', '.join(code)}" if code else ""
        stand_ins = [path for path in stand_ins if path not in inputs]
        return Package(inputs, stand_ins, self._listed(), env, why, self._builds_with())

    def _dynamic(self) -> list[str]:
        return list(strings(table(self._toml, "project").get("dynamic")))

    def _why_it_needs_source(self) -> str:
        if _COMPILED_BACKEND.match(self._backend) or _COMPILES.search(self._all_text):
            return "it has compiled extensions"
        hatch = table(self._tools, "hatch")
        wheel = table(hatch, "build", "targets", "wheel")
        hooks = {*table(hatch, "build", "hooks"), *table(wheel, "hooks")} - {"vcs", "version"}
        is_own_code = (
            not _PURE_BACKEND.match(self._backend)
            or "backend-path" in self._system
            or hooks
            or "custom" in table(hatch, "metadata", "hooks")
            or "build" in table(self._tools, "poetry")
            or "pdm_build.py" in self._files
            or not self._is_parsed
            or _RUNS_CODE.search(self._all_text)
        )
        if is_own_code:
            return "its build runs code of its own"
        if re.search(r"force-include|shared-(?:data|scripts)|external-data", self._all_text):
            return "its build copies files"
        return ""

    def _all_but_tests(self) -> list[str] | None:
        """setuptools builds without tests and examples. Other tools often need them."""
        if not self._uses_setuptools or re.search("cmake|skbuild", self._all_text, re.IGNORECASE):
            return None
        left_out = {*NOT_THE_PRODUCT, *FILE_NAMES, "noxfile.py"}
        return sorted({path.partition("/")[0] for path in self._files} - left_out)

    def _builds_with(self) -> list[str]:
        requires = list(strings(self._system.get("requires")))
        if self._backend == "mesonpy":
            return [*requires, "ninja"]
        needed = imported_names(self._setup) & {"torch", "numpy", "Cython", "pybind11"}
        if any(name.lower() not in " ".join(requires).lower() for name in needed):
            return list(dict.fromkeys(["setuptools", "wheel", *requires, *sorted(needed)]))
        return []

    def _words(self) -> set[str]:
        """The parts of all that may be a path in setup.py and setup.cfg. Code may join them."""
        texts = [text for node in ast.walk(self._setup) for text in _constant(node)]
        texts += re.split(r"[\s,=:]+", self._texts.get("setup.cfg", ""))
        return {part for text in texts for part in text.split("/")}

    def _declared(self) -> list[str]:
        tools = [self._tools.get(name) for name in _BUILD_TOOLS]
        readme = table(self._tools, "hatch", "metadata")
        found = [*strings([self._toml.get("project"), *tools], _NOT_READ), *strings(readme)]
        return [posixpath.normpath(text) for text in found]

    def _named_files(self) -> list[str]:
        words = self._words()
        named = {path for path in self._files if words.issuperset(path.split("/"))}
        named |= self._files.intersection(self._declared())
        licences = table(self._toml, "project").get("license-files")
        named.update(glob_filter(sorted(self._files), list(strings(licences)), hidden=False))
        # setup.py may follow what a requirements file includes.
        if any("requirements" in path for path in named):
            named |= {p for p in self._files if re.fullmatch(r"requirements.*\.(?:txt|in)", p)}
        return sorted(named)

    def _modules_read(self) -> list[str] | None:
        """List the project's modules that its build reads, mostly for a version."""
        wanted = _ATTRIBUTE.findall(self._all_text)
        if self._backend.startswith("flit_core") and (self._dynamic() or not self._name):
            module = table(self._tools, "flit", "module").get("name", self._name)
            wanted.append((str(module), "__version__" if "version" in self._dynamic() else ""))
        parsed, imported = [], _imports(self._setup, "")
        for module, name in wanted:
            path = self._module_file(module)
            literal = rf"""^{name}\s*(?::[^=\n]*)?=\s*["']"""
            if not path:
                return None
            if name and not re.search(literal, self._text(path), re.MULTILINE):
                imported.append(module)
            parsed.append(path)
        run = self._files_run_by(imported)
        return None if run is None else [*parsed, *run]

    def _files_run_by(self, modules: list[str]) -> list[str] | None:
        """List the files that importing these runs. None unless they are few and plain."""
        found: list[str] = []
        unread = list(modules)
        while unread:
            module = unread.pop()
            package = module.rpartition(".")[0]
            unread += [package] if package else []
            path = self._module_file(module)
            if not path or path in found:
                continue
            found.append(path)
            code = self._repository.python(joined(self._folder, path))
            if not code or len(found) > _MOST_MODULES or not _is_plain(self._text(path)):
                return None
            unread += _imports(code, module if path.endswith("/__init__.py") else package)
        return sorted(found)

    def _roots(self) -> list[str]:
        """List the folders from which it may be imported."""
        named = {*_SOURCE_FOLDERS, *self._words(), *self._declared()} - {*NOT_THE_PRODUCT}
        folders = sorted(named & self._folders)
        return [".", *(path for path in folders if f"{path}/__init__.py" not in self._files)]

    def _module_file(self, module: str) -> str | None:
        path = module.replace(".", "/")
        names = (f"{path}/__init__.py", f"{path}.py")
        places = (joined(root, name) for root in self._roots() for name in names)
        return next((place for place in places if place in self._files), None)

    def _stand_ins(self) -> list[str]:
        """List the file that marks each top-level package, and the single modules."""
        roots = self._roots()
        packages = {posixpath.dirname(p) for p in self._files if p.endswith("/__init__.py")}
        found = []
        for folder in sorted(packages):
            above = set(parents(folder))
            is_offered = not above or above.intersection([*roots, self._name])
            is_ours = folder not in NOT_THE_PRODUCT or folder in self._declared()
            if is_offered and is_ours and above.isdisjoint(packages):
                found.append(f"{folder}/__init__.py")
        modules = {self._name, *self._words(), *self._declared()} - {"setup"}
        for path in sorted(self._files):
            folder, name = posixpath.split(path)
            is_named = name.removesuffix(".py") in modules and (folder or ".") in roots
            if name.endswith(".py") and (is_named or folder == "src"):
                found.append(path)
        return list(dict.fromkeys(found))

    def _listed(self) -> list[str]:
        """List the folders of the packages that it names one by one. Each must exist."""
        names = list(strings(table(self._tools, "setuptools").get("packages"), ("find",)))
        searched = self._search_arguments()
        for node in ast.walk(self._setup):
            if isinstance(node, ast.List | ast.Tuple) and node not in searched:
                names += [text for item in node.elts for text in _constant(item)]
        names += re.split(r"[\s,=]+", self._texts.get("setup.cfg", ""))
        paths = {name.replace(".", "/") for name in names if re.fullmatch(r"\w[\w.]*", name)}
        places = {joined(root, path) for root in self._roots() for path in paths}
        return sorted(places & self._folders)

    def _search_arguments(self) -> list[ast.AST]:
        """List the arguments of the calls that search for packages."""
        calls = [node for node in ast.walk(self._setup) if isinstance(node, ast.Call)]
        searches = [call for call in calls if "find_" in ast.unparse(call.func)]
        return [node for call in searches for node in ast.walk(call)]


def _is_plain(code: str) -> bool:
    return not (_RUNS_CODE.search(code) or _COMPILES.search(code) or _READS_FILES.search(code))


def _imports(code: ast.Module, package: str) -> list[str]:
    """List the full names of all that may be modules, of what code in that package imports."""
    names = []
    for node in ast.walk(code):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += [".".join(filter(None, (base, node.module, a.name))) for a in node.names]
    return names


def _constant(node: ast.AST) -> list[str]:
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []
