"""When a worker gives freed memory back to the system. Fresh pages are slow to touch."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Stop a young glibc process from giving the emulator's buffers back after each inference.

    These are the thresholds that glibc reaches by itself once it has freed a large block.
    """
    _tell_glibc("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _tell_glibc("mallopt", _TRIM_THRESHOLD, 64 << 20)


def return_freed_memory() -> None:
    _tell_glibc("malloc_trim", 0)


def _tell_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (found := getattr(ctypes.CDLL(None), function, None)):
        found(*arguments)
