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
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from qairt._core.errors import ExecutionError, UnsupportedError, WorkerLostError
from qairt._protocol import frames
from qairt._protocol.messages import (
    VERSION,
    Done,
    EngineError,
    Failure,
    Free,
    Log,
    Message,
    Request,
    Share,
)
from qairt._protocol.shared_memory import SharedMemory
from qairt._targets.interface import Channel

IDLE_SECONDS = 20.0
MAX_VERSION_BYTES = 1024
_HOUSEKEEPING_SECONDS = 30.0
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ORT_LINE = re.compile(r"\[([VIWEF]):onnxruntime:[^\]]*\] (.*)")
_ORT_LEVELS = {"V": 10, "I": 20, "W": 30, "E": 40, "F": 50}
# QNN's two codes for it, and the words of ONNX Runtime's provider.
_NPU_RESTART_CODES, _NPU_RESTART_TEXT = (1007, 1011), "SSR detected"
_Reply = TypeVar("_Reply", bound=Message)

native_logger = logging.getLogger("qairt.execute")
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()
# Finalizing a parent's channel in a forked child could disturb the parent's worker.
_inherited: list[Channel] = []


def emit_native(level: int, line: str) -> None:
    """Log a library's line. `log_level` has chosen it, so the logger's own level does not apply."""
    native_logger.handle(native_logger.makeRecord(native_logger.name, level, "", 0, line, (), None))


