import pytest
from support import images
from support.checkout import Checkout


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
def engine(tmp_path_factory):
    yield images.engine()
    images.remove_snapshots_under(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def image(engine):
    return images.shell_image()


@pytest.fixture(scope="session")
def python_image(engine):
    return images.python_image()


@pytest.fixture(params=["host", "container"])
def place(request):
    """The settings that say where a cell runs. A test that takes it runs in both places."""
    if request.param == "host":
        return {"host": True}
    return {"image": request.getfixturevalue("image")}
