"""Our folder on a device. Each set of files lies in a subfolder named after its content.

A set is gathered under `tmp/`, checked by SHA-256 and then renamed, so it is whole or absent.
To make room for it, the sets longest unused are evicted, unless a process has pinned them.
"""

import contextlib
import hashlib
import logging
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

from qairt._core.digests import digest_bytes, digest_file
from qairt._core.errors import ArgumentError, DeviceError
from qairt._targets.remote.pins import PinnedPath, Pins, split_into_batches
from qairt._targets.remote.transport import COMMAND_SECONDS, Transport

Content: TypeAlias = Path | bytes

_READ_BYTES = 1 << 20
_MIN_BYTES_PER_SECOND = 2 << 20
_SET = re.compile(r"([0-9]{1,12}) ([0-9a-f]{24})")
_log = logging.getLogger("qairt.device")


def read_chunks(content: Content) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open("rb") as file:
        yield from iter(lambda: file.read(_READ_BYTES), b"")


def _measure(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _digest(content: Content) -> str:
    return digest_bytes(content) if isinstance(content, bytes) else digest_file(content)


def _make_key(*parts: str) -> str:
    return digest_bytes("/".join(parts).encode())[:24]


class Usage(NamedTuple):
    """What a device holds for us."""

    sizes: dict[str, int]
    """The bytes of each set, the last used first."""
    pinned: set[str]

    @property
    def total(self) -> int:
        return sum(self.sizes.values())


class Store:
    """Our folder on a device, which is made or found on construction. `limit` is in bytes."""

    def __init__(self, transport: Transport, parent: str | None, pins: Pins, limit: int) -> None:
        self._transport, self._shell = transport, transport.shell
        self._pins, self.limit = pins, limit
        claim = transport.check(self._shell.claim_folder(parent), "make a private folder")
        self.root = "".join(claim.values("folder")[-1:])
        if "/qairt-device-" not in self.root or set(self.root[2:]) & set(":;,"):
            raise DeviceError(
                f"The folder {self.root!r} on {transport.label} cannot be used: library search "
                "paths are split at ':', ';' and ','. Set QAIRT_DEVICE_DIR to another one."
            )

    @contextlib.contextmanager
    def make_scratch(self) -> Iterator[str]:
        """A new, empty folder that is removed afterwards."""
        folder = f"{self.root}/tmp/{secrets.token_hex(8)}"
        self._transport.check(self._shell.make_folder(folder), f"make {folder}")
        try:
            yield folder
        finally:
            self._transport.tidy(self._shell.remove(folder))

    def deploy(self, files: Mapping[str, Content]) -> dict[str, str]:
        """Put the files in one folder under these names, if they are not there.

        Gives their paths. The files are not evicted while one of those objects is kept.
        """
        for name in files:
            if not name.isprintable() or name in ("", ".", "..") or set(name) & set("/\\"):
                raise ArgumentError(f"The file {name!r} cannot be sent to a device. Rename it.")
        digests = {name: _digest(files[name]) for name in sorted(files)}
        key = _make_key(*(part for entry in digests.items() for part in entry))
        folder, pin = f"{self.root}/{key}", self._pins.add(self.root, key)
        expected = Counter(["0", *(str(size) for size in map(_measure, files.values()) if size)])
        found = Counter(self._transport.run(self._shell.list_sizes(folder)).values("size"))
        if not expected <= found:
            if found:
                self._transport.check(self._shell.remove(folder), f"remove the damaged {folder}")
            self._make_room(sum(map(_measure, files.values())))
            with self.make_scratch() as partial:
                for name, digest in digests.items():
                    self._place(files[name], digest, partial, name)
                self._transport.check(self._shell.publish(partial, folder), f"make {folder}")
        return {name: PinnedPath.make(f"{folder}/{name}", pin) for name in files}

    def measure_usage(self) -> Usage:
        listing = self._transport.check(self._shell.list_sets(self.root), f"list {self.root}")
        # Only what has the name of a set is ours to remove.
        sets = filter(None, map(_SET.fullmatch, listing.values("set")))
        pinned = {pin.partition(".")[0] for pin in listing.values("pin")}
        return Usage({each[2]: int(each[1]) << 10 for each in sets}, pinned)

    def _make_room(self, size: int) -> None:
        usage, evicted = self.measure_usage(), []
        excess = usage.total + size - self.limit
        for key in reversed(usage.sizes):
            if excess > 0 and key not in usage.pinned:
                evicted.append(key)
                excess -= usage.sizes[key]
        self._evict(evicted)

    def _evict(self, keys: Iterable[str]) -> None:
        for batch in split_into_batches(keys):
            self._transport.check(self._shell.evict(self.root, batch), f"make room in {self.root}")

    def _place(self, content: Content, digest: str, folder: str, name: str) -> None:
        path, size, tag = f"{folder}/{name}", _measure(content), f".{_make_key(name, digest)}"
        seconds = COMMAND_SECONDS + size / _MIN_BYTES_PER_SECOND

        def is_whole() -> bool:
            stated = self._transport.run(self._shell.digest(folder, name, tag), seconds)
            if stated.values("sha256") != [""]:
                return [line[:64].lower() for line in stated.values("sha256")] == [digest]
            # The device has no sha256sum.
            read_back = hashlib.sha256()
            for chunk in self._transport.download(path, size):
                read_back.update(chunk)
            return read_back.hexdigest() == digest

        self._transport.run(self._shell.copy_known(self.root, tag, name, folder), seconds)
        if is_whole():
            return
        _log.info("Sending %s (%d bytes) to %s", name, size, self._transport.label)
        self._transport.upload(read_chunks(content), path)
        if not is_whole():
            raise DeviceError(
                f"{name} arrived damaged on {self._transport.label}: its SHA-256 is not the "
                "original's, so it was removed. Check the cable and the device's storage, and "
                "call again."
            )

    def clean(self) -> tuple[int, int]:
        """Remove all that no other process uses. Gives the bytes freed, and those kept."""
        self._pins.release()
        before = self.measure_usage()
        self._evict(before.sizes.keys() - before.pinned)
        after = self.measure_usage()
        if not (after.pinned or after.sizes):
            self._transport.check(self._shell.remove(self.root), f"remove {self.root}")
        return before.total - after.total, after.total


class InPlaceStore(Store):
    """The store of this machine, whose files are used where they are."""

    def deploy(self, files: Mapping[str, Content]) -> dict[str, str]:
        paths = {name: file for name, file in files.items() if isinstance(file, Path)}
        if len(paths) < len(files):
            return super().deploy(files)
        return {name: path.absolute().as_posix() for name, path in paths.items()}
