"""A build tool never takes a changed file for an unchanged one, and builds no other again."""

import sys
import sysconfig
from pathlib import Path

import pytest
from support import needs
from support.building import (
    MAKE_PROJECT,
    bug_comes_back,
    cache_of_one_test,
    compiled,
    with_toolchain,
    write_with_old_time,
)
from support.checkout import finished, wait_for
from support.places import everywhere

EXTENSION = """
    #include <Python.h>
    static struct PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "native"}};
    PyMODINIT_FUNC PyInit_native(void) {{
        PyObject *module = PyModule_Create(&definition);
        PyModule_AddIntConstant(module, "value", {});
        return module;
    }}
"""
AWAIT = 'until test -e "$HF_HUB_CACHE/{}"; do sleep 0.1; done'


@pytest.fixture
def cache(place):
    with cache_of_one_test("image" in place) as name:
        yield name


@everywhere
def test_make_in_a_cell(checkout, place, cache):
    suite = {"setup": "true", "caches": {cache: "build"}, "run": "make B=build"}
    checkout.write(MAKE_PROJECT).configure(suites={"s": {**with_toolchain(place), **suite}})
    bug_comes_back(checkout)


def test_make_in_a_set_up_step_with_a_cache_outside_the_workspace(checkout, place, cache, tmp_path):
    build = tmp_path / "objects"
    suite = {"setup": f"make B={build} {build}/app", "run": f"! grep bug {build}/app"}
    suite |= {"caches": {cache: str(build)}, **with_toolchain(place)}
    bug_comes_back(checkout.write(MAKE_PROJECT).configure(suites={"s": suite}))


def test_a_c_extension_and_compiled_python(checkout, place, cache):
    needs.program("gcc")
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        needs.lacking("this Python has no headers")
    python = Path(sys.executable).resolve()
    packages = sysconfig.get_paths()["purelib"]
    script = [
        f"PYTHONPATH={packages} {python} setup.py build_ext --inplace",
        "export PYTHONPYCACHEPREFIX=build/pyc",
        f"{python} -c 'import native, pure; print(native.value, pure.a)'",
    ]
    suite = {**with_toolchain(place), "caches": {cache: "build"}, "run": script}
    if "image" in place:
        suite["mounts"].append(f"{packages}:{packages}:ro")
    setup = "from setuptools import *; setup(ext_modules=[Extension('native', ['native.c'])])"
    checkout.write({"setup.py": setup}).configure(suites={"s": suite})

    for value, is_built in ((1, True), (2, True), (2, False), (1, True)):
        write_with_old_time(checkout, "native.c", EXTENSION.format(value))
        write_with_old_time(checkout, "pure.py", f"a = {value}")
        output = checkout.run().exits(0).out
        assert f"\n{value} {value}\n" in output
        assert ("building 'native'" in output) == is_built


def test_a_file_that_set_up_generates_for_each_value_of_an_axis(checkout, place, cache):
    suite = {**with_toolchain(place), "caches": {cache: "build"}, "run": "make B=build"}
    suite |= {"setup": "echo $MATRIX_TEXT > main.c", "matrix": {"text": ["bug", "fix"]}}
    checkout.write(MAKE_PROJECT).configure(suites={"s": suite})

    for text in ("bug", "fix", "bug"):
        checkout.run(f"s/{text}").exits(1 if text == "bug" else 0)


@pytest.mark.parametrize("caches", [False, True])
def test_objects_that_a_step_built_from_a_stand_in(checkout, place, cache, caches):
    step = "mkdir -p build; echo stub > main.c; make B=build; rm main.c"
    suite = {**with_toolchain(place), "run": "make B=build"}
    suite["setup"] = [{"run": step, "inputs": ["Makefile", "other.c"]}]
    suite["caches"] = {cache: "build"} if caches else {}
    write_with_old_time(checkout.write(MAKE_PROJECT), "main.c", "bug\n")

    assert compiled(checkout.configure(suites={"s": suite}), 1) == ["main", "main", "other"]


def test_two_revisions_use_one_cache_at_the_same_time(checkout, place, cache):
    buggy = checkout.write(MAKE_PROJECT).commit()
    checkout.write({"main.c": "fix\n"})
    script = ["make B=build build/app", 'touch "$HF_HUB_CACHE/$MATRIXKIT_CELL"']
    script += [AWAIT.format("old"), AWAIT.format("new"), "make B=build"]
    defaults = {**with_toolchain(place), "caches": {cache: "build"}, "run": script}
    checkout.configure(defaults=defaults, suites={"old": {"ref": buggy}, "new": {"timeout": "3m"}})

    checkout.run("-j", 2).exits(1)
    assert checkout.statuses() == {"old": "failed", "new": "passed"}
    assert compiled(checkout, 1, "-j", 2) == []
    cleared = compiled(checkout, 1, "-j", 2, "--clear-cache", cache)
    assert cleared == ["main", "main", "other", "other"]


