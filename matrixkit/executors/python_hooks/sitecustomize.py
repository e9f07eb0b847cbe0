"""Loads matrixkit's hooks, then the sitecustomize that this one hides. Any Python may read it."""

import os
import sys

if sys.version_info >= (3, 7):  # noqa: UP036
    __import__("matrixkit_startup")

here = os.path.dirname(__file__)
entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
# Without this folder, `PYTHONPATH=$PYTHONPATH:src` would hold an empty entry. Python takes that for
# the current folder, and many scripts depend on it unawares.
if here + "/" in entries and len(entries) > 1 and here in sys.path:
    with_current = [os.getcwd() if folder == here else folder for folder in sys.path]
    sys.path[:] = sorted(set(with_current), key=with_current.index)
sys.path[:] = [folder for folder in sys.path if folder != here]
this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
finally:
    # Python passes over the ImportError if there is no other.
    sys.modules.setdefault("sitecustomize", this_module)
