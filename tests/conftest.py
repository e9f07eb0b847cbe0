import compileall
import os
import signal
from contextlib import suppress

import pytest
from support import cluster as clusters
from support import images, needs, places, tools
from support.checkout import Checkout
from support.sshd import running_sshd

LONG_TESTS = images.REPOSITORY / "tests/long.txt"


def pytest_sessionstart():
    # Before anything is fetched into it, since each checkout copies the environment.
    if str(tools.BIN) not in os.get_exec_path():
        os.environ["PATH"] += f"{os.pathsep}{tools.BIN}"
    # matrixkit itself runs git, in any test that looks at this repository.
    with suppress(tools.FetchError):
        tools.find("git") or tools.fetch("git")
    # With PYTHONDONTWRITEBYTECODE set, each of a thousand commands would compile the package again.
    compileall.compile_dir(images.REPOSITORY / "matrixkit", quiet=1)
    # Under nohup, or as a shell's background job, every child would inherit these as ignored.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--long", choices=("without", "only"), help="the tests in tests/long.txt")


def pytest_collection_modifyitems(config, items):
    if choice := config.getoption("long"):
        listed = set(LONG_TESTS.read_text().splitlines())

        def is_wanted(item):
            is_long = item.nodeid in listed or item.nodeid.partition("[")[0] in listed
            return is_long == (choice == "only")

        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)
    # Last, as the cluster keeps a processor busy from the first of its tests on.
    items.sort(key=lambda item: "kubernetes" in item.nodeid)


@pytest.fixture(scope="session")
def cluster(engine):
    return clusters.started()


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.add_cleanup(clusters.choose_folder())


def pytest_unconfigure(config):
    """End by naming what was skipped. This hook comes after pytest's own last line."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and not hasattr(config, "workerinput"):
        reasons = [report.longrepr[2] for report in terminal.stats.get("skipped", ())]
        for line in needs.skip_summary(reasons):
            terminal.write_line(line, yellow=True)


@pytest.fixture
def new_checkout(tmp_path):
    """Makes checkouts that share one machine's leases and Hub cache."""
    made = []

    def make(name):
        made.append(Checkout(tmp_path / name, tmp_path / "machine"))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def checkout(new_checkout):
    return new_checkout("project")


@pytest.fixture(scope="session")
def engine(tmp_path_factory, pytestconfig):
    yield images.engine()
    # An engine of `nox -s engines` is thrown away whole, and Podman can take minutes over this.
    if not pytestconfig.pluginmanager.has_plugin("support.engines"):
        images.remove_snapshots_under(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def image(engine):
    return images.shell_image()


@pytest.fixture(scope="session")
def python_image(engine):
    return images.python_image()


@pytest.fixture
def sshd(tmp_path):
    """An SSH host. Its Hub cache is the checkouts' own, so cells can signal through it anywhere."""
    engine = {name: os.environ[name] for name in ["DOCKER_HOST"] if name in os.environ}
    with running_sshd(tmp_path / "board", HF_HOME=tmp_path / "machine/hf", **engine) as server:
        yield server


@pytest.fixture(params=places.HERE)
def place(request):
    """The settings that say where a cell runs. A test that takes it runs in both places."""
    if request.param.endswith("container"):
        settings = {"image": request.getfixturevalue("image")}
    else:
        settings = {"host": True}
    if request.param in places.OVER_SSH:
        settings["ssh"] = request.getfixturevalue("sshd").setting()
    return settings