def test_checkouts_run_one_at_a_time_with_a_folder_of_the_host(new_checkout, tmp_path):
    needs.program("make")
    build, hub = tmp_path / "objects", tmp_path / "machine/hf/hub"
    script = [f"make B={build} {build}/app", 'touch "$HF_HUB_CACHE/built"', AWAIT.format("go")]
    suite = {"host": True, "caches": {"c": str(build)}, "run": [*script, f"make B={build}"]}
    good, bad = (new_checkout(n).write(MAKE_PROJECT).configure(suites={"s": suite}) for n in "ab")
    first = good.write({"main.c": "fix\n"}).start("matrixkit", "run")
    wait_for((hub / "built").exists)
    with (tmp_path / "said").open("w") as said:
        second = bad.start("matrixkit", "run", stdout=said, stderr=said)
    wait_for(lambda: "is using the cache c" in (tmp_path / "said").read_text())
    (hub / "go").touch()

    finished(first).exits(0)
    finished(second).exits(1)
    assert sorted(path.name for path in build.iterdir()) == ["app", "main.o", "other.o"]


def test_a_cell_that_was_killed_before_it_built_and_objects_from_the_future(checkout, place, cache):
    script = ['test ! -e "$HF_HUB_CACHE/die" || kill -9 $$', "make B=build"]
    script.append("touch -d tomorrow build/main.o build/app")
    suite = {**with_toolchain(place), "caches": {cache: "build"}, "run": script}
    checkout.write({**MAKE_PROJECT, "main.c": "fix\n"}).configure(suites={"s": suite})
    checkout.run().exits(0)
    write_with_old_time(checkout, "main.c", "bug\n")
    (die := Path(checkout.env["HF_HOME"], "hub/die")).touch()
    assert compiled(checkout, 1) == []
    die.unlink()

    assert compiled(checkout, 1) == ["main"]


@pytest.mark.parametrize("place", ["container"], indirect=True)
def test_a_patch_on_an_earlier_snapshot_for_a_user_who_is_not_root(checkout, place, cache):
    build = "test ~/out/copy -nt main.c || { echo cc main; cat main.c > ~/out/copy; }"
    suite = {**place, "docker": {"user": 1234}, "caches": {cache: "~/out"}}
    suite["run"] = [build, "! grep bug ~/out/copy"]
    checkout.write({f"src/{n}": "" for n in range(320)}).configure(suites={"s": suite})

    for text in ("bug", "fix", "bug"):
        write_with_old_time(checkout, "main.c", text)
        assert compiled(checkout, 1 if text == "bug" else 0) == ["main"]


@pytest.mark.parametrize("place", ["container"], indirect=True)
def test_a_source_file_inside_a_cache_is_todays(checkout, place, cache):
    checkout.configure(suites={"s": {**place, "caches": {cache: "build"}, "run": "sh build/t"}})
    checkout.write({"build/t": "true"}).run().exits(0)
    checkout.write({"build/t": "false"}).run().exits(1)


def test_what_was_built_from_a_deleted_file_does_not_stand_in_for_it(checkout, place, cache):
    files = {"src/kit/gone.py": "", "src/kit/kept.py": "", "gone.c": "", "kept.c": ""}
    build = [
        "mkdir -p build/lib/kit",
        "cp src/kit/*.py build/lib/kit",
        "for each in *.c; do touch build/${each%.c}.o; done",
    ]
    suite = {**place, "caches": {cache: "build"}, "run": [*build, "ls build build/lib/kit"]}
    assert "gone.o" in checkout.write(files).configure(suites={"s": suite}).run().exits(0).out
    (checkout.root / "src/kit/gone.py").unlink()
    (checkout.root / "gone.c").unlink()

    checkout.run().exits(0)
    listed = checkout.cells()["s"]["output"].split()
    assert [each for each in listed if "." in each] == ["kept.o", "kept.py"]


@everywhere
def test_set_up_runs_again_after_its_cache_is_cleared(checkout, place, cache):
    suite = {**place, "caches": {cache: "build"}, "setup": "touch build/a", "run": "ls build/a"}
    checkout.configure(suites={"s": suite}).run().exits(0)

    checkout.run("--clear-cache", cache).exits(0)
