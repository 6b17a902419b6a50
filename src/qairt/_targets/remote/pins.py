"""Tells a device which sets of files this process uses, so that no process evicts them.

A pin is the file `pins/<set>.<holder>`. The holder is an idle shell on the device that ends with
our connection, so the pins of a process that was killed count for nothing.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Self

from qairt._targets.remote.transport import Process, Transport

# A command line on Windows is short.
_AT_ONCE = 30


class Pin:
    """Keeps a set of files on the device for as long as something refers to it."""


class PinnedPath(str):
    """A path on a device, whose file is not evicted while this object lives."""

    _pin: Pin

    @classmethod
    def make(cls, path: str, pin: Pin) -> Self:
        made = cls(path)
        made._pin = pin
        return made


def split_into_batches(names: Iterable[str]) -> Iterator[list[str]]:
    ordered = sorted(names)
    return (ordered[start : start + _AT_ONCE] for start in range(0, len(ordered), _AT_ONCE))


class Pins:
    """This process's pins on one device. Those that were let go are removed with the next."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._live: weakref.WeakValueDictionary[str, Pin] = weakref.WeakValueDictionary()
        self._inherited: list[Process | None] = []
        self._reset()

    def _reset(self) -> None:
        self._owner, self._lock = os.getpid(), threading.RLock()
        self._holder: Process | None = None
        self._stated: set[str] = set()

    def add(self, root: str, key: str) -> Pin:
        if self._owner != os.getpid():
            # Finalizing a parent's holder in a forked child could end it.
            self._inherited.append(self._holder)
            self._reset()
        with self._lock:
            pin = self._live.setdefault(key, Pin())
            if not self._state(root, key):
                self.release()
                self._state(root, key)
            return pin

    def _state(self, root: str, key: str) -> bool:
        """Bring the device's pins up to date. Returns False if their holder has ended."""
        transport, shell = self._transport, self._transport.shell
        self._holder = self._holder or transport.start(shell.idle())
        live, holder = set(self._live), self._holder.id
        for keys in split_into_batches(self._stated - live):
            transport.run(shell.unpin(root, holder, keys))
        self._stated &= live
        # The new one comes even if it is known, since the folder may have been removed.
        for keys in split_into_batches(live - self._stated | {key}):
            reply = transport.check(shell.pin(root, holder, keys), f"write to {root}")
            if not reply.values("holder"):
                return False
            self._stated.update(keys)
        return True

    def release(self) -> None:
        """End all the pins, until the next is added."""
        with self._lock:
            holder, self._holder, self._stated = self._holder, None, set()
            if holder is not None and self._owner == os.getpid():
                holder.close()
