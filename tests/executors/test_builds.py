"""`build` on whichever builder is here. `nox -s engines` gives Docker 26 its buildx."""

import base64
import json
import os
import secrets
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from docker.errors import APIError
from support import images
from support.building import built_images, write_with_old_time
from support.checkout import wait_for
from support.gated_cells import BackgroundRun
from support.leftovers import ProcessMarker
from support.registry import running_registry
from support.relay import engine_over_tcp

from matrixkit.executors.docker import build_tags, buildx
from matrixkit.executors.docker.engine import Engine
from matrixkit.model.settings import Build

ABSENT = "127.0.0.1:9/absent:1"
HEREDOC = "RUN <<EOF\necho modern > /seen\nEOF\n"


@pytest.fixture
def start(checkout, engine, image):
    """The first lines of a Dockerfile, which keep it from sharing a cache with other tests."""
    mark = secrets.token_hex(4)
    yield f"FROM {image} AS start\nLABEL test={mark}\n"
    images.remove_snapshots_under(checkout.root.parent)
    for built in engine.api.images(filters={"label": f"test={mark}"}):
        with suppress(APIError):
            engine.api.remove_image(built["Id"], force=True)


@pytest.fixture(scope="session")
def buildkit(engine):
    found = Engine()
    if buildx.obstacle_for(found, None) or int(found.version["Version"].split(".")[0]) < 23:
        pytest.skip("this needs buildx and Docker 23; 'nox -s engines -- docker-26' has them")


def outputs(checkout):
    return {name: cell["output"].split() for name, cell in checkout.cells().items()}


def test_each_variant_is_its_own_image_and_outlasts_other_edits(checkout, start):
    text = f"""{start}
        COPY . /context
        FROM start AS test
        ARG CUDA=none
        RUN echo "$CUDA" > /seen
        FROM start
        RUN exit 1
    """
    checkout.write({"docker/test": text, "docker/test.dockerignore": "*.log\n.docker*"})
    checkout.write({"app/.dockerignore": "*", "app/a.log": ""})
    write_with_old_time(checkout, "app/a.txt", "one\n")
    args = {"CUDA": "${{ matrix.cuda }}", "CDUA": "x"}
    suite = {
        "matrix": {"cuda": ["12.8", "a=b,'c'"]},
        "build": {"dir": "app", "file": "docker/test", "target": "test", "args": args},
        "setup": {"run": "date +%N > /set-up", "inputs": []},
        "run": "cat /set-up /seen /context/a.txt; ls -A /context",
    }
    done = checkout.configure(suites={"s": suite}).run().exits(0)
    first = outputs(checkout)
    assert sorted(words[1:] for words in first.values()) == [
        ["12.8", "one", "a.txt"],
        ["a=b,'c'", "one", "a.txt"],
    ]
    assert "docker/test has no ARG CDUA" in done.err

    checkout.write({"app/a.log": "edited", "elsewhere": ""})
    checkout.run(umask=0o077, env={"SOURCE_DATE_EPOCH": "1"}).exits(0)
    assert outputs(checkout) == first

    write_with_old_time(checkout, "app/a.txt", "two\n")
    checkout.run("s/12.8", "--set", "setup=", "--set", "run=cat /context/*").exits(0)
    assert "two" in outputs(checkout)["s/12.8"]


def test_whose_fault_a_failure_is(checkout, start):
    outage = "fatal: unable to access 'https://example.invalid/a/': Could not resolve host: x.org"
    stages = {
        "instruction": 'RUN echo "ERROR: No matching distribution found for a"; echo bye; exit 3',
        "forged": "RUN echo 'ERROR: error reading from server, BuildKit' && exit 1",
        "outage": f'RUN echo "{outage}"; exit 128',
        "copy": "COPY absent /a",
        "base": f"FROM {ABSENT}",
    }
    checkout.write({name: start + text for name, text in stages.items()})
    suites = {name: {"build": {"file": name}} for name in stages}
    suites["target"] = {"build": {"file": "copy", "target": "absent"}}
    checkout.configure(defaults={"run": "true", "infra_retries": 0}, suites=suites)
    # With no cache, whose search fails if another worker removes an image meanwhile.
    checkout.run("--fresh").exits(1)

    cells = checkout.cells()
    assert {name: (cell["status"], cell["cause"]) for name, cell in cells.items()} == {
        **dict.fromkeys(("instruction", "forged", "copy", "target"), ("failed", "setup")),
        "outage": ("error", "network"),
        "base": ("error", "pull"),
    }
    reason = cells["instruction"]["reason"]
    assert "echo bye" in reason
    assert reason.endswith("it said: ERROR: No matching distribution found for a")


def test_args_that_went_out_of_use_are_cleaned_after_a_week(engine, start, tmp_path, monkeypatch):
    made = {}
    for name in ("old", "new"):
        (tmp_path / "Dockerfile").write_text(f"{start}ENV A={name}\n")
        tag = build_tags.build_tag(tmp_path, Build(args={"A": name}))
        labels = {"matrixkit": "build"}
        built, _ = engine.images.build(
            path=str(tmp_path), tag=tag, labels=labels, nocache=True, rm=True
        )
        made[built.id] = name
    assert not made.keys() & set(build_tags.replaced_builds(Engine()))

    def last_built(_, image_id, created):
        return time.time() - (8 * 24 * 3600 if made.get(image_id) == "old" else 0)

    monkeypatch.setattr(build_tags, "last_tagged", last_built)
    assert [made[each] for each in build_tags.replaced_builds(Engine()) if each in made] == ["old"]


