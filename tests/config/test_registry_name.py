"""The `registry` key."""

import pytest

from matrixkit.config.file import parse_config
from matrixkit.model.errors import UsageError


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("OWNER", "acme")
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.delenv("UNSET", raising=False)


def read(written):
    return parse_config(f"suites: {{a: {{run: x}}}}\nregistry: {written}").registry


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("localhost:5000/a__b/c-d.e", "localhost:5000/a__b/c-d.e"),
        ("acme/snapshots", "acme/snapshots"),
        ("ghcr.io/${{ env.OWNER }}/snapshots", "ghcr.io/acme/snapshots"),
        ("${{ env.UNSET || 'ghcr.io/acme/s' }}", "ghcr.io/acme/s"),
        ("${{ env.UNSET || '' }}", None),
        ("${{ env.EMPTY }}", None),
        ("${{ env.UNSET }}/snapshots", None),
        ("", None),
    ],
)
def test_names(written, name):
    assert read(written) == name


@pytest.mark.parametrize(
    ("written", "fix"),
    [
        ("https://ghcr.io/acme/s", "leave out the scheme"),
        ("ghcr.io/acme/s:latest", "leave out the tag"),
        ("localhost:5000", "give the host and a path"),
        ("ghcr.io/Acme/s", "lower case"),
        ("ghcr.io/acme/s/", "write it like"),
        ("me:hunter2@ghcr.io/acme/s", "docker login"),
        ("ghcr.io/acme/${{ matrix.py }}", "use only ${{ env.NAME }}"),
        ("[ghcr.io/acme/s]", "give one value"),
    ],
)
def test_mistakes(written, fix):
    with pytest.raises(UsageError, match=r"matrixkit\.yaml:2") as raised:
        read(written)
    assert fix in raised.value.fix
    assert "hunter2" not in raised.value.problem
