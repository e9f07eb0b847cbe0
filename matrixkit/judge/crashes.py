"""Signs, in the output of a job that passed, that one of its processes crashed."""

from __future__ import annotations

import threading
from collections.abc import Iterable

_TRACEBACK = b"Traceback (most recent call last)"
_CRASHES = (
    # Python, and the shell's words for a child that a signal killed.
    *(b"Fatal Python error", b"Windows fatal exception", b"Segmentation fault", b"Bus error"),
    *(b"Illegal instruction", b"Floating point exception", b"Abort trap", b"(core dumped)"),
    *(b" Aborted    ", b"\nAborted\n"),
    # C and C++, sanitizers, and the crash handlers of glog, Ray, UCX, Open MPI and Java.
    *(b"terminate called", b"double free or corruption", b"stack smashing detected"),
    *(b"free(): invalid", b"free(): double free", b"ERROR: AddressSanitizer"),
    *(b"*** SIGSEGV", b"*** SIGABRT", b"Caught signal 11", b"*** Process received signal"),
    b"A fatal error has been detected by the Java",
    # Rust and Go.
    *(b" panicked at ", b"\npanic: "),
)
_OVERLAP = 64


def crash_warnings(output: Iterable[bytes], cancel: threading.Event | None = None) -> list[str]:
    """Warn of a traceback or crash. The warnings quote only our list, and so no secret."""
    has_traceback = False
    crash: bytes | None = None
    overlap = b"\n"
    for block in output:
        data = overlap + block
        overlap = data[-_OVERLAP:]
        absent: set[int] = set()
        has_traceback = has_traceback or _contains(data, _TRACEBACK, absent)
        for marker in _CRASHES:
            if crash is None and _contains(data, marker, absent):
                crash = marker
        if cancel and cancel.is_set():
            break
    warnings = ["it passed, but its log holds a traceback"] if has_traceback else []
    if crash:
        words = crash.decode().strip(" \n*:")
        warnings.append(f"it passed, but its log shows that a process crashed: {words}")
    return warnings


def _contains(data: bytes, marker: bytes, absent: set[int]) -> bool:
    """Whether the marker is in the data. `absent` collects the bytes that the data lacks."""
    if not absent.isdisjoint(marker):
        return False
    # A search for one byte is many times quicker, and most logs lack some letter.
    for byte in marker:
        if byte not in data:
            absent.add(byte)
            return False
    return marker in data
