"""Ends the worker when its host is gone, even in the middle of a long native call."""

import _thread
import ctypes
import os
import sys
from collections.abc import Callable

_SYNCHRONIZE, _INFINITE = 0x100000, -1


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
