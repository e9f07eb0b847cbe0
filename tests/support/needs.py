"""Skipping for want of a real part. CI forbids that, so that it never passes on less."""

import os
import shutil

import pytest


def lacking(reason):
    if os.environ.get("MATRIXKIT_TESTS_NO_SKIP"):
        pytest.fail(f"MATRIXKIT_TESTS_NO_SKIP is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def program(name):
    return shutil.which(name) or lacking(f"{name} is not installed")


def root(why):
    if os.geteuid() != 0:
        lacking(f"only root can {why}")
