"""Host slots: private copies with a virtual environment each."""

import shutil
import sys
from pathlib import Path

from support.checkout import finished
from support.packages import project_files

MEET = (
    'touch "$HF_HUB_CACHE/$MATRIX_N"; '
    'until test -e "$HF_HUB_CACHE/1" -a -e "$HF_HUB_CACHE/2"; do sleep 0.05; done'
)
COUNT = 'echo >> "$HF_HUB_CACHE/built"'


def times_built(checkout):
    return Path(checkout.env["HF_HOME"], "hub/built").read_text().count("\n")


def test_a_cell_imports_its_own_copy_and_keeps_its_installs_to_itself(checkout):
    checkout.write(project_files("mine"))
    checkout.write({f"extra/{name}": text for name, text in project_files("extra").items()})
    suite = {
        "host": True,
        "setup": {"run": f"pip install --no-index -e .; {COUNT}", "inputs": ["*.toml", "back*"]},
        "run": [
            'mine; echo "$MATRIXKIT_WORKSPACE/src/mine.py"',
            "! python -c 'from extra import VALUE' 2>/dev/null",
            "! python -c 'import matrixkit' 2>/dev/null",
            "test $MATRIX_N = 2 || pip install -q --no-index ./extra",
        ],
        "matrix": {"n": [1, 2]},
    }
    checkout.configure(suites={"s": suite}).run("-j", 1).exits(0)
    checkout.write(project_files("mine", value="other")).run("s/2").exits(0)

    value, imported, own = checkout.cells()["s/2"]["output"].split()
    assert (value, imported) == ("other", own)
    assert times_built(checkout) == 1


def test_cells_without_set_up_run_side_by_side(checkout):
    suite = {"host": True, "run": MEET, "matrix": {"n": [1, 2]}, "timeout": "2m"}
    checkout.configure(suites={"s": suite}).run("-j", 2).exits(0)
    assert checkout.statuses() == {"s/1": "passed", "s/2": "passed"}


def test_quick_cells_take_turns_rather_than_repeat_a_slow_set_up(checkout):
    suite = {"host": True, "setup": f"{COUNT}; sleep 8", "run": "true", "matrix": {"n": [1, 2]}}
    checkout.configure(suites={"s": suite}).run("-j", 2).exits(0)
    assert times_built(checkout) == 1


def test_a_long_wait_earns_a_second_slot_which_fresh_retires(checkout):
    setup = f'{COUNT}; wc -l < "$HF_HUB_CACHE/built" > edition'
    suite = {"host": True, "setup": setup, "run": [MEET, "cat edition"], "matrix": {"n": [1, 2]}}
    checkout.configure(suites={"s": {**suite, "timeout": "2m"}})

    def editions(*words):
        checkout.run("-j", 2, *words).exits(0)
        return sorted(int(cell["output"]) for cell in checkout.cells().values())

    assert editions() == [1, 2]
    assert editions("--fresh", "s/1") == [3]
    assert min(editions()) == 3


def test_a_moved_checkout_gets_a_new_environment(checkout, tmp_path):
    run = 'test "$(head -n 3 "$(command -v pip)" | grep -c "$VIRTUAL_ENV")" = 1'
    checkout.configure(suites={"s": {"host": True, "run": run}}).run().exits(0)
    checkout.root = Path(shutil.move(checkout.root, tmp_path / "moved"))
    checkout.run().exits(0)
    assert checkout.statuses() == {"s": "passed"}


def test_tools_do_not_find_the_checkout_around_the_copy(checkout):
    suites = {"lint": {"run": f"{sys.executable} -m ruff check"}, "git": {"run": "git rev-parse"}}
    checkout.write({"bad.py": "import os\n"})
    checkout.configure(defaults={"host": True}, suites=suites).commit()
    checkout.run("-j", 1).exits(1)

    cells = checkout.cells()
    assert "F401" in cells["lint"]["output"]
    assert "not a git repository" in cells["git"]["output"]


def test_folders_that_were_there_before_are_not_cleared_as_caches(checkout, tmp_path):
    for name in ("mine", "linked/cache"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "precious").touch()
    (checkout.root / "data").symlink_to(tmp_path / "linked")
    caches = {"a": str(tmp_path / "mine"), "b": "data/cache"}
    checkout.configure(suites={"s": {"host": True, "run": "true", "caches": caches}}).run().exits(0)
    done = checkout.run("--clear-cache", "a", "--clear-cache", "b").exits(0)

    assert f"{tmp_path / 'mine'} is not matrixkit's" in done.text
    assert (tmp_path / "mine/precious").exists()
    assert (tmp_path / "linked/cache/precious").exists()


def test_cells_take_turns_when_a_second_slot_cannot_be_built(checkout):
    setup = f'{COUNT}; test "$(wc -l < "$HF_HUB_CACHE/built")" = 1'
    run = 'until test -e "$HF_HUB_CACHE/go"; do sleep 0.05; done'
    suite = {"host": True, "setup": setup, "run": run, "matrix": {"n": [1, 2]}, "timeout": "2m"}
    process = checkout.configure(suites={"s": suite}).start("matrixkit", "run", "-j", 2)
    assert any(b"set-up failed in an extra host slot" in line for line in process.stderr)
    Path(checkout.env["HF_HOME"], "hub/go").touch()

    finished(process).exits(0)
    assert times_built(checkout) == 2
