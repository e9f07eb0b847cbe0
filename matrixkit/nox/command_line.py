"""Nox's own command line, for the times when Nox cannot be asked what it holds."""

from __future__ import annotations

import argparse
import os
import sys
from itertools import takewhile


def read_command_line() -> argparse.Namespace:
    """Read the documented options of Nox that bear on cells, with their variables."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-s", "-e", "--sessions", "--session", nargs="*")
    parser.add_argument("-t", "--tags", nargs="*")
    parser.add_argument("-k", "--keywords")
    forced = ("-P", "--force-pythons", "--force-python")
    parser.add_argument("--pythons", "-p", "--python", *forced, nargs="*")
    parser.add_argument("-j", "--parallel", default=os.environ.get("NOX_PARALLEL"))
    parser.add_argument("-f", "--noxfile", default="noxfile.py")
    parser.add_argument("-x", "--stop-on-first-error", action="store_true")
    parser.add_argument("--list", "-l", "--list-sessions", action="store_true")
    parser.add_argument("--usage")
    for flag in ("--install-only", "--parallel-worker"):
        parser.add_argument(flag, action="store_true")
    # Only so that it is not read as `-t s`.
    parser.add_argument("-ts", action="store_true")
    words = list(takewhile(lambda word: word != "--", sys.argv[1:]))
    args, _ = parser.parse_known_args(words)
    args.posargs = sys.argv[len(words) + 2 :]
    args.runs_nothing = bool(args.list or args.usage or args.install_only)
    if args.sessions is None and os.environ.get("NOXSESSION"):
        args.sessions = os.environ["NOXSESSION"].split(",")
    pythons = os.environ.get("NOXFORCEPYTHON") or os.environ.get("NOXPYTHON")
    if args.pythons is None and pythons:
        args.pythons = pythons.split(",")
    return args
