"""Remote calls between two ends of a link in one process."""

import errno
import json
import socket
import struct
import threading
import traceback
from contextlib import closing
from pathlib import Path

import pytest

from matrixkit.agent import rpc
from matrixkit.agent.link import Link
from matrixkit.agent.processes import ProcessInfo
from matrixkit.backends.remote import wire
from matrixkit.backends.slurm.client import SubmitLimitError
from matrixkit.executors.file_times import StepOutdatedError
from matrixkit.executors.protocol import Exit
from matrixkit.model.errors import BuildError, ExitCode, MachineError, UnavailableError


class Service:
    error = None

    def echo(self, value):
        return value

    def fail(self):
        raise self.error

    def unsendable(self):
        return object()

    def count(self, channel, most):
        for number in range(most):
            channel.send(b"%d" % number)
        channel.send(b"")
        return "done"

    def unlisted(self):
        raise AssertionError("it was called")


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def server(service):
    server = rpc.Server()
    server.expose("test", service, calls=["echo", "fail", "unsendable"], streams=["count"])
    return server


@pytest.fixture
def link(server):
    with closing(Link()) as ours, closing(Link(server.accept)) as theirs:
        for end, socket_ in zip((ours, theirs), socket.socketpair(), strict=True):
            end.attach(socket_)
        yield ours


@pytest.fixture
def notes():
    return []


@pytest.fixture
def client(link, notes):
    return rpc.Client(link, lambda: ConnectionError("lost"), notes.append)


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, (2.5, None), {"b"}], "path": Path("/x"), "odd": "\udcff\0é"},
        ["list", "Path"],
        Exit(3, problem="why"),
        ProcessInfo(1, 0, "S", "sh -c", "sh"),
        "long" * 100_000,
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_arrive_as_they_left(client, value):
    echoed = client.call("test.echo", value)
    assert (type(echoed), echoed) == (type(value), value)


def test_a_note_comes_before_the_response(client, server, notes):
    server.expose("server", server, calls=["note"])
    assert client.call("server.note", "warning: é") is None
    assert notes == ["warning: é"]


def test_a_stream_ends_with_its_response(client):
    with client.stream("test.count", 3) as channel:
        assert (list(channel.chunks()), channel.receive()) == ([b"0", b"1", b"2"], "done")


@pytest.mark.parametrize(
    "error",
    [
        StepOutdatedError("key 1.000"),
        MachineError("problem", "fix", cause="disk", transient=True),
        UnavailableError("problem", cause="daemon"),
        BuildError("step: words", "fix", detail="words"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_keeps_its_class_and_fields(client, service, error):
    assert type(error) in wire._ERRORS
    service.error = error
    with pytest.raises(type(error)) as raised:
        client.call("test.fail")
    assert type(raised.value) is type(error)
    assert (vars(raised.value), str(raised.value)) == (vars(error), str(error))


def test_an_unlisted_subclass_arrives_as_its_base(client, service):
    service.error = SubmitLimitError("problem", cause="slurm")
    with pytest.raises(MachineError) as raised:
        client.call("test.fail")
    assert (type(raised.value), raised.value.cause) == (MachineError, "slurm")


def test_an_error_sets_neither_our_exit_status_nor_a_log_to_show(client, service):
    service.error = MachineError("problem", cause="host")
    service.error.exit_code, service.error.log = 0, "../other"
    with pytest.raises(MachineError) as raised:
        client.call("test.fail")
    assert (raised.value.exit_code, raised.value.log) == (ExitCode.NO_VERDICT, None)


def test_a_file_error_keeps_its_number_and_path(client, service):
    service.error = FileNotFoundError(errno.ENOENT, "No such file", Path("/x"))
    with pytest.raises(FileNotFoundError, match="No such file: '/x'"):
        client.call("test.fail")


def test_a_crash_comes_with_its_traceback(client, service):
    service.error = ZeroDivisionError("planted")
    with pytest.raises(rpc.RemoteCrashError, match="ZeroDivisionError: planted") as raised:
        client.call("test.fail")
    assert "in fail\n    raise self.error" in "".join(traceback.format_exception(raised.value))


def test_a_crash_on_another_thread_answers_the_next_call(client, server, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", server.keep_crash)
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    with pytest.raises(rpc.RemoteCrashError, match="ZeroDivisionError"):
        client.call("test.echo", 1)


@pytest.mark.parametrize("method", ["test.unlisted", "test.__init__", "other.echo"])
def test_only_listed_methods_can_be_called(client, method):
    with pytest.raises(rpc.RemoteCrashError, match="may not be called"):
        client.call(method)


def test_only_registered_types_are_sent(client):
    with pytest.raises(TypeError, match="object is not registered"):
        client.call("test.echo", object())
    with pytest.raises(rpc.RemoteCrashError, match="object is not registered"):
        client.call("test.unsendable")


def test_only_registered_types_are_received():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        body = json.dumps(["Fraction", 1, 2]).encode()
        theirs.sendall(struct.pack(">cI", b"j", len(body)) + body)
        with pytest.raises(TypeError, match="Fraction is not registered"):
            rpc.Channel(ours).receive()


def test_a_closed_link_is_a_loss_and_never_a_result(client, link):
    link.close()
    with pytest.raises(ConnectionError, match="lost"):
        client.call("test.echo", 1)
    assert client.try_call("test.echo", 1) is None
    client.notify("test.echo", 1)
