"""The worker's process: it ends with its host, even within a native call, and keeps its memory."""

import _thread
import ctypes
import os
import sys
from collections.abc import Callable

_SYNCHRONIZE, _INFINITE = 0x100000, -1
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def follow_host(requests: int, lifeline: int | None) -> None:
    """Exit with the host. `lifeline` is its id on Windows, else a pipe that only it holds."""
    if sys.platform == "win32":
        if lifeline is not None:
            host = ctypes.windll.kernel32.OpenProcess(_SYNCHRONIZE, False, lifeline)
            _exit_after(ctypes.windll.kernel32.WaitForSingleObject, host, _INFINITE)
        return

    import fcntl
    import select

    if lifeline is not None and sys.platform == "linux":
        # SIGIO ends the process without the interpreter's lock, which ONNX Runtime may be holding.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    hang_up = select.poll()
    hang_up.register(requests if lifeline is None else lifeline, select.POLLHUP)
    _exit_after(hang_up.poll)


def _exit_after(wait: Callable[..., object], *arguments: int) -> None:
    def watch() -> None:
        wait(*arguments)
        os._exit(1)

    # `threading` would add to every worker's start.
    _thread.start_new_thread(watch, ())


def keep_freed_memory() -> None:
    """Stop a young glibc process from giving the emulator's buffers back after each inference.

    Fresh pages are slow to touch. glibc reaches these thresholds once it has freed a large block.
    """
    _tell_glibc("mallopt", _MMAP_THRESHOLD, 32 << 20)
    _tell_glibc("mallopt", _TRIM_THRESHOLD, 64 << 20)


def return_freed_memory() -> None:
    _tell_glibc("malloc_trim", 0)


def _tell_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and (found := getattr(ctypes.CDLL(None), function, None)):
        found(*arguments)
