"""The adb server's wire protocol: requests, the device list, shell v2 and sync.

Every length that the other side states is checked before anything is read.
"""

import re
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qairt._targets.remote.transport import to_printable

STDIN, STDOUT, STDERR, EXIT, CLOSE_STDIN = range(5)
MAX_SHELL_PACKET = 1 << 20
MAX_SYNC_PACKET = 64 << 10
_MAX_REQUEST_BYTES = 0xFFFF
_REGULAR_FILE = 0o100600

_SHELL_HEADER = struct.Struct("<BI")
_SYNC_HEADER = struct.Struct("<4sI")
_STATES = (
    "device|offline|unauthorized|authorizing|connecting|no permissions|bootloader|recovery|"
    "rescue|sideload|host|detached|unknown"
)
_LISTED_DEVICE = re.compile(rf"(\S.{{0,255}}?)\s{{1,32}}({_STATES})(?: (.*))?")


class RefusedError(Exception):
    """The server or the device answered FAIL, with this reason."""


class ListedDevice(NamedTuple):
    """One line of `adb devices -l`."""

    serial: str
    state: str
    model: str | None


def parse_devices(listing: str) -> list[ListedDevice]:
    """Read the reply to `host:devices-l`."""
    devices = []
    for line in listing.splitlines():
        if listed := _LISTED_DEVICE.fullmatch(line.rstrip()):
            model = re.search(r"\bmodel:(\S+)", listed[3] or "")
            devices.append(ListedDevice(listed[1], listed[2], model[1] if model else None))
    return devices


def make_shell_packet(kind: int, data: bytes = b"") -> bytes:
    return _SHELL_HEADER.pack(kind, len(data)) + data


def take_shell_packet(received: bytearray) -> tuple[int, bytes] | None:
    """Remove and return the first packet, if all of it has arrived."""
    if len(received) < _SHELL_HEADER.size:
        return None
    kind, size = _SHELL_HEADER.unpack_from(received)
    is_output = kind in (STDOUT, STDERR) and size <= MAX_SHELL_PACKET
    if not is_output and (kind, size) != (EXIT, 1):
        raise ConnectionError(f"it sent a malformed packet (kind {kind}, {size} bytes)")
    end = _SHELL_HEADER.size + size
    if len(received) < end:
        return None
    data = bytes(received[_SHELL_HEADER.size : end])
    del received[:end]
    return kind, data


class Connection:
    """One socket to the server, which serves one request or one device service."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected

    def close(self) -> None:
        self.socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self.socket.recv(size - len(data))):
                raise ConnectionError("the connection closed")
            data += piece
        return bytes(data)

    def read_text(self) -> str:
        length = self._read(4)
        if not re.fullmatch(rb"[0-9a-fA-F]{4}", length):
            raise ConnectionError(f"it sent {length!r} for a length, which adb does not")
        return to_printable(self._read(int(length, 16)))

    def request(self, service: str) -> None:
        encoded = service.encode()
        if len(encoded) > _MAX_REQUEST_BYTES:
            raise RefusedError(f"a request of {len(encoded):,} bytes is too long for adb")
        self.socket.sendall(b"%04x%s" % (len(encoded), encoded))
        answer = self._read(4)
        if answer == b"FAIL":
            raise RefusedError(self.read_text())
        if answer != b"OKAY":
            raise ConnectionError(f"it answered {answer!r}, which adb does not")

    def _send_sync(self, kind: bytes, data: bytes) -> None:
        self.socket.sendall(_SYNC_HEADER.pack(kind, len(data)) + data)

    def _read_sync(self, *expected: bytes) -> tuple[bytes, int]:
        kind, size = _SYNC_HEADER.unpack(self._read(_SYNC_HEADER.size))
        if kind not in (*expected, b"FAIL") or (kind != b"DONE" and size > MAX_SYNC_PACKET):
            raise ConnectionError(f"it sent a malformed packet ({kind!r}, {size} bytes)")
        if kind == b"FAIL":
            raise RefusedError(to_printable(self._read(size)))
        return kind, size

    def push(self, chunks: Iterable[bytes], path: str, modified: int) -> None:
        try:
            self._send_sync(b"SEND", f"{path},{_REGULAR_FILE}".encode())
            for chunk in chunks:
                for start in range(0, len(chunk), MAX_SYNC_PACKET):
                    self._send_sync(b"DATA", chunk[start : start + MAX_SYNC_PACKET])
            self.socket.sendall(_SYNC_HEADER.pack(b"DONE", modified))
        except ConnectionError:
            # A device that gives up early has sent its reason first.
            self._read_sync()
        self._read_sync(b"OKAY")

    def pull(self, path: str) -> Iterator[bytes]:
        self._send_sync(b"RECV", path.encode())
        while True:
            kind, size = self._read_sync(b"DATA", b"DONE")
            if kind == b"DONE":
                return
            if size == 0:
                raise ConnectionError("it sent an empty packet of data")
            yield self._read(size)
