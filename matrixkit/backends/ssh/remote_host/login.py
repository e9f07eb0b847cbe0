"""What each SSH login runs: it starts the agent if asked to, then joins its own streams to it.

This file arrives on standard input, followed by one line of JSON and the agent's code. It imports
nothing of matrixkit's, and any Python from 3.6 on can read it, if only to say that it is too old.
"""

import fcntl
import io
import json
import os
import shutil
import socket
import sys
import threading
import zipfile

OLDEST_PYTHON = (3, 9)
# A login's exit status when the agent has let go of it, and has not removed its own folder.
FOLDER_IS_LEFT = 3


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    folder = request["folder"]
    if sys.version_info < OLDEST_PYTHON:
        _answer(folder, "old {}.{}".format(*sys.version_info))
        return
    if request["code"]:
        _start_agent(folder, sys.stdin.buffer.read(request["code"]), request["reconnect_timeout"])
    agent = socket.socket(socket.AF_UNIX)
    try:
        # Once an agent has left, anyone can make a folder of that name.
        if os.lstat(folder).st_uid != os.getuid():
            raise FileNotFoundError
        agent.connect(os.path.join(folder, "link"))
    except OSError:
        _answer(folder, "gone")
        return
    _answer(folder, "ready")
    threading.Thread(target=_copy, args=(0, agent.fileno(), folder), daemon=True).start()
    _copy(agent.fileno(), 1, folder)


def _answer(folder: str, word: str) -> None:
    """Answer after the folder's name, which tells it from what the login shell prints."""
    os.write(1, f"{folder} {word}\n".encode())


def _copy(source: int, target: int, folder: str) -> None:
    """Copy one direction to its end, which ends the login."""
    try:
        for data in iter(lambda: os.read(source, 1 << 18), b""):
            while data:
                data = data[os.write(target, data) :]
    finally:
        os._exit(FOLDER_IS_LEFT if os.path.exists(folder) else 0)


def _start_agent(folder: str, code: bytes, reconnect_timeout: float) -> None:
    os.mkdir(folder, 0o700)
    try:
        # Held by the agent and by all its jobs, so it is free only when nothing of them is left.
        lock = os.open(folder, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        with zipfile.ZipFile(io.BytesIO(code)) as archive:
            archive.extractall(folder)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(os.path.join(folder, "link"))
        listener.listen()
        # Imported while errors can still be seen.
        sys.path.append(folder)
        from matrixkit.backends.ssh.remote_host.agent import Agent

        agent = Agent(folder, lock)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    if os.fork():
        os.close(lock)
        listener.close()
        return
    try:
        os.setsid()
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)
        agent.serve(listener, reconnect_timeout)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
