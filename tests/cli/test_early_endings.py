"""Endings that come before any run has begun."""

import os
import signal

import pytest
from support.checkout import finished, wait_for


@pytest.mark.parametrize("words", [("matrixkit", "run"), ("nox", "-s", "examples", "--")])
def test_sigterm_while_selecting_is_an_interruption(checkout, tmp_path, words):
    checkout.configure(suites={"c": {"host": True, "run": "true"}}).commit()
    # A git that stalls when it is asked for the commit.
    (tmp_path / "git").write_text(
        f'#!/bin/sh\n[ "$2" != rev-parse ] || {{ touch {tmp_path}/asked; exec sleep 60; }}\n'
        'PATH=${PATH#*:} exec git "$@"\n'
    )
    (tmp_path / "git").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    process = checkout.start(*words, "--changed=main", env=env)
    wait_for((tmp_path / "asked").exists)
    process.send_signal(signal.SIGTERM)
    finished(process).exits(130)


def test_a_full_disk_under_the_output_is_put_in_words(checkout):
    checkout.configure(suites={"c": {"host": True, "run": "true"}})
    with open("/dev/full", "w") as full:
        assert "No space left" in checkout.matrixkit("list", stdout=full).exits(3).err
