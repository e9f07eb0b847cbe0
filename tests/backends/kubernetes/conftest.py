import filelock
import pytest


@pytest.fixture
def namespace(cluster, checkout, tmp_path):
    """The checkout's account has only the manual's Role there."""
    made = cluster.namespace(tmp_path)
    checkout.env |= made.env
    return made


@pytest.fixture
def configure(checkout, cluster, namespace, image):
    # So that no test shares a snapshot with a worker that may end first, and remove it.
    checkout.write({"mark": namespace.name})

    def with_suites(suites, **defaults):
        defaults = {"kubernetes": True, "image": image, **defaults}
        return checkout.configure(registry=cluster.registry, defaults=defaults, suites=suites)

    return with_suites


@pytest.fixture
def all_gpus(tmp_path_factory):
    """Keeps other workers' tests from the cluster's GPUs."""
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "gpus.lock"):
        yield
