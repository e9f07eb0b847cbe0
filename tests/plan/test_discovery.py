import pytest
from support.planning import planned, refusal

TREE = {
    "ex/a/one/test_ci.sh": "true",
    "ex/a/one/deep/test_ci.sh": "true",
    "ex/a/blank/test_ci.sh": " \n",
    "ex/a/none/train.py": "pass",
    "ex/b/with space/test_ci.sh": "true",
    "ex/.hidden/x/test_ci.sh": "true",
    "ex/top.v1.sh": "true",
}


def found(checkout, **discover):
    return planned(checkout, suites={"s": {"discover": {"root": "ex", **discover}}}).cells


@pytest.fixture(params=["in git", "outside git"])
def tree(request, checkout):
    checkout.write(TREE)
    if request.param == "in git":
        checkout.commit()
    return checkout


def test_each_directory_is_a_cell_even_without_its_script(tree):
    cells = found(tree, dirs="*/*", script="test_ci.sh")
    assert {cell.id: cell.defect for cell in cells.values()} == {
        "s/a/blank": "ex/a/blank/test_ci.sh is empty",
        "s/a/none": "ex/a/none/test_ci.sh is absent from the source",
        "s/a/one": None,
        "s/b/with space": None,
    }
    one = cells["s/a/one"]
    assert one.path == one.settings.workdir == "ex/a/one"
    assert one.settings.run == ("bash test_ci.sh",)


def test_a_double_star_passes_over_directories_without_the_script(tree):
    cells = found(tree, dirs="**", script="test_ci.sh", exclude=["b/", "blank"])
    assert list(cells) == ["s/a/one", "s/a/one/deep"]


def test_files_drop_their_extension_and_choose_their_interpreter(tree):
    cells = found(tree, files=["*.sh", "**/*.py", "b/*/*"])
    assert {cell.id: (*cell.settings.run, cell.settings.workdir) for cell in cells.values()} == {
        "s/a/none/train": ("python ex/a/none/train.py", "."),
        "s/b/with space/test_ci": ("bash 'ex/b/with space/test_ci.sh'", "."),
        "s/top.v1": ("bash ex/top.v1.sh", "."),
    }


def test_git_decides_what_is_source(checkout):
    checkout.write({".gitignore": "ignored.sh", "ex/kept.sh": "true", "ex/gone.sh": "true"})
    checkout.commit()
    checkout.write({"ex/ignored.sh": "true", "ex/new.sh": "true"})
    (checkout.root / "ex/gone.sh").unlink()
    assert list(found(checkout, files="*.sh")) == ["s/kept", "s/new"]


def test_outside_git_tool_folders_are_not_source(checkout):
    checkout.write({"ex/a/t.sh": "true", "ex/__pycache__/x.pyc": "", "ex/env/pyvenv.cfg": ""})
    assert list(found(checkout, dirs="*", script="t.sh")) == ["s/a"]


@pytest.mark.parametrize(
    ("discover", "words"),
    [
        ({"root": "exx", "files": "*.sh"}, "no folder 'exx' | did you mean 'ex'?"),
        ({"root": "ex", "files": ["*.sh", "misspelt/*.sh"]}, "nothing for misspelt/*.sh"),
        ({"root": "ex", "dirs": "**", "script": "test.sh"}, "nothing for **"),
        ({"root": "ex", "files": "*.sh", "exclude": "*"}, "nothing for *.sh"),
        ({"root": "ex", "files": "*.sh", "exclude": "./a"}, "can match no file"),
        ({"root": "ex", "files": "top.*"}, "(from ex/top.v1.py and ex/top.v1.sh)"),
        ({"root": "ex", "dirs": "*"}, "has nothing to run"),
    ],
)
def test_discovery_errors(checkout, discover, words):
    checkout.write({**TREE, "ex/top.v1.py": "pass"})
    assert words in refusal(checkout, suites={"s": {"discover": discover}})


def test_a_script_with_windows_line_endings_fails_and_says_so(checkout):
    checkout.configure(suites={"s": {"discover": {"files": "*.sh"}}})
    (checkout.root / "t.sh").write_bytes(b"set -e\r\nfalse\r\necho done\r\n")
    assert "t.sh has Windows (CRLF) line endings" in checkout.run().exits(1).out


