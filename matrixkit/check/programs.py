"""What a command is for, told from its words or, for a Python script, from its text."""

from __future__ import annotations

import ast
import posixpath
import re
import sys
import warnings
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

from matrixkit.check.state import UNKNOWN

_ARG_MODULES = {"argparse", "optparse", "getopt", "fileinput", "unittest", "doctest", "runpy"}
_MODULES_WITHOUT_ARGS = sys.stdlib_module_names - _ARG_MODULES
_ARG_NAMES = {"argv", "orig_argv", "exec", "eval", "__import__", "import_module"}


class Role(Enum):
    # Prints, or moves files about.
    UTILITY = auto()
    INSTALL = auto()
    # Answers a question, either way.
    PREDICATE = auto()
    # Runs tests or training, and is never a mere probe.
    RUNNER = auto()
    # Runs the project's own code.
    PROGRAM = auto()
    OTHER = auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHELLS = _names("bash sh dash zsh ksh")
_UTILITIES = _names(
    "echo printf cat tee ls ll pwd date sleep mkdir rmdir rm cp mv ln touch chmod chown head tail "
    "sed tr cut sort uniq wc env printenv hostname uname whoami id df du free nproc lscpu ps tree "
    "ulimit umask sync clear dirname basename realpath readlink mktemp seq yes kill pkill killall "
    "nvidia-smi rocm-smi tpu-info find stat comm alias hash disown jobs deactivate module"
    " tput column"
)
_FETCHERS = _names("wget tar unzip gunzip gdown virtualenv dpkg ldconfig rsync")
_PACKAGE_MANAGERS = _names(
    "apt apt-get yum dnf apk brew conda mamba micromamba pip pipx poetry uv pdm git"
)
_PREDICATES = _names(
    "grep egrep fgrep rg diff cmp which type pgrep jq awk sha256sum md5sum expr bc"
)
_RUNNERS = _names(
    "pytest py.test unittest ctest tox nox torchrun colossalai deepspeed accelerate mpirun mpiexec "
    "srun horovodrun torch.distributed.run torch.distributed.launch"
)
_PREDICATE_SUBCOMMANDS = (("pip", "check"), ("pip", "show"), ("git", "diff"), ("git", "grep"))
_BUILD_SUBCOMMANDS = (["build"], ["wheel"], ["run"], ["tool"], ["test"], ["bisect"])
_BUILDERS = _names("make cmake ninja bazel cargo go npm node jupyter papermill")
# Each with those of its options that take a value.
_WRAPPERS = {
    **dict.fromkeys(("time", "nohup", "setsid", "command", "builtin", "xvfb-run"), ()),
    "env": ("-u",),
    "sudo": ("-u", "-g"),
    "nice": ("-n",),
    "stdbuf": ("-o", "-e", "-i"),
    "timeout": ("-k", "-s", "--signal", "--kill-after"),
    **dict.fromkeys(("conda run", "mamba run", "micromamba run"), ("-n", "-p", "--name")),
    **dict.fromkeys(("uv run", "poetry run", "pdm run"), ("--with", "--extra", "--group", "-p")),
}


def program_name(word: str) -> str:
    name = posixpath.basename(word)
    versioned = re.fullmatch(r"(python|pip)[\d.]*", name)
    return versioned[1] if versioned else name


