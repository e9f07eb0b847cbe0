"""A snapshot has the same key on every machine, and is only ever taken with its own parent."""

import io
import json
import os
import secrets
import tarfile
from contextlib import closing

import pytest
from support import images
from support.own_engine import OwnEngine

from matrixkit.executors.host.snapshot_folder import SnapshotFolder
from matrixkit.executors.protocol import Slot, Snapshot
from matrixkit.model.text import digest

SLOT, BASE = Slot("any"), Snapshot("base")
FILES = {"requirements.txt": "jax\n", "src/a.py": "a = 1\n", "src/b.py": "b = 2\n"}


def snapshot_tags(client, checkout):
    found = client.api.images(all=True, filters={"label": "matrixkit=snapshot"})
    own = [
        each for each in found if each["Labels"]["matrixkit.project"].endswith(str(checkout.root))
    ]
    tags = [tag for each in own for tag in each["RepoTags"] or ()]
    return {tag.rpartition(":")[2] for tag in tags if "snapshot:" in tag and "-used-" not in tag}


def root_file_system(mark):
    packed = io.BytesIO()
    images.pack_tools(packed)
    packed.seek(0)
    with tarfile.open(fileobj=packed, mode="a") as archive:
        archive.addfile(tarfile.TarInfo(mark))
    return packed.getvalue()


@pytest.fixture
def base(engine, tmp_path):
    """The name of a new image on this machine's engine, and the files that it was made from."""
    name = f"matrixkit-test-{secrets.token_hex(4)}"
    files = root_file_system(name)
    engine.api.import_image_from_data(files, name)
    yield name, files
    images.remove_snapshots_under(tmp_path)
    engine.api.remove_image(name)


def test_two_engines_give_the_same_tags_for_the_same_inputs(new_checkout, engine, base):
    name, files = base
    here, there = new_checkout("here"), new_checkout("somewhere/else")
    setup = [{"run": "echo a > a", "inputs": "*.txt"}, "touch b"]
    suite = {"image": name, "setup": setup, "run": "true", "pass_env": "*_proxy", "network": "host"}
    here.write(FILES).configure(suites={"s": suite}).run().exits(0)
    tags = snapshot_tags(engine, here)
    assert len(tags) == 2

    there.write(dict(reversed(FILES.items()))).configure(suites={"s": suite})
    for path in map(there.root.joinpath, FILES):
        os.utime(path, (1, 1))
        path.chmod(0o600)
    with closing(OwnEngine()) as other:
        there.env |= {"DOCKER_HOST": other.address, "https_proxy": "http://127.0.0.1:9"}

        def new_tags(content, *changes):
            before = snapshot_tags(other.client, there)
            other.client.api.import_image_from_data(content, name, changes=list(changes))
            there.run(umask=0o077).exits(0)
            return snapshot_tags(other.client, there) - before

        assert new_tags(files) == tags
        assert there.cells()["s"]["image"] != here.cells()["s"]["image"]
        assert len(new_tags(files, "ENV CC=clang")) == 2
        assert len(new_tags(root_file_system("other"))) == 2


def test_a_step_that_is_built_again_outdates_the_steps_after_it(checkout, place):
    first = f"cat /proc/sys/kernel/random/uuid > ~/first # {secrets.token_hex(4)}"
    both = {"setup": [first, "cp ~/first ~/second"], "run": 'test "$(< ~/first)" = "$(< ~/second)"'}
    suites = {"one": {"setup": first, "run": "cat ~/first"}, "both": both}
    both["run"] += "; cat ~/second"
    checkout.configure(defaults=place, suites=suites).run("both").exits(0)
    before = checkout.cells()["both"]["output"]

    checkout.run("one", "--fresh").exits(0)
    renewed = checkout.cells()["one"]["output"]
    checkout.run("both").exits(0)

    assert checkout.cells()["both"]["output"] == renewed != before


@pytest.mark.parametrize("pointer", ["old", "slurm/old"])
def test_an_earlier_release_s_folder_is_listed_and_removed_but_never_taken(tmp_path, pointer):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/about.json").write_text(json.dumps({"parent": BASE.id, "seconds": 1.0}))
    (tmp_path / f"{digest('key', BASE.id)}.latest").write_text(pointer)
    store = SnapshotFolder(tmp_path, "slurm")

    assert store.find(SLOT, "key", BASE) is None
    assert [(each.id, each.parent) for each in store.entries()] == [("slurm/old", BASE.id)]
    assert store.remove("slurm/old")
    assert not list(tmp_path.iterdir())


def test_images_that_differ_only_in_how_they_start_each_keep_their_snapshot(checkout, image):
    suites = {}
    for name, line in {"one": 'CMD ["one"]', "two": "EXPOSE 80", "three": "STOPSIGNAL 2"}.items():
        checkout.write({f"{name}/Dockerfile": f"FROM {image}\n{line}\n"})
        suites[name] = {"build": name}
    defaults = {"setup": f"true {secrets.token_hex(4)}", "run": "true"}
    checkout.configure(defaults=defaults, suites=suites).run().exits(0)

    assert "set-up" not in checkout.run().exits(0).err
