import pytest
from support import nox_releases


@pytest.fixture(scope="session")
def oldest_nox(tmp_path_factory):
    return nox_releases.fetched(f"nox=={nox_releases.OLDEST}", tmp_path_factory.mktemp("nox"))


@pytest.fixture(params=["installed", "oldest"])
def nox_release(request, checkout):
    """Runs the test on each release on which every feature must work."""
    if request.param == "oldest":
        checkout.env["PYTHONPATH"] = str(request.getfixturevalue("oldest_nox"))
    return request.param
