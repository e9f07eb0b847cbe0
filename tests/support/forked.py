"""Runs a `matrixkit` command in a fork of a process that has already imported it."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ("cli.main", "cli.commands.run", "report.data", "report.junit", "ci.files")
_CONTEXT.set_forkserver_preload(["rich.console", *(f"matrixkit.{each}" for each in _PRELOADED)])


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
