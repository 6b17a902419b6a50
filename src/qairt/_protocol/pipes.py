"""Both ends of the pipes between a host and its worker."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterable
from time import perf_counter

_WAKEFUL_SECONDS = 300e-6


def eager_reader(pipe: io.FileIO) -> Callable[[memoryview], int]:
    """Looks out for data for a moment before it sleeps: waking takes as long as a small graph."""
    if sys.platform == "win32":
        return pipe.readinto
    import select

    arrival = select.poll()
    arrival.register(pipe, select.POLLIN)

    def read_into(buffer: memoryview) -> int:
        end = perf_counter() + _WAKEFUL_SECONDS
        while not arrival.poll(0) and perf_counter() < end:
            os.sched_yield()
        return pipe.readinto(buffer)

    return read_into


def write_all(pipe: io.FileIO, pieces: Iterable[bytes | memoryview]) -> None:
    for piece in pieces:
        while (sent := pipe.write(piece)) < len(piece):
            piece = memoryview(piece)[sent:]