def test_a_tree_shaped_like_colossal_ai(checkout):
    apps = {"community": 2, "images": 4, "inference": 4, "language": 9, "tutorial": 7}
    folders = [f"{area}/app-{n}" for area, count in apps.items() for n in range(count)]
    checkout.write({f"examples/{name}/README.md": "x" for name in ("", *apps, *folders)})
    checkout.write({f"examples/{name}/test_ci.sh": "true" for name in folders[3:]})
    checkout.write({f"examples/{name}/test_ci.sh": "" for name in folders[3:8]})
    checkout.write({f"examples/{name}/nested/test_ci.sh": "true" for name in folders[::4]})

    cells = found(checkout, root="examples", dirs="*/*", script="test_ci.sh")

    assert list(cells) == [f"s/{name}" for name in folders]
    assert (len(cells), sum(bool(cell.defect) for cell in cells.values())) == (26, 8)


def test_a_tree_shaped_like_tunix(checkout):
    files = [f"sft/run_{n}.5b.sh" for n in range(5)] + [f"rl/run_{n}.2_1b.sh" for n in range(10)]
    files += ["sft/README.md", "rl/configs/a.yaml", "rl/verl_compatible/run_0.2_1b.sh"]
    checkout.write(dict.fromkeys(files, "true"))
    cells = planned(
        checkout,
        """
        suites:
          eval: {run: python eval.py}
          grpo:
            run: python grpo.py
            args: --num-batches=20
            matrix:
              engine: {vanilla: , vllm: {args: --vllm}, server: {args: [--vllm, --server]}}
              topology: {colocated: , 2-way: {args: --ways=2}, 3-way: {args: --ways=3}}
              exclude: {engine: server, topology: colocated}
          sft: {discover: {root: sft, files: "*.sh"}, args: [--max_steps, 5]}
          rl: {discover: {root: rl, files: "**/*.sh", exclude: verl_compatible/}}
        """,
    ).cells

    suites = [cell.suite for cell in cells.values()]
    assert suites == ["eval"] + ["grpo"] * 8 + ["sft"] * 5 + ["rl"] * 10
    assert "grpo/server/colocated" not in cells
    server = cells["grpo/server/3-way"].settings
    assert server.args == ("--num-batches=20", "--vllm", "--server", "--ways=3")
    assert cells["rl/run_0.2_1b"].settings.run == ("bash rl/run_0.2_1b.sh",)


def test_discovered_paths_count_toward_the_cell_limit(checkout):
    checkout.write({"a.sh": "true", "b.sh": "true"})
    suite = {"discover": {"files": "*.sh"}, "matrix": {axis: list(range(9)) for axis in "abcde"}}
    assert "limit of 100,000 cells" in refusal(checkout, suites={"s": suite})


def test_the_discovered_script_runs_whatever_the_workdir(checkout):
    checkout.write({"ex/a/t.sh": "exit 7", "t.sh": "true", "ex/b/t.sh/x": "", "data/x": ""})
    dirs = {"root": "ex", "dirs": "*", "script": "t.sh"}
    suites = {
        "dirs": {"discover": dirs, "workdir": "."},
        "files": {"discover": {"root": "ex", "files": "a/*"}, "workdir": "data"},
    }
    checkout.configure(suites=suites).run().exits(1)
    cells = checkout.cells()
    assert [cells[each]["exit_code"] for each in ("dirs/a", "files/a/t")] == [7, 7]
    assert cells["dirs/b"]["reason"] == "ex/b/t.sh is a folder, not a script"


def test_cells_share_settings_only_where_no_named_axis_differs(checkout):
    suite = {"run": "x", "runtime": "r", "args": "${{ matrix.b }}"}
    cells = planned(
        checkout,
        runtimes={"r": {"image": "i:${{ matrix.a }}"}},
        suites={"s": {**suite, "matrix": {axis: ["1", "2"] for axis in "abc"}}},
        overrides={"s/2/2/2": {"retries": 1}},
    ).cells
    for name, cell in cells.items():
        expected = (f"i:{cell.matrix['a']}", (cell.matrix["b"],), name == "s/2/2/2")
        assert (cell.settings.image, cell.settings.args, cell.settings.retries) == expected
    assert cells["s/1/1/1"].settings is cells["s/1/1/2"].settings


def test_a_link_to_a_folder_is_not_passed_over_in_silence(tree):
    (tree.root / "ex/b/same").symlink_to("../a/one")
    (tree.root / "ex/b/data").symlink_to("../a/none")
    (tree.root / "ex/b/file").symlink_to("../top.v1.sh")

    def warned(**discover):
        suite = {"discover": {"root": "ex", "script": "test_ci.sh", **discover}}
        warnings = planned(tree, suites={"s": suite}).warnings
        paths = (text.removeprefix("discover makes no cell for ") for text in warnings)
        return [each.partition(",")[0] for each in paths]

    assert warned(dirs="*/*") == ["ex/b/data", "ex/b/same"]
    assert warned(dirs="**") == ["ex/b/same"]
    assert warned(dirs="*/*", exclude=["same/", "b/data"]) == []
