"""Caches, the workspace and entry points on a cluster's nodes."""

import pytest
from support.building import MAKE_PROJECT, bug_comes_back, built_images, with_toolchain


@pytest.mark.parametrize("where", ["direct", "apptainer"])
def test_make_sees_each_change_and_no_other(checkout, slurm, request, where):
    place = {"slurm": True}
    if where == "apptainer":
        place["image"] = request.getfixturevalue("registry").publish("tools:1", {"etc/v": ""})
    suite = {"setup": "make B=build build/app", "run": "make B=build", "caches": {"c": "build"}}
    checkout.write(MAKE_PROJECT).configure(suites={"s": {**with_toolchain(place), **suite}})
    bug_comes_back(checkout)


def test_an_images_workspace_and_entry_point(checkout, slurm, registry, engine, image):
    instructions = "RUN mkdir /workspace; echo true > /workspace/check.sh\n"
    instructions += 'ENTRYPOINT export ACTIVE=yes; "$@"; true'
    reference = f"{registry.address}/entered:1"
    with built_images(image) as build:
        engine.api.tag(build(instructions), reference)
        engine.api.push(reference)
        engine.api.remove_image(reference)
    step = {"run": "echo $ACTIVE | tee made > version.py", "inputs": []}
    moved = {"workspace": "/matrixkit/workspace", "entrypoint": True, "setup": [step]}
    moved["run"] = 'sh /workspace/check.sh; echo "$PWD $ACTIVE $(cat made)"; exit 7'
    suites = {"moved": moved, "plain": {"run": "echo $LD_LIBRARY_PATH; sh check.sh 2>/dev/null"}}
    defaults = {"slurm": True, "image": reference, "env": {"LD_LIBRARY_PATH": "/mine"}}
    checkout.write({"version.py": ""}).configure(defaults=defaults, suites=suites).run().exits(1)

    moved, plain = checkout.cells().values()
    assert (moved["output"], moved["exit_code"]) == ("/matrixkit/workspace yes yes\n", 7)
    assert [text.split(",")[0] for text in moved["warnings"]] == ["set-up wrote version.py"]
    assert (plain["status"], plain["output"]) == ("failed", "/mine:/.singularity.d/libs\n")
    assert "cells do not get check.sh" in plain["warnings"][0]
