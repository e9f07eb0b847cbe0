"""Keeping a job's unmasked output unreadable on its way through the shared file system."""

from __future__ import annotations

import hashlib

KEY_BYTES = 32
_BLOCK = 16 << 10


def apply_keystream(key: bytes, offset: int, data: bytes) -> bytes:
    """Encrypt or decrypt the data that lies at `offset` in a stream. A key serves one stream.

    The keystream is SHAKE-128 in counter mode, since the standard library has no cipher.
    """
    if not data:
        return data
    first, skipped = divmod(offset, _BLOCK)
    last = (offset + len(data) - 1) // _BLOCK
    blocks = [
        hashlib.shake_128(key + number.to_bytes(8, "big")).digest(_BLOCK)
        for number in range(first, last + 1)
    ]
    keystream = b"".join(blocks)[skipped : skipped + len(data)]
    mixed = int.from_bytes(data, "little") ^ int.from_bytes(keystream, "little")
    return mixed.to_bytes(len(data), "little")
