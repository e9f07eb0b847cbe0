import io
import shutil
import tarfile

from matrixkit.source.frozen import freeze
from matrixkit.source.listing import list_source


def test_tracked_and_unignored_files_with_submodules(new_checkout):
    library = new_checkout("library").write({"lib.py": "", ".gitignore": "*.o"})
    library.commit()
    project = new_checkout("project").write({"kept.log": "", "gone": ""})
    project.commit()
    for name in ("vendor", "absent"):
        project.git("-c", "protocol.file.allow=always", "submodule", "add", library.root, name)
    project.commit()
    project.git("submodule", "deinit", "absent")
    project.write({".gitignore": "*.log", "new.log": "", "new": "", "vendor/a.o": ""})
    (project.root / "gone").unlink()

    listing = list_source(project.root)
    ours = (".gitignore", ".gitmodules", "kept.log", "new")
    assert listing.files == (*ours, "vendor/.gitignore", "vendor/lib.py")
    assert listing.empty_folders == ("absent",)


def test_nothing_is_listed_through_a_link(checkout, tmp_path):
    checkout.write({"data/sub/rows": ""}).commit()
    shutil.move(checkout.root / "data", tmp_path / "disk")
    (checkout.root / "data").symlink_to(tmp_path / "disk")
    assert list_source(checkout.root).files == ("data",)


def test_records_kept_in_the_checkout_are_not_source(checkout):
    checkout.write({"a": ""}).commit()
    checkout.write({"out/1/matrixkit-plan.json": "", "out/1/end.json": "", "out/notes": ""})
    assert list_source(checkout.root).files == ("a", "out/notes")


def test_outside_git_all_but_tool_folders(checkout):
    names = ("a/b.py", "a/__pycache__/b.pyc", ".nox/x", "env/pyvenv.cfg", "env/bin/pip", ".env")
    assert list_source(checkout.write(dict.fromkeys(names, "")).root).files == (".env", "a/b.py")


def test_an_edit_after_the_run_began_reaches_no_cell(checkout):
    name = "é " * 80
    frozen = freeze(list_source(checkout.write({name: "before"}).root))
    checkout.write({name: "after"})

    with tarfile.open(fileobj=io.BytesIO(b"".join(frozen.archive("top")))) as archive:
        assert archive.extractfile(f"top/{name}").read() == b"before"
    assert frozen.digest != freeze(list_source(checkout.root)).digest
