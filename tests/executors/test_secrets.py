"""Secrets, proxies and CA bundles reach the jobs that should have them, and are kept nowhere."""

import json
import secrets
from contextlib import suppress
from pathlib import Path

import pytest
from support import images
from support.checkout import finished, wait_for
from support.leftovers import files_holding
from support.places import everywhere


def command_lines():
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            lines.append(path.read_bytes().decode(errors="replace"))
    return lines


@everywhere
def test_they_are_masked_and_kept_nowhere(checkout, place, tmp_path):
    mark = secrets.token_hex(8)
    (tmp_path / "ca.pem").write_text(f"authority {mark}")
    env = {
        "KEY": f"it's {mark} key",
        "STEP_KEY": f"step-{mark}",
        "HF_TOKEN": f"hf_{mark}",
        "HTTPS_PROXY": f"http://me:word{mark}@127.0.0.1:9",
        "AWS_CA_BUNDLE": str(tmp_path / "ca.pem"),
    }
    suite = {
        **place,
        "secrets": ["KEY"],
        "setup": [
            'test -z "$KEY$STEP_KEY$HF_TOKEN" -a -n "$HTTPS_PROXY" -a -s "$AWS_CA_BUNDLE"',
            {"run": 'test -n "$STEP_KEY" -a -z "$KEY"; echo "$STEP_KEY"', "secrets": "STEP_KEY"},
        ],
        "run": [
            'echo "$KEY,$HF_TOKEN,$HTTPS_PROXY,$STEP_KEY"',
            'printf %s "${KEY:0:12}"; touch "$HF_HUB_CACHE/started"',
            'until test -e "$HF_HUB_CACHE/go"; do sleep 0.05; done; echo "${KEY:12}"',
            'echo "$KEY" | tee saved ~/saved "$MATRIXKIT_ARTIFACTS/$HF_TOKEN"; false',
        ],
    }
    hub = Path(checkout.env["HF_HOME"], "hub")
    process = checkout.configure(suites={"s": suite}).start("matrixkit", "run", env=env)
    wait_for(lambda: (hub / "started").exists() or process.poll() is not None)
    assert not [line for line in command_lines() if mark in line]
    if image := place.get("image"):
        api = images.engine().api
        run = next((checkout.root / ".matrixkit/runs").glob("*/")).name
        [container] = api.containers(filters={"label": f"matrixkit={run}"})
        assert mark not in json.dumps(api.inspect_container(container))
        assert mark.encode() not in b"".join(api.get_image(container["ImageID"])), image
    (hub / "go").touch()

    assert mark not in finished(process).exits(1).text
    assert checkout.cells()["s"]["output"] == "***,***,http://me:***@127.0.0.1:9,\n***\n***\n"
    assert files_holding(mark, checkout.root) == []

    (tmp_path / "other.pem").write_text("another authority")
    others = {name: f"{value}2" for name, value in env.items()}
    again = checkout.run(env={**others, "AWS_CA_BUNDLE": str(tmp_path / "other.pem")}).exits(1)
    assert "set-up" not in again.text


@pytest.mark.parametrize("env", [{}, {"KEY": ""}], ids=["unset", "empty"])
def test_a_missing_secret_stops_the_run_before_anything_starts(checkout, env, tmp_path):
    suites = {"a": {"run": f"touch {tmp_path}/ran"}, "b": {"run": "true", "secrets": "KEY"}}
    done = checkout.configure(defaults={"host": True}, suites=suites).run(env=env).exits(2)

    assert done.text.count("b needs the secret KEY") == 1
    assert "export KEY" in done.text
    assert not (tmp_path / "ran").exists()
