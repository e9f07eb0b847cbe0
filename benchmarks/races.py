"""The same work, done by matrixkit through Nox and by each baseline."""

from __future__ import annotations

import json
import random
import secrets
import shlex
import sys
from functools import partial
from pathlib import Path

import yaml

from benchmarks.harness import IMAGE, OURS, Project, Samples, docker_run, interleaved, nox, tool
from benchmarks.packages import pytest_image

NO_OPS = 20
DEVICES = 8
POOL = {"bench": {"ids": list(range(DEVICES))}}
_NOXFILE = f"""
import nox

@nox.session(python=False, allow_parallel=True)
@nox.parametrize("n", range({NO_OPS}))
def cell(session, n):
    session.run(*{docker_run("true")}, external=True)
"""
_LEAST_FOR_NO_OPS = f"""
from concurrent.futures import ThreadPoolExecutor
import docker, nox

@nox.session(python=False)
def cells(session):
    containers = docker.from_env().containers
    run = lambda _: containers.run("{IMAGE}", ["bash", "-c", "true"], remove=True)
    list(ThreadPoolExecutor(2).map(run, range({NO_OPS})))
"""
# It finds the edit, copies that in, and copies a file out in place of the tests' results.
_LEAST_FOR_EDIT = """
import hashlib, io, pathlib, subprocess, tarfile
import docker, nox

@nox.session(python=False)
def cell(session):
    for name in subprocess.check_output(["git", "ls-files"], text=True).split():
        hashlib.sha256(pathlib.Path(name).read_bytes()).digest()
    with tarfile.open(fileobj=(patch := io.BytesIO()), mode="w") as archive:
        archive.add("src/0/0.py")
    container = docker.from_env().containers.create(session.posargs[0], ["bash", "-c", "true"])
    container.put_archive("/", patch.getvalue())
    container.start()
    container.wait()
    list(container.get_archive("/src")[0])
    container.remove()
"""
_LEAST = "the least with Nox and docker-py"
_REFRAME_TEST = f"""
import reframe as rfm
import reframe.utility.sanity as sn

@rfm.simple_test
class Cell(rfm.RunOnlyRegressionTest):
    n = parameter(range({NO_OPS}))
    valid_systems = valid_prog_environs = ["*"]
    executable = "{shlex.join(docker_run("true"))}"

    @sanity_function
    def exited_well(self):
        return sn.assert_eq(self.job.exitcode, 0)
"""
_REFRAME_SITE = """
site_configuration = {"systems": [{"name": "here", "descr": "", "hostnames": [".*"], "partitions": [
    {"name": "cpu", "scheduler": "local", "launcher": "local", "environs": ["builtin"],
     "max_jobs": 2}
]}]}
"""
_BARE_NOXFILE = """
import nox

ids = [f"s/{a}/{b}" for a in range(100) for b in range(100)]

@nox.session(python=False, default=False)
@nox.parametrize("cell", ids, ids=ids)
def examples(session, cell):
    pass
"""


def no_ops(scratch: Path, rounds: int) -> Samples:
    """20 no-op cells, 2 at a time"""
    suite = {"image": IMAGE, "run": "true", "matrix": {"n": list(range(NO_OPS))}}
    ours, peers = Project(scratch / "ours", suites={"s": suite}), Project(scratch / "peers")
    for name, text in (("noxfile", _NOXFILE), ("cell", _REFRAME_TEST), ("site", _REFRAME_SITE)):
        peers.write(f"{name}.py", text)
    peers.write("least.py", _LEAST_FOR_NO_OPS)
    xargs = f"seq {NO_OPS} | xargs -P2 -I_ {shlex.join(docker_run('true'))}"
    ours.seconds(nox("s/*"))
    return interleaved(
        rounds,
        {
            OURS: lambda: ours.seconds(nox("s/*", "-j2")),
            "xargs -P2 docker run": lambda: peers.seconds(["sh", "-c", xargs]),
            _LEAST: lambda: peers.seconds([tool("nox"), "-f", "least.py"]),
            "a noxfile under nox -j2": lambda: peers.seconds([tool("nox"), "-j2"]),
            "ReFrame": lambda: peers.seconds([tool("reframe"), "-Csite.py", "-ccell.py", "-r"]),
        },
    )


def weekly_cells() -> list[tuple[int, int]]:
    """Devices and seconds. Seeded, so that nobody chose a matrix that happens to pack well."""
    rng = random.Random(1)
    return [(devices, rng.randint(4, 12)) for devices in [1] * 6 + [2] * 5 + [4] * 3 + [8] * 2]


def packing(scratch: Path, rounds: int) -> Samples:
    """A weekly matrix of 16 cells on 8 declared devices, after a first run"""
    cells = {
        f"c{number}": {"devices": devices, "args": [str(seconds)]}
        for number, (devices, seconds) in enumerate(weekly_cells())
    }
    suite = {"image": IMAGE, "accelerator": "bench", "run": "sleep", "matrix": {"cell": cells}}
    ours = Project(scratch / "ours", accelerators=POOL, suites={"s": suite})
    ours.seconds(nox("s/*"))
    bound = sum(devices * seconds for devices, seconds in weekly_cells()) / DEVICES
    estimates, runs = [], []
    for _ in range(rounds):
        estimate = ours.output([tool("matrixkit"), "estimate", "--json"])
        estimates.append(json.loads(estimate)["wall_seconds"])
        runs.append(ours.seconds(nox("s/*")))
    return {OURS: runs, "device-seconds ÷ devices": [bound], "its estimate": estimates}


