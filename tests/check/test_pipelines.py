"""The kinds of script, and the faults, that real ML repositories' CI has."""

import json

from support.linting import findings, stand_ins
from support.planning import planned

INSTALL = "pip install -r requirements.txt\n"
PIPED = "torchrun --nproc_per_node=$GPUS train.py --plan $PLAN 2>&1 | tee log\n"
SWEEP = "for GPUS in 1 4; do\n  export GPUS PLAN=zero\n  {}done\n"
RETRY = """
set -x
for plugin in ddp gemini; do
    for try in $(seq 1 3); do
        torchrun train.py --plugin $plugin && break
        if [ $try -eq 3 ]; then exit 1; fi
    done
done
"""
# For each example: its files, and the rule that flags it.
EXAMPLES = {
    "absent": ({"train.py": "import torch\n"}, "absent-script"),
    "empty": ({"test_ci.sh": ""}, "empty-script"),
    "echo": ({"test_ci.sh": 'echo "skipped, as it is slow"\n'}, "only-echoes"),
    "strict-echo": ({"test_ci.sh": "set -xe\necho later\n# torchrun train.py\n"}, "only-echoes"),
    "install": ({"test_ci.sh": INSTALL}, "only-installs"),
    "strict-install": ({"test_ci.sh": f"set -xe\n{INSTALL}# torchrun a.py\n"}, "only-installs"),
    "delegates": (
        {"test_ci.sh": "cd inner && bash test_ci.sh\n", "inner/test_ci.sh": "set -e\necho old\n"},
        "only-echoes",
    ),
    "tee": ({"test_ci.sh": "$(cd `dirname $0`;pwd)\n" + SWEEP.format(PIPED)}, "masked-pipe"),
    "nested-tee": (
        {
            "test_ci.sh": f"set -x\n{INSTALL}cd inner && bash test_ci.sh\n",
            "inner/test_ci.sh": SWEEP.format("bash ./run.sh\n"),
            "inner/run.sh": "set -x\nexport PLAN=${PLAN:-ddp}\nmkdir -p logs\n" + PIPED,
            "forgotten/test_ci.sh": "colossalai run train.py\n",
        },
        "masked-pipe",
    ),
    "strict": ({"test_ci.sh": "set -euxo pipefail\nconda install x\npython train.py\n"}, None),
    "loop": ({"test_ci.sh": "set -xe\n" + SWEEP.format("colossalai run train.py\n")}, None),
    "retry": ({"test_ci.sh": RETRY}, None),
    "bare": ({"test_ci.sh": "colossalai run --nproc_per_node=4 train.py\n"}, None),
    "parent": (
        {
            "test_ci.sh": "set -xe\nfor d in one; do\ncd $d\nbash test_ci.sh\ncd ..\ndone\n",
            "one/test_ci.sh": "set -xe\ntorchrun train.py\n",
            "two/test_ci.sh": "set -xe\ntorchrun train.py\n",
        },
        None,
    ),
}
DISCOVER = {"root": "examples", "dirs": "*", "script": "test_ci.sh"}


def with_examples(checkout):
    for name, (files, _) in EXAMPLES.items():
        every = {"train.py": "import torch\n", **files}
        checkout.write({f"examples/{name}/{file}": text for file, text in every.items()})
    return checkout


def by_cell(found):
    return {cell: each.rule.value for each in found for cell in each.cells}


def summary(project):
    return [(str(each.place), each.rule.value, *each.cells) for each in findings(project)]


def test_exactly_the_examples_that_a_failed_launch_leaves_green_are_flagged(checkout, tmp_path):
    launcher = stand_ins(tmp_path, "exit 7")["PATH"]
    suite = {"discover": DISCOVER, "pipefail": False, "env": {"PATH": launcher}}
    with_examples(checkout).configure(suites={"s": suite})
    report = json.loads(checkout.matrixkit("check", "--json").exits(1).out)
    flagged = {cell: each["rule"] for each in report["findings"] for cell in each["cells"]}
    assert flagged == {f"s/{name}": rule for name, (_, rule) in EXAMPLES.items() if rule}
    assert [each["file"] for each in report["findings"] if each["rule"] == "never-run"] == [
        "examples/nested-tee/forgotten/test_ci.sh",
        "examples/parent/two/test_ci.sh",
    ]

    checkout.run().exits(1)
    noticed = {i for i, cell in checkout.cells().items() if cell["exit_code"] in (1, 7)}
    assert noticed == {f"s/{name}" for name in EXAMPLES} - set(flagged)


def test_with_pipefail_a_sweep_still_loses_its_early_launches(checkout):
    found = findings(planned(with_examples(checkout), suites={"s": {"discover": DISCOVER}}))
    assert by_cell(found)["s/tee"] == by_cell(found)["s/nested-tee"] == "ignored-status"
    assert not any("cannot fail" in each.why for each in found)


