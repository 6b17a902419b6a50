"""Messages on a byte stream. A frame is a prefix, the blobs' sizes, a JSON header and the blobs."""

import functools
import io
import json
import os
import select
import struct
import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import get_args

from .messages import VERSION, Chain, Done, Message, Run, RunResult
from .records import from_plain, to_plain

MAX_HEADER_BYTES = 64 << 20
MAX_BLOBS = 1 << 16
MAX_BLOB_BYTES = 4 << 30
SECONDS = struct.Struct("<d")
SLOTS = struct.Struct("<3I")
"""The first slot to read, the first to write, and their number."""

_MAGIC = b"QRT"
_PREFIX = struct.Struct("<3sBII")
_BUFFER_BYTES = 1 << 16
_SPIN_SECONDS = 300e-6
_REPEATING = (Run, Chain, Done)
_MESSAGES = {kind.__name__: kind for kind in get_args(Message)}

Blob = bytes | bytearray | memoryview


class ProtocolError(Exception):
    """The other side sent something that is not a message of this version."""


def _encode_head(message: Message, sizes: tuple[int, ...]) -> bytes:
    header = {"type": type(message).__name__, **to_plain(message)}
    text = json.dumps(header, separators=(",", ":")).encode()
    prefix = _PREFIX.pack(_MAGIC, VERSION, len(text), len(sizes))
    return prefix + struct.pack(f"<{len(sizes)}Q", *sizes) + text


def _decode_head(head: bytes, count: int) -> tuple[Message, tuple[int, ...]]:
    try:
        header = json.loads(head[8 * count :].decode())
        name = header.pop("type", None) if isinstance(header, dict) else None
        if name not in _MESSAGES:
            raise ProtocolError(f"it sent the unknown message {name!r:.80}")
        return from_plain(_MESSAGES[name], header), struct.unpack_from(f"<{count}Q", head)
    except (ValueError, TypeError, RecursionError) as error:
        raise ProtocolError(f"it sent a malformed message ({error})") from None


# One inference has the same headers as the last, so a warm call does no work on JSON.
_encode_repeated_head: Callable[..., bytes] = functools.lru_cache(maxsize=64)(_encode_head)
_decode_repeated_head = functools.lru_cache(maxsize=64)(_decode_head)


def encode(message: Message, blobs: Sequence[Blob] = ()) -> list[Blob]:
    """Return the pieces of a frame. Large blobs are not copied."""
    sizes = tuple(map(len, blobs))
    repeats = type(message) in _REPEATING or (type(message) is RunResult and not message.events)
    head = (_encode_repeated_head if repeats else _encode_head)(message, sizes)
    return [b"".join((head, *blobs))] if sum(sizes) < _BUFFER_BYTES else [head, *blobs]


class FrameReader:
    """Reads frames with `read_into`, which fills the start of a buffer and returns the count."""

    def __init__(self, read_into: Callable[[memoryview], int]) -> None:
        self._read_into = read_into
        self._bytes = bytearray(_BUFFER_BYTES)
        self._buffer = memoryview(self._bytes)
        self._start = self._end = 0
        self._last: tuple[bytes, Message, tuple[int, ...]] = (b"", Done(), ())
        self.peer_version: int | None = None
        """The version of the other side's last frame."""

    def read(self, max_blob_bytes: int = MAX_BLOB_BYTES) -> tuple[Message, list[bytearray]]:
        """Read a message, which must not be changed, and its blobs. Raises EOFError at the end."""
        if self._start == self._end:
            self._start, self._end = 0, self._read_into(self._buffer)
            if not self._end:
                raise EOFError
        head, message, sizes = self._last
        if head and self._bytes.startswith(head, self._start, self._end):
            self._start += len(head)
        else:
            _, message, sizes = self._last = self._read_head()
        if sum(sizes) > max_blob_bytes:
            raise ProtocolError(
                f"it announced {sum(sizes)} bytes where at most {max_blob_bytes} were expected"
            )
        return message, list(map(self._take, sizes))

    def _read_head(self) -> tuple[bytes, Message, tuple[int, ...]]:
        prefix = bytes(self._take(_PREFIX.size))
        magic, version, header_size, count = _PREFIX.unpack(prefix)
        if magic != _MAGIC:
            stray = (prefix + self._buffer[self._start : self._end])[:80]
            raise ProtocolError(f"it sent {stray!r} where a frame should start")
        self.peer_version = version
        if version != VERSION:
            raise ProtocolError("it speaks another version")
        if header_size > MAX_HEADER_BYTES or count > MAX_BLOBS:
            raise ProtocolError(f"it announced a header of {header_size} bytes and {count} blobs")
        decode = _decode_repeated_head if header_size < _BUFFER_BYTES else _decode_head
        rest = bytes(self._take(8 * count + header_size))
        return prefix + rest, *decode(rest, count)

    def _take(self, size: int) -> bytearray:
        start = self._start
        if start + size <= self._end:
            self._start += size
            return self._bytes[start : start + size]
        ready, self._start = self._buffer[start : self._end], self._end
        buffered = len(ready)
        data = bytearray(size)
        rest = memoryview(data)
        rest[:buffered] = ready
        while buffered < size:
            received = self._read_into(rest[buffered:])
            if not received:
                raise EOFError
            buffered += received
        return data


class Pipes:
    """One end of the two pipes between a worker and the process that started it."""

    def __init__(self, incoming: io.FileIO, outgoing: io.FileIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        if sys.platform != "win32":
            self._arrival = select.poll()
            self._arrival.register(incoming, select.POLLIN)

    def read_into(self, buffer: memoryview) -> int:
        if sys.platform != "win32":
            # Spin for a moment before sleeping: waking takes as long as a small graph.
            end = perf_counter() + _SPIN_SECONDS
            while not self._arrival.poll(0) and perf_counter() < end:
                os.sched_yield()
        return self._incoming.readinto(buffer)

    def write(self, pieces: Sequence[Blob]) -> None:
        for piece in pieces:
            while (sent := self._outgoing.write(piece)) < len(piece):
                piece = memoryview(piece)[sent:]
