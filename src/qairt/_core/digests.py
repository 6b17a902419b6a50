"""SHA-256 digests of files, remembered where a file's timestamps show every change to it."""

import contextlib
import hashlib
import os
import re
import time
from pathlib import Path

# A file this young could change again without its timestamps showing it.
_SETTLED_NS = 2_000_000_000
# On these, the first write through a mapping after a flush sets the timestamps. Elsewhere, as on
# tmpfs, network shares and Windows, such a write may leave no trace.
_STAMPING_FILE_SYSTEMS = frozenset({"btrfs", "ext2", "ext3", "ext4", "f2fs", "xfs"})


def find_cache_folder() -> Path:
    if named := os.environ.get("QAIRT_CACHE_DIR"):
        return Path(named).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("open-qairt", appauthor=False)


def make_stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def digest_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def compute_digest(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_file(path: Path) -> str:
    status = path.stat()
    identity = digest_bytes(os.fsencode(path.absolute()))
    stamp = f"{identity} {make_stamp(status)}"
    # A table of 4,096 slots, so that it needs no eviction.
    memo = find_cache_folder() / "digests" / identity[:3]
    with contextlib.suppress(OSError, ValueError):
        digest, check = memo.read_text(encoding="ascii").split()
        if check == digest_bytes(f"{stamp} {digest}".encode()):
            return digest
    is_settled = time.time_ns() - status.st_mtime_ns > _SETTLED_NS
    can_remember = is_settled and _arm_timestamps(path)
    digest = compute_digest(path)
    if can_remember:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(
                f"{digest} {digest_bytes(f'{stamp} {digest}'.encode())}", encoding="ascii"
            )
    return digest


def _arm_timestamps(path: Path) -> bool:
    """Make the next write to a file show in its timestamps. Returns whether that can be done."""
    if path.absolute().is_relative_to(find_cache_folder() / "entries"):
        return True  # Nothing writes to an entry.
    try:
        if _find_file_system(path) not in _STAMPING_FILE_SYSTEMS:
            return False
        # A mapped page that is dirty already takes more writes unnoticed, until it is flushed.
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
    except OSError:
        return False
    return True


def _find_file_system(path: Path) -> str:
    """The type of the file system that holds a file. Only Linux tells; elsewhere it raises."""
    resolved, found = path.resolve(), {}
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        _, escaped, kind, *_ = line.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
        if resolved.is_relative_to(point):
            found[point] = kind
    return found[max(found, key=len)] if found else ""
