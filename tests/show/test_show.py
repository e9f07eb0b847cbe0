"""`matrixkit show`."""

import json
import subprocess

from support import needs
from support.hardware import NvidiaSmi, gpu, uuid

NO_ENGINE = {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}
SECRET = "it's-a-secret-0123"
LAYERED = """
defaults:
  timeout: 10m
  env: {A: one, B: one, GONE: one}
  tags: [old]
runtimes:
  gpu: {image: base:1, accelerator: gpu, secrets: [KEY], setup: make}
  here: {host: true, accelerator: none}
suites:
  s:
    runtime: [gpu, here]
    discover: {root: ex, dirs: "*", script: t.sh}
    args:
      - --first
      - --engine=${{ matrix.engine }}
    matrix:
      engine:
        fast: {args: --first, devices: 2, env: {B: two, GONE: }}
        slow:
overrides:
  "*/fast": {timeout: 2h, tags: [], quarantine: {reason: hangs, until: 2030-01-31}}
"""


def shown(checkout, *words, env=None):
    done = checkout.matrixkit("show", *words, "--json", env={**NO_ENGINE, **(env or {})})
    return json.loads(done.exits(0).out)


def test_each_value_has_its_layer_and_line(checkout, tmp_path):
    checkout.write({"ex/a/t.sh": "true"}).configure(LAYERED)
    env = NvidiaSmi(tmp_path, gpu(0), gpu(1), gpu(2)).env
    found = shown(checkout, "examples(s/a/fast)", "--set", "env.C=three", env=env)
    origins = {
        name: [(part["value"], part["layer"], part["line"]) for part in setting["from"]]
        for name, setting in found["settings"].items()
    }
    assert origins["timeout"] == [(7200, "override */fast", 20)]
    assert origins["image"] == [("base:1", "runtime gpu", 6)]
    assert origins["run"] == [(["bash t.sh"], "discover", 11)]
    assert origins["retries"] == [(0, "default", None)]
    assert origins["tags"] == [([], "override */fast", 20)]
    assert origins["args"] == [
        ("--first", "suite s", 13),
        ("--engine=fast", "suite s", 14),
        ("--first", "matrix engine=fast", 17),
    ]
    assert origins["env"] == [
        ("one", "defaults", 3),
        ("two", "matrix engine=fast", 17),
        ("three", "command line", None),
    ]
    assert f"""--gpus '"device={uuid(0)},{uuid(1)}"'""" in found["docker_run"]
    elsewhere = shown(checkout, "s/a/fast", "--runtime", "here")
    assert elsewhere["docker_run"] is None
    assert elsewhere["settings"]["image"]["value"] is None
    assert "name one, such as s/a/fast" in checkout.matrixkit("show", "s").exits(2).err


def test_the_command_keeps_to_the_lock_or_says_that_it_does_not(checkout):
    digest = "sha256:" + "0" * 64
    lock = f"{{format: 1, images: {{base: '{digest}'}}}}"
    suites = {"pulled": {"image": "base"}, "built": {"build": "."}}
    checkout.write({"matrixkit.lock": lock, "Dockerfile": "FROM base"})
    checkout.configure(defaults={"run": "true"}, suites=suites)
    assert f" base@{digest} " in shown(checkout, "pulled")["docker_run"]
    assert "images to matrixkit.lock" in " ".join(shown(checkout, "built")["notes"])


def test_no_secret_is_shown(checkout):
    checkout.write({"ex/a/t.sh": "true"}).configure(LAYERED)
    env = {**NO_ENGINE, "KEY": SECRET, "https_proxy": "http://me:proxy-password@127.0.0.1:9"}
    for form in ((), ("--json",)):
        words = ("s/a/fast", "--set", f"args={SECRET}", "--set", f"env.COPY={SECRET}", *form)
        text = checkout.matrixkit("show", *words, env=env).exits(0).text
        assert "a-secret" not in text
        assert "proxy-password" not in text
        assert "--env KEY" in text
        assert "--gpus 2" in text
        assert "override */fast" in text


