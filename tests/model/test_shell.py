import subprocess

import pytest

from matrixkit.model.shell import script, takes_arguments


@pytest.mark.parametrize(
    "run",
    [
        "printf [%s]",
        "printf '[%s]'  # a comment; with $1",
        "A='x;y' B=$(echo | cat) printf \\\n  [%s] 2>&1",
        'true && printf [%s] "$@"',
        'printf [%s] "${1}" "$2"',
        "# first\nprintf [%s]",
    ],
)
def test_arguments_arrive_whole(run, tmp_path):
    made = script([run], "bash", pipefail=True, args=["a b", "$c"])
    (tmp_path / "script").write_text(made.text)
    assert subprocess.check_output([*made.program, tmp_path / "script", *made.args]) == b"[a b][$c]"


@pytest.mark.parametrize(
    "run",
    [
        *(["a", "b"], ["a; b"], ["a | b"], ["a && b"], ["a &"], ["(a)"], ["a\nb"], ["A=1"]),
        *(["awk '{print $1}' | b"], ["if a; then b; fi"], ["a <<END\nb\nEND"], ["a \\$1; b"]),
    ],
)
def test_arguments_are_not_appended_where_that_would_be_a_guess(run):
    assert not takes_arguments(run, "bash")
