import pytest
from support import needs
from support.registry import running_registry
from support.slurm import running_slurm


@pytest.fixture(scope="session")
def cluster():
    with running_slurm() as running:
        yield running


@pytest.fixture
def slurm(cluster, checkout):
    """The cluster, with the checkout on its login node."""
    checkout.env |= cluster.env
    yield cluster
    checkout.close()
    cluster.empty()


@pytest.fixture
def registry(checkout, tmp_path):
    needs.program("apptainer")
    needs.program("mksquashfs")
    checkout.env["APPTAINER_CACHEDIR"] = str(tmp_path / "apptainer")
    with running_registry(tmp_path / "registry") as running:
        yield running
