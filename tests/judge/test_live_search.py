"""A running job is stopped only for a match that no later output could undo."""

import pytest

from matrixkit.judge.live_search_process import Bounded, Forbidden, has_failed


def stops(make_check, output):
    """Whether it stops the job once all has come. The output's cuts must make no difference."""
    data = output.encode()
    cuts = [[data], [data[at : at + 1] for at in range(len(data))]]
    answers = {has_failed([make_check()], blocks) for blocks in cuts}
    assert len(answers) == 1
    return answers.pop()


@pytest.mark.parametrize(
    ("pattern", "so_far", "then", "is_stopped"),
    [
        ("nan", "loss ", "nan", True),
        (r"\bnan\b", "loss nan", " 12%", True),
        (r"\bnan\b", "a nan", "ny\n", False),
        (r"\bnan\b\s*", "loss nan", "\n", True),
        ("error$", "error", "\n", True),
        ("error$", "error", "s: 0\n", False),
        (r"nan(?=\s|$)", "loss nan", "\n", True),
        (r"nan(?=\s|$)", "a nan", "ny\n", False),
        ("^$", "a\n", "b\n", False),
        ("^$", "a\r", "\x1b[0m\nb\r\n", False),
        ("ERROR(?! expected)", "ERROR e", "xpected\n", False),
        (r"errors:\s+(?!0\b)\d+", "errors: 3", "\n", True),
        (r"bad(?!\ngood)", "bad\n", "other\n", False),
        (r"waiting\n\Z", "waiting\n", "", False),
        (r"first\nsecond", "first\n", "second", True),
        (r"(\w)\1x", "aa", "x\n", True),
        ("loss nan", "loss \x1b[31", "mnan\x1b[0m\r\n", True),
    ],
)
def test_forbid(pattern, so_far, then, is_stopped):
    assert not stops(lambda: Forbidden(pattern), so_far)
    assert stops(lambda: Forbidden(pattern), so_far + then) is is_stopped


@pytest.mark.parametrize(
    ("pattern", "output", "is_stopped"),
    [
        (r"loss (\S+)", "loss 2\nloss nan\n", True),
        (r"loss (\S+)", "loss 2\rloss 9\rloss", True),
        (r"loss (\S+)", "loss 2\rloss 9\r", True),
        (r"loss (\S+)", "loss 0.001\n", True),
        (r"loss (\S+)", "loss 9e-1\nloss 0.5\nloss 9", False),
        (r"loss ([\d.]+(?:e-\d)?)", "loss 9e-1\n", False),
        (r"loss:\s*(\S*)", "loss:\n  2\n", False),
        (r"loss (\S+)(?!\S| warm-up)", "loss 9 warm-up\n", False),
        (r"loss ([\d.]+)\D", "loss 0.5\n", False),
        (r"loss (\S+)\s", "loss 9\n", True),
        (r"loss (\S+)\s*$", "loss 9\n", True),
        (r"loss (\S+)\n(?!warm-up)", "loss 9\nwarm-up\n", False),
        (r"(\d+) ms", "3 ms\n", False),
    ],
)
def test_bounds(pattern, output, is_stopped):
    assert stops(lambda: Bounded(pattern, 0.1, 3), output) is is_stopped


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_long_output_is_neither_kept_nor_read_from_the_middle_of_a_number(separator):
    blocks = [f"12345 tokens{separator}".encode() * 7001] * 30
    checks = lambda: [Bounded(r"(\d+) tokens", 10_000, None), Forbidden(r"\Atokens")]  # noqa: E731

    assert not has_failed(checks(), [*blocks, b"\n"])
    assert has_failed(checks(), [*blocks, b"7 tokens\n"])