def unwrapped(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the command behind wrappers such as `env`, and the variables that they set."""
    rest, variables = list(words), {}
    while len(rest) > 1 and rest[:2] not in (["command", "-v"], ["command", "-V"]):
        name = program_name(rest[0])
        wrapper = next((w for w in (name, f"{name} {rest[1]}") if w in _WRAPPERS), None)
        if wrapper is None:
            break
        rest = rest[len(wrapper.split()) :]
        while rest and (rest[0].startswith("-") or re.match(r"\w+=", rest[0])):
            if not rest[0].startswith("-"):
                variable, _, variables[variable] = rest[0].partition("=")
            rest = rest[2 if rest[0] in _WRAPPERS[wrapper] else 1 :]
        if wrapper == "timeout":
            rest = rest[1:]
    return rest or ["env"], variables


def python_script(words: Sequence[str]) -> int | None:
    """Return the index of the file that `python` runs."""
    if program_name(words[0]) != "python":
        return None
    at = next((n for n, word in enumerate(words) if n and word not in ("-u", "-B", "-O")), None)
    return at if at and words[at].endswith(".py") else None


def role_of(words: Sequence[str]) -> Role:
    name, rest = program_name(words[0]), list(words[1:])
    if rest in (["--version"], ["-V"]):
        return Role.UTILITY
    builds = name in _PACKAGE_MANAGERS and rest[:1] in _BUILD_SUBCOMMANDS
    if builds or {"-exec", "-execdir"} & set(rest):
        return Role.OTHER
    if name == "git" and rest[:1] in (["log"], ["status"], ["rev-parse"], ["config"]):
        return Role.UTILITY
    if name == "python":
        return _python_role(rest)
    if name in _UTILITIES and (UNKNOWN in words[0] or not words[0].startswith(".")):
        return Role.UTILITY
    if name in _PREDICATES or name == "command" or (name, *rest[:1]) in _PREDICATE_SUBCOMMANDS:
        return Role.PREDICATE
    if name in _FETCHERS or name in _PACKAGE_MANAGERS or _downloads(name, rest):
        return Role.INSTALL
    if name in _RUNNERS and rest[:1] not in (["check"], ["env"], ["config"]):
        return Role.RUNNER
    is_local = "/" in words[0] and not words[0].startswith(("/usr/", "/bin/", "/sbin/", UNKNOWN))
    runs_file = name in SHELLS or (UNKNOWN in name and any(w.endswith(".py") for w in rest))
    return Role.PROGRAM if name in _BUILDERS or is_local or runs_file else Role.OTHER


def _downloads(name: str, rest: Sequence[str]) -> bool:
    if name == "curl":
        saves = any(re.fullmatch(r"-[a-zA-Z]*[oO][a-zA-Z]*|--output", word) for word in rest)
        return saves and "/dev/null" not in rest
    return name in ("hf", "huggingface-cli") and rest[:1] in (["download"], ["login"])


def _python_role(rest: Sequence[str]) -> Role:
    options = [word for word in rest if word not in ("-u", "-B", "-O")]
    if options[:1] == ["-c"]:
        return Role.OTHER
    if options[:1] == ["-m"] and len(options) > 1:
        if options[1] in ("venv", "ensurepip"):
            return Role.INSTALL
        role = role_of(options[1:])
        return role if role in (Role.RUNNER, Role.INSTALL, Role.PREDICATE) else Role.PROGRAM
    installs = options[:1] == ["setup.py"] and {"install", "develop"} & set(options)
    return Role.INSTALL if installs else Role.PROGRAM


# Trees are large, and each is asked both questions at once.
@lru_cache(maxsize=1)
def _parsed(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


@lru_cache(maxsize=1024)
def only_prints(text: str) -> bool:
    """Whether it holds nothing but comments, `pass`, and prints of fixed text."""
    module = _parsed(text)
    return module is not None and all(map(_does_nothing, module.body))


def _does_nothing(statement: ast.stmt) -> bool:
    match statement:
        case ast.Pass() | ast.Expr(ast.Constant()):
            return True
        case ast.Expr(ast.Call(ast.Name("print"), args)):
            return all(isinstance(each, ast.Constant) for each in args)
    return False


@lru_cache(maxsize=1024)
def ignores_arguments(text: str) -> bool:
    """Whether it surely reads no arguments. A third-party import might read them."""
    module = _parsed(text)
    if module is None:
        return False
    imported, names = set(), set()
    for node in ast.walk(module):
        match node:
            case ast.Import(aliases):
                imported |= {alias.name.partition(".")[0] for alias in aliases}
            case ast.ImportFrom(name, aliases, level):
                imported.add("." if level else (name or "").partition(".")[0])
                names |= {alias.name for alias in aliases}
            case ast.Name(name) | ast.Attribute(_, name):
                names.add(name)
        if not imported <= _MODULES_WITHOUT_ARGS:
            return False
    return not names & _ARG_NAMES
