"""Keeps conversions and compilations on disk, by a key made of everything that decides them.

An entry is a folder that appears whole, by a rename, and never changes afterwards but for its
notes. A process that uses one keeps its index file open and locked, which saves it from eviction.
"""

import atexit
import contextlib
import errno
import functools
import importlib.util
import json
import os
import shutil
import sys
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from qairt._core.atomic import rename_patiently, replace_atomically, write_atomically
from qairt._core.digests import digest_bytes, find_cache_folder, make_stamp
from qairt._core.errors import ArgumentError, CompileError, ExecutionError, QairtError, warn
from qairt._protocol.scratch import find_scratch_parent
from qairt._version import __version__

DEFAULT_LIMIT_GB = 20.0
_INDEX = "entry"
_FULL_DISK_BYTES = 1 << 20
_PACKAGE = Path(__file__).parents[1]
_SOURCES = (".py", ".csv", ".onnx")
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)

_unswept_bytes: dict[Path, int] = {}


class Entry:
    """A folder in the cache, with the `facts` that its builder returned.

    Its files are held open, and written again if the cache is cleared while this object lives.
    """

    def __init__(self, folder: Path, facts: dict[str, Any], files: dict[str, BinaryIO]) -> None:
        self.key, self.facts, self._folder, self._files = folder.name, facts, folder, files
        self._restoring = threading.Lock()
        weakref.finalize(self, _close_all, files)

    @property
    def folder(self) -> Path:
        with self._restoring:
            # The index comes last, since it declares the entry whole.
            for name in reversed(self._files):
                if not (self._folder / name).exists():
                    self._restore(name)
        return self._folder

    def _restore(self, name: str) -> None:
        deleted = self._files[name]
        with replace_atomically(self._folder / name) as file:
            deleted.seek(0)
            shutil.copyfileobj(deleted, file)
        deleted.close()
        self._files[name] = (self._folder / name).open("rb")
        _lock(self._files[name], exclusive=False)

    def note(self, subject: str) -> Any:
        """What was last stored about a subject, or None."""
        try:
            return _unseal(self._name_note(subject).read_bytes())
        except (OSError, ValueError):
            return None

    def set_note(self, subject: str, value: object) -> None:
        # A note only saves work, so a cache that cannot take it is no failure.
        with contextlib.suppress(QairtError):
            write_atomically(self._name_note(subject), _seal(value))

    def _name_note(self, subject: str) -> Path:
        return self._folder / f"{digest_bytes(subject.encode())[:16]}.note"


def _close_all(files: Mapping[str, BinaryIO]) -> None:
    for file in files.values():
        file.close()


def make_key(*parts: object) -> str:
    """Make a key from the `repr` of these parts, and from the software's versions."""
    return digest_bytes(repr((_digest_software(), parts)).encode())[:32]


def find_entry(key: str) -> Entry | None:
    return _open(find_cache_folder() / "entries" / key)


def find_or_build(key: str, build: Callable[[Path], dict[str, Any]]) -> Entry:
    """The entry for a key. On a miss, `build` fills a folder and returns facts fit for JSON."""
    if entry := find_entry(key):
        return entry
    entries = find_cache_folder() / "entries"
    if not _is_writable(entries):
        entries = _make_stand_in(entries)
    from filelock import FileLock

    lock = entries / f"{key}.lock"
    try:
        with FileLock(lock):
            try:
                return _open(entries / key) or _build(entries / key, build)
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()
    except OSError as error:
        if error.filename and not error.filename2 and entries not in Path(error.filename).parents:
            raise QairtError(f"Cannot use {error.filename!r}: {error.strerror}.") from error
        raise QairtError(
            f"Cannot write to the cache in {entries.parent}: {error}. Make room there, or set "
            "QAIRT_CACHE_DIR to another folder."
        ) from error


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> Entry:
    limit = _read_limit()
    partial = Path(tempfile.mkdtemp(".partial", folder.name, folder.parent))
    try:
        with (partial / _INDEX).open("w+b") as index:
            _lock(index, exclusive=False)
            facts = build(partial)
            files: dict[str, list[Any]] = {
                path.name: [_compute_checksum(path), *make_stamp(path.stat())]
                for path in partial.iterdir()
                if path.name != _INDEX
            }
            index.write(_seal({"files": files, "facts": facts}))
            index.flush()
            if sys.platform == "win32":
                index.close()
            if not (entry := _open(folder)):
                _remove(folder)
                partial.chmod(folder.parent.stat().st_mode)
                # It fails if another process was quicker, whose entry is as good.
                with contextlib.suppress(OSError):
                    rename_patiently(partial, folder)
                entry = _open(folder)
    except (CompileError, ExecutionError) as error:
        # Qualcomm's libraries report a file that they could not write as some other failure.
        if shutil.disk_usage(folder.parent).free < _FULL_DISK_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if entry is None:
        raise OSError(f"the new entry {folder.name} cannot be read back")
    # Sweeping reads every entry, so it waits until enough has been written to matter.
    unswept = _unswept_bytes.get(folder.parent, limit) + sum(file[1] for file in files.values())
    if unswept > limit // 20:
        _sweep(folder.parent, limit)
        unswept = 0
    _unswept_bytes[folder.parent] = unswept
    return entry


