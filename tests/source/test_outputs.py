"""Records in the checkout never cost it any source, and bulky files are named."""

import shutil

import pytest

from matrixkit.source.listing import list_source, size_warning


@pytest.fixture(params=["git", "no git"])
def project(checkout, request):
    checkout.configure(suites={"s": {"host": True, "run": "true"}})
    checkout.write({"checks/one.sh": "exit 1\n"})
    if request.param == "git":
        checkout.commit()
    return checkout


def source_in(checkout, folder):
    return [path for path in list_source(checkout.root).files if path.startswith(folder)]


@pytest.mark.parametrize("command", [("run",), ("ci", "plan")])
def test_an_output_folder_that_holds_source_is_refused(project, command):
    done = project.matrixkit(*command, "--output", "checks").exits(2)

    assert "holds source: checks/one.sh" in done.err
    assert [path.name for path in (project.root / "checks").iterdir()] == ["one.sh"]


def test_source_that_is_added_beside_a_record_is_source(project):
    project.write({"out/run.log": ""}).run("--output", "out").exits(0)
    project.write({"out/later.sh": "true\n"}).run("--output", "out").exits(0)
    project.write({"out/setup/install.sh": "true\n"})

    assert source_in(project, "out") == ["out/later.sh", "out/run.log", "out/setup/install.sh"]
    assert "holds source: out/setup/install.sh" in project.run("--output", "out").exits(2).err


def test_source_where_an_earlier_release_put_a_record(project):
    project.run().exits(0)
    shutil.copytree(project.report()["path"], project.root / "checks", dirs_exist_ok=True)

    assert source_in(project, "checks") == ["checks/one.sh"]


def test_source_that_an_earlier_releases_gitignore_hides_is_named(checkout):
    checkout.configure(suites={"s": {"host": True, "run": "true"}}).commit()
    checkout.run("--output", "out").exits(0)
    assert checkout.git("status", "--short") == ""
    checkout.write({"out/.gitignore": "*\n"})
    assert list_source(checkout.root).warnings == ()

    said = checkout.write({"out/later.sh": "true\n"}).run().exits(0).out

    assert "no cell sees out/later.sh, as out/.gitignore hides" in said


def test_what_git_tracks_is_always_source(checkout):
    names = [".matrixkit/hook.sh", "fixture/end.json", "fixture/matrixkit-plan.json"]
    checkout.write(dict.fromkeys(names, "{}")).commit()

    assert list(list_source(checkout.root).files) == names


def test_a_large_untracked_file_is_named_until_it_is_ignored(checkout):
    checkout.configure(suites={"s": {"host": True, "run": "true"}}).commit()
    with checkout.write({"data/model.pt": ""}).root.joinpath("data/model.pt").open("wb") as file:
        file.truncate(60 << 20)

    said = checkout.run().exits(0).out

    assert "copied for every attempt: data/model.pt (60.0 MB)" in said
    assert ".gitignore" in said
    assert list_source(checkout.write({".gitignore": "*.pt"}).root).warnings == ()


@pytest.mark.parametrize(("count", "size"), [(100, 1 << 20), (20_000, 1)])
def test_many_files_that_add_up_are_named_by_their_folder(count, size):
    sizes = {f"wandb/{n}/log": size for n in range(count)} | {"notes.txt": 10}

    warning = size_warning(sizes, in_git=True)

    assert f"{count:,} in wandb/ such as wandb/0/log" in warning
    assert "notes.txt" not in warning
    assert size_warning({"notes.txt": 10}, in_git=True) is None
