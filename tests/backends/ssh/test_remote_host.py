"""What lives on an SSH host: the source, set-up, leases, devices and caches."""

import os
import re
from pathlib import Path

import pytest
from support import hardware, needs, packages
from support.gated_cells import BackgroundRun, GatedCells, on_rpus
from support.leftovers import files_holding
from support.places import over_ssh


def sent(checkout):
    """How many files the last run copied to the remote."""
    logs = (path.read_text() for path in Path(checkout.report()["path"]).rglob("*copy-the-s*"))
    return sum(int(found[1]) for log in logs if (found := re.match(r"sent (\d+) of", log)))


@over_ssh
def test_only_what_changed_is_sent_and_set_up_runs_once(checkout, sshd, place):
    checkout.write({"data/a": "first", "data/b": "soon deleted", "data/c": "c", "needs.txt": "x"})
    setup = {"run": 'echo built >> "$HF_HUB_CACHE/builds"', "inputs": "needs.txt"}
    checkout.configure(suites={"s": {**place, "setup": setup, "run": "grep -r . data | sort"}})
    checkout.run().exits(0)
    assert sent(checkout) == 6

    checkout.write({"data/a": "second"})
    (checkout.root / "data/b").unlink()
    (checkout.root / "data/c").rename(checkout.root / "data/d")
    checkout.run().exits(0)

    assert sent(checkout) == 1
    assert checkout.cells()["s"]["output"] == "data/a:second\ndata/d:c\n"
    assert Path(sshd.env["HF_HOME"], "hub/builds").read_text() == "built\n"
    assert files_holding("soon deleted", sshd.home) == []


def test_checkouts_that_share_nothing_run_one_at_a_time_on_the_ssh_host(
    new_checkout, sshd, tmp_path
):
    gates = GatedCells(tmp_path)
    suites = {"big": on_rpus(2), "small": on_rpus(1)}
    runs = {}
    for name, cell in (("a", "big"), ("b", "small"), ("local", "big")):
        checkout = new_checkout(name)
        # One of them runs on the SSH host itself.
        place = {"host": True} if name == "local" else {"ssh": sshd.setting()}
        locks = sshd.env["MATRIXKIT_LOCK_DIR"] if name == "local" else tmp_path / f"locks-{name}"
        gates.configure(checkout, place, suites, prefix=f"{name}-", size=2)
        runs[name] = BackgroundRun(checkout, cell, env={"MATRIXKIT_LOCK_DIR": str(locks)})
        if name == "a":
            gates.wait_until_running("a-big")
        else:
            runs[name].wait_for_text(" for big (")

    # A lease outlasts its owner's connection.
    sshd.cut()
    runs["a"].wait_for_text("the connection to board broke")
    assert gates.running == {"a-big"}
    gates.end_all()
    for run in runs.values():
        run.exits(0)
    assert gates.order == ["a-big", "b-small", "local-big"]


def test_devices_are_the_ssh_host_s(checkout, sshd, tmp_path):
    smi = hardware.NvidiaSmi(tmp_path, hardware.gpu(0), hardware.gpu(1))
    smi.runs((0, 4242))
    sshd.env |= smi.env
    (tmp_path / "rpu1").touch()
    pool = {"ids": [0, 1], "env": "RPU", "files": [f"{tmp_path}/rpu{{id}}"]}
    suites = {
        "gpu": {"accelerator": "gpu"},
        "rpu": {"accelerator": "rpu"},
        "too-many": {"accelerator": "gpu", "devices": 3},
        "here": {"accelerator": "gpu:H100", "ssh": ""},
    }
    defaults = {"ssh": sshd.setting(), "run": 'echo "$CUDA_VISIBLE_DEVICES,$RPU"'}
    checkout.configure(accelerators={"rpu": pool}, defaults=defaults, suites=suites)
    checkout.run(env={"CUDA_VISIBLE_DEVICES": ""}).exits(0)

    cells = checkout.cells()
    assert (cells["gpu"]["output"], cells["rpu"]["output"]) == ("1,\n", ",1\n")
    assert cells["too-many"]["reason"] == "needs 3 gpu devices, and board has 2"
    assert cells["too-many"]["status"] == cells["here"]["status"] == "skipped"


def test_caches_are_shared_and_cleared_on_the_ssh_host_and_clean_reclaims_it(new_checkout, sshd):
    suite = {
        "ssh": sshd.setting(dir="~/it's here"),
        "caches": {"ccache": "~/.ccache"},
        "setup": "echo a product > built",
        "run": "echo >> ~/.ccache/log; wc -l < ~/.ccache/log",
    }
    first, second = (new_checkout(name).configure(suites={"s": suite}) for name in "ab")

    def count(checkout, *words):
        checkout.run(*words).exits(0)
        return int(checkout.cells()["s"]["output"])

    assert [count(first), count(second), count(first, "--clear-cache", "ccache")] == [1, 2, 1]
    folder = sshd.home / "it's here"
    assert len(files_holding("a product\n", folder)) > 2
    # The second checkout has not been seen for a long time.
    [mark] = folder.glob("*-b-*/last-used-by-matrixkit")
    os.utime(mark, (0, 0))
    # Its own engine is none of this test's business.
    done = first.matrixkit("clean", "--all", env={"DOCKER_HOST": f"unix://{folder}/none"})
    assert "mirrored source on board" in done.exits(0).text
    assert files_holding("a product", folder) == []


def other_python(version):
    root = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = next(root.glob(f"versions/{version}.*/bin/python"), None)
    return str(found or needs.program(f"python{version}"))


@pytest.mark.parametrize("version", ["3.9", "3.13"])
def test_a_suite_runs_there_with_only_its_runtime_changed(checkout, sshd, version):
    """With a bare Python, a login shell that prints, and a config file in the checkout."""
    (sshd.home / ".bashrc").write_text("echo Welcome; printf 'no newline'; echo psst >&2\n")
    python = other_python(version)
    example = """
        python -c 'import sys, tool; print(*sys.version_info[:2], sep=".")'
        pip --version | grep -q "$VIRTUAL_ENV"
    """
    checkout.write({f"examples/{name}/test_ci.sh": example for name in ("gpt", "vit")})
    checkout.write({"ci/ssh_config": sshd.config.read_text()})
    checkout.configure(
        runtimes={
            "here": {"host": True},
            "board": {"ssh": {"host": "board", "config": "ci/ssh_config", "python": python}},
        },
        suites={
            "examples": {
                "runtime": "here",
                "setup": "pip install --no-index .",
                "discover": {"root": "examples", "dirs": "*", "script": "test_ci.sh"},
            }
        },
    )
    checkout.write(packages.project_files("tool"))
    checkout.nox("-s", "examples", "--", "--runtime", "board").exits(0)

    assert [(c["runtime"], c["output"]) for c in checkout.cells().values()] == [
        ("board", f"{version}\n")
    ] * 2
