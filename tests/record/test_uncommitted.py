"""A damaged copy of the uncommitted files is refused in words."""

import gzip
import os
import tarfile

import pytest


def corrupt(archive, _):
    data = bytearray(archive.read_bytes())
    data[len(data) // 2 :] = b"\xff" * (len(data) - len(data) // 2)
    archive.write_bytes(data)


def change_the_content(archive, _):
    """It still unpacks, and only the checksum tells."""
    changed = gzip.decompress(archive.read_bytes()).replace(b"aa", b"bb")
    archive.write_bytes(gzip.compress(changed)[:-8] + archive.read_bytes()[-8:])


def link_the_top_folder(archive, elsewhere):
    link = tarfile.TarInfo(".")
    link.type, link.linkname = tarfile.SYMTYPE, str(elsewhere)
    with tarfile.open(archive, "w:gz") as file:
        file.addfile(link)
        file.addfile(tarfile.TarInfo("planted"))


@pytest.mark.parametrize("damage", [corrupt, change_the_content, link_the_top_folder])
def test_a_damaged_archive(checkout, tmp_path, damage):
    checkout.configure(suites={"s": {"run": "true"}}).commit()
    checkout.write({"new": os.urandom(200_000).hex()}).run().exits(0)
    [archive] = checkout.root.glob(".matrixkit/runs/*/**/uncommitted.tar.gz")
    damage(archive, tmp_path)

    assert "is damaged" in checkout.matrixkit("repro", "s").exits(2).err
    assert not (tmp_path / "planted").exists()
