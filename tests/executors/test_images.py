"""Images of every kind: built, pulled, unusual, or not to be had."""

import json
import os
import secrets
import threading
from contextlib import nullcontext, suppress

import pytest
from docker.errors import APIError
from support import images
from support.registry import running_registry
from support.relay import engine_over_tcp

from matrixkit.agent.log import Log
from matrixkit.agent.masking import Secrets
from matrixkit.executors.docker.engine import Engine
from matrixkit.executors.docker.images import pull
from matrixkit.executors.protocol import Task
from matrixkit.model.text import digest


@pytest.fixture
def dockerfiles(checkout, engine, image):
    """Writes Dockerfiles on the shell image, and removes what was built from them."""
    folders = []

    def write(**instructions):
        folders.extend(instructions)
        # The label keeps the engine's build cache from sharing layers with another test.
        start = f"FROM {image}\nLABEL test={secrets.token_hex(4)}\n"
        checkout.write({f"{name}/Dockerfile": start + text for name, text in instructions.items()})

    yield write
    images.remove_snapshots_under(checkout.root.parent)
    for folder in folders:
        with suppress(APIError):
            engine.api.remove_image(f"matrixkit-build:{digest(str(checkout.root), folder)}")


@pytest.fixture
def registry(checkout, tmp_path):
    with running_registry(tmp_path / "registry") as running:
        yield running
        images.remove_snapshots_under(tmp_path)


def test_clean_spares_a_build_that_has_no_tag_yet(checkout, dockerfiles, engine):
    dockerfiles(new="ENV A=1")
    checkout.configure(suites={"s": {"build": "new", "run": "true"}})
    # A search of the cache fails if another test removes a snapshot meanwhile.
    built, _ = engine.images.build(
        path=str(checkout.root / "new"), labels={"matrixkit": "build"}, rm=True, nocache=True
    )
    try:
        assert built.id[7:19] not in checkout.matrixkit("clean", "--dry-run").exits(0).out
    finally:
        built.remove()


def test_unusual_images(checkout, dockerfiles, engine):
    account = "RUN echo me:x:1000:1000::/home/me:/bin/sh >> /etc/passwd; mkdir -p /home/me; "
    dockerfiles(
        server='ENTRYPOINT ["false"]\nCMD ["serve"]\nENV MINE=kept\nWORKDIR /tmp',
        named=account + "chown 1000 /home/me\nUSER me",
        number="USER 1234:1234",
        nobash="RUN rm /bin/bash",
        volume="VOLUME /workspace",
    )
    cache = f"test-{secrets.token_hex(4)}"
    writes = 'touch new named/new ~/new ~/.cache/new ~/.cache/a/new "$MATRIXKIT_ARTIFACTS/new"'
    as_user = {"setup": ["id -u > who", "touch ~/.cache/a/set-up"], "run": [writes, "cat who"]}
    suites = {
        "server": {"build": "server", "setup": "true", "run": "echo $MINE $PWD"},
        "named": {"build": "named", **as_user, "caches": {cache: "~/.cache/a"}},
        "number": {
            "build": "number",
            "setup": "touch ~/a",
            "run": ["touch new ~/a ~/new", "echo $USER"],
        },
        "sh": {"build": "nobash", "shell": "sh", "run": "echo fine"},
        "bash": {"build": "nobash", "run": "true"},
        "python": {"build": "nobash", "shell": "python", "run": "pass"},
        "volume": {"build": "volume", "run": "true"},
    }
    try:
        checkout.configure(suites=suites).run().exits(1)
    finally:
        engine.api.remove_volume(f"matrixkit-cache-{cache}")

    cells = checkout.cells()
    assert {name: cell["output"] for name, cell in cells.items() if cell["status"] == "passed"} == {
        "server": "kept /workspace\n",
        "named": "1000\n",
        # Podman adds an account for the number.
        "number": "\n" if images.is_podman() else "user1234\n",
        "sh": "fine\n",
    }
    assert "the image has no bash" in cells["bash"]["reason"]
    assert "the image has no python" in cells["python"]["reason"]
    assert (cells["volume"]["status"], cells["volume"]["cause"]) == ("error", "image")


