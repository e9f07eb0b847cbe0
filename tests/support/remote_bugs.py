"""A bug in the code that runs on an SSH host or a Slurm node."""

import re
from pathlib import Path

from support.checkout import finished

# A job is sent without its settings, on which the other machine's executor trips.
_BUG = """
    import runpy
    from matrixkit.backends.remote import client

    client._plain = lambda settings: None
    runpy.run_module("matrixkit", run_name="__main__")
"""


def check_a_remote_crash_keeps_its_traceback(checkout, place):
    checkout.write({"bug.py": _BUG}).configure(suites={"s": {**place, "run": "true"}})
    done = finished(checkout.start("bug", "run")).exits(3)

    assert re.search("internal error: RemoteCrashError: .*AttributeError", done.err), done.err
    log = Path(re.search(r"traceback: (.+)", done.err)[1]).read_text()
    assert re.search(r'remote/server\.py", line \d+, in hold', log), log
    assert checkout.statuses()["s"] in ("error", "cancelled")
