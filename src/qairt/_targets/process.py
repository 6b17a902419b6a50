"""A worker as a subprocess of this one."""

import contextlib
import io
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from qairt._core.errors import ExecutionError
from qairt._protocol.frames import Blob, Pipes
from qairt._protocol.scratch import find_scratch_parent
from qairt._targets import bundle
from qairt._targets.interface import Channel
from qairt._targets.watchdog import Check, watch

_MAX_LOG_BYTES = 1 << 20
_INTERRUPTIBLE_SECONDS = 0.1


class ProcessChannel(Pipes, Channel):
    """A worker on this machine, and the pipes to it."""

    def __init__(self) -> None:
        try:
            self._start()
        except OSError as error:
            raise ExecutionError(
                f"Cannot start a worker process with {sys.executable}: {error}. Check the limits "
                "on processes and open files, and that the temporary folder is writable."
            ) from error

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("a+b", 0, dir=find_scratch_parent())  # noqa: SIM115
        with contextlib.ExitStack() as inherited:
            options: dict[str, Any]
            self._lifeline: io.FileIO | None = None
            if sys.platform == "win32":
                # A virtual environment's python.exe is a launcher, and not the process to watch.
                base = Path(sys.base_prefix, "python.exe")
                program, lifeline = str(base) if base.is_file() else sys.executable, os.getpid()
                options = {"creationflags": subprocess.CREATE_NO_WINDOW}
            else:
                program = sys.executable
                lifeline, held = os.pipe()
                inherited.callback(os.close, lifeline)
                self._lifeline = io.FileIO(held, "wb")
                # A process group of its own, so that Ctrl-C reaches the host alone.
                options = {"pass_fds": [lifeline], "process_group": 0}
            # -S skips the slow `site` module; the packages that ONNX Runtime needs come as paths.
            python = [program, "-P", "-S", "-c"]
            arguments = [bundle.LOCAL_BOOTSTRAP, str(bundle.FOLDER), str(lifeline)]
            self._process = subprocess.Popen(
                [*python, *arguments, *(os.path.abspath(path) for path in sys.path)],  # noqa: PTH100
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=find_scratch_parent(),
                **options,
            )
        super().__init__(
            cast(io.FileIO, self._process.stdout), cast(io.FileIO, self._process.stdin)
        )
        self._wanted: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()
        self._counts: queue.SimpleQueue[int] = queue.SimpleQueue()
        if sys.platform == "win32":
            threading.Thread(target=self._read_for_main_thread, daemon=True).start()

    if sys.platform == "win32":

        def write(self, pieces: Sequence[Blob]) -> None:
            try:
                super().write(pieces)
            except OSError as error:
                # Windows calls a pipe whose reader has ended an invalid argument.
                raise BrokenPipeError from error

        def read_into(self, buffer: memoryview) -> int:
            """Read in another thread: on Windows, Ctrl-C interrupts no wait that has no limit."""
            if threading.current_thread() is not threading.main_thread():
                return self._incoming.readinto(buffer)
            self._wanted.put(buffer)
            while True:
                with contextlib.suppress(queue.Empty):
                    return self._counts.get(timeout=_INTERRUPTIBLE_SECONDS)

    def _read_for_main_thread(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while (buffer := self._wanted.get()) is not None:
                self._counts.put(self._incoming.readinto(buffer))
        self._counts.put(0)

    @contextlib.contextmanager
    def limit_time(self, seconds: float) -> Iterator[None]:
        expired = threading.Event()

        def expire() -> None:
            # Pipes cannot time out on every platform, but killing the worker ends any wait.
            expired.set()
            self._process.kill()

        alarm = threading.Timer(seconds, expire)
        alarm.daemon = True
        alarm.start()
        try:
            yield
        finally:
            alarm.cancel()
            if expired.is_set():
                raise TimeoutError

    def take_log(self) -> str:
        if self._log.closed:
            return self._last_words
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(size - _MAX_LOG_BYTES, 0))
        # On Windows, ONNX Runtime writes its lines in UTF-16.
        text = self._log.read().replace(b"\0", b"").decode(errors="replace")
        self._log.truncate(self._log.seek(0))
        return text

    def close(self) -> str:
        self._process.kill()
        status = self._process.wait()
        self._last_words = self.take_log()
        self.abandon()
        if status >= 0:
            return f"exited with status {hex(status) if status > 255 else status}"
        try:
            return f"was killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"was killed by signal {-status}"

    def abandon(self) -> None:
        self._wanted.put(None)
        for stream in (self._outgoing, self._incoming, self._lifeline, self._log):
            if stream is not None:
                stream.close()

    def watch(self, check: Check) -> contextlib.AbstractContextManager[None]:
        """Kill the worker, within the block, as soon as `check` raises."""
        return watch(self._process, check)
