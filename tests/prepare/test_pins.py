"""`matrixkit lock` and the runs that obey it, against a real registry."""

import pytest
import yaml
from support import images
from support.registry import running_registry

from matrixkit.executors.docker import dockerfile


@pytest.fixture
def registry(tmp_path, engine):
    images.only_on_docker("Podman cannot ask a registry about a tag")
    with running_registry(tmp_path / "registry") as registry:
        yield registry
        images.remove_snapshots_under(tmp_path)
        for built in engine.api.images(filters={"label": f"test={tmp_path}"}):
            engine.api.remove_image(built["Id"], force=True)


def lock_of(checkout):
    return yaml.safe_load((checkout.root / "matrixkit.lock").read_text())


def test_runs_obey_the_lock_until_a_pin_is_moved(checkout, registry, tmp_path):
    plain = registry.publish("plain:nightly", {"version": "1"})
    base = registry.publish("base:nightly", {"version": "1"})
    recipe = f"ARG BASE={base}\nFROM $BASE\nLABEL test={tmp_path}\n"
    checkout.write({"box/Dockerfile": recipe}).configure(
        defaults={"run": "cat /version"}, suites={"p": {"image": plain}, "b": {"build": "box"}}
    )

    def versions(*options):
        said = checkout.run(*options).exits(0).text
        warned = {name for name in (plain, base) if f"the tag {name} can move" in said}
        return {name: cell["output"].strip() for name, cell in checkout.cells().items()}, warned

    def publish(version):
        for name in ("plain", "base"):
            registry.publish(f"{name}:nightly", {"version": version})

    assert versions() == ({"p": "1", "b": "1"}, {plain, base})
    publish("2")
    assert versions("--fresh") == ({"p": "2", "b": "2"}, {plain, base})
    checkout.matrixkit("lock").exits(0)
    before = lock_of(checkout)
    assert set(before["images"]) == {plain, base}
    publish("3")
    assert checkout.matrixkit("lock").exits(0).out.count("kept") == 2
    assert lock_of(checkout) == before

    said = checkout.matrixkit("lock", "--update", base.removesuffix(":nightly")).exits(0).out
    assert f"moved {base} from {before['images'][base]} to sha256:" in said
    assert "1 cell: b\n" in said
    assert versions("--fresh") == ({"p": "2", "b": "3"}, set())
    assert (checkout.root / "box/Dockerfile").read_text() == recipe


def test_the_lock_notes_local_images_and_loses_no_pin(checkout, registry, engine, image):
    pulled = registry.publish("pulled:1", {"version": "1"})
    engine.api.pull(pulled)
    renamed, loaded, absent, paused, unused = (
        f"{registry.address}/{name}:1"
        for name in ("renamed", "loaded", "absent", "paused", "unused")
    )
    old = dict.fromkeys((loaded, paused, unused), "sha256:" + "ab" * 32)
    checkout.write({"matrixkit.lock": yaml.safe_dump({"format": 1, "images": old})})
    suites = {"r": {"image": renamed}, "l": {"image": loaded}, "a": {"image": absent}}
    suites |= {
        "p": {"image": paused, "skip": "later"},
        "n": {"image": f"{absent}0", "skip": "later"},
    }
    checkout.configure(defaults={"run": "true"}, suites=suites)
    engine.api.tag(pulled, *renamed.rsplit(":", 1))
    engine.api.tag(image, *loaded.rsplit(":", 1))
    try:
        done = checkout.matrixkit("lock", "--update", "l").exits(3)
        assert "can move" not in checkout.run("r", "--fresh").exits(0).text
    finally:
        engine.api.remove_image(renamed)
        engine.api.remove_image(loaded)
    assert f"{renamed} is local only" in done.out
    assert f"dropped {unused}" in done.out
    assert [f"cannot look up {name}:" in done.err for name in (loaded, absent)] == [True, True]
    assert done.err.count("cannot look up") == 2
    del old[unused]
    assert lock_of(checkout) == {"format": 1, "images": old, "local_images": [renamed]}
    assert "no pin named 'nope'" in checkout.matrixkit("lock", "--update", "nope").exits(2).err


@pytest.mark.parametrize(
    ("text", "bases"),
    [
        ("FROM a:1 AS one\nFROM one\nFROM scratch\nfrom\tb:2", ["a:1", "b:2"]),
        ("\ufeffFROM --platform=$BUILDPLATFORM \\\r\n  a:1 \\\r\n AS one\r\nFROM one\r\n", ["a:1"]),
        ("# FROM no \\\nFROM a:1\nRUN python -c '\\\n# why\nfrom x import y'", ["a:1"]),
        ('ARG NAME=a TAG="1"\nARG ALL=$NAME:${TAG}\nFROM $ALL\nFROM b:${NO:-2}', ["a:1", "b:2"]),
        (
            "FROM a:1 AS x\nCOPY --from=x a b\nCOPY --from=0 a b\nCOPY --from=b:2 a b",
            ["a:1", "b:2"],
        ),
    ],
)
def test_a_dockerfiles_images_are_found_and_pinned(text, bases):
    assert dockerfile.bases(text) == bases
    pinned = dockerfile.pinned(text, dict.fromkeys(bases, "sha256:0"))
    assert dockerfile.bases(pinned) == [f"{base}@sha256:0" for base in bases]
