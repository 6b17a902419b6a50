"""Kills a child process that takes too much time or memory."""

import contextlib
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Check: TypeAlias = Callable[[float, int], None]
"""Is given the seconds that a process has spent and the bytes by which it has grown."""

_POLL_SECONDS = 0.25


@contextlib.contextmanager
def watch(process: "subprocess.Popen[Any]", check: Check) -> Iterator[None]:
    """Keep calling `check`. If it raises, the process is killed and the block raises the same."""
    done, errors = threading.Event(), []

    def guard() -> None:
        try:
            _poll(process.pid, check, done)
        except Exception as error:  # noqa: BLE001 - raised again in the caller's thread.
            errors.append(error)
            process.kill()

    watcher = threading.Thread(target=guard, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        if errors:
            raise errors[0] from None


def _poll(pid: int, check: Check, done: threading.Event) -> None:
    import psutil

    # Whoever waits for a process that has ended reports how it did.
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        first_bytes, worked = process.memory_info().rss, sum(process.cpu_times()[:2])
        seconds = 0.0
        while not done.wait(_POLL_SECONDS):
            before, worked = worked, sum(process.cpu_times()[:2])
            # Waiting for a core on a busy machine is not counted. Doing nothing at all is.
            seconds += min(worked - before, _POLL_SECONDS) or _POLL_SECONDS
            check(seconds, process.memory_info().rss - first_bytes)