def test_a_build_is_cached_and_keeps_no_proxy(checkout, dockerfiles, engine):
    dockerfiles(good='COPY . /context\nRUN test -n "$HTTP_PROXY"')
    checkout.write({"good/.dockerignore": "*.log", "good/a.log": "", "good/a.txt": "one"})
    checkout.configure(suites={"s": {"build": "good", "run": "cat /context/a.*"}})

    def built(proxy):
        checkout.run(env={"HTTP_PROXY": f"http://127.0.0.1:9/{proxy}"}).exits(0)
        cell = checkout.cells()["s"]
        return cell["image"], cell["output"]

    first = built("marked")
    assert first[1] == "one"
    assert b"9/marked" not in b"".join(engine.api.get_image(first[0]))
    assert built("other") == first
    checkout.write({"good/a.txt": "two"})
    assert built("other")[1] == "two"
    images.remove_snapshots_under(checkout.root.parent)
    engine.api.remove_image(first[0])


def test_a_failed_build_is_the_code_s_fault(checkout, image):
    checkout.write({"bad/Dockerfile": f"FROM {image}\nRUN echo no such package; exit 4\n"})
    checkout.write({"typo/Dockerfile": f"FROM {image}\nRNU true\n"})
    suites = {"bad": {"build": "bad", "matrix": {"n": [1, 2]}}, "typo": {"build": "typo"}}
    done = checkout.configure(defaults={"run": "true"}, suites=suites).run().exits(1)

    cells = checkout.cells()
    assert {(cell["status"], cell["cause"]) for cell in cells.values()} == {("failed", "setup")}
    assert "no such package\n" in cells["bad/2"]["output"]
    assert "RNU" in cells["typo"]["reason"]
    assert done.text.count("why:") == 2


def test_an_image_is_pulled_once_and_renewed_by_fresh(checkout, registry):
    reference = registry.publish("team/app:1", {"edition": "one", "mark": secrets.token_hex(4)})
    suite = {"image": reference, "run": "cat /edition", "matrix": {"n": [1, 2]}}
    checkout.configure(suites={"s": suite})

    def editions(*words):
        done = checkout.run(*words).exits(0)
        return {cell["output"] for cell in checkout.cells().values()}, done.text

    seen, text = editions()
    assert seen == {"one"}
    assert f"pull {reference}" in text
    [log] = (checkout.root / ".matrixkit/runs").glob("*/**/*pull*.log")
    assert "Pull complete" in log.read_text()
    registry.publish("team/app:1", {"edition": "two"})
    seen, text = editions()
    assert seen == {"one"}
    assert "pull" not in text
    assert editions("--fresh")[0] == {"two"}


def test_a_pull_shows_its_progress(registry, tmp_path):
    reference = registry.publish("large:1", {"weights": os.urandom(3_000_000)})
    shown = []
    with Log(tmp_path / "log", Secrets()) as log:
        task = Task(log, shown.append, threading.Event())
        pull(Engine(), reference, lambda _: nullcontext(task), None, fresh=False)
    assert shown[-1] == "3 of 3 MB"


def test_a_failed_pull_is_one_error(checkout, registry):
    reference = f"{registry.address}/absent:1"
    checkout.configure(suites={"s": {"image": reference, "run": "true", "matrix": {"n": [1, 2]}}})
    done = checkout.run().exits(3)

    assert done.text.count("why:") == 1
    assert f"cannot pull {reference}: manifest" in done.text
    assert {(c["status"], c["cause"]) for c in checkout.cells().values()} == {("error", "pull")}


def test_a_dead_engine_is_one_error_and_host_cells_still_run(checkout, tmp_path):
    suites = {"a": {"image": "one"}, "b": {"image": "two"}, "c": {"host": True}}
    checkout.configure(defaults={"run": "true"}, suites=suites)
    done = checkout.run(env={"DOCKER_HOST": f"unix://{tmp_path}/none"}).exits(3)

    assert done.text.count("why:") == 1
    assert f"no Docker engine answers at unix://{tmp_path}/none" in done.text
    assert checkout.statuses() == {"a": "error", "b": "error", "c": "passed"}


def test_a_remote_engine_gets_no_path_of_this_machine(checkout, image):
    mark = secrets.token_hex(4)
    checkout.write({"input": "sent"})
    suite = {
        "image": image,
        "setup": f'cp input "$HF_HUB_CACHE/{mark}"',
        "run": f'mv "$HF_HUB_CACHE/{mark}" "$MATRIXKIT_ARTIFACTS/output"',
    }
    with engine_over_tcp() as relay:
        done = checkout.configure(suites={"s": suite}).run(env={"DOCKER_HOST": relay.address})

    done.exits(0)
    [artifact] = (checkout.root / ".matrixkit/runs").glob("*/**/output")
    assert artifact.read_text() == "sent"
    assert json.dumps("matrixkit-hub").encode() in relay.sent
    assert b'"bind"' not in relay.sent