def _open(folder: Path) -> Entry | None:
    """Open an entry, or return None if it is missing or damaged."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError, ValueError):
        pin = stack.enter_context((folder / _INDEX).open("rb"))
        _lock(pin, exclusive=False)
        index = _unseal(pin.read())
        if not os.path.samestat(os.fstat(pin.fileno()), (folder / _INDEX).stat()):
            return None
        for name, (checksum, *stamp) in index["files"].items():
            if (
                make_stamp((folder / name).stat()) != stamp
                and _compute_checksum(folder / name) != checksum
            ):
                return None
        with contextlib.suppress(OSError):
            os.utime(folder)
        files = {name: stack.enter_context((folder / name).open("rb")) for name in index["files"]}
        stack.pop_all()
        return Entry(folder, index["facts"], {_INDEX: pin, **files})
    return None


def _sweep(entries: Path, limit: int) -> None:
    """Remove what killed processes left, then the entries longest unused, down to the limit."""
    found = []
    for path in entries.iterdir():
        with contextlib.suppress(OSError):
            if path.suffix == ".gone":
                shutil.rmtree(path)
            elif path.suffix == ".partial":
                _remove_if_unused(path)
            elif path.is_dir():
                size = sum(file.stat().st_size for file in path.iterdir())
                found.append((path.stat().st_mtime_ns, size, path))
    total = sum(size for _, size, _ in found)
    for _, size, path in sorted(found):
        if total <= limit:
            break
        with contextlib.suppress(OSError):
            _remove_if_unused(path)
            total -= size


def _remove_if_unused(folder: Path) -> None:
    if sys.platform == "win32":
        # Windows refuses to rename a file that is open.
        (folder / _INDEX).replace(folder / _INDEX)
        return _remove(folder)
    with (folder / _INDEX).open("rb") as index:
        _lock(index, exclusive=True)
        return _remove(folder)


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f"{os.urandom(8).hex()}.gone")), True)


def _lock(file: BinaryIO, exclusive: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)


def _compute_checksum(path: Path) -> int:
    """Compute a CRC, which notices damage in under half the time of a digest."""
    checksum, buffer = 0, memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:count], checksum)
    return checksum


def _seal(value: object) -> bytes:
    body = json.dumps(value, separators=(",", ":")).encode()
    return digest_bytes(body).encode() + b"\n" + body


def _unseal(data: bytes) -> Any:
    digest, _, body = data.partition(b"\n")
    if digest != digest_bytes(body).encode():
        raise ValueError("damaged")
    return json.loads(body)


def _read_limit() -> int:
    text = os.environ.get("QAIRT_CACHE_MAX_GB") or DEFAULT_LIMIT_GB
    try:
        return max(int(float(text) * 1e9), 0)
    except (ValueError, OverflowError):
        raise ArgumentError(
            f"QAIRT_CACHE_MAX_GB is {text!r}. Set it to a number of gigabytes, such as 20."
        ) from None


def _is_writable(entries: Path) -> bool:
    try:
        entries.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return error.errno not in _NO_ACCESS
    return os.access(entries, os.W_OK)


@functools.cache
def _make_stand_in(entries: Path) -> Path:
    folder, owner = (
        Path(tempfile.mkdtemp(prefix="qairt-cache-", dir=find_scratch_parent())),
        os.getpid(),
    )

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    warn(
        f"The cache in {entries.parent} is not writable, so what this process converts and "
        "compiles is lost when it ends. Set QAIRT_CACHE_DIR to a writable folder."
    )
    return folder


@functools.cache
def _digest_software() -> str:
    """Our version and code, and the versions of the ONNX packages, unimported."""
    parts = [__version__.encode()]
    for folder, _, names in sorted(os.walk(_PACKAGE)):
        parts += [Path(folder, n).read_bytes() for n in sorted(names) if n.endswith(_SOURCES)]
    specs = (importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))
    for site in sorted({Path(spec.origin).parents[1] for spec in specs if spec and spec.origin}):
        parts += sorted(path.name.encode() for path in site.glob("onnx*-info"))
    return digest_bytes(b"\0".join(parts))
