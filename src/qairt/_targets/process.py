"""A worker as a subprocess of this one."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from qairt._core.errors import ExecutionError
from qairt._protocol.pipes import eager_reader, write_all
from qairt._protocol.scratch import scratch_parent
from qairt._targets import bundle
from qairt._targets.interface import Channel
from qairt._targets.watchdog import Check, watch

_MOST_LOG_BYTES = 1 << 20
_Result = TypeVar("_Result")


class ProcessChannel(Channel):
    def __init__(self) -> None:
        self._timed_out = False
        try:
            self._start()
        except OSError as error:
            raise ExecutionError(
                f"Cannot start a worker process with {sys.executable}: {error}. Check the limits "
                "on processes and open files, and that the temporary folder is writable."
            ) from error

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile("a+b", 0, dir=scratch_parent())  # noqa: SIM115
        with contextlib.ExitStack() as inherited:
            options: dict[str, Any]
            self._lifeline: io.FileIO | None = None
            if sys.platform == "win32":
                lifeline = os.getpid()
                options = {"creationflags": subprocess.CREATE_NO_WINDOW}
            else:
                lifeline, held = os.pipe()
                inherited.callback(os.close, lifeline)
                self._lifeline = io.FileIO(held, "wb")
                # A process group of its own, so that Ctrl-C reaches the host alone.
                options = {"pass_fds": [lifeline], "process_group": 0}
            # -S skips the slow `site` module; the packages that ONNX Runtime needs come as paths.
            python = [getattr(sys, "_base_executable", sys.executable), "-P", "-S", "-c"]
            arguments = [bundle.LOCAL_BOOTSTRAP, str(bundle.FOLDER), str(lifeline)]
            self._process = subprocess.Popen(
                [*python, *arguments, *(os.path.abspath(path) for path in sys.path)],  # noqa: PTH100
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=scratch_parent(),
                **options,
            )
        self._requests = cast(io.FileIO, self._process.stdin)
        self._replies = cast(io.FileIO, self._process.stdout)
        self._read_into = eager_reader(self._replies)

    def write(self, data: Sequence[bytes | memoryview], deadline: float | None) -> None:
        if deadline is not None:
            return self._before(deadline, lambda: self.write(data, None))
        return write_all(self._requests, data)

    def read_into(self, buffer: memoryview, deadline: float | None) -> int:
        if deadline is not None:
            return self._before(deadline, lambda: self.read_into(buffer, None))
        return self._read_into(buffer)

    def take_log(self) -> str:
        if self._log.closed:
            return self._last_words
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(size - _MOST_LOG_BYTES, 0))
        text = self._log.read().decode(errors="replace")
        self._log.truncate(self._log.seek(0))
        return text

    def close(self) -> str:
        self._process.kill()
        status = self._process.wait()
        self._last_words = self.take_log()
        self.abandon()
        if status >= 0:
            return (
                f"exited with status {status:#x}"
                if status > 255
                else f"exited with status {status}"
            )
        try:
            return f"was killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"was killed by signal {-status}"

    def abandon(self) -> None:
        for stream in (self._requests, self._replies, self._lifeline, self._log):
            if stream is not None:
                stream.close()

    def watch(self, check: Check) -> contextlib.AbstractContextManager[None]:
        """Within the block, the worker is killed as soon as `check` raises."""
        return watch(self._process, check)

    def _before(self, deadline: float, wait: Callable[[], _Result]) -> _Result:
        """Pipes cannot time out on every platform, but killing the worker ends any wait."""
        alarm = threading.Timer(max(deadline - time.monotonic(), 0), self._time_out)
        alarm.daemon = True
        alarm.start()
        try:
            return wait()
        finally:
            alarm.cancel()
            if self._timed_out:
                raise TimeoutError

    def _time_out(self) -> None:
        self._timed_out = True
        self._process.kill()
