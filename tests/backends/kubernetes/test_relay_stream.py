"""Reading a job's output and reports, however the cluster cuts and orders them."""

from unittest.mock import Mock

import pytest

from matrixkit.backends.kubernetes.api import STDERR, STDOUT
from matrixkit.backends.kubernetes.sandbox import PodProcess


@pytest.mark.parametrize(
    ("frames", "output"),
    [
        ([(STDOUT, b"one\n"), (STDERR, b"\n"), (STDERR, b"exit 3\nlog-size 4\n")], b"one\n"),
        ([(STDERR, b"\nexit 3\n"), (STDERR, b"log-size 0\n")], b""),
    ],
)
def test_the_first_frame_may_be_more_than_a_sign_of_life(frames, output):
    pod = Mock(starts=0, loss=None, latest={})
    pod.execute.return_value.frames.return_value = iter(frames)

    process = PodProcess(pod, b"program")

    assert b"".join(iter(process.read, b"")) == output
    assert process.wait().code == 3
