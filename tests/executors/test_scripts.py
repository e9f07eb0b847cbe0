"""What a cell's script sees, and what its status means: the same on the host and in a container."""

import sys
from pathlib import Path

from support.checkout import finished
from support.places import everywhere

AWKWARD = ["two words", "", "it's", '"$HOME"', "$(touch x)", "*", "a\nb", "--flag=é;", "\\"]
SHOW = 'printf "[%s]" "$@"\n'
FAILING = {
    "exit": ({"run": "exit 7"}, 7),
    "list": ({"run": ["true", "(exit 3)", "echo too far"]}, 3),
    "and": ({"run": ["false && true", "echo too far"]}, 1),
    "not": ({"run": ["! true", "echo too far"]}, 1),
    "without-e": ({"run": ["set +e", "(exit 4)", "echo too far"]}, 4),
    "block": ({"run": "false\necho too far"}, 1),
    "pipe": ({"run": "(exit 5) | cat"}, 5),
    "deep-pipe": ({"run": "bash outer.sh"}, 6),
    "sh-deep-pipe": ({"run": "bash outer.sh", "shell": "sh"}, 6),
    "sh-list": ({"run": ["false && true", "echo too far"], "shell": "sh"}, 1),
    "unknown": ({"run": "no-such-program"}, 127),
    "signal": ({"run": "kill -9 $$"}, 137),
}
PASSING = {
    "one-shell": ({"run": ["cd sub", "x=1", 'echo "$x" *']}, "1 file\n"),
    "trace": ({"run": ["set -x", "true", "true"]}, "+ true\n+ true\n"),
    "no-pipefail": ({"run": "bash outer.sh", "pipefail": False}, ""),
    "only-pipefail": ({"run": "bash -c 'false; echo on'"}, "on\n"),
    "appended": ({"run": "bash show.sh # a", "args": AWKWARD}, "".join(f"[{a}]" for a in AWKWARD)),
    "named": ({"run": ['echo "$#"', 'echo "$1"'], "args": AWKWARD}, "9\ntwo words\n"),
    "stdin": ({"run": ["cat", "echo after"]}, "after\n"),
    "streams": ({"run": "echo 1; echo 2 >&2; echo 3; printf 4 >&2"}, "1\n2\n3\n4"),
    "workdir": ({"run": "ls", "workdir": "sub"}, "file\n"),
    "background": ({"run": "sleep 600 & echo left"}, "left\n"),
}


@everywhere
def test_statuses_and_output(checkout, place):
    checkout.write(
        {"outer.sh": "bash inner.sh", "inner.sh": "(exit 6) | cat", "show.sh": SHOW, "sub/file": ""}
    )
    suites = {name: settings for name, (settings, _) in (FAILING | PASSING).items()}
    checkout.configure(defaults=place, suites=suites).run().exits(1)

    cells = checkout.cells()
    assert {n: (cells[n]["status"], cells[n]["exit_code"]) for n in FAILING} == {
        name: ("failed", code) for name, (_, code) in FAILING.items()
    }
    assert not [name for name in FAILING if "too far" in cells[name]["output"]]
    assert {n: (cells[n]["status"], cells[n]["output"]) for n in PASSING} == {
        name: ("passed", output) for name, (_, output) in PASSING.items()
    }


