"""The host's end of a worker: starts it when needed, and turns its failures into errors."""

import _thread
import atexit
import contextlib
import logging
import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from qairt._core.errors import ExecutionError, UnsupportedError, WorkerLostError
from qairt._protocol import frames
from qairt._protocol.shared_memory import SharedMemory
from qairt._targets.interface import Channel

IDLE_SECONDS = 20.0
_CLOSING_SECONDS = 30.0
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ORT_LINE = re.compile(r"\[([VIWEF]):onnxruntime:[^\]]*\] (.*)")
_ORT_LEVELS = {"V": 10, "I": 20, "W": 30, "E": 40, "F": 50}

native_logger = logging.getLogger("qairt.execute")
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()
# Finalizing a parent's channel in a forked child could disturb the parent's worker.
_inherited: list[Channel] = []


def emit_native(level: int, line: str) -> None:
    """`log_level` has already chosen the lines, so the logger's own level does not apply."""
    native_logger.handle(native_logger.makeRecord(native_logger.name, level, "", 0, line, (), None))


class Worker:
    """Hold `lock` around a request, and around the use of `memory` that goes with it."""

    def __init__(self, start: Callable[[], Channel], label: str | None = None) -> None:
        self._start = start
        self._name = f"the worker on {label}" if label else "the worker process"
        self._deadline: float | None = None
        self._idle_since = 0.0
        self.lock, self._watching = threading.RLock(), threading.Lock()
        self._reset()
        _workers.add(self)

    def _reset(self) -> None:
        self._channel: Channel | None = None
        self._memory: SharedMemory | None = None
        self._dropped: deque[int] = deque()
        self.has_answered = False
        self.loaded: set[int] = set()
        """The programs that the running process holds."""

    def start(self) -> Channel:
        with self.lock:
            if self._channel is None:
                self._channel = channel = self._start()
                self._reader = frames.FrameReader(
                    lambda buffer: channel.read_into(buffer, self._deadline)
                )
                self._unread_replies = 0
            return self._channel

    def memory(self, size: int) -> SharedMemory:
        if self._memory is None or self._memory.size < size:
            self._memory = SharedMemory(size)
        return self._memory

    def prefetch(self, header: dict[str, Any]) -> None:
        """Start the worker and set it on a request whose answer is of no interest."""
        if self._channel is None and self.lock.acquire(blocking=False):
            try:
                self.start().write(frames.encode(header), None)
                self._unread_replies += 1
            except OSError:
                self.stop()
            finally:
                self.lock.release()
            self.stop_when_idle()

    def request(
        self,
        header: frames.Header | bytes,
        blobs: Sequence[frames.Blob] = (),
        *,
        action: str,
        timeout: float | None = None,
        most_bytes: int = 0,
    ) -> tuple[dict[str, Any], list[bytearray]]:
        """`action` completes "Cannot ..."; `most_bytes` bounds the blobs of the reply."""
        with self.lock:
            if self._dropped:
                self._free_dropped()
            channel = self._channel or self.start()
            self._deadline = None if timeout is None else time.monotonic() + timeout
            try:
                channel.write(frames.encode(header, blobs), self._deadline)
                while self._unread_replies:
                    self._reader.read(0)
                    self._unread_replies -= 1
                reply, payload = self._reader.read(most_bytes)
                self.has_answered = True
            except (OSError, EOFError, frames.ProtocolError) as error:
                raise self.lost(action, error, timeout) from error
            except BaseException:
                # Ctrl-C: nothing else interrupts a native call.
                self.stop()
                raise
        if "log" in reply:
            for level, line in reply["log"]:
                emit_native(level, line)
        if "error" in reply:
            raise engine_failure(
                action, reply["error"], reply.get("code"), reply.get("unavailable")
            )
        return reply, payload

    def take_log(self) -> str:
        with self.lock:
            return _COLOUR.sub("", self._channel.take_log()) if self._channel else ""

    def forward_log(self, from_level: int | None) -> None:
        """Pass what ONNX Runtime has printed on to `logging`."""
        for severity, line in _ORT_LINE.findall(self.take_log()):
            if from_level is not None and _ORT_LEVELS[severity] >= from_level:
                emit_native(_ORT_LEVELS[severity], line)

    def lost(self, action: str, cause: Exception, timeout: float | None = None) -> WorkerLostError:
        """Stop a worker that is past use, and describe what happened."""
        channel = self._channel
        ending = self.stop()
        if isinstance(cause, TimeoutError):
            limit = "in time" if timeout is None else f"within the timeout of {timeout:g} s"
            return WorkerLostError(
                f"Cannot {action}: {self._name} did not answer {limit} and was stopped. Raise "
                "`timeout` if the model needs longer. The next call starts a new worker."
            )
        if not isinstance(cause, EOFError | BrokenPipeError):
            ending = f"broke off ({cause})"
        log = _COLOUR.sub("", channel.take_log()) if channel else ""
        last_words = "".join(f"\n  {line[:300]}" for line in log.strip().splitlines()[-6:])
        return WorkerLostError(
            f"Cannot {action}: {self._name} {ending}. The next call starts a new worker; if that "
            "ends too, the file is damaged, memory is short, or the backend crashes on this model."
            f"{last_words}"
        )

    def free(self, program: int) -> None:
        with self.lock:
            self.drop(program)
            try:
                self._free_dropped()
            except ExecutionError:
                self.stop()

    def drop(self, program: int) -> None:
        """Free a program with the next request. Safe to call from the garbage collector."""
        self._dropped.append(program)
        self.stop_when_idle()

    def _free_dropped(self) -> None:
        dropped = {self._dropped.popleft() for _ in range(len(self._dropped))} & self.loaded
        self.loaded -= dropped
        if dropped:
            request = {"op": "close", "ids": sorted(dropped)}
            self.request(request, action="unload a model", timeout=_CLOSING_SECONDS)

    def stop(self) -> str:
        with self.lock:
            channel = self._channel
            self._reset()
            return channel.close() if channel else "was not running"

    def stop_when_idle(self) -> None:
        """Give the memory back unless the worker is used again soon."""
        self._idle_since = time.monotonic()
        if self._channel is not None and self._is_idle and self._watching.acquire(blocking=False):
            # `threading` waits for locks, which the garbage collector's caller may be holding. No
            # thread can start while the interpreter ends.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._watch, ())

    @property
    def _is_idle(self) -> bool:
        return self.loaded <= set(self._dropped.copy())

    def _watch(self) -> None:
        while (left := self._idle_since + IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        self._watching.release()
        # Whoever holds the lock is using the worker, and asks again afterwards.
        if self.lock.acquire(blocking=False):
            try:
                if self._is_idle:
                    self.stop()
            finally:
                self.lock.release()

    def _disown(self) -> None:
        if self._channel is not None:
            self._channel.abandon()
            _inherited.append(self._channel)
        self.lock, self._watching = threading.RLock(), threading.Lock()
        self._reset()


def engine_failure(
    action: str, message: object, code: int | None, unavailable: object
) -> ExecutionError | UnsupportedError:
    if unavailable:
        return UnsupportedError(f"Cannot {action}: {message}")
    error = ExecutionError(f"Cannot {action}: {message}")
    error.code = code
    return error


@atexit.register
def _stop_all() -> None:
    for worker in list(_workers):
        # A daemon thread may be waiting for an answer; the lifeline ends that worker.
        if worker.lock.acquire(blocking=False):
            worker.stop()
            worker.lock.release()


def _disown_all() -> None:
    for worker in list(_workers):
        worker._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
