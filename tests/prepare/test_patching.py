"""After an edit, a large source's earlier snapshot is reused, and the cell still sees today's."""

import os
import shlex
import subprocess

import pytest

from matrixkit.prepare.patching import EarlierSources
from matrixkit.source.frozen import freeze
from matrixkit.source.listing import list_source

MANY = {f"src/{n}": str(n) for n in range(320)}


@pytest.fixture
def large(checkout):
    return checkout.write({**MANY, "edited": "old", "linked": "plain", "tool": "echo tool"})


def patches(checkout, cells=1):
    earlier = EarlierSources(checkout.root / ".matrixkit/sources", cells)
    found = earlier.patches(freeze(list_source(checkout.root)))
    return [[file.path for file in patch.files] for _, patch in found]


def remember(checkout):
    folder = checkout.root / ".matrixkit/sources"
    EarlierSources(folder, 1).remember(freeze(list_source(checkout.root)))
    return sorted(folder.iterdir())


def test_a_cell_sees_todays_source_on_yesterdays_snapshot(large, engine, image):
    def snapshots():
        listed = engine.api.images(filters={"label": "matrixkit=snapshot"})
        return {i["Id"] for i in listed if str(large.root) in i["Labels"]["matrixkit.project"]}

    def shown():
        return large.run("s").exits(0).out.splitlines()[0]

    show = "echo $(cat edited linked new/file src/7 2>/dev/null; ./tool 2>/dev/null)"
    mounting = {"run": "grep -q new edited", "mounts": [f"{large.root}/new:/workspace/new"]}
    suites = {"s": {"run": show}, "mounting": mounting}
    large.configure(defaults={"image": image}, suites=suites)
    assert shown() == "oldplain7"
    first = snapshots()

    large.write({"edited": "new", "new/file": "+"})
    (large.root / "linked").unlink()
    (large.root / "linked").symlink_to("src/1")
    (large.root / "tool").chmod(0o755)
    assert shown() == "new1+7tool"
    assert snapshots() == first != set()

    # A patch would be written through the mount, into the checkout.
    written = (large.root / "new/file").stat().st_ctime_ns
    large.run().exits(0)
    assert (large.root / "new/file").stat().st_ctime_ns == written

    (large.root / "src/7").unlink()
    assert shown() == "new1+tool"


def test_a_patch_is_offered_only_where_it_is_enough_and_pays(large):
    remember(large)
    large.write({"edited": "new", "added": ""})
    assert patches(large) == [["added", "edited"]]
    assert patches(large, cells=20) == []

    (large.root / "tool").unlink()
    assert patches(large) == []
    large.write({"tool/now-a-folder": ""})
    assert patches(large) == []


def test_a_source_that_has_drifted_far_gets_a_snapshot_of_its_own(large):
    remember(large)
    assert patches(large.write(dict.fromkeys(list(MANY)[:100], "new"))) == []


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda text: text.replace("false", "true"), lambda _: "[1]"]
)
def test_a_damaged_listing_is_passed_over_and_written_again(large, damage):
    (listing,) = remember(large)
    listing.write_text(damage(listing.read_text()))
    assert patches(large) == []

    remember(large)
    assert patches(large.write({"edited": "new"})) == [["edited"]]


def test_only_the_latest_listings_are_kept(large):
    for number in range(6):
        kept = remember(large.write({"edited": str(number)}))
    assert len(kept) == 4


def test_only_a_file_with_the_same_path_and_mode_counts_as_edited(large):
    def only_edits():
        earlier = EarlierSources(large.root / ".matrixkit/sources", 1)
        [(_, patch)] = earlier.patches(freeze(list_source(large.root)))
        return patch.only_edits

    remember(large)
    large.write({"edited": "new"})
    assert only_edits()
    (large.root / "tool").chmod(0o755)
    assert not only_edits()
    (large.root / "tool").chmod(0o644)
    large.write({"added": ""})
    assert not only_edits()


@pytest.mark.parametrize("user", ["0", "1234"])
def test_edits_arrive_byte_for_byte_with_their_mode_and_time(large, image, user):
    names = ["edited", "tool", "was a link", "it's $(x)", "src/7"]
    describe = ["sha256sum", *names], ["stat", "-c", "%n %F %a %Y", *names]
    large.write({"it's $(x)": "old"})
    (large.root / "was a link").symlink_to("src/1")
    (large.root / "tool").chmod(0o755)
    script = [*map(shlex.join, describe), 'test "$(cat src/1)" = 1 -a -O edited']
    large.configure(suites={"s": {"image": image, "docker": {"user": user}, "run": script}})
    large.run().exits(0)
    (large.root / "was a link").unlink()

    # The container writes the first itself. The engine copies the other.
    for text in (b"'\"\\n %s $HOME `x`\r\n\n\n", "\0 é \x01".encode()):
        for number, name in enumerate(names):
            (large.root / name).write_bytes(text if number else b"")
            os.utime(large.root / name, (0, 1_700_000_000 + number))
        here = [subprocess.check_output(each, cwd=large.root, text=True) for each in describe]

        assert "".join(here) in large.run("-v").exits(0).out
        debug_log = large.debug_log().read_text()
        assert ("the engine copies the source" in debug_log) == (not text.isascii())
