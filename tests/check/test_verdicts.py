"""Each verdict is held against what bash really does with a launcher that fails."""

import subprocess

import pytest
from support.checkout import Checkout
from support.linting import findings, stand_ins
from support.planning import planned

E = "set -e\n"
# In each script that launches anything, `a.py` is the one that fails.
LOSES = {
    "no -e": ("torchrun a.py\ntorchrun b.py", "ignored-status", 1),
    "echo last": ("cd .\npython a.py\necho done", "ignored-status", 2),
    "exit 0": ("python a.py\nexit 0", "ignored-status", 1),
    "loop": ("for f in a b; do\n  torchrun $f.py 2>&1 | tee log\ndone", "ignored-status", 2),
    "glob": ('for f in *.py; do python "$f"; done', "ignored-status", 1),
    "found": ('for f in $(ls *.py); do python "$f"; done', "ignored-status", 1),
    "read": ('ls *.py | while read -r f; do python "$f"; done', "ignored-status", 1),
    "array": ('F=(a.py b.py)\nfor f in "${F[@]}"; do python "$f"; done', "ignored-status", 2),
    "shebang -e": ("#!/bin/bash -e\npython a.py\npython b.py", "ignored-status", 2),
    "+e": (E + "set +e\npython a.py\npython b.py", "ignored-status", 3),
    "and list": (E + "cd . && ctest a.py && cd ..\necho ok", "ignored-status", 2),
    "or true": (E + "python a.py || true", "ignored-status", 2),
    "or echo": (E + "pytest a.py || echo failed\npytest b.py", "ignored-status", 2),
    "if": (E + "if ! python a.py; then\n  echo failed\nfi", "ignored-status", 2),
    "if not $?": (E + "if ! python a.py; then\n  s=$?\n  exit $s\nfi", "negated-status", 3),
    "tested call": (E + "f() {\npython a.py\npython b.py\n}\nf || exit 1", "ignored-status", 3),
    "bare wait": (E + "python a.py &\npython b.py\nwait", "ignored-status", 2),
    "background": (E + "nohup python a.py > log 2>&1 &", "ignored-status", 2),
    "local": (E + "f() { local x=$(python a.py); }\nf", "ignored-status", 2),
    "trap": (E + "trap 'exit 0' EXIT\npython a.py", "ignored-status", 3),
    "late $?": ("python a.py\necho done\nexit $?", "ignored-status", 1),
    "retry": (
        E + "for i in 1 2 3; do\n  python a.py && break\n  sleep 0\ndone",
        "ignored-status",
        3,
    ),
    "pipefail off": (E + "set +o pipefail\npython a.py | tee log", "masked-pipe", 3),
    "and pipe": ("set +o pipefail\ncd . && python a.py 2>&1 | tee log", "masked-pipe", 2),
    "wrapped": ("env X=1 timeout -k 5 60 python3 -u a.py\necho", "ignored-status", 1),
    "variable": ('PY=${PY:-python}\nrun="$PY a.py"\n$run\necho', "ignored-status", 3),
    "bash -c": (E + "\nbash -c 'python a.py; echo done'", "ignored-status", 3),
    "heredoc": ("python - a.py <<END || true\nEND", "ignored-status", 1),
    "folders": ("for f in a b; do (cd . || exit; F=$f.py python); done", "ignored-status", 1),
    "version": (E + "python --version\npython a.py || true", "ignored-status", 3),
    "stray $()": ("$(cd `dirname $0`; pwd)\npython a.py\necho", "ignored-status", 2),
    "later $?": ("if ! python \\\n a.py; then\n echo no\n exit $?\nfi", "negated-status", 4),
    "which": (E + "which python\necho skipped", "only-echoes", None),
    "own tool": ("trainer a.py\necho done", "ignored-status", 1),
    "comments": ("#!/bin/bash\n# python a.py", "empty-script", None),
    "echo": (E + 'echo "python a.py is slow"', "only-echoes", None),
    "early exit": ("echo skipped\nexit 0\npython a.py", "only-echoes", None),
    "never called": ("main() { python a.py; }\necho ready", "only-echoes", None),
    "switched off": ("if false; then python a.py; fi", "only-echoes", None),
    "block comment": (": <<'END'\npython a.py\nEND", "only-echoes", None),
    "install": (E + "python -m pip install -r r.txt\nX=1 pip3 install .", "only-installs", None),
}
SOUND = {
    "last": "pip install -r r.txt\ncd .\npython a.py",
    "-e": "set -xe\npython a.py\necho done",
    "-o errexit": "set -o errexit -o nounset\nfor f in a b; do python $f.py; done",
    "piped": "python a.py 2>&1 | tee log",
    "chained": "python a.py && python b.py && echo done",
    "or exit": "python a.py || exit 1\npython b.py || { echo no; exit 2; }\necho done",
    "die": 'die() { echo "$1"; exit 1; }\npython a.py || die failed\necho done',
    "$?": "python a.py\nif [ $? -ne 0 ]; then exit 1; fi\necho done",
    "kept": "python a.py\nstatus=$?\nrm -f log\nexit $status",
    "counted": "n=0\nfor f in a b; do python $f.py || n=$((n + 1)); done\n[[ $n == 0 ]]",
    "incremented": "n=0\nfor f in a b; do python $f.py || ((n++)); done\nexit $((n > 0))",
    "collected": "bad=()\nfor f in a b; do python $f.py || bad+=($f); done\n(( ${#bad[@]} == 0 ))",
    "flagged": 'for f in a b; do python $f.py || bad=1; done\nexit "${bad:-0}"',
    "PIPESTATUS": "set +o pipefail\npython a.py | tee log\nexit ${PIPESTATUS[0]}",
    "retried": "LIMIT=3\nfor f in a b; do\n for i in $(seq 1 $LIMIT); do\n"
    "  torchrun $f.py --try $i && break\n  if [ $i -eq $LIMIT ]; then exit 1; fi\n done\ndone",
    "until": "n=0\nuntil python a.py; do\n n=$((n+1))\n [ $n -ge 20 ] && exit 1\ndone\necho ok",
    "c loop": "for ((i=0; i<3; i++)); do python a.py && exit 0; done\nexit 1",
    "fallback": E + "pytest a.py || pytest --last-failed a.py",
    "waited": E + "python a.py &\npid=$!\npython b.py\nwait $pid",
    "all waited": E + "p=()\nfor f in a b; do python $f.py & p+=($!); done\n"
    'for i in "${p[@]}"; do wait "$i"; done',
    "server": E + "python b.py &\ntrap 'kill $! 2>/dev/null || true' EXIT\npython a.py",
    "optional": E + "pytest b.py || true\npython b.py || echo no cache\npython a.py",
    "probe": E + "if python -c 'import x'; then echo x; fi\npython --version\npython a.py",
    "helpers": "nvidia-smi\ntrainer stop\npython --version\npython a.py",
    "output": "python a.py > log\ngrep -q PASSED log",
    "result file": "python a.py\n[ -f model.bin ] || exit 1",
    "ERR trap": "trap 'exit 1' ERR\npython a.py\necho done",
    "clean-up": E + "cleanup() { s=$?; rm -f log; exit $s; }\ntrap cleanup EXIT\npython a.py\necho",
    "exec": "exec python a.py\necho unreachable",
    "main": E + 'main() { python a.py "$@"; echo done; }\nmain "$@"',
    "captured": E + 'out=$(python a.py)\necho "$out"',
    "else $?": "if python a.py; then echo ok; else exit $?; fi",
    "if not": "if ! python a.py; then echo failed; exit 1; fi",
    "expected failure": "if python b.py; then exit 1; fi\n",
    "case": E + 'case "${1:-all}" in\n  none) echo no ;;\n  *) python a.py ;;\nesac',
    "guarded": E + 'if [ -n "${SKIP_IT:-}" ]; then echo skip; exit 0; fi\npython a.py',
    "subshell": E + "(cd . && python a.py)\necho done",
    "library": 'source "$(dirname "${BASH_SOURCE[0]}")/../../strict.sh"\npython a.py\necho done',
    "own folder": 'D="$(cd "$(dirname "$0")" && pwd)"\nbash -e "$D/../../lax.sh"',
    "written": "echo 'python a.py' > made.sh\nbash made.sh",
    "quoted bound": "pip install 'x>=1' \"y<2\" > log\n(( 2 >= 1 )) && python a.py",
    "local counter": "run() { local s=0; python $1 || s=$?; return $s; }\n"
    "s=0\nrun a.py || s=1\nrun b.py || s=1\nexit $s",
    "inherited -e": E + "shopt -s inherit_errexit\nx=$(python a.py; python b.py)\necho",
    "twice": E + "run() { pytest a.py; }\nrun || run",
    "retried script": "for i in 1 2; do bash -c 'pytest a.py' && exit 0; done\nexit 1",
    "optional file": E + 'f=./local.sh\nif [ -f "$f" ]; then bash "$f"; fi\npython a.py || exit',
    "written by name": 'f=new.sh\ncat <<END > "$f"\npython a.py\nEND\nbash "$f"',
    "assertion": "test -f model.bin",
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """For a script's name: its findings, and its real exit status."""
    top = tmp_path_factory.mktemp("verdicts")
    checkout = Checkout(top / "project", top / "machine")
    scripts = {**{name: case[0] for name, case in LOSES.items()}, **SOUND}
    folders = {name: f"examples/{number}" for number, name in enumerate(scripts)}
    checkout.write({"strict.sh": "set -euo pipefail\n", "lax.sh": "python a.py\necho done\n"})
    for name, text in scripts.items():
        files = {"test.sh": text + "\n", "a.py": "import a\n", "b.py": "import b\n"}
        checkout.write({f"{folders[name]}/{file}": each for file, each in files.items()})
    discover = {"root": ".", "dirs": "examples/*", "script": "test.sh"}
    found = findings(planned(checkout, suites={"s": {"discover": discover}}))
    env = stand_ins(top, 'case "$* $F" in *a.py*) exit 7;; esac')

    def judge(name):
        folder = folders[name]
        ran = subprocess.run(["bash", "test.sh"], cwd=checkout.root / folder, env=env, input=b"")
        return [(f.rule.value, f.place.line) for f in found if f"s/{folder}" in f.cells], ran

    return judge


@pytest.mark.parametrize("name", LOSES)
def test_a_script_that_stays_green_is_flagged_at_its_line(judged, name):
    found, ran = judged(name)
    assert ran.returncode == 0
    assert found == [LOSES[name][1:]]


@pytest.mark.parametrize("name", SOUND)
def test_a_script_that_turns_red_is_not_flagged(judged, name):
    found, ran = judged(name)
    assert ran.returncode != 0
    assert found == []
