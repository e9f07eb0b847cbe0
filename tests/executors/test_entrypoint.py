"""`entrypoint: true`: the image's ENTRYPOINT sets the scene, and the script gives the verdict."""

import secrets
import subprocess
import sys

import pytest
from support.building import built_images

ACTIVATE = """
    #!/bin/bash
    false | true || exit 9
    echo banner
    export ACTIVE=yes
    greet() { echo hello; }; export -f greet
    echo 'FROM_STARTUP=read' > /tmp/startup; export BASH_ENV=/tmp/startup
    cd /tmp; exec "$@"
"""
ACTIVATING = 'COPY entry /opt/\nRUN chmod +x /opt/entry\nWORKDIR /opt\nENTRYPOINT ["./entry"]'


@pytest.fixture
def build(image):
    with built_images(image) as build:
        yield build


def test_set_up_preflight_and_the_script_start_through_it(checkout, build, engine):
    image = build(ACTIVATING, {"entry": ACTIVATE})
    step = {"run": 'echo "$ACTIVE ${KEY:+key}" > seen', "secrets": "KEY"}
    suites = {
        "on": {"setup": [step, "test $ACTIVE"], "preflight": "test $ACTIVE"},
        "pipe": {"run": "bash -c 'false | cat'"},
        "off": {"entrypoint": False, "setup": [step], "run": 'cat seen; echo "[$ACTIVE]"'},
    }
    suites["on"]["run"] = "cat seen; echo $ACTIVE $FROM_STARTUP $PWD $(greet)"
    checkout.configure(defaults={"image": image, "entrypoint": True}, suites=suites)
    checkout.env["KEY"] = key = secrets.token_hex(8)
    checkout.run().exits(1)

    cells = checkout.cells()
    assert cells["on"]["output"] == "banner\nbanner\nyes key\nyes read /workspace hello\n"
    assert cells["pipe"]["status"] == "failed"
    assert cells["off"]["output"] == " key\n[]\n"
    made = engine.images.list(all=True, filters={"label": f"test={image}"})
    snapshots = [each for each in made if each.labels.get("matrixkit") == "snapshot"]
    assert {key in str(snapshot.attrs) for snapshot in snapshots} == {False}

    command = [sys.executable, "-m", "matrixkit", "run", "on", "--shell"]
    typed = 'echo "in $ACTIVE $PWD"\n'
    options = {"cwd": checkout.root, "env": checkout.env, "capture_output": True, "text": True}
    assert "in yes /workspace" in subprocess.run(command, input=typed, **options).stdout


def test_every_form_that_runs_its_arguments_works(checkout, build):
    forms = {
        "exec": 'ENTRYPOINT ["env", "ACTIVE=yes"]\nCMD ["false"]',
        "shell": 'ENTRYPOINT export ACTIVE=yes && exec "$@"',
        "shell-zero": 'ENTRYPOINT export ACTIVE=yes && exec "$0" "$@"',
        "one-string": 'ENTRYPOINT ["env", "ACTIVE=yes", "bash", "-c"]',
        "not-root": 'USER 1234\nENTRYPOINT ["env", "ACTIVE=yes"]',
        "none": "ENV ACTIVE=yes",
    }
    suites = {name: {"image": build(text)} for name, text in forms.items()}
    defaults = {"entrypoint": True, "run": 'echo "$ACTIVE" "$@"', "args": ["a  b"]}
    checkout.configure(defaults=defaults, suites=suites).run().exits(0)

    assert {cell["output"] for cell in checkout.cells().values()} == {"yes a  b\n"}


def test_it_cannot_make_a_cell_green(checkout, build):
    swallows = build('ENTRYPOINT "$@"; true')
    suites = {
        "never": {"image": build("ENTRYPOINT echo serving"), "run": "true"},
        "swallows": {"image": swallows, "run": "exit 7"},
        "set-up": {"image": swallows, "setup": "exit 7", "run": "true"},
        "hangs": {"image": swallows, "run": "sleep 600", "timeout": "2s"},
        "leaves": {"image": build('ENTRYPOINT "$@" &'), "run": "sleep 600"},
        "fails-after": {"image": build('ENTRYPOINT "$@"; exit 3'), "run": "true"},
    }
    checkout.configure(defaults={"entrypoint": True}, suites=suites).run().exits(1)

    cells = checkout.cells()
    assert {name for name, cell in cells.items() if cell["status"] != "failed"} == {"hangs"}
    assert cells["hangs"]["status"] == "timeout"
    assert "never ran the script; remove entrypoint" in cells["never"]["reason"]
    assert "ENTRYPOINT ended" in cells["leaves"]["reason"]
    assert (cells["swallows"]["exit_code"], cells["fails-after"]["exit_code"]) == (7, 3)
    assert cells["set-up"]["cause"] == "setup"