def test_arguments_that_go_nowhere(checkout):
    checkout.write(
        {
            "rl/deaf.sh": 'set -e\nsay() { echo "$1"; }\nsay hello\npython -m rl --steps 900\n',
            "rl/heard.sh": 'python -m rl --steps 900 "$@"\n',
            "rl/parsed.sh": "while [ $# -gt 0 ]; do n=$2; shift 2; done\npython -m rl $n\n",
            "rl/relay.sh": 'bash rl/deaf.sh "$@"\n',
            "rl/sourced.sh": "source rl/heard.sh\n",
            "rl/plain.py": "import os\nassert os.getpid()\n",
            "rl/flags.py": "from absl import app\napp.run(print)\n",
            "rl/argv.py": "import sys\nassert sys.argv\n",
        }
    )
    suite = {"discover": {"root": "rl", "files": "*"}, "args": ["--steps", "5"]}
    assert summary(planned(checkout, suites={"rl": suite})) == [
        ("rl/deaf.sh", "unread-args", "rl/deaf", "rl/relay"),
        ("rl/plain.py", "unread-args", "rl/plain"),
    ]


def test_faults_in_the_config_are_found_at_their_lines(checkout):
    checkout.write(
        {"requirements.txt": "", "src/a.py": "import a\n", "bound.sh": "pip install a<2"}
    )
    config = """
        runtimes:
          tpu:
            image: vllm/vllm-tpu:nightly
            setup:
              - pip install -r requirements.txt
              - pip install pytest>=8
              - bash bound.sh
        suites:
          tokenizers:
            run: |
              cmake -B build
              cd build && ctest && cd ..
              pytest
          steps:
            run: [cd src && ctest && cd .., pytest]
          misspelt:
            run: for s in exmaples/*.sh; do bash "$s"; done
          board:
            runtime: tpu
            run: python src/a.py
            only_if_changed:
              - "*"
              - "!*.txt"
              - scr/**
            quarantine: {reason: flaky, until: 2030-01-01}
          later:
            run: pytest
            quarantine: {reason: flaky, until: 2030-01-02}
          idle: {run: echo soon, image: python, skip: not written yet}
          inline: {run: print('soon'), shell: python}
    """
    assert summary(planned(checkout, config)) == [
        ("bound.sh:1", "unquoted-version", "board"),
        ("matrixkit.yaml:3", "floating-image", "board"),
        ("matrixkit.yaml:6", "unquoted-version", "board"),
        ("matrixkit.yaml:12", "ignored-status", "tokenizers"),
        ("matrixkit.yaml:17", "absent-script", "misspelt"),
        ("matrixkit.yaml:22", "unwatched-requirements", "board"),
        ("matrixkit.yaml:24", "unmatched-pattern", "board"),
        ("matrixkit.yaml:25", "expired-quarantine", "board"),
        ("matrixkit.yaml:30", "only-echoes", "inline"),
    ]


def test_an_image_floats_unless_it_is_versioned_pinned_or_local(checkout):
    digest = "sha256:" + "0" * 64
    floating = ["python", "a:latest", "a:nightly-cu128", "host:5000/a", "debian:bookworm"]
    steady = ["a:2.1.0-12.1.0", f"a:latest@{digest}", "a:nightly-20250102", "pinned", "mine:dev"]
    lock = f"format: 1\nimages: {{pinned: '{digest}'}}\nlocal_images: ['mine:dev']\n"
    dockerfile = "FROM a:1.2 AS base\nFROM base\nFROM --platform=amd64 a:main\n"
    checkout.write({"matrixkit.lock": lock, "box/Dockerfile": dockerfile})
    checkout.write({"arg/Dockerfile": "# a:dev\nARG BASE=a:dev\nFROM $BASE\n"})
    suites = {
        "i": {"image": "${{ matrix.image }}", "matrix": {"image": floating + steady}},
        "built": {"build": "box"},
        "argued": {"build": "arg"},
    }
    found = findings(planned(checkout, defaults={"run": "pytest"}, suites=suites))
    assert set(by_cell(found)) == {"built", "argued", *(f"i/{image}" for image in floating)}
    assert [str(each.place) for each in found[:2]] == ["arg/Dockerfile:2", "box/Dockerfile:3"]


def test_scripts_are_followed_however_they_are_started(checkout):
    checkout.write(
        {
            "strict": "#!/usr/bin/env -S bash -e\npython -m a\necho done\n",
            "piped.sh": "python -m a | tee log\n",
            "self.sh": "set -e\npython -m a\nbash self.sh\n",
            "ignored.sh": "pytest\n",
            ".gitignore": "ignored.sh\n",
        }
    ).commit()
    (checkout.root / "dos.sh").write_bytes(b"set -e\r\npytest\r\necho done\r\n")
    runs = ["./strict", "bash piped.sh", "sh piped.sh", "bash self.sh", "bash dos.sh"]
    runs += ["bash ignored.sh", "git clone x y && bash y/test.sh"]
    runs += ["wget -O- x | bash -s -- -y", "bash -O extglob piped.sh"]
    project = planned(checkout, suites={f"s{n}": {"run": run} for n, run in enumerate(runs)})
    expected = {"s2": "masked-pipe", "s4": "crlf-script", "s5": "absent-script"}
    assert by_cell(findings(project)) == expected
