import shutil

import pytest

from matrixkit.plan.project import load_project
from matrixkit.plan.selection import Criteria, select
from matrixkit.source.differences import changed_since

EXAMPLES = ["ex/a", "ex/b"]


@pytest.fixture
def branch(checkout):
    checkout.configure("""
        suites:
          ex:
            discover: {root: examples, dirs: "*", script: test_ci.sh}
          board:
            run: "true"
            build: image
            setup: {run: "true", inputs: requirements.txt}
            only_if_changed: [src/, "!*.md"]
    """)
    names = "examples/a/test_ci.sh examples/b/test_ci.sh examples/b/data.txt image/Dockerfile"
    names += " requirements.txt src/core.py src/notes.md README.md"
    checkout.write({name: f"# {name}\n" for name in names.split()}).commit()
    checkout.git("switch", "-qc", "topic")
    return checkout


def affected(checkout, ref="main"):
    project = load_project(checkout.root / "matrixkit.yaml")
    criteria = Criteria(changed=changed_since(project.source, ref))
    return [cell.id for cell in select(project, criteria).cells]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("examples/a/test_ci.sh", ["ex/a"]),
        ("examples/b/new file.py", ["ex/b"]),
        ("examples/common.py", EXAMPLES),
        ("src/notes.md", EXAMPLES),
        ("src/core.py", [*EXAMPLES, "board"]),
        ("requirements.txt", [*EXAMPLES, "board"]),
        ("image/Dockerfile", [*EXAMPLES, "board"]),
        ("matrixkit.lock", [*EXAMPLES, "board"]),
    ],
)
def test_a_change_selects_what_it_can_affect(branch, path, expected):
    branch.write({path: "# changed\n"})
    assert affected(branch) == expected
    branch.commit()
    assert affected(branch) == expected


def test_what_main_did_since_the_branch_point_is_no_change(branch):
    branch.git("switch", "-q", "main")
    branch.write({"src/core.py": "# moved on\n"}).commit()
    branch.git("switch", "-q", "topic")

    assert affected(branch) == []


def test_a_deleted_example_selects_nothing(branch):
    shutil.rmtree(branch.root / "examples/b")
    branch.commit()

    assert "nothing to run: no change affects" in branch.run("--changed", "main").exits(0).out


def test_a_moved_file_counts_where_it_was_and_where_it_is(branch):
    branch.git("mv", "examples/b/data.txt", "examples/a/data.txt")

    assert affected(branch) == EXAMPLES


def test_docs_outside_only_if_changed_run_nothing_and_say_so(branch):
    branch.write({"README.md": "better\n", "src/notes.md": "better\n"}).commit()

    done = branch.run("board", "--changed", "main").exits(0)

    assert "nothing to run: no change affects a selected cell" in done.out
    report = branch.report()
    assert (report["ok"], report["cells"]) == (True, [])


def test_a_changed_submodule_counts_as_its_files(branch, new_checkout):
    library = new_checkout("library")
    library.write({"lib.py": "1\n"}).commit()
    branch.git("-c", "protocol.file.allow=always", "submodule", "add", library.root, "src/lib")
    start = branch.commit()
    branch.write({"src/lib/lib.py": "2\n"})

    assert affected(branch, start) == [*EXAMPLES, "board"]


def test_an_unknown_ref_is_an_error_not_an_empty_selection(branch):
    done = branch.run("--changed", "origin/main").exits(2)

    assert "git knows no commit 'origin/main'" in done.err
    assert "fetch-depth: 0" in done.err


@pytest.mark.parametrize(("path", "expected"), [("docs/api/index.rst", []), ("a.py", ["s"])])
def test_exceptions_alone_mean_all_other_files(checkout, path, expected):
    suite = {"run": "true", "only_if_changed": ["!docs/", "!*.md"]}
    checkout.configure(suites={"s": suite}).commit()
    checkout.write({path: "new\n", "README.md": "new\n"})

    assert affected(checkout) == expected


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["!*", "/src/"], ["s"]),
        (["!*", "/src"], ["s"]),
        (["!*", "/src/*"], ["s"]),
        (["!*.py", "deep/"], ["s"]),
        (["!*", "/deep/"], []),
        (["!*", "/src/", "!/src/deep/"], []),
        (["!*", "/src/", "!*.py"], []),
        (["*", "!*/", "!*.md"], ["s"]),
    ],
)
def test_a_folder_after_an_exception_selects_what_is_in_it(checkout, patterns, expected):
    checkout.configure(suites={"s": {"run": "true", "only_if_changed": patterns}}).commit()
    checkout.write({"src/deep/a.py": "new\n"})

    assert affected(checkout) == expected


@pytest.mark.parametrize(
    ("link", "expected"), [("examples/a/data", EXAMPLES), ("image/data", ["ex/b", "board"])]
)
def test_a_change_behind_a_cells_link_selects_it(branch, link, expected):
    (branch.root / link).symlink_to("../" * link.count("/") + "examples/b/data.txt")
    start = branch.commit()
    branch.write({"examples/b/data.txt": "changed\n"})

    assert affected(branch, start) == expected


def test_a_change_behind_the_configs_link_selects_every_cell(branch):
    config = branch.root / "matrixkit.yaml"
    config.symlink_to(config.rename(branch.root / "ci.yaml").name)
    start = branch.commit()
    branch.write({"ci.yaml": config.read_text() + "max_parallel: 1\n"})

    assert affected(branch, start) == [*EXAMPLES, "board"]


@pytest.mark.parametrize(
    ("run", "args", "is_affected"),
    [
        ("pytest", ["-q"], True),
        ("make", ["test"], True),
        ('pytest "$@" && true', ["-q"], True),
        ("pytest", ["src"], False),
    ],
)
def test_arguments_narrow_a_search_only_if_they_are_paths(branch, run, args, is_affected):
    examples = {"discover": {"root": "examples", "dirs": "*", "script": "test_ci.sh"}}
    branch.configure(suites={"ex": examples, "all": {"run": run, "args": args}}).commit()
    branch.write({"examples/a/test_new.py": "# new\n"})
    assert ("all" in affected(branch, "HEAD")) is is_affected
