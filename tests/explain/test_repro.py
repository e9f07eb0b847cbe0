"""A record, moved to another clone that has moved on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import images
from support.explaining import Releases
from support.registry import running_registry

SHOW = "find . -type f | sort; cat edited; wc -c < binary; ./tool; echo $SEED; exit 7"


def clone(new_checkout, origin, name):
    made = new_checkout(name)
    made.git("clone", "-q", "--no-local", origin.root, ".")
    return made


def test_in_another_clone_with_other_code_and_config(checkout, new_checkout, place, tmp_path):
    suite = {"run": SHOW, "env": {"SEED": "then"}, "matrix": {"n": [1, 2]}, **place}
    checkout.configure(suites={"s": suite}).write({"edited": "a", "deleted": "a"}).commit()
    other = clone(new_checkout, checkout, "other")
    checkout.write({"not fetched yet": "a"}).commit()
    checkout.write({"edited": "uncommitted\n", "new/untracked é": "a", "tool": "echo tool"})
    (checkout.root / "binary").write_bytes(bytes(range(256)))
    (checkout.root / "deleted").unlink()
    (checkout.root / "tool").chmod(0o755)
    for shard in (1, 2):
        checkout.run("--shard", f"{shard}/2", "--output", tmp_path / f"out/{shard}").exits(1)
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    recorded = checkout.cells(moved)["s/2"]["output"]
    other.write({"edited": "mine", "later": "a", "matrixkit.yaml": "suites: ["}).commit()

    done = other.matrixkit("repro", "s/2", "--from", moved).exits(1)

    assert other.cells()["s/2"]["output"] == recorded
    assert "uncommitted\n256\ntool\nthen\n" in recorded
    assert "it ended as recorded" in done.text
    assert "not restored" not in done.text
    assert other.git("status", "--porcelain") == ""

    (other.root / "matrixkit.yaml").unlink()
    words = ("--from", moved, "--set", "run=echo $SEED", "--output", tmp_path / "again")
    other.matrixkit("repro", "s/1", *words).exits(0)
    assert "altered: --set run=echo $SEED" in other.report(tmp_path / "again")["notes"]
    assert other.cells(tmp_path / "again")["s/1"]["output"] == "then\n"


def test_package_versions_also_where_set_up_replaces_one(
    checkout, new_checkout, python_image, tmp_path
):
    releases = Releases(tmp_path / "releases")
    for name, version in (("lib", "1.0"), ("twice", "1.0"), ("twice", "2.0")):
        releases.publish(name, version)
    suite = {
        "setup": ["pip install lib twice==1.0", "pip install twice==2.0"],
        "run": "python -c 'import lib, twice; exit(lib.VERSION + \" and \" + twice.VERSION)'",
    }
    checkout.configure(suites={"s": {**suite, **releases.settings(python_image)}}).commit()
    checkout.run("--output", tmp_path / "record").exits(1)
    releases.publish("lib", "2.0")
    other = clone(new_checkout, checkout, "other")

    done = other.matrixkit("repro", "s", "--from", tmp_path / "record").exits(1)

    assert other.cells()["s"]["output"] == "1.0 and 2.0\n"
    assert "again, leaving twice to set-up" in done.err
    assert "not restored: twice" not in done.text


def test_the_image_is_pulled_by_its_digest(checkout, new_checkout, engine, tmp_path):
    with running_registry(tmp_path / "registry") as registry:
        tag = registry.publish("base:latest", {"state": "then"})
        checkout.configure(suites={"s": {"image": tag, "run": "cat /state; exit 1"}}).commit()
        checkout.run("--output", tmp_path / "record").exits(1)
        cell = checkout.cells()["s"]
        registry.publish("base:latest", {"state": "now"})
        images.remove_snapshots_under(tmp_path)
        engine.api.remove_image(cell["image"], force=True)
        other = clone(new_checkout, checkout, "other")

        other.matrixkit("repro", "s", "--from", tmp_path / "record").exits(1)

        assert other.cells()["s"]["output"] == "then"
        images.remove_snapshots_under(tmp_path)


def test_a_cell_shrinks_only_when_told_to(checkout):
    suites = {"s": {"accelerator": "rpu", "devices": "all", "run": "echo n=$MATRIXKIT_DEVICES"}}
    checkout.configure(accelerators={"rpu": {"ids": [0, 1, 2, 3]}}, suites=suites).commit()
    checkout.run().exits(0)
    checkout.configure(accelerators={"rpu": {"ids": [0, 1]}}, suites=suites)

    refused = checkout.matrixkit("repro", "s", "--config", "matrixkit.yaml").exits(3).text
    shrunk = checkout.matrixkit("repro", "s", "--set", "devices=2", stderr=subprocess.STDOUT)

    assert "it ran on 4 × rpu" in refused
    assert "n=" not in refused
    assert "matrixkit repro --config matrixkit.yaml --from " in refused
    assert shrunk.exits(0).out.index("device count was 4, and is 2") < shrunk.out.index("n=2")


def test_the_line_in_a_ci_summary_can_be_pasted(checkout, new_checkout, tmp_path):
    checkout.configure(suites={"s": {"run": "exit 7", "matrix": {"name": ["it's $x"]}}}).commit()
    github = {"CI": "true", "GITHUB_REPOSITORY": "org/repo", "GITHUB_RUN_ID": "42"}
    done = checkout.run("--output", tmp_path / "artifacts/matrixkit-shard-1", env=github).exits(1)
    (line,) = (each for each in done.text.splitlines() if each.startswith("  repro: "))
    other = clone(new_checkout, checkout, "other")
    gh = tmp_path / "gh"
    asked = "run download 42 -R github.com/org/repo -p *shard* -D"
    gh.write_text(
        f'#!/bin/sh\n[ "$*" = "{asked} $9" ] && mkdir -p "$9" && cp -r {tmp_path}/artifacts/* "$9"'
    )
    gh.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])

    pasted = subprocess.run(
        ["sh", "-c", line.removeprefix("  repro: ")],
        cwd=other.root,
        env={**other.env, "PATH": path},
        capture_output=True,
        text=True,
    )

    assert "it ended as recorded" in pasted.stdout + pasted.stderr
    assert other.cells()["s/it's $x"]["exit_code"] == 7
    assert other.git("status", "--porcelain") == ""


def test_a_masked_secret_is_not_run_as_a_glob(checkout):
    checkout.env["TOKEN"] = "long-and-secret"
    suites = {"s": {"run": "echo long-and-secret", "secrets": "TOKEN"}, "t": {"run": "echo '***'"}}
    checkout.configure(suites=suites).commit()
    checkout.run().exits(0)
    run = checkout.report()["run"]

    assert "--set run=" in checkout.matrixkit("repro", "s").exits(2).err
    checkout.matrixkit("repro", "s", "--set", "run=echo").exits(0)
    checkout.matrixkit("repro", "t").exits(0)
    alone = checkout.matrixkit("why", "s", "--from", run).exits(0).out
    assert checkout.matrixkit("why", "s", "--from", run, "--against", run).out == alone


def test_a_shell_in_the_recorded_cell(checkout):
    checkout.configure(suites={"s": {"run": "echo left > by-it; exit 1", "env": {"SEED": "7"}}})
    checkout.write({"state": "then\n"}).commit()
    checkout.run().exits(1)
    checkout.write({"state": "now\n"})
    red = checkout.report()["run"]
    checkout.matrixkit("repro", "s", "--set", "run=echo").exits(0)
    assert f"this is a repro of run {red}" in checkout.report()["notes"]
    assert checkout.matrixkit("list", "--failed").exits(0).out.split()[0] == "s"

    def typed(option, keys):
        command = [sys.executable, "-m", "matrixkit", "repro", "s", option]
        where = {"cwd": checkout.root, "env": checkout.env}
        done = subprocess.run(command, input=keys, capture_output=True, text=True, **where)
        return done.returncode, done.stdout

    status, output = typed("--shell", "cat state; exit $SEED\n")
    assert (status, "then" in output) == (7, True)
    status, output = typed("--shell-on-failure", "cat state by-it\n")
    assert (status, "then\nleft" in output) == (1, True)
