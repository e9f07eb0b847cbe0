import pytest

from matrixkit.cli.main import main


@pytest.fixture
def init(checkout, monkeypatch, capsys):
    """Runs it in this process, and gives what it printed."""

    def run(*words, status=0, folder="."):
        monkeypatch.chdir(checkout.root / folder)
        assert main(["init", *words]) == status
        return "".join(capsys.readouterr())

    return run
