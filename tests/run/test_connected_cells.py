"""Cells that need other cells, in real runs."""

import io
import json
import os
import tarfile

import pytest
from support.checkout import finished, wait_for
from support.cloud_tpu import running_cloud, tpu_vm
from support.explaining import Releases, blame, culprit_of
from support.gated_cells import on_rpus, pool

from matrixkit.executors.outputs import unpack
from matrixkit.model.errors import MachineError

WRITE = 'echo "$MATRIXKIT_CELL $RANDOM$RANDOM" | tee "$MATRIXKIT_OUTPUT/file"'
READ = 'cat "$MATRIXKIT_INPUTS"/*/file'


def kept_files(checkout):
    return sorted(path.name for path in (checkout.root / ".matrixkit/outputs").rglob("file*"))


def test_outputs_pass_between_machines_and_clean_frees_them(checkout, image, sshd):
    checkout.env["KEY"] = "a-secret-in-a-checkpoint"
    relay = 'cp "$MATRIXKIT_INPUTS"/*/file "$MATRIXKIT_OUTPUT"'
    read_only = '! touch "$MATRIXKIT_INPUTS/there/new" && wc -c < "$MATRIXKIT_INPUTS/there/file"'
    suites = {
        "here": {"run": 'printf %s "$KEY" > "$MATRIXKIT_OUTPUT/file"', "secrets": "KEY"},
        "there": {"run": relay, "needs": "here", "ssh": sshd.setting()},
        "back": {"run": read_only, "needs": "there", "image": image, "docker": {"user": "1234"}},
    }
    checkout.configure(suites=suites)

    checkout.run("back").exits(0)

    assert checkout.cells()["back"]["output"].endswith("\n24\n")
    assert kept_files(checkout) == ["file", "file"]
    assert not list((checkout.root / ".matrixkit/runs").rglob("file"))
    assert not list(checkout.root.parent.glob("board/**/matrixkit-inputs-*"))
    assert "the outputs of run" in checkout.matrixkit("clean").exits(0).out
    assert kept_files(checkout) == []


def test_what_becomes_of_dependants(checkout, tmp_path):
    flaky = 'touch "$MATRIXKIT_OUTPUT/file$MATRIXKIT_ATTEMPT"; [ "$MATRIXKIT_ATTEMPT" = 2 ]'
    quarantine = {"reason": "known", "until": "2999-01-01"}
    suites = {
        "red": {"run": f"test -e {tmp_path}/fixed"},
        "child": {"needs": ["red", "skipped"]},
        "grandchild": {"needs": "child"},
        "skipped": {"skip": "not yet"},
        "after-skip": {"needs": ["skipped", "flaky"]},
        "flaky": {"run": flaky, "retries": 1},
        "after-flaky": {"needs": "flaky", "run": 'ls "$MATRIXKIT_INPUTS/flaky"'},
        "excused": {"run": "false", "quarantine": quarantine},
        "also-excused": {"needs": "excused", "quarantine": dict(quarantine)},
        "unexcused": {"needs": "excused"},
    }
    checkout.configure(defaults={"run": "true"}, suites=suites)

    checkout.run().exits(1)

    cells = checkout.cells()
    ends = {name: (cell["status"], cell["cause"]) for name, cell in cells.items()}
    assert ends["child"] == ends["grandchild"] == ("cancelled", "needs")
    assert ends["after-skip"] == ends["also-excused"] == ("skipped", "needs")
    assert cells["grandchild"]["reason"] == "it needs child, and in turn red, which failed"
    assert cells["after-skip"]["reason"] == "it needs skipped, which was skipped: not yet"
    assert "until this cell is in quarantine too" in cells["unexcused"]["reason"]
    assert cells["after-flaky"]["output"] == "file2\n"
    again = checkout.ids("--failed")
    assert again == ["red", "child", "grandchild", "skipped", "excused", "unexcused"]


def test_a_pass_of_what_is_only_needed_makes_no_run_green(checkout):
    quarantine = {"reason": "known", "until": "2999-01-01"}
    suites = {
        "make": {"run": "true"},
        "large": on_rpus(8, run="true", needs="make"),
        "excused": {"run": "false", "needs": "make", "quarantine": quarantine},
    }
    checkout.configure(accelerators=pool(1), suites=suites)

    done = checkout.run("large", "excused").exits(3)

    assert checkout.statuses() == {"make": "passed", "large": "skipped", "excused": "failed"}
    assert "every cell that was asked for is skipped or in quarantine" in done.out


def test_a_long_chain_goes_first_and_waits_without_a_device(checkout, tmp_path):
    note = f'echo "$MATRIXKIT_CELL" >> {tmp_path}/order'
    suites = {
        "short": on_rpus(1, run=note, matrix={"n": [1, 2]}),
        "third": on_rpus(1, run=note, needs="second"),
        "second": on_rpus(1, run=note, needs="first"),
        "first": on_rpus(1, run=f"{note}; until [ -e {tmp_path}/go ]; do sleep 0.05; done"),
    }
    checkout.configure(accelerators=pool(1), suites=suites)

    run = checkout.start("matrixkit", "run")
    wait_for((tmp_path / "order").exists)
    waiting = checkout.cells()["second"]
    (tmp_path / "go").touch()
    finished(run).exits(0)

    assert (waiting["status"], waiting["reason"]) == ("waiting", "for first")
    assert (tmp_path / "order").read_text().split()[:2] == ["first", "second"]


