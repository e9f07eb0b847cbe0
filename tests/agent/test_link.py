"""Channels over a wire that keeps breaking."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import pytest
from support.checkout import TIMEOUT, wait_for

from matrixkit.agent.link import Link


class Pair:
    def __init__(self):
        self._accepted = SimpleQueue()
        self.near, self.far = Link(), Link(self._accept)

    def _accept(self, purpose):
        ours, theirs = socket.socketpair()
        self._accepted.put((purpose, ours))
        return theirs

    def connect(self, carrying=None):
        """With `carrying`, the wire breaks once that many bytes have gone either way."""
        near, far = socket.socketpair(), socket.socketpair()
        for source, target in ((near[1], far[1]), (far[1], near[1])):
            threading.Thread(target=_carry, args=(source, target, carrying), daemon=True).start()
        self.far.attach(far[0])
        return self.near.attach(near[0])

    def channel(self):
        ours, theirs = socket.socketpair()
        self.near.open("test", theirs)
        purpose, other = self._accepted.get(timeout=TIMEOUT)
        assert purpose == "test"
        for end in (ours, other):
            end.settimeout(TIMEOUT)
        return ours, other


def _carry(source, target, left):
    with suppress(OSError):
        while left != 0 and (data := source.recv(min(left or 1 << 16, 1 << 16))):
            target.sendall(data)
            left = left and left - len(data)
    for end in (source, target):
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


def say(end, data):
    end.sendall(data)
    end.shutdown(socket.SHUT_WR)


def hear(end):
    return b"".join(iter(lambda: end.recv(1 << 20), b""))


@pytest.fixture
def pair():
    made = Pair()
    yield made
    made.near.close()
    made.far.close()


def test_every_byte_arrives_once_and_in_order_wherever_the_wire_breaks(pair):
    chance = random.Random(1)
    pair.connect()
    ends = [end for _ in range(3) for end in pair.channel()]
    texts = [chance.randbytes(3_000_000) for _ in ends]
    breaks = 0
    with ThreadPoolExecutor(2 * len(ends)) as threads:
        heard = [threads.submit(hear, end) for end in ends]
        for end, text in zip(ends, texts, strict=True):
            threads.submit(say, end, text)
        while not all(each.done() for each in heard):
            pair.connect(chance.choice([1, 20, 29, 70_000, 400_000])).wait(0.2)
            breaks += 1
    assert [each.result() for each in heard] == [texts[n ^ 1] for n in range(len(ends))]
    assert breaks > 10


def test_a_channel_that_nobody_reads_fills_up_and_holds_up_no_other(pair):
    pair.connect()
    (writer, _unread), (near, far) = pair.channel(), pair.channel()
    writer.settimeout(0.5)
    with pytest.raises(TimeoutError):
        writer.sendall(bytes(8 << 20))
    say(near, b"still moving")
    assert hear(far) == b"still moving"


def test_a_writer_learns_that_its_reader_has_gone(pair):
    pair.connect()
    near, far = pair.channel()
    far.close()
    with pytest.raises((BrokenPipeError, ConnectionResetError)):
        near.sendall(bytes(8 << 20))


def test_closing_ends_every_channel_and_later_ones_too(pair):
    pair.connect()
    near, _far = pair.channel()
    pair.near.close()
    late, theirs = socket.socketpair()
    pair.near.open("test", theirs)
    assert (hear(near), hear(late)) == (b"", b"")


def test_the_clock_stands_still_during_an_outage(pair):
    wait_for(lambda: pair.near.silence > 1.2)
    stopped = pair.near.clock()
    wait_for(lambda: pair.near.silence > 1.4)
    assert pair.near.clock() == stopped
    pair.connect()
    wait_for(lambda: pair.near.clock() > stopped)
