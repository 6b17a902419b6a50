"""Frames on a byte stream: a prefix, the sizes of the blobs, a JSON header, then the blobs."""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any

MOST_HEADER_BYTES = 64 << 20
MOST_BLOBS = 1 << 16
MOST_BLOB_BYTES = 4 << 30

_MAGIC = b"QRT1"
_PREFIX = struct.Struct("<4sII")
_BUFFER_BYTES = 1 << 16

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode


class ProtocolError(Exception):
    """The other side sent something that is not a frame."""


Header = dict[str, Any]
Blob = bytes | bytearray | memoryview
SECONDS = struct.Struct("<d")
"""A time travels as a blob, which keeps the header the same from one inference to the next."""


def head_of(header: Header, sizes: Sequence[int]) -> bytes:
    """All of a frame but its blobs."""
    text = _to_json(header).encode()
    return struct.pack(f"<4sII{len(sizes)}Q", _MAGIC, len(text), len(sizes), *sizes) + text


@functools.lru_cache(maxsize=16)
def _empty_head(sizes: tuple[int, ...]) -> bytes:
    return head_of({}, sizes)


def encode(header: Header | bytes, blobs: Sequence[Blob] = ()) -> list[bytes | memoryview]:
    """The pieces to send. `header` may be a ready head; large blobs are not copied."""
    sizes = tuple(map(len, blobs))
    if not isinstance(header, bytes):
        header = head_of(header, sizes) if header else _empty_head(sizes)
    if sum(sizes) < _BUFFER_BYTES:
        return [b"".join((header, *blobs))]
    return [header, *(memoryview(blob) for blob in blobs)]


class FrameReader:
    """`read_into` fills the start of a buffer and returns the count, or 0 at the end."""

    def __init__(self, read_into: Callable[[memoryview], int]) -> None:
        self._read_into = read_into
        self._bytes = bytearray(_BUFFER_BYTES)
        self._buffer = memoryview(self._bytes)
        self._start = self._end = 0
        self._last: tuple[bytes, Header, Sequence[int]] | None = None

    def read(self, most_blob_bytes: int = MOST_BLOB_BYTES) -> tuple[Header, list[bytearray]]:
        """The next frame, whose header must not be changed. Raises EOFError at the end."""
        self._refill_if_empty()
        last, start = self._last, self._start
        if last and self._bytes.startswith(last[0], start, self._end):
            self._start += len(last[0])
        else:
            last = self._last = self._read_head()
        _, header, sizes = last
        if sum(sizes) > most_blob_bytes:
            raise ProtocolError(
                f"it announced {sum(sizes)} bytes where at most {most_blob_bytes} were expected"
            )
        return header, list(map(self._take, sizes))

    def _read_head(self) -> tuple[bytes, Header, Sequence[int]]:
        prefix = self._take(_PREFIX.size)
        magic, header_size, count = _PREFIX.unpack(prefix)
        if magic != _MAGIC:
            stray = bytes(prefix + self._buffer[self._start : self._end])[:80]
            raise ProtocolError(f"it sent {stray!r} where a frame should start")
        if header_size > MOST_HEADER_BYTES or count > MOST_BLOBS:
            raise ProtocolError(f"it announced a header of {header_size} bytes and {count} blobs")
        sizes, text = self._take(8 * count), self._take(header_size)
        try:
            header = _from_json(text.decode())[0]
        except (ValueError, RecursionError) as error:
            raise ProtocolError(f"its header is not JSON ({error})") from None
        if not isinstance(header, dict):
            raise ProtocolError("its header is not a JSON object")
        return bytes(prefix + sizes + text), header, struct.unpack(f"<{count}Q", sizes)

    def _refill_if_empty(self) -> None:
        if self._start == self._end:
            self._start, self._end = 0, self._read_into(self._buffer)
            if not self._end:
                raise EOFError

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
