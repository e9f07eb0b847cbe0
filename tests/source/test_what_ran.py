"""The record holds what ran, and `--changed` sees it, whatever git has been told to overlook."""

import os
import tarfile

import pytest

from matrixkit.source.differences import changed_since
from matrixkit.source.listing import list_source

# All that a cell can see of its source.
SHOW = "find . -mindepth 1 -printf '%p %y\\n' -type f -executable -print | sort; cat lib/* || true"


def assume_unchanged(checkout):
    checkout.git("update-index", "--assume-unchanged", "lib/code")
    checkout.write({"lib/code": "two\n"})


def skip_worktree(checkout):
    checkout.git("update-index", "--skip-worktree", "lib/code")
    checkout.write({"lib/code": "two\n"})


def sparse(checkout):
    checkout.git("sparse-checkout", "set", "--sparse-index", "other")


def file_mode(checkout):
    checkout.git("config", "core.fileMode", "false")
    (checkout.root / "lib/code").chmod(0o755)


def same_size_and_time(checkout):
    checkout.git("config", "core.trustctime", "false")
    os.utime(checkout.root / "lib/code", (1e9, 1e9))
    checkout.git("update-index", "--refresh")
    checkout.write({"lib/code": "two\n"})
    os.utime(checkout.root / "lib/code", (1e9, 1e9))


def clean_filter(checkout):
    checkout.git("config", "filter.strip.clean", "grep -v DEBUG")
    checkout.write({".git/info/attributes": "code filter=strip\n", "lib/code": "one\nDEBUG\n"})


def line_endings(checkout):
    checkout.git("config", "core.autocrlf", "input")
    (checkout.root / "lib/code").write_bytes(b"one\r\n")


def monitor_that_misses_it(checkout):
    checkout.write({".git/monitor": "#!/bin/sh\nprintf 'token\\0'\n"})
    (checkout.root / ".git/monitor").chmod(0o755)
    checkout.git("config", "core.fsmonitor", ".git/monitor")
    checkout.git("status")
    checkout.git("status")
    checkout.write({"lib/code": "other\n"})


@pytest.fixture
def project(checkout):
    checkout.configure(suites={"s": {"host": True, "run": SHOW}})
    checkout.write({"lib/code": "one\n", "other/file": "x\n"}).commit()
    return checkout


def log_of(checkout):
    return (checkout.root / checkout.report()["path"] / checkout.cells()["s"]["log"]).read_bytes()


def assert_repeats_in_a_clone(project, new_checkout, *settings):
    project.run().exits(0)
    other = new_checkout("other")
    other.git("clone", "-q", *settings, project.root, ".")

    done = other.matrixkit("repro", "s", "--from", project.report()["path"]).exits(0)

    assert log_of(other) == log_of(project)
    assert "the exact source" not in done.text


@pytest.mark.parametrize(
    "hide",
    [
        *(assume_unchanged, skip_worktree, sparse, file_mode, same_size_and_time),
        *(clean_filter, line_endings, monitor_that_misses_it),
    ],
)
def test_a_change_that_git_overlooks(project, new_checkout, hide):
    hide(project)
    assert project.git("diff", "HEAD") == ""

    assert changed_since(list_source(project.root), "main") == ["lib/code"]
    assert_repeats_in_a_clone(project, new_checkout)


def test_what_git_itself_converts_is_no_change_and_is_repeated(project, new_checkout):
    project.git("config", "core.autocrlf", "true")
    (project.root / "lib/code").unlink()
    project.git("checkout", "lib/code")

    assert changed_since(list_source(project.root), "main") == []
    assert_repeats_in_a_clone(project, new_checkout)
    assert log_of(project).endswith(b"one\r\n")


def test_a_clone_that_converts_repeats_what_was_not_converted(project, new_checkout):
    assert_repeats_in_a_clone(project, new_checkout, "-c", "core.autocrlf=true")


def test_what_a_filter_decrypts_stays_out_of_the_record(project):
    for way in ("clean", "smudge"):
        project.git("config", f"filter.crypt.{way}", "tr a-z n-za-m")
    project.write({".gitattributes": "key filter=crypt\n", "lib/key": "private\n"}).commit()
    project.write({"new": "x"}).run().exits(0)
    ran = log_of(project)

    with tarfile.open(f"{project.report()['path']}/provenance/uncommitted.tar.gz") as archive:
        assert archive.getnames() == ["new"]
    project.matrixkit("repro", "s").exits(0)
    assert log_of(project) == ran


@pytest.mark.parametrize("state", ["edited", "absent"])
def test_submodules(project, new_checkout, state):
    library = new_checkout("library").write({"code": "one\n"})
    library.commit()
    project.git("rm", "-r", "lib")
    project.git("-c", "protocol.file.allow=always", "submodule", "add", library.root, "lib")
    project.commit()
    if state == "absent":
        project.git("submodule", "deinit", "lib")
    else:
        project.git("-C", "lib", "update-index", "--assume-unchanged", "code")
        project.write({"lib/code": "two\n"})
        assert changed_since(list_source(project.root), "main") == ["lib/code"]

    assert_repeats_in_a_clone(project, new_checkout)


def test_shards_that_differ_by_a_hidden_edit_are_not_one_run(checkout, tmp_path):
    checkout.configure(suites={"s": {"host": True, "run": "true", "matrix": {"n": [1, 2]}}})
    checkout.write({"lib/code": "one\n"}).commit()
    checkout.run("--shard", "1/2", "--output", tmp_path / "shards/1").exits(0)
    assume_unchanged(checkout)
    checkout.run("--shard", "2/2", "--output", tmp_path / "shards/2").exits(0)

    assert "edits differ" in checkout.matrixkit("report", tmp_path / "shards").exits(2).err


def test_a_project_that_its_repository_has_never_committed(checkout):
    checkout.write({"a": ""}).commit()
    checkout.write({"sub/matrixkit.yaml": "suites: {s: {host: true, run: cat x}}", "sub/x": "hi"})
    checkout.run(cwd=checkout.root / "sub").exits(0)

    assert "hi" in checkout.matrixkit("repro", "s", cwd=checkout.root / "sub").exits(0).text


def test_a_run_waits_for_its_source_to_be_stored(project, tmp_path):
    # Storing asks the filter, which outlasts all else that the end of a run waits for.
    project.git("config", "filter.slow.clean", "grep -v DEBUG")
    project.git("config", "filter.slow.smudge", "sleep 12; cat")
    project.write({".git/info/attributes": "code filter=slow\n", "lib/code": "one\nDEBUG\n"})

    project.run().exits(0)

    with tarfile.open(f"{project.report()['path']}/provenance/uncommitted.tar.gz") as archive:
        assert archive.extractfile("lib/code").read() == b"one\nDEBUG\n"
