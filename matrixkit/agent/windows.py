"""What `posix` offers, and the other calls into Windows that the standard library lacks."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import _winapi
import ctypes
import msvcrt
import os
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from pathlib import Path
from typing import Any, TypeVar

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = wintypes.HANDLE
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_ALWAYS = 1, 4
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_LOCK_VIOLATION, _NO_SUCH_PROCESS = 33, 87
_QUERY_LIMITED_INFORMATION = 0x1000
_PROCESS_IDS, _EXTENDED_LIMITS = 3, 9
_KILL_ON_JOB_CLOSE, _DIE_ON_UNHANDLED_EXCEPTION = 0x2000, 0x400
_MOST_LISTED = 4096
T = TypeVar("T")
DEFAULT_FOLDER = os.path.join(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "matrixkit-locks")


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Size, _Int64 = ctypes.c_size_t, ctypes.c_int64
_Overlapped = _struct(
    internal=_Size * 2, offset=wintypes.DWORD, offset_high=wintypes.DWORD, event=wintypes.HANDLE
)
_BasicLimits = _struct(
    times=_Int64 * 2,
    flags=wintypes.DWORD,
    working_set=_Size * 2,
    processes=wintypes.DWORD,
    affinity=_Size,
    classes=wintypes.DWORD * 2,
)
_Limits = _struct(basic=_BasicLimits, io=_Int64 * 6, memory=_Size * 4)
_ProcessIds = _struct(assigned=wintypes.DWORD, listed=wintypes.DWORD, ids=_Size * _MOST_LISTED)


def _check(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def open_shared(path: str | os.PathLike[str], flags: int) -> int:
    """Open a file so that others may rename or remove it meanwhile, as on POSIX."""
    access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
    creating = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    how = creating if flags & os.O_CREAT else _winapi.OPEN_EXISTING
    create = _kernel.CreateFileW
    create.restype = ctypes.c_ssize_t
    handle = create(os.fspath(path), wintypes.DWORD(access), _SHARE_ALL, None, how, 0, None)
    if handle == -1:
        error = ctypes.WinError(ctypes.get_last_error())
        error.filename = os.fspath(path)
        raise error
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _beyond_the_content() -> Any:
    """Point past the content, as a lock keeps others from reading what it covers."""
    return ctypes.byref(_Overlapped(offset_high=1))


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
    flags = _FAIL_IMMEDIATELY | (0 if shared else _EXCLUSIVE)
    locked = _kernel.LockFileEx(handle, flags, 0, 1, 0, _beyond_the_content())
    return bool(locked) if ctypes.get_last_error() == _LOCK_VIOLATION else bool(_check(locked))


def unlock(descriptor: int) -> None:
    handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
    _check(_kernel.UnlockFileEx(handle, 0, 1, 0, _beyond_the_content()))


def start_time(pid: int) -> str | None:
    """Return when a process started, or `ended`. None if it is not ours to look at."""
    try:
        handle = _winapi.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)
    except OSError as error:
        return "ended" if error.winerror == _NO_SUCH_PROCESS else None
    try:
        times = [_Int64() for _ in range(4)]
        if _winapi.GetExitCodeProcess(handle) != _winapi.STILL_ACTIVE:
            return "ended"
        known = _kernel.GetProcessTimes(wintypes.HANDLE(handle), *map(ctypes.byref, times))
        return str(times[0].value) if known else None
    finally:
        _winapi.CloseHandle(handle)


def program_of(pid: int) -> str:
    try:
        handle = _winapi.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid)
    except OSError:
        return "?"
    name, size = ctypes.create_unicode_buffer(1024), wintypes.DWORD(1024)
    _kernel.QueryFullProcessImageNameW(wintypes.HANDLE(handle), 0, name, ctypes.byref(size))
    _winapi.CloseHandle(handle)
    return name.value or "?"


class JobObject:
    """Processes that cannot leave it, and that Windows ends when its owner does."""

    # The flag for starting a process that is to be adopted.
    SUSPENDED = 4

    def __init__(self) -> None:
        self._handle = wintypes.HANDLE(_check(_kernel.CreateJobObjectW(None, None)))
        limits = _Limits()
        # A crash must not wait for someone to close its dialog.
        limits.basic.flags = _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION
        given = (ctypes.byref(limits), ctypes.sizeof(limits))
        _check(_kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, *given))

    def adopt(self, pid: int) -> None:
        """Take in a suspended process and resume it, so that no child of it can be outside."""
        handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid)
        try:
            _check(_kernel.AssignProcessToJobObject(self._handle, wintypes.HANDLE(handle)))
            if ctypes.WinDLL("ntdll").NtResumeProcess(wintypes.HANDLE(handle)):
                raise OSError("cannot resume a new process")
        finally:
            _winapi.CloseHandle(handle)

    def pids(self) -> list[int]:
        found = _ProcessIds()
        wanted = (ctypes.byref(found), ctypes.sizeof(found), None)
        _kernel.QueryInformationJobObject(self._handle, _PROCESS_IDS, *wanted)
        return list(found.ids[: found.listed])

    def terminate(self) -> None:
        _kernel.TerminateJobObject(self._handle, 1)

    def close(self) -> None:
        _kernel.CloseHandle(self._handle)


def open_folder_lock(folder: Path, *, create: bool) -> int:
    """Open a file to lock a folder by, as a folder itself cannot be locked."""
    return open_shared(folder / ".lock", os.O_CREAT if create else os.O_RDONLY)


def _retry(action: Callable[[], T]) -> T:
    """Retry, as a file that is being read, replaced or scanned is refused for a moment."""
    for _ in range(100):
        with suppress(PermissionError):
            return action()
        time.sleep(0.01)
    return action()


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.descriptor = open_folder_lock(path, create=True)

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def open(self, name: str) -> int:
        return _retry(lambda: open_shared(self._path / name, os.O_RDONLY))

    def create(self, name: str) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        return _retry(lambda: open_shared(self._path / name, flags))

    def rename(self, name: str, new_name: str) -> None:
        _retry(lambda: os.replace(self._path / name, self._path / new_name))

    def remove(self, name: str) -> None:
        # Another account's files stay until that account runs again.
        with suppress(FileNotFoundError, PermissionError):
            os.unlink(self._path / name)
