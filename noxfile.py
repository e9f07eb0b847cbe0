"""matrixkit's own checks, and its example suites as `examples(...)` sessions."""

import sys

import nox

import matrixkit

matrixkit.register_sessions()


def run_module(session: nox.Session, *words: str) -> None:
    """In the environment that Nox itself runs in, which ./dev keeps up to date."""
    session.run(sys.executable, "-m", *words, external=True)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Check style, types and the layering of the package."""
    run_module(session, "ruff", "check")
    run_module(session, "ruff", "format", "--check")
    run_module(session, "mypy")
    session.run(sys.executable.rpartition("/")[0] + "/lint-imports", external=True)


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """Run the tests. Arguments after -- go to pytest."""
    run_module(session, "pytest", *(session.posargs or ["--numprocesses=4", "--dist=worksteal"]))


@nox.session(default=False, reuse_venv=True)
def bench(session: nox.Session) -> None:
    """Time matrixkit beside its baselines. Names of benchmarks go after --."""
    session.install("--quiet", "--editable", ".", "reframe-hpc==4.10.4")
    session.run("containers/make-base-image.sh", external=True)
    session.run("python", "-m", "benchmarks", *session.posargs)
