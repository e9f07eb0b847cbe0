"""The two files between matrixkit and a batch job, with both ends in one process."""

from contextlib import ExitStack, closing

import pytest

from matrixkit.backends.slurm import file_transport
from matrixkit.backends.slurm.file_transport import RESPONSES, FileTransport


@pytest.fixture
def folder(tmp_path):
    file_transport.create_files(tmp_path / "job")
    return tmp_path / "job"


@pytest.fixture
def ends(folder):
    with ExitStack() as stack:
        both = [FileTransport(folder, on_node=on_node) for on_node in (False, True)]
        for end in both:
            stack.enter_context(closing(end))
            stack.enter_context(end.wire).settimeout(5)
        yield both


def test_one_batch_waits_at_a_time_and_is_erased_once_read(folder, ends):
    login, node = ends
    for data in (b"first", b"second"):
        node.wire.sendall(data)
        node.exchange()
    assert b"second" not in (folder / RESPONSES).read_bytes()

    for data in (b"first", b"second"):
        assert login.exchange()
        assert login.wire.recv(100) == data
        assert (folder / RESPONSES).read_bytes() == b""
        node.exchange()


@pytest.mark.parametrize(
    "in_part",
    [
        lambda batch: batch[:-1],
        lambda batch: batch[:-4] + bytes(2) + batch[-2:],
        lambda batch: bytes(9),
    ],
    ids=["short", "hole", "blank"],
)
def test_a_batch_that_is_seen_only_in_part_is_left_for_later(folder, ends, in_part):
    login, node = ends
    node.wire.sendall(b"output")
    node.exchange()
    batch = (folder / RESPONSES).read_bytes()

    (folder / RESPONSES).write_bytes(in_part(batch))
    assert not login.exchange()
    (folder / RESPONSES).write_bytes(batch)
    assert login.exchange()
    assert login.wire.recv(100) == b"output"


def test_the_last_bytes_come_before_the_end(ends):
    login, node = ends
    node.wire.sendall(b"last")
    node.wire.close()
    node.exchange()
    login.exchange()
    assert (node.has_sent_all, login.has_received_all) == (True, True)
    assert login.wire.recv(100) == b"last"
