"""`ref`, `repo` and `git: true`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from matrixkit.model.errors import MachineError, UsageError
from matrixkit.source.revision import Repositories, tree_at, write_history

DESCRIBE = "git describe --tags --dirty; git status --porcelain; git remote"


def releases(checkout, folder="."):
    """Three commits, of which the first is tagged."""
    commits = [checkout.write({f"{folder}/version": n}).commit() for n in "123"]
    checkout.git("tag", "-a", "-m", "one", "v1", commits[0])
    return commits


def everything_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outputs(checkout):
    return {name: cell["output"].strip() for name, cell in checkout.cells().items()}


def repositories(checkout):
    return Repositories(checkout.root, checkout.root.parent / "mirrors")


def test_head_runs_beside_pinned_commits(checkout, new_checkout, place):
    other = new_checkout("other")
    other.write({"version": "theirs"}).commit()
    checkout.write({"noxfile.py": ""})
    releases(checkout)
    checkout.git("config", "core.splitIndex", "true")
    sources = {"head": None, "v1": {"ref": "v1"}, "other": {"repo": "../other"}}
    suite = {"setup": "cp version built", "run": "cat built", "matrix": {"source": sources}}
    checkout.write({"version": "edited"}).configure(suites={"s": {**suite, **place}})
    checkout.git("add", "version")
    before = everything_in(checkout.root / ".git")
    assert "set-up" in checkout.run().exits(0).err
    assert outputs(checkout) == {"s/head": "edited", "s/v1": "1", "s/other": "theirs"}
    assert "set-up" not in checkout.run().exits(0).err
    assert everything_in(checkout.root / ".git") == before
    assert (checkout.root / "version").read_text() == "edited"


def test_a_bad_pin_stops_the_run_before_any_cell(checkout, tmp_path):
    run = f"touch {tmp_path}/ran"
    checkout.configure(defaults={"host": True, "run": run}, suites={"a": {}, "b": {"ref": "v9"}})
    checkout.commit()
    assert "no commit 'v9'" in checkout.run().exits(2).err
    assert not (tmp_path / "ran").exists()


def test_a_project_in_a_folder_of_a_shallow_clone_has_its_history(new_checkout):
    origin = new_checkout("origin")
    sources = {"head": None, "older": {"ref": "HEAD~1"}}
    suite = {"host": True, "git": True, "setup": "true", "matrix": {"source": sources}}
    run = f'cat version; echo; {DESCRIBE}; cp -r .git "$MATRIXKIT_ARTIFACTS/git"'
    new_checkout("origin/sub").configure(suites={"s": {**suite, "run": run}})
    commits = releases(origin.write({"outside": "x"}), "sub")
    origin.git("clone", "-q", "--depth=1", f"file://{origin.root}", "../clone")
    origin.commit("newer than the clone")
    project = new_checkout("clone/sub")
    project.git("config", "http.extraheader", "Authorization: hunter2")
    project.run().exits(0)
    assert outputs(project) == {
        "s/head": f"3\nv1-2-g{commits[2]:.7}",
        "s/older": f"2\nv1-1-g{commits[1]:.7}",
    }
    kept = everything_in(project.root / ".matrixkit/runs")
    assert any(path.match("git/config") for path in kept)
    assert not [path for path, content in kept.items() if b"hunter2" in content]
    assert "set-up" not in project.run().exits(0).err
    assert project.git("rev-list", "--count", "HEAD") == "1"


def test_history_is_named_by_its_tags_and_its_depth(checkout, new_checkout, tmp_path):
    commits = releases(checkout)
    checkout.git("clone", "-q", "--depth=1", "--no-tags", f"file://{checkout.root}", "../clone")
    clone, names = new_checkout("clone"), []
    changes = [("fetch", "--unshallow"), ("tag", "v", commits[0]), ("tag", "-f", "v", commits[1])]
    for number, change in enumerate([("status",), *changes, ("gc",)]):
        clone.git(*change)
        (folder := tmp_path / str(number)).mkdir()
        names.append(write_history(repositories(clone).find(None, "HEAD"), folder))
    assert len(set(names)) == 4
    assert names[-1] == names[-2]


def test_another_repositorys_names_are_looked_up_anew(checkout, new_checkout):
    other = new_checkout("other")
    commits = releases(other)

    def find(ref):
        return repositories(checkout).find("../other", ref).commit

    with ThreadPoolExecutor() as runs:
        assert list(runs.map(find, [None, "HEAD~1", "v1", commits[1][:9]])) == [
            commits[n] for n in (2, 1, 0, 1)
        ]
    for commit in commits[:2]:
        other.git("update-ref", "refs/pull/1/head", commit)
        assert find("refs/pull/1/head") == commit
    other.git("update-ref", "-d", "refs/pull/1/head")
    other.git("symbolic-ref", "HEAD", "refs/heads/unborn")
    assert find("main") == commits[2]
    for ref in ("refs/pull/1/head", "0" * 40, "v9"):
        with pytest.raises(UsageError, match="has no commit"):
            find(ref)
    with pytest.raises(MachineError, match="cannot fetch"):
        repositories(checkout).find(f"file://{other.root}/none", "main")


def test_a_revision_has_its_own_submodules(checkout, new_checkout):
    library = new_checkout("library")
    commits = releases(library)
    checkout.commit()
    checkout.git("-c", "protocol.file.allow=always", "submodule", "add", "../library", "lib")
    for commit in commits[:2]:
        checkout.git("-C", "lib", "checkout", "-q", commit)
        checkout.commit()
    for found, repo in ((repositories(checkout), None), (repositories(library), "../project")):
        files = tree_at(found, found.find(repo, "HEAD~1")).files
        assert [*files.content(*files.only(["lib/version"]).files)] == [b"1"]


def test_a_commit_from_before_the_project_is_refused(checkout, new_checkout):
    checkout.commit()
    releases(checkout, "sub")
    found = repositories(new_checkout("project/sub"))
    with pytest.raises(UsageError, match="lacks the project's folder sub/"):
        tree_at(found, found.find(None, "HEAD~3"))
