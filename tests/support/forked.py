"""Runs a `matrixkit` command in a fork of a process that has already imported it."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("matrixkit.cli.main", "matrixkit.cli.commands.run", "matrixkit.report.data"),
        *("matrixkit.report.junit", "matrixkit.ci.files", "rich.console"),
    ]
)


def run(words, cwd, env, timeout):
    """Return the exit status, the standard output and the standard error."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = _CONTEXT.Process(target=_run_in_child, args=(words, cwd, env, out, err))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
            process.join()
        return process.exitcode, out.read_text(errors="replace"), err.read_text(errors="replace")


def _run_in_child(words, cwd, env, out, err):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[1:] = words
    runpy.run_module("matrixkit", run_name="__main__")