@everywhere
def test_variables(checkout, place, tmp_path):
    (tmp_path / "ca.pem").write_text("our 'own' authority\n")
    script = (
        'env -0 > "$MATRIXKIT_ARTIFACTS/env"; cat "$REQUESTS_CA_BUNDLE" "$MATRIXKIT_WORKSPACE/top"'
    )
    checkout.write({"ex/a/go.sh": script, "top": "top"})
    suite = {
        **place,
        "discover": {"root": "ex", "dirs": "*", "script": "go.sh"},
        "matrix": {"py-version": ["3.10"]},
        "accelerator": "none",
        "devices": 4,
        "env": {"AWKWARD": 'it\'s "$x"\n`y`', "BOTH": "config", "EMPTY": ""},
        "pass_env": ["WANDB_*", "BOTH", "ABSENT"],
    }
    passed = {"WANDB_MODE": "off", "https_proxy": "http://127.0.0.1:9", "HF_HUB_VERBOSITY": "info"}
    private = dict.fromkeys(("PRIVATE", "PYTHONPATH", "AWS_SECRET_ACCESS_KEY", "MATRIX_OLD"), "no")
    host = {**passed, **private, "BOTH": "host", "REQUESTS_CA_BUNDLE": str(tmp_path / "ca.pem")}
    checkout.configure(suites={"s": suite}).run(env=host).exits(0)

    cell = checkout.cells()["s/a/3.10"]
    listed = Path(checkout.report()["path"], cell["artifacts"], "env").read_text()
    seen = dict(entry.split("=", 1) for entry in listed.split("\0")[:-1])
    expected = {
        **passed,
        **suite["env"],
        "MATRIX_PY_VERSION": "3.10",
        "MATRIXKIT_CELL": "s/a/3.10",
        "MATRIXKIT_PATH": "ex/a",
        "MATRIXKIT_DEVICES": "4",
        "MATRIXKIT_ATTEMPT": "1",
        "PWD": seen["MATRIXKIT_WORKSPACE"] + "/ex/a",
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert "no" not in seen.pop("PYTHONPATH").split(":")
    assert not seen.keys() & {*private, "ABSENT", "HF_HOME", "HF_TOKEN", "MATRIXKIT_LOCK_DIR"}
    assert seen["MATRIXKIT_WORKSPACE"] == "/workspace" or place.get("host")
    assert cell["output"] == "our 'own' authority\ntop"


def test_shell_python(checkout, python_image):
    checkout.write({"local.py": "NAME = 'local'"})
    suite = {
        "shell": "python",
        "setup": "echo made > by-bash",
        "run": ["import sys, local", "print(local.NAME, sys.argv[1:], open('by-bash').read())"],
        "args": ["a b"],
        "matrix": {
            "place": {"host": {"host": True}, "container": {"image": python_image}},
            "end": {"well": {}, "badly": {"run": "raise SystemExit(9)"}},
        },
    }
    checkout.configure(suites={"s": suite}).run().exits(1)

    cells = checkout.cells()
    for where in ("host", "container"):
        assert cells[f"s/{where}/well"]["output"] == "local ['a b'] made\n\n"
        assert cells[f"s/{where}/badly"]["exit_code"] == 9


def test_a_long_silence_is_no_failure(checkout, image):
    """Longer than the 60 s after which docker-py gives up on a connection by default."""
    places = {"host": {"host": True}, "container": {"image": image}}
    checkout.configure(suites={"s": {"run": "sleep 75; echo awake", "matrix": {"place": places}}})
    checkout.run("-j", 2).exits(0)
    assert [cell["output"] for cell in checkout.cells().values()] == ["awake\n"] * 2


def test_memory_stays_flat_however_much_is_printed(checkout, place):
    size = 200_000_000
    checkout.configure(
        suites={
            "flood": {**place, "run": f"head -c {size} /dev/zero | tr '\\0' x", "secrets": "KEY"},
            "other": {**place, "run": "true"},
        }
    )
    # A child's peak starts at its parent's size, so a small process stands between.
    measure = """
        import resource, subprocess, sys
        run = [sys.executable, "-m", "matrixkit", "run"]
        subprocess.run(run, stdout=subprocess.DEVNULL, check=True)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    process = checkout.write({"measure.py": measure}).start("measure", env={"KEY": "xylophone"})
    peak = int(finished(process).exits(0).out)

    assert peak * (1 if sys.platform == "darwin" else 1024) < size * 0.75
    report = checkout.report()
    log = Path(report["path"], report["cells"][0]["log"])
    assert log.stat().st_size == size
    log.unlink()
