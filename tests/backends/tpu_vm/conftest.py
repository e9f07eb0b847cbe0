import pytest
from support.cloud_tpu import running_cloud


@pytest.fixture
def cloud(tmp_path, checkout):
    """The checkout's runs can reach no other."""
    with running_cloud(tmp_path / "cloud") as cloud:
        # Without an engine here, `clean` has only the cloud to look at.
        checkout.env |= {**cloud.env, "DOCKER_HOST": f"unix://{tmp_path}/no-engine"}
        yield cloud
        checkout.close()
