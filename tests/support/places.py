"""The places at which a cell can run, for the tests that hold them all to one contract."""

import pytest

HERE = ("host", "container")
OVER_SSH = ("ssh", "ssh-container")

# For a test that takes `place`, which by itself gives only the places on this machine.
everywhere = pytest.mark.parametrize("place", [*HERE, *OVER_SSH], indirect=True)
over_ssh = pytest.mark.parametrize("place", OVER_SSH, indirect=True)
