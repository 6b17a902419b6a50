"""Writes files whole or not at all."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from qairt._core.errors import QairtError

_PAUSES = (0.01, 0.05, 0.25, 1.0)


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends without an error."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if sys.platform == "win32" and target.is_file():
            # This fails if it is open, and now, before any file that goes with it is replaced.
            rename_patiently(target, target)
        unnamed = _open_unnamed(target.parent)
        with unnamed or partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                _name(unnamed, partial)
        rename_patiently(partial, target)
    except OSError as error:
        if sys.platform == "win32" and isinstance(error, PermissionError) and target.is_file():
            raise QairtError(
                f"Cannot replace {str(path)!r}: it is open in a program, or read-only. Nothing was "
                "changed; close it or choose another name."
            ) from error
        raise QairtError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. Nothing was changed; make "
            "room or choose another place."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def rename_patiently(source: Path, target: Path) -> None:
    """Rename over `target`. Windows refuses while a virus scanner is reading a new file."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def write_atomically(path: Path, data: bytes | str) -> None:
    with replace_atomically(path) as file:
        file.write(data.encode() if isinstance(data, str) else data)


def copy_into(file: BinaryIO, source: Path) -> None:
    with source.open("rb") as original:
        shutil.copyfileobj(original, file, 4 << 20)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """On Linux, open a file that gets its name last, so that no kill leaves half of it."""
    if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _name(file: BinaryIO, path: Path) -> None:
    # With a folder descriptor Python calls linkat, which follows the link in /proc.
    folder = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=folder)
    finally:
        os.close(folder)