def test_the_pasted_command_does_what_the_cell_does(new_checkout, python_image):
    checkout = new_checkout("it's a, project")
    report = """
        printf '<%s>' "$@" "$ODD" "$MATRIX_N" "$MATRIXKIT_CELL" "$PWD" "${#KEY}" "$WANDB_X"
        cat ../../built /data/file; ls -A ../..; hostname; ulimit -n; python -c 'print(6 * 7)'
        test -w "$MATRIXKIT_ARTIFACTS" -a -w "$HF_HUB_CACHE" && cat && echo EOF
        (exit 7) | cat
    """
    files = {"ex/a/t.sh": report, "data/file": "mounted\n", ".gitignore": "ignored", "ignored": ""}
    suite = {
        "image": python_image,
        "discover": {"root": "ex", "dirs": "*", "script": "t.sh"},
        "matrix": {"n": [1]},
        "setup": {"run": 'echo "$STEP ${MATRIX_N}" >built', "env": {"STEP": "step"}},
        "preflight": "echo ready",
        "args": ["a b", "$(no)", "it's", ""],
        "env": {"ODD": "tab\t`x` é \x1b[0m\nEOF\n)"},
        "secrets": "KEY",
        "pass_env": "WANDB_*",
        "mounts": "data:/data:ro",
        "network": "none",
        "docker": {"hostname": "box", "ulimits": [{"name": "nofile", "soft": 900, "hard": 900}]},
    }
    checkout.write(files).configure(suites={"s": suite}).commit()
    checkout.env |= {"KEY": SECRET, "WANDB_X": "passed"}
    text = checkout.matrixkit("show", "s/a/1", env=NO_ENGINE).exits(0).out
    command = text[text.index("(cd ") : text.rindex('\n)"') + 3]
    assert "\x1b" not in text
    needs.program("docker")
    pasted = subprocess.run(["sh", "-c", command], env=checkout.env, capture_output=True, text=True)
    checkout.run().exits(1)
    cell = checkout.cells()["s/a/1"]
    assert "step 1\nmounted\n" in cell["output"]
    printed, _, _about_the_pipe = cell["output"].partition("matrixkit: ")
    assert (pasted.returncode, pasted.stdout) == (7, printed), pasted.stderr


def test_steps_and_services_are_shown_one_by_one(checkout):
    checkout.configure("""
defaults:
  run: replaced
  services:
    api: {run: serve, ready: ask}
suites:
  s:
    steps:
      - {name: lint, run: ruff check ., keep_going: true}
      - {run: pytest, timeout: 2h}
    teardown: [one, two]
""")
    text = checkout.matrixkit("show", "s", env=NO_ENGINE).exits(0).out
    rows = [" ".join(line.split()) for line in text.splitlines()]
    first = rows.index("steps.lint ruff check . # suite s, matrixkit.yaml:8")
    assert rows[first + 1 : first + 9] == [
        "(keep_going: true)",
        "steps.pytest pytest # suite s, matrixkit.yaml:9",
        "(timeout: 2h)",
        "services.api serve # defaults, matrixkit.yaml:4",
        "(ready: ask)",
        "(timeout: 10m)",
        "teardown one # suite s, matrixkit.yaml:10",
        "two",
    ]
    assert "replaced" not in text
    assert "the timeout of the step 'pytest' has no effect, as the cell's own is 1h" in text


def test_a_secret_among_a_step_s_arguments_is_not_shown(checkout):
    suite = {"image": "base:1", "secrets": "KEY", "steps": ["one", 'two "$@"'], "args": SECRET}
    checkout.configure(suites={"s": suite})
    text = checkout.matrixkit("show", "s", env={**NO_ENGINE, "KEY": SECRET}).exits(0).text
    assert "docker run" in text
    assert "a-secret" not in text


def test_the_pasted_command_runs_services_steps_and_the_teardown(checkout, python_image):
    suite = {
        "image": python_image,
        "docker": {"user": "1234"},
        "services": {"api": {"run": "echo serving; touch up; sleep 600", "ready": "test -e up"}},
        "steps": [
            {"run": "printf '<%s>\\n' \"$@\"; (exit 7) | cat", "keep_going": True},
            "ls up; exit 3",
            "echo never",
        ],
        "args": ["it's", "$(no)"],
        "teardown": "echo done",
    }
    checkout.configure(suites={"s": suite}).commit()
    command = shown(checkout, "s")["docker_run"]
    needs.program("docker")
    pasted = subprocess.run(["sh", "-c", command], env=checkout.env, capture_output=True, text=True)
    assert (pasted.returncode, pasted.stdout) == (7, "<it's>\n<$(no)>\nup\ndone\n"), pasted.stderr
    assert "serving" in pasted.stderr
