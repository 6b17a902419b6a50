"""Memory that the host and a local worker both map. It has no name on disk to leave behind."""

import ctypes
import itertools
import mmap
import os
import sys
from collections.abc import Iterable

AVAILABLE = sys.platform in ("linux", "win32")
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1
_serials = itertools.count()


def compute_offsets(sizes: Iterable[int]) -> list[int]:
    """Return where each of these tensors starts, and lastly where they end."""
    return [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]


def get_address(buffer: bytearray | memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer)) if len(buffer) else 0


def _create_memory_file() -> int:
    """Call `memfd_create`, which Conda's Pythons, built for an old C library, lack in `os`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"qairt", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedMemory:
    """Memory that the host creates without `name`, and the worker maps by the host's `name`."""

    def __init__(self, size: int, name: str | None = None) -> None:
        self.size = size
        if sys.platform == "win32":
            self.name = name or f"qairt-{os.getpid()}-{next(_serials)}-{os.urandom(8).hex()}"
            self._map = mmap.mmap(-1, size, tagname=self.name)
        elif sys.platform == "linux":
            if name is None:
                self._file = os.fdopen(_create_memory_file(), "r+b", buffering=0)
                self._file.truncate(size)
                # Descriptor numbers come again; the serial keeps names apart.
                name = f"/proc/{os.getpid()}/fd/{self._file.fileno()}#{next(_serials)}"
            else:
                self._file = os.fdopen(os.open(name.split("#")[0], os.O_RDWR), "r+b", buffering=0)
            self.name = name
            self._map = mmap.mmap(self._file.fileno(), size)
        self.view = memoryview(self._map)
        self.address = get_address(self._map)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