class Worker:
    """A process that loads and runs programs, here or on a device. It starts when first asked.

    Hold `lock` around a request together with the use of shared memory that goes with it.
    """

    def __init__(self, start: Callable[[], Channel], label: str | None = None) -> None:
        self._start = start
        self._name = f"the worker on {label}" if label else "the worker process"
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
        """The numbers of the programs and buffers that the running process holds."""

    def start(self) -> Channel:
        with self.lock:
            if self._channel is None:
                self._channel = self._start()
                self._reader = frames.FrameReader(self._channel.read_into)
                self._unread_replies = 0
            return self._channel

    def share_memory(self, size: int) -> memoryview:
        """Return memory of at least this size that the worker has mapped too."""
        if self._memory is None or self._memory.size < size:
            memory = SharedMemory(size)
            action = "share memory with the worker"
            self.request(Share(memory.name, size), Done, action, timeout=_HOUSEKEEPING_SECONDS)
            self._memory = memory
        return self._memory.view

    def prefetch(self, message: Request) -> None:
        """Start the worker and set it on a request whose answer is of no interest."""
        if self._channel is None and self.lock.acquire(blocking=False):
            try:
                self.start().write(frames.encode(message))
                self._unread_replies += 1
            except OSError:
                self.stop()
            finally:
                self.lock.release()
            self.stop_when_idle()

    def request(
        self,
        message: Request,
        expected: type[_Reply],
        action: str,
        blobs: Sequence[frames.Blob] = (),
        timeout: float | None = None,
        max_bytes: int = 0,
    ) -> tuple[_Reply, list[bytearray]]:
        """Send a request and return its reply, with at most `max_bytes` of blobs.

        `action` completes "Cannot ..." in errors.
        """
        pieces = frames.encode(message, blobs)
        with self.lock:
            if self._dropped:
                self._free_dropped()
            channel = self._channel or self.start()
            try:
                if timeout is None:
                    reply, data = self._exchange(channel, pieces, max_bytes)
                else:
                    with channel.limit_time(timeout):
                        reply, data = self._exchange(channel, pieces, max_bytes)
            except (OSError, EOFError, frames.ProtocolError) as error:
                raise self.give_up(action, error, timeout) from error
            except BaseException:
                # Ctrl-C: nothing else interrupts a native call.
                self.stop()
                raise
            self.has_answered = True
            if isinstance(reply, expected):
                return reply, data
            if not isinstance(reply, Failure):
                problem = f"it sent {type(reply).__name__} where {expected.__name__} was expected"
            elif reply.unreadable:
                problem = f"it could not read the request, and said of the host: {reply.message}"
            elif self.loaded and (
                reply.code in _NPU_RESTART_CODES or _NPU_RESTART_TEXT in reply.message
            ):
                # Every handle in the worker is stale.
                self.stop()
                lost = WorkerLostError(
                    f"Cannot {action}: the NPU's subsystem has restarted, and lost all that was "
                    "loaded. The next call loads the model again; if that fails too, restart the "
                    f"device.\n  {reply.message}"
                )
                lost.code = reply.code
                raise lost
            else:
                raise translate_failure(action, reply)
            raise self.give_up(action, frames.ProtocolError(problem))

    def _exchange(
        self, channel: Channel, pieces: list[frames.Blob], max_bytes: int
    ) -> tuple[Message, list[bytearray]]:
        channel.write(pieces)
        while True:
            limit = MAX_VERSION_BYTES if self._unread_replies else max_bytes
            reply, data = self._reader.read(limit)
            if type(reply) is Log:
                for level, line in reply.lines:
                    emit_native(level, line)
                reply, data = self._reader.read(limit)
            if not self._unread_replies:
                return reply, data
            self._unread_replies -= 1

    def forward_log(self, from_level: int | None) -> None:
        """Pass what ONNX Runtime has printed on to `logging`."""
        with self.lock:
            printed = _COLOUR.sub("", self._channel.take_log()) if self._channel else ""
        for severity, line in _ORT_LINE.findall(printed):
            if from_level is not None and _ORT_LEVELS[severity] >= from_level:
                emit_native(_ORT_LEVELS[severity], line)

    def give_up(
        self, action: str, cause: Exception, timeout: float | None = None
    ) -> WorkerLostError:
        """Stop a worker that is past use, and describe what happened."""
        channel, ending = self._channel, self.stop()
        log = _COLOUR.sub("", channel.take_log()) if channel else ""
        last_words = "".join(f"\n  {line[:300]}" for line in log.strip().splitlines()[-6:])
        if isinstance(cause, TimeoutError):
            limit = "in time" if timeout is None else f"within the timeout of {timeout:g} s"
            return WorkerLostError(
                f"Cannot {action}: {self._name} did not answer {limit} and was stopped. Raise "
                "`timeout` if the model needs longer. The next call starts a new worker."
            )
        if isinstance(cause, frames.ProtocolError):
            return WorkerLostError(
                f"Cannot {action}: {self._name} broke the protocol: {cause}. The host speaks "
                f"version {VERSION}, and the worker {self._reader.peer_version or 'named none'}. "
                "Restart Python if open-qairt was upgraded while it ran. For a device, run `qairt "
                f"devices clean`, and check that its Python starts silently.{last_words}"
            )
        if not isinstance(cause, EOFError | BrokenPipeError):
            ending = f"broke off ({cause})"
        return WorkerLostError(
            f"Cannot {action}: {self._name} {ending}. The next call starts a new worker; if that "
            "ends too, the file is damaged, memory is short, or the backend crashes on this model."
            f"{last_words}"
        )

    def free(self, numbers: Iterable[int]) -> None:
        """Free programs and buffers now."""
        with self.lock:
            self._dropped += numbers
            try:
                self._free_dropped()
            except ExecutionError:
                self.stop()
            self.stop_when_idle()

    def drop(self, number: int) -> None:
        """Free a program or buffer with the next request. The garbage collector may call this."""
        self._dropped.append(number)
        self.stop_when_idle()

    def _free_dropped(self) -> None:
        dropped = {self._dropped.popleft() for _ in range(len(self._dropped))} & self.loaded
        self.loaded -= dropped
        if dropped:
            request = Free(tuple(sorted(dropped)))
            self.request(request, Done, "unload a model", timeout=_HOUSEKEEPING_SECONDS)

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


def translate_failure(
    action: str, cause: EngineError | Failure
) -> ExecutionError | UnsupportedError:
    if cause.unavailable:
        return UnsupportedError(f"Cannot {action}: {cause.message}")
    error = ExecutionError(f"Cannot {action}: {cause.message}")
    error.code = cause.code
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
