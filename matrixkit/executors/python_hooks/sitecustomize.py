"""Loads matrixkit's hooks, then the sitecustomize that this one hides. Any Python may read it."""

import os
import sys

if sys.version_info >= (3, 7):  # noqa: UP036
    __import__("matrixkit_startup")

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
finally:
    # Python passes over the ImportError if there is no other.
    sys.modules.setdefault("sitecustomize", this_module)
