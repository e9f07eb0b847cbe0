"""`python` and `packages` on a node, where a snapshot is unpacked at another path."""

from support import needs
from support.explaining import Releases
from support.installers import with_uv


def test_a_node_has_the_versions_that_the_cell_names(checkout, slurm, tmp_path):
    releases = Releases(tmp_path / "releases")
    for version in ("1.0", "2.0"):
        releases.publish("probe", version)
    project = '[project]\nname = "demo"\nversion = "1"\ndependencies = ["probe"]\n'
    say = "import probe, sys; print('has', probe.VERSION, *sys.version_info[:2])"
    checkout.write({"pyproject.toml": project, "say.py": say})
    checkout.env["PATH"] += f":{needs.program('python3.13').rpartition('/')[0]}"
    suite = {"slurm": True, "python": "3.13", "packages": "probe==1.0", "run": "uv run say.py"}
    place = releases.settings(uv=with_uv(checkout, {}))
    checkout.configure(suites={"s": {**place, **suite}}).run().exits(0)

    assert "has 1.0 3 13" in checkout.cells()["s"]["output"]