def edit(scratch: Path, rounds: int) -> Samples:
    """Edit one file of 2,000 (15 MB), rerun one pytest cell: time added to pytest's own"""
    pytest = "python -m pytest -q tests"
    with pytest_image(scratch) as image:
        ours = Project(scratch / "ours", suites={"s": {"image": image, "run": pytest}})
        for number in range(2000):
            ours.write(f"src/{number // 20}/{number}.py", f"# {secrets.token_hex(3750)}")
        write_tests(ours, 100)
        ours.write("least.py", _LEAST_FOR_EDIT)
        ours.commit()
        ours.seconds(nox("s"))

        def pytest_alone() -> float:
            script = f"cp -R /tests tests; TIMEFORMAT=%R; {{ time {pytest} >/dev/null; }} 2>&1"
            volume = f"--volume={ours.root}/tests:/tests:ro"
            command = ["docker", "run", "--rm", volume, "-w/w", image, "bash", "-ec", script]
            return float(ours.output(command))

        def added() -> float:
            ours.write("src/0/0.py", f"# {secrets.token_hex(8)}")
            return ours.seconds(nox("s")) - pytest_alone()

        bare = ["docker", "run", "--rm", image, "true"]
        least = [tool("nox"), "-f", "least.py", "--", image]
        baselines = {"docker run": bare, _LEAST: least}
        timed = {name: partial(ours.seconds, command) for name, command in baselines.items()}
        return interleaved(rounds, {OURS: added, **timed})


def listing(scratch: Path, rounds: int) -> Samples:
    """Select one cell of 10,000 with nox -l -s"""
    matrix = {"a": list(range(100)), "b": list(range(100))}
    ours = Project(
        scratch / "ours", suites={"s": {"image": IMAGE, "run": "true", "matrix": matrix}}
    )
    bare = Project(scratch / "bare")
    bare.write("noxfile.py", _BARE_NOXFILE)
    floor = Project(scratch / "floor")
    floor.write("noxfile.py", _BARE_NOXFILE.replace("range(100)", "[50]"))
    projects = {OURS: ours, "bare Nox": bare, "bare Nox with one session": floor}
    command = nox("s/50/50", "-l")
    return interleaved(rounds, {name: partial(p.seconds, command) for name, p in projects.items()})


def planning(scratch: Path, rounds: int) -> Samples:
    """Plan one of 8 shards of 200 included files, 5,000 cells and 10,000 needs"""
    models = {"model": [f"m{number}" for number in range(5)]}
    ours = Project(scratch / "ours", include="suites/*.yaml", defaults={"image": IMAGE})
    for team in range(200):
        # Each cell of a stage needs all earlier stages of its model: 10 needs for 5 cells.
        suites = {}
        for stage in range(5):
            needs = [f"team{team}/stage{n}/${{{{ matrix.model }}}}" for n in range(stage)]
            suite = {"run": f"python stage{stage}.py", "matrix": models, "needs": needs}
            suites[f"team{team}/stage{stage}"] = suite
        ours.write(f"suites/team{team}.yaml", yaml.safe_dump({"suites": suites}))
    ours.commit()
    command = [tool("matrixkit"), "list", "--shard", "1/8"]
    return interleaved(rounds, {OURS: lambda: ours.seconds(command)})


def printing(megabytes: int) -> str:
    line = "step 1234/5000 | loss 2.3456 | lr 0.0003 | 1234 tokens/s"
    return f"yes '{line}' | head -c {megabytes}000000"


def noisy_project(root: Path, megabytes: int) -> Project:
    suite = {"image": IMAGE, "run": printing(megabytes), "pipefail": False, "secrets": ["TOKEN"]}
    suite |= {"log_rules": {"pattern": "licence server is down", "cause": "licence"}}
    project = Project(root, suites={"s": suite}, keep={"runs": 1})
    project.env["TOKEN"] = secrets.token_urlsafe(24)
    return project


def output(scratch: Path, rounds: int) -> Samples:
    """One cell that prints 200 MB, with a secret to mask and log rules on"""
    ours = noisy_project(scratch / "ours", 200)
    ours.seconds(nox("s"))
    bare = docker_run("sh", "-c", printing(200))
    return interleaved(
        rounds, {OURS: lambda: ours.seconds(nox("s")), "docker run": lambda: ours.seconds(bare)}
    )


def write_tests(project: Project, count: int) -> None:
    """Write trivial tests, a hundred to a file."""
    source = "".join(f"def test_{number}():\n    pass\n" for number in range(100))
    for number in range(count // 100):
        project.write(f"tests/test_{number}.py", source)


def collecting(scratch: Path, rounds: int) -> Samples:
    """One cell runs 10,000 trivial tests with pytest."""
    project = Project(scratch / "project", suites={})
    write_tests(project, 10_000)
    suite = {"host": True, "run": shlex.join([sys.executable, "-m", "pytest", "-q", "tests"])}
    project.configure(suites={"on": suite, "off": {**suite, "collect_tests": False}})
    project.seconds(nox("*"))
    return interleaved(
        rounds,
        {
            OURS: lambda: project.seconds(nox("on")),
            "with collect_tests: false": lambda: project.seconds(nox("off")),
        },
    )


_ALL = (no_ops, packing, edit, listing, planning, output, collecting)
RACES = {race.__name__: race for race in _ALL}
