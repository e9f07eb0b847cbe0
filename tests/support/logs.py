"""Logs in the shapes that tools print, and the judge's reading of them."""

from matrixkit.agent.masking import Secrets
from matrixkit.judge.logs.evidence import Output
from matrixkit.judge.logs.log_pieces import piece_of


def find_evidence(text, rules=(), secrets=()):
    return Output([piece_of(text)], Secrets(secrets), "/workspace").evidence(rules)


def raised(*errors, code="main()"):
    frames = (
        f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    {code}'
    )
    link = "\nThe above exception was the direct cause of the following exception:\n\n"
    return link.join(f"{frames}\n{error}\n" for error in errors)


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def torchrun(*ranks, last="To enable traceback see: https://pytorch.org/docs/stable/elastic"):
    return (
        "".join(prefixed(f"[rank{rank}]: ", text) for rank, text in enumerate(ranks))
        + "W1225 08:00:01.1 7 api.py:897] Sending process 12 closing signal SIGTERM\n"
        + "E1225 08:00:01.4 7 api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 11) of binary\n"
        + raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"{'=' * 60}\ntrain.py FAILED\n{'-' * 60}\nFailures:\n  <NO_OTHER_FAILURES>\n"
        + "Root Cause (first observed failure):\n[0]:\n  rank      : 0 (local_rank: 0)\n"
        + f"  exitcode  : 1 (pid: 11)\n  error_file: <N/A>\n  traceback : {last}\n{'=' * 60}\n"
    )
