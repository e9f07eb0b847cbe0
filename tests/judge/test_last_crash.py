"""What `crash_timeout` takes for a crash, in the output of a job that has gone silent."""

import pytest

from matrixkit.agent.masking import Secrets
from matrixkit.judge.logs.evidence import Output
from matrixkit.judge.logs.log_pieces import piece_of


def traceback(function="<module>", prefix="", error="KeyError: 'labels'"):
    lines = ["Traceback (most recent call last):", f'  File "train.py", line 8, in {function}']
    return "".join(f"{prefix}{line}\n" for line in (*lines, "    step(batch)", error))


STEPS = "step 5 loss 2.1\nstep 6 loss 2.0\n"
RESET = "RuntimeError: Connection closed by peer [10.0.0.2]:4242"


def reason_of(output):
    found = Output([piece_of(output)], Secrets()).last_crash()
    return found and found.reason


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (STEPS + traceback(), "KeyError: 'labels' (train.py:8"),
        (traceback() + "rank 0 waits\n", "KeyError"),
        (traceback("work"), "KeyError"),
        (traceback("work") + "rank 0: waiting for rank 1 at step 3\n", "KeyError"),
        ("FATAL: rank 1 is lost\nrank 0 is waiting at the barrier\n", "FATAL"),
        ("Resuming from step 5\n" + traceback(), "KeyError"),
        ("Traceback (most recent call last):\n", "Traceback"),
        ("run.sh: line 3: 41 Aborted                 (core dumped) ./rank 1\n", "run.sh"),
        ("CUDA error: device-side assert triggered\n", "CUDA error"),
        (traceback(prefix="[rank1]: ") + STEPS, "KeyError: 'labels' (rank 1"),
        ("Process Process-2:\n" + traceback("_bootstrap") + STEPS, "KeyError"),
        (traceback(prefix="[rank0]: ", error=RESET) + traceback(prefix="[rank1]: "), "KeyError"),
        ("Traceback (most recent call last):\nRuntimeError: boom\n", "RuntimeError: boom"),
        ("Fatal Python error: Segmentation fault\n", "Fatal Python error: Segmentation fault"),
        ("run.sh: line 3: 41 Segmentation fault (core dumped) ./rank 1\n", "run.sh"),
        ("FATAL: no device is left\n", "FATAL: no device"),
        (STEPS + "FATAL: rank 1 lost its device\n", "FATAL: rank 1"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered\n", "RuntimeError"),
    ],
)
def test_a_crash(output, reason):
    assert (reason_of(output) or "").startswith(reason)


@pytest.mark.parametrize(
    "output",
    [
        STEPS,
        traceback() + "step 1 loss 2\n",
        traceback() + "falling back to the slow kernel\n",
        traceback() + "Retrying in 90 s\n",
        traceback("load") + "compiling\n",
        "Exception ignored in: <function Loader.__del__>\n" + traceback("__del__"),
        traceback(prefix="[rank1]: ") + STEPS * 20,
        "ERROR: pip's dependency resolver does not currently take into account all packages\n",
        "E0000 00:00:1 cuda_dnn.cc:8310] Unable to register cuDNN factory\n",
        "non-fatal: no profiler\n",
        "[info] fatal: false\n",
        "checks done, fatal: 0, warnings: 2\n",
        "ERROR: no cache, which is not fatal\n",
        "WARNING: no fast kernel, falling back\n" + traceback(),
        traceback("load") + "....",
        traceback() + "test_a.py ....  [ 50%]\n",
        traceback() + "handled, carrying on\n",
        traceback() + "  step 1\n",
        "Killed\nstep 1\n",
        "fatal: not a git repository\nloading weights\n",
    ],
)
def test_no_crash(output):
    assert reason_of(output) is None
