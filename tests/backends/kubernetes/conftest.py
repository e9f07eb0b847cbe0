import pytest


@pytest.fixture
def namespace(cluster, checkout, tmp_path):
    """The checkout's account has only the manual's Role there."""
    made = cluster.namespace(tmp_path)
    checkout.env |= made.env
    return made


@pytest.fixture
def configure(checkout, cluster, namespace, image):
    def with_suites(suites, **defaults):
        defaults = {"kubernetes": True, "image": image, **defaults}
        return checkout.configure(registry=cluster.registry, defaults=defaults, suites=suites)

    return with_suites