def test_a_tpu_vm_is_rented_only_while_a_cell_can_use_it(checkout, tmp_path):
    def rented(**settings):
        return {"tpu_vm": tpu_vm(), "accelerator": "none", **settings}

    suites = {
        "first": rented(run=WRITE),
        "same-vm": rented(needs="first", run=READ),
        "here": {"needs": "same-vm", "run": WRITE},
        "new-vm": rented(needs="here", run=f"{READ}; false"),
        "never": rented(needs="new-vm", run="true"),
    }
    with running_cloud(tmp_path / "cloud") as cloud:
        checkout.configure(suites=suites).run(env=cloud.env).exits(1)

        cells = checkout.cells()
        assert cells["new-vm"]["output"] == cells["here"]["output"]
        assert cells["never"]["status"] == "cancelled"
        assert len(cloud.requested) == 2


def test_repro_takes_the_kept_inputs_or_makes_them_again(checkout):
    suites = {"make": {"run": WRITE}, "use": {"needs": "make", "run": f"{READ}; false"}}
    checkout.configure(suites=suites).commit()
    checkout.run().exits(1)
    first = checkout.report()["run"]
    made = checkout.cells()["make"]["output"]
    checkout.write({"matrixkit.yaml": "suites: {make: {run: " + json.dumps(WRITE) + "}}"})

    with_kept = checkout.matrixkit("repro", "use").exits(1)
    assert list(checkout.cells()) == ["use"]
    checkout.run().exits(0)
    without = checkout.matrixkit("repro", "use", "--from", first).exits(1)

    assert made in with_kept.text
    assert "not restored: its inputs" in without.text
    cells = checkout.cells()
    assert cells["use"]["output"] == cells["make"]["output"] != made
    assert kept_files(checkout) == ["file"]


def test_a_cell_that_never_started_is_explained_as_it_last_ended(checkout):
    absent = {"discover": {"root": "d", "dirs": "*", "script": "t.sh"}, "needs": "make"}
    suites = {"make": {"run": "cat data"}, "use": {"needs": "make", "run": "true"}, "d": absent}
    checkout.configure(suites=suites).write({"data": "", "d/a/other": ""}).commit()
    checkout.run().exits(1)
    (checkout.root / "data").unlink()
    checkout.run().exits(1)

    assert "use cancelled (needs)" in checkout.matrixkit("why", "use").exits(0).out
    assert "make, which failed; blame that cell" in checkout.matrixkit("blame", "use").exits(3).out
    assert "t.sh is absent" in checkout.matrixkit("repro", "d/a").exits(1).out


def test_a_shell_opens_in_the_cell_that_was_asked_for(checkout):
    checkout.configure(suites={"make": {"run": WRITE}, "use": {"needs": "make", "run": "false"}})

    done = checkout.piped(f"{READ}; exit 7", "matrixkit", "run", "use", "--shell").exits(7)

    assert "make " in done.out


def test_blame_finds_a_release_that_only_a_needed_cell_has(checkout, tmp_path):
    releases = Releases(tmp_path / "releases")
    releases.publish("lib", "1.0", "print('good')")
    install = releases.quick_install("lib")
    suites = {
        "make": {"setup": [install], "run": 'python -m lib > "$MATRIXKIT_OUTPUT/file"'},
        "use": {"needs": "make", "run": f"{READ} | grep good"},
    }
    checkout.configure(suites=suites).commit()
    checkout.run().exits(0)
    releases.publish("lib", "2.0", "print('bad')")
    checkout.run("--fresh").exits(1)

    found = blame(checkout, "use", "--repeat", "1")

    assert culprit_of(found) == ("package", "lib", "1.0", "2.0")
    assert found["culprit"]["cell"] == "make"


def archive(*members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, kind, text in [("", tarfile.DIRTYPE, ""), *members]:
            member = tarfile.TarInfo(f"output/{name}")
            member.type = kind
            if kind == tarfile.REGTYPE:
                member.size = len(text)
            else:
                member.linkname = text
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


def test_workers_outputs_are_joined_and_nothing_is_written_outside(tmp_path):
    second = archive(("both", tarfile.REGTYPE, "1"), ("shard-1", tarfile.REGTYPE, ""))
    out = ("out", tarfile.SYMTYPE, str(tmp_path))
    first = archive(("both", tarfile.REGTYPE, "0"), out, ("out/x", tarfile.SYMTYPE, "y"))

    warnings = unpack(iter([second, first]), tmp_path / "joined")

    assert sorted(os.listdir(tmp_path / "joined")) == ["both", "out", "shard-1"]
    assert (tmp_path / "joined/both").read_text() == "0"
    assert warnings == [f"the output out is a link to {tmp_path}, which is no part of it"]
    assert os.listdir(tmp_path) == ["joined"]
    with pytest.raises(MachineError, match="outside"):
        unpack(iter([archive(("../x", tarfile.REGTYPE, ""))]), tmp_path / "escape")
    with pytest.raises(MachineError, match="incomplete"):
        unpack(iter([archive(("x", tarfile.REGTYPE, "x" * 2000))[:2000]]), tmp_path / "short")
