"""A cell sees the checkout, what set-up wrote, and nothing that passes for either."""

import json
import subprocess
import time

import pytest
from support import images
from support.building import built_images, cache_of_one_test
from support.places import everywhere
from support.relay import engine_over_tcp

OCCUPIED = """
RUN mkdir -p /workspace/vllm/.git /workspace/pkg/.git /workspace/lib; cd /workspace; \\
    for name in check.sh lib/old .hidden vllm/code pkg/old; do echo true > $name; done
WORKDIR /workspace
"""


@pytest.fixture
def build(image):
    with built_images(image) as build:
        yield build


@pytest.mark.parametrize("place", ["container", "ssh-container"], indirect=True)
def test_an_images_files_never_stand_in(checkout, place, build):
    suites = {
        "deleted": {"run": "sh check.sh"},
        "listed": {"setup": "ls -A > /tmp/seen", "run": "cat /tmp/seen; ls pkg; id -u"},
        "moved": {"workspace": "/matrixkit/workspace", "run": "sh /workspace/check.sh; pwd"},
    }
    defaults = {**place, "image": build(OCCUPIED + "USER 1234")}
    checkout.write({"pkg/new": ""}).configure(defaults=defaults, suites=suites)

    for _ in ("cold", "warm"):
        checkout.run().exits(1)
        cells = checkout.cells()
        assert cells["deleted"]["status"] == "failed"
        assert cells["listed"]["output"] == "matrixkit.yaml\nnoxfile.py\npkg\nvllm\nnew\n1234\n"
        assert (cells["moved"]["output"], cells["moved"]["warnings"]) == (
            "/matrixkit/workspace\n",
            [],
        )
        (warning,) = cells["deleted"]["warnings"]
        assert "do not get check.sh, lib, pkg, .hidden; cells find vllm among" in warning
        assert warning.endswith("set workspace: /matrixkit/workspace")


def test_a_step_that_misses_an_images_file_is_told_the_fix(checkout, build):
    suite = {"image": build(OCCUPIED), "setup": "sh check.sh", "run": "true"}
    assert "set workspace: " in checkout.configure(suites={"s": suite}).run().exits(1).text


def test_a_warm_run_starts_one_container(checkout, build, engine):
    images.only_on_docker("Podman does not list past events so")
    image = build("WORKDIR /workspace/empty")
    checkout.configure(suites={"s": {"image": image, "run": "true"}}).run().exits(0)
    since = time.time()
    checkout.run().exits(0)

    wanted = {"event": "create", "label": f"test={image}"}
    assert (
        len(list(engine.events(since=since, until=time.time(), filters=wanted, decode=True))) == 1
    )
    assert checkout.cells()["s"]["warnings"] == []


def test_another_workspace_holds_for_set_up_caches_repro_and_show(checkout, python_image):
    with built_images(python_image) as build, cache_of_one_test(True) as cache:
        suite = {"workspace": "/opt/my code/", "caches": {cache: "build"}, "workdir": "sub"}
        suite |= {"image": build("VOLUME /workspace"), "setup": "pwd > made"}
        suite["run"] = 'echo "$(cat ../made)|$PWD|$MATRIXKIT_WORKSPACE|$MATRIXKIT_CACHE_{}"'.format(
            cache.upper().replace("-", "_")
        )
        checkout.write({"sub/file": ""}).configure(suites={"s": suite}).commit()
        expected = "/opt/my code|/opt/my code/sub|/opt/my code|/opt/my code/build\n"

        assert expected in checkout.run().exits(0).out
        assert expected in checkout.matrixkit("repro", "s").exits(0).out
        shown = json.loads(checkout.matrixkit("show", "s", "--json").exits(0).out)["docker_run"]
        assert subprocess.check_output(["sh", "-c", shown], text=True) == expected


@pytest.mark.parametrize("path", ["code", "/", "//usr", "/etc/x", "/a/../bin", "/matrixkit/run"])
def test_a_workspace_must_be_a_folder_of_its_own(checkout, path):
    checkout.configure(suites={"s": {"image": "any", "workspace": path, "run": "true"}})
    assert "such as /matrixkit/workspace" in checkout.matrixkit("list").exits(2).err


@everywhere
def test_what_set_up_did_to_source_files_is_kept_or_named(checkout, place):
    edits = "echo set-up | tee edited version.py > own; rm deleted"
    steps = [{"run": edits, "inputs": ["edited", "deleted"]}, {"run": "true", "inputs": "edited"}]
    script = "cat edited own version.py; test ! -e deleted"
    suites = {"last": {"setup": steps}, "more": {"setup": [*steps, "true"]}}
    checkout.write(dict.fromkeys(("edited", "deleted", "version.py"), "checkout\n"))
    checkout.configure(defaults={**place, "run": script}, suites=suites)

    for _ in ("cold", "warm"):
        checkout.run().exits(0)
        for cell in checkout.cells().values():
            assert cell["output"] == "set-up\nset-up\ncheckout\n"
            (warning,) = cell["warnings"]
            assert warning.startswith("set-up wrote version.py, but the checkout's copy took")


def test_a_hub_cache_that_the_engine_cannot_see_is_announced(checkout, image):
    checkout.configure(suites={"s": {"image": image, "run": "true"}})
    with engine_over_tcp() as relay:
        done = checkout.run(env={"DOCKER_HOST": relay.address}).exits(0)

    assert "use its volume matrixkit-hub as their Hub cache" in " ".join(done.text.split())
