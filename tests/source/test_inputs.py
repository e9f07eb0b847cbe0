"""What of the source reaches a step or a cell."""

import pytest

from matrixkit.source.frozen import freeze
from matrixkit.source.listing import list_source

LINKS = {
    "req.txt": "alias/pip.txt",
    "alias": "needs",
    "needs/pip.txt": "../real.txt",
    "loop": "loop",
    "absolute": "/real.txt",
    "outside": "../real.txt",
}


@pytest.fixture
def linked(checkout):
    checkout.write({"real.txt": "1", "needs/apt.txt": "", "other": ""})
    for name, target in LINKS.items():
        (checkout.root / name).symlink_to(target)
    return checkout


@pytest.mark.parametrize(
    ("name", "brought"),
    [
        ("req.txt", {"alias", "needs/pip.txt", "real.txt"}),
        ("alias", {"needs/apt.txt", "needs/pip.txt", "real.txt"}),
        *((name, set()) for name in ("loop", "absolute", "outside")),
    ],
)
def test_an_input_that_is_a_link_brings_its_target(linked, name, brought):
    files = freeze(list_source(linked.root)).matching([name]).files
    assert {file.path for file in files} == {name, *brought}


def test_a_changed_target_selects_the_cell(linked):
    suites = {name: {"setup": [{"run": "x", "inputs": name}]} for name in ("req.txt", "other")}
    linked.configure(defaults={"run": "x", "only_if_changed": "docs"}, suites=suites).commit()
    assert linked.write({"real.txt": "2"}).ids("--changed", "HEAD") == ["req.txt"]


def test_a_lone_cell_gets_the_source_without_a_snapshot_of_it(checkout, engine, image):
    suite = {"image": image, "workdir": "sub", "run": "cat file; touch new"}
    commit = checkout.write({"sub/file": "today"}).configure(suites={"s": suite}).commit()
    checkout.git("update-index", "--add", "--cacheinfo", f"160000,{commit},lib")
    (checkout.root / "lib").mkdir()
    done = checkout.run().exits(0)
    assert "today" in done.out
    assert "the submodule lib is empty" in done.text
    labels = (each["Labels"] for each in engine.api.images(filters={"label": "matrixkit=snapshot"}))
    assert not [each for each in labels if str(checkout.root) in each["matrixkit.project"]]
