"""matrixkit's own checks, and its example suites as `examples(...)` sessions."""

import subprocess
import sys
import tempfile
from pathlib import Path

import nox

import matrixkit

matrixkit.register_sessions()

# Many tests mostly wait, so there are more workers than a small machine has cores.
IN_PARALLEL = ("--numprocesses=4", "--dist=worksteal")
# The slowest are named, so that one that does not belong among the quick ones is seen.
QUICK = ("--quick", "--quiet", "--durations=3", *IN_PARALLEL)
# The code for other machines, which is refused on Windows before it is imported.
NOT_ON_WINDOWS = r"matrixkit/(backends/(remote|ssh|slurm|tpu_vm|kubernetes)/|agent/(link|rpc)\.py)"


def run_module(session: nox.Session, *words: str) -> None:
    """In the environment that Nox itself runs in, which ./dev keeps up to date."""
    session.run(sys.executable, "-m", *words, external=True)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """Check style, types and the layering of the package."""
    run_module(session, "ruff", "check")
    run_module(session, "ruff", "format", "--check")
    run_module(session, "mypy")
    for_windows = ("--platform=win32", "--cache-dir=.mypy_cache/win32", "--follow-imports=silent")
    run_module(session, "mypy", *for_windows, f"--exclude={NOT_ON_WINDOWS}", "matrixkit")
    session.run(sys.executable.rpartition("/")[0] + "/lint-imports", external=True)


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """Run the tests, except the longest. Arguments after -- go to pytest."""
    run_module(session, "pytest", "--long=without", *IN_PARALLEL, *session.posargs)


@nox.session(python=False, default=False)
def long(session: nox.Session) -> None:
    """Run the longest tests, which tests/long.txt lists. CI has no time for them."""
    run_module(session, "pytest", "--long=only", *IN_PARALLEL, *session.posargs)


@nox.session(python=False, default=False)
def quick(session: nox.Session) -> None:
    """Lint, and run the tests that need no server and start no run, with a few that do."""
    lint_command = [sys.executable, "-m", "nox", "-s", "lint"]
    with tempfile.TemporaryFile("w+") as output:
        linting = subprocess.Popen(lint_command, stdout=output, stderr=subprocess.STDOUT)
        try:
            run_module(session, "pytest", *QUICK, *session.posargs)
        finally:
            if linting.wait() != 0:
                output.seek(0)
                session.error(f"lint failed:\n{output.read()}")


@nox.session(default=False)
@nox.parametrize(
    ("python", "resolution"),
    [("3.10", "lowest-direct"), ("3.13", "highest")],
    ids=["oldest", "newest"],
)
def compatibility(session: nox.Session, resolution: str) -> None:
    """Run the tests at either end of the versions that pyproject.toml allows."""
    session.install("--quiet", "uv")
    session.run(
        "uv", "pip", "install", "-q", "--compile", f"--resolution={resolution}", "-e", ".[dev]"
    )
    session.run("pytest", *IN_PARALLEL, *session.posargs)


@nox.session(default=False)
def newest(session: nox.Session) -> None:
    """Run the README's examples as a new user would: from a wheel, on the newest dependencies."""
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ".")
        [wheel] = Path(folder).glob("*.whl")
        session.install("--quiet", str(wheel))
    session.run("python", "-m", "pip", "freeze")
    # Nox's own command does not put this folder on sys.path, so the noxfile imports the wheel.
    session.run("nox", "-s", "examples(colossal/*)", "--", *session.posargs)


@nox.session(default=False, reuse_venv=True)
def lock(session: nox.Session) -> None:
    """Write the lock file that ./dev installs. To renew every pin, add: -- --upgrade"""
    session.install("--quiet", "uv")
    for_every_python = ("--universal", "--python-version=3.10")
    session.run(
        *("uv", "pip", "compile", "pyproject.toml", "--all-extras", *for_every_python),
        *("--generate-hashes", "--custom-compile-command=./dev nox -s lock"),
        *("--quiet", "--output-file=requirements-dev.txt", *session.posargs),
    )


@nox.session(python=False, default=False)
def hardware(session: nox.Session) -> None:
    """Check matrixkit on this machine's real GPUs or TPUs. Needs no network."""
    run_module(session, "hardware_checks", *session.posargs)


@nox.session(python=False, default=False)
def engines(session: nox.Session) -> None:
    """Run the container tests on other engines: a newer Docker, and Podman."""
    session.run(sys.executable, "tests/support/engines.py", *session.posargs, external=True)


@nox.session(python=False, default=False)
def torchrun(session: nox.Session) -> None:
    """Run real torchrun jobs on two nodes, in each place that has nodes. Needs micromamba."""
    session.run("containers/make-torch-image.sh", external=True)
    run_module(session, "pytest", "tests/backends/torchrun_jobs.py", *session.posargs)


@nox.session(python=False, default=False)
def stress(session: nox.Session) -> None:
    """Inject 1,000 faults into runs with steps, services, needs and nodes. Needs root."""
    with session.chdir("tests"):
        run_module(session, "stress", *session.posargs)


@nox.session(default=False, reuse_venv=True)
def bench(session: nox.Session) -> None:
    """Time matrixkit beside its baselines. Names of benchmarks go after --."""
    session.install("--quiet", "--editable", ".[kubernetes]", "reframe-hpc==4.10.4", "pytest")
    # As installing a wheel would, whatever PYTHONDONTWRITEBYTECODE says.
    session.run("python", "-m", "compileall", "-q", "matrixkit")
    session.run("containers/make-base-image.sh", external=True)
    session.run("python", "-m", "benchmarks", *session.posargs)
