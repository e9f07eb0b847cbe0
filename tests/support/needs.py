"""Getting a real part, or skipping for want of it. CI forbids skips, so it never passes on less."""

import os
import pwd
from collections import Counter, defaultdict
from functools import cache

import pytest

from support import tools

_TO_ADD = "; to add it: "


def lacking(reason, command=None):
    """Skip the test. `command` is what adds the part, and is shown when the tests end."""
    if command:
        reason += _TO_ADD + command
    if os.environ.get("MATRIXKIT_TESTS_NO_SKIP"):
        pytest.fail(f"MATRIXKIT_TESTS_NO_SKIP is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def program(name):
    """Return a program's path. One that is absent is fetched, and is then on PATH too."""
    if found := tools.find(name):
        return found
    if error := _fetch_once(name):
        lacking(f"{name} is not installed, and {error}", error.command)
    return tools.find(name)


@cache
def _fetch_once(name):
    """With no network, each further try would only be another wait."""
    try:
        tools.fetch(name)
    except tools.FetchError as error:
        return error
    return None


def root(why):
    if os.geteuid() != 0:
        lacking(f"only root can {why}", "sudo ./dev nox -s tests")


def account():
    """Return this user's name. A container's user may be only a number."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        lacking("this user has no account", f"sudo useradd -m --uid {os.getuid()} tester")


def skip_summary(reasons):
    """Return lines that count the skips for each reason, under the command that adds the part."""
    by_command = defaultdict(Counter)
    for each in reasons:
        reason, _, command = each.removeprefix("Skipped: ").partition(_TO_ADD)
        by_command[command][reason] += 1
    lines = []
    # The command that adds the most comes last, where it is seen.
    for command, counts in sorted(by_command.items(), key=lambda item: item[1].total()):
        lines += [f"{count:5} skipped: {reason}" for reason, count in counts.most_common()]
        lines.append(
            f"      To add that, run: {command}" if command else "      No command adds that."
        )
    return lines