def test_what_only_buildkit_can_build(checkout, start, image, buildkit):
    counting = f"RUN --mount=type=cache,id={secrets.token_hex(4)},target=/c echo x >> /c/n"
    with built_images(image) as built:
        parent = built("ONBUILD COPY unnamed /seen")
        texts = {
            "heredoc": start + HEREDOC,
            "cache": f"{start}{counting}\n{counting}; cat /c/n > /seen",
            "bind": f"{start}RUN --mount=source=unnamed,target=/u cat /u > /seen",
            "unused": f"FROM {ABSENT}\n{start}{HEREDOC}",
            "offline": f"# syntax=127.0.0.1:9/docker/dockerfile:1\n{start}{HEREDOC}",
            "trigger": start.replace(image, parent),
        }
        checkout.write({**texts, "unnamed": "file"})
        suites = {name: {"build": {"file": name}} for name in texts}
        checkout.configure(defaults={"run": "cat /seen"}, suites=suites)
        checkout.run(env={"BUILDX_BUILDER": "another"}).exits(0)

    assert outputs(checkout) == {
        **{name: ["modern"] for name in ("heredoc", "unused", "offline")},
        **{name: ["file"] for name in ("bind", "trigger")},
        "cache": ["x", "x"],
    }


def test_a_private_base_is_pinned_and_renewed(checkout, engine, buildkit, tmp_path, monkeypatch):
    accounts, config = tmp_path / "htpasswd", tmp_path / "config.json"
    # The password is "secret".
    accounts.write_text("me:$2y$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW\n")
    monkeypatch.setenv("REGISTRY_AUTH_HTPASSWD_REALM", "test")
    monkeypatch.setenv("REGISTRY_AUTH_HTPASSWD_PATH", str(accounts))
    plugins = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "cli-plugins")
    checkout.env["DOCKER_CONFIG"] = str(tmp_path)
    with running_registry(tmp_path / "registry") as registry:
        auths = {registry.address: {"auth": base64.b64encode(b"me:secret").decode()}}
        config.write_text(json.dumps({"auths": auths, "cliPluginsExtraDirs": [str(plugins)]}))
        engine.api.reload_config(str(config))
        base = registry.publish("base:1", {"version": "1\n"})
        text = f"ARG BASE\nFROM $BASE AS a\nRUN <<EOF\ntrue\nEOF\nFROM {ABSENT}"
        build = {"target": "a", "args": {"BASE": base}}
        checkout.write({"Dockerfile": text})
        checkout.configure(suites={"s": {"build": build, "run": "cat /version"}})
        checkout.matrixkit("lock").exits(0)
        registry.publish("base:1", {"version": "2\n"})

        def seen(*words):
            warned = f"the tag {base} can move" in checkout.run(*words).exits(0).text
            cell = checkout.cells()["s"]
            images.remove_builds([cell["image"]])
            return cell["output"].strip(), warned

        pinned = seen()
        (checkout.root / "matrixkit.lock").unlink()
        moved = seen("--fresh")
        engine.api.reload_config()
        images.remove_snapshots_under(tmp_path)

    assert (pinned, moved) == (("1", False), ("2", True))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_build_leaves_nothing(checkout, start, buildkit, tmp_path, ending):
    marker, scratch = ProcessMarker(), tmp_path / "tmp"
    scratch.mkdir()
    checkout.write({"Dockerfile": f"{start}ARG TEST_MARK\nRUN echo begun; sleep 600"})
    checkout.configure(suites={"s": {"build": {"args": marker.env}, "run": "true"}})
    run = BackgroundRun(checkout, env={**marker.env, "TMPDIR": str(scratch)})
    logs = checkout.root / ".matrixkit/runs"
    wait_for(lambda: any(" begun\n" in log.read_text() for log in logs.glob("*/setup/*.log")))
    wait_for(lambda: "sleep 600" in marker.processes())

    run.process.send_signal(ending)
    run.process.communicate()
    wait_for(lambda: not marker.processes(), "the build's processes to end", 30)
    assert not list(scratch.glob("matrixkit-build-*"))


def test_a_build_goes_through_the_tunnel(checkout, start, buildkit, sshd):
    checkout.write({"Dockerfile": start + HEREDOC})
    checkout.configure(suites={"s": {"build": ".", "ssh": sshd.setting(), "run": "cat /seen"}})
    elsewhere = {"DOCKER_HOST": "unix:///nonexistent/docker.sock", "DOCKER_TLS_VERIFY": "1"}
    checkout.run(env=elsewhere).exits(0)
    assert outputs(checkout) == {"s": ["modern"]}


@pytest.mark.parametrize("refused", [b"/grpc", b"/session"])
def test_an_engine_that_refuses_buildkit_uses_its_legacy_builder(
    checkout, start, buildkit, refused
):
    checkout.write({"old": f"{start}RUN echo old > /seen", "new": start + HEREDOC})
    suites = {name: {"build": {"file": name}, "run": "cat /seen"} for name in ("old", "new")}

    def hear(data):
        if refused in data.partition(b"\r\n")[0]:
            raise OSError

    with engine_over_tcp() as relay:
        relay.hear = hear
        checkout.configure(suites=suites).run(env={"DOCKER_HOST": relay.address}).exits(3)

    new, old = (cell for _, cell in sorted(checkout.cells().items()))
    assert (old["output"], new["status"], new["cause"]) == ("old\n", "error", "buildkit")
    assert "docker buildx cannot build on this engine" in new["reason"]
