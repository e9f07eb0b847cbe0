"""SSH hosts that cannot be used, and `ssh` settings that cannot be meant."""

import os
import shutil

import pytest
from support.gated_cells import BackgroundRun


def test_each_way_of_failing_names_its_cause_and_spares_other_cells(checkout, sshd, tmp_path):
    def client(name, old, new):
        (tmp_path / name).write_text(sshd.config.read_text().replace(old, new))
        return sshd.setting(config=str(tmp_path / name))

    sshd.new_key("other-key")
    other_key = (sshd.folder / "other-key.pub").read_text()
    (sshd.folder / "wrong-hosts").write_text(f"[127.0.0.1]:{sshd.port} {other_key}")
    (tmp_path / "file").touch()
    sshd.env["DOCKER_HOST"] = f"unix://{tmp_path}/none"
    failing = {
        "unknown-host": (client("a", "known-hosts", "no-hosts"), "Host key verification failed"),
        "changed-host": (client("b", "known-hosts", "wrong-hosts"), "IDENTIFICATION HAS CHANGED"),
        "wrong-key": (client("c", "user-key", "other-key"), "Permission denied"),
        "bad-config": (client("d", "Port", "Prot"), "Bad configuration option"),
        "no-config": (sshd.setting(config="absent"), "absent: No such file"),
        "no-python": (sshd.setting(python="no such; python"), "not found"),
        "no-folder": (sshd.setting(dir=f"{tmp_path}/file/x"), "cannot keep files in"),
    }
    suites = {name: {"ssh": ssh} for name, (ssh, _) in failing.items()}
    suites |= {"no-engine": {"ssh": sshd.setting(), "image": "any"}, "here": {}}
    done = checkout.configure(defaults={"run": "true"}, suites=suites).run().exits(3)

    cells = checkout.cells()
    for name, (_, reason) in failing.items():
        assert (cells[name]["status"], cells[name]["attempts"]) == ("error", 0)
        assert reason in cells[name]["reason"]
    assert "no Docker engine answers on board" in cells["no-engine"]["reason"]
    assert cells["here"]["status"] == "passed"
    assert "trying again" not in done.text


def test_a_refused_connection_is_tried_again(checkout, sshd):
    sshd.cut(for_good=True)
    run = BackgroundRun(checkout.configure(suites={"s": {"ssh": sshd.setting(), "run": "true"}}))
    run.wait_for_text("trying again in")
    sshd.restore()
    run.exits(0)
    assert checkout.statuses() == {"s": "passed"}


def test_a_list_of_runtimes_passes_over_an_unknown_alias_but_not_a_dead_host(
    checkout, sshd, tmp_path
):
    # A stand-in for the one alias, so that no name server is asked.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ssh").write_text(
        f"""#!/bin/sh
        case "$*" in *"-- nowhere "*) ;; *) exec {shutil.which("ssh")} "$@" ;; esac
        echo "ssh: Could not resolve hostname nowhere: Name or service not known" >&2; exit 255
        """
    )
    (tmp_path / "bin/ssh").chmod(0o755)
    sshd.cut(for_good=True)
    checkout.configure(
        defaults={"run": "true", "infra_retries": 0},
        runtimes={"unknown": {"ssh": "nowhere"}, "dead": {"ssh": sshd.setting()}, "here": {}},
        suites={"a": {"runtime": ["unknown", "here"]}, "b": {"runtime": ["dead", "here"]}},
    )
    done = checkout.run(env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}).exits(3)

    assert "not unknown: cannot reach nowhere" in done.text
    assert {name: (c["runtime"], c["status"]) for name, c in checkout.cells().items()} == {
        "a": ("here", "passed"),
        "b": ("dead", "error"),
    }


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ("-oPort=1", "is not an SSH host"),
        ("board -p 22", "ports and keys belong in that config"),
        ("false", "leave the value empty"),
        ("{dir: /data}", "'host'"),
        ("{host: board, confg: x}", "did you mean 'config'?"),
        ("{host: board, reconnect_timeout: off}", "a limit from 5s up"),
    ],
)
def test_bad_settings(checkout, written, complaint):
    checkout.configure(f"suites:\n  s:\n    run: 'true'\n    ssh: {written}\n")
    said = checkout.matrixkit("list").exits(2).err
    assert "matrixkit.yaml:4" in said
    assert complaint in said
