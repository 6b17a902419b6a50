"""What adb and ssh have in common: commands with bounded replies, in bounded time."""

import contextlib
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from qairt._core.errors import DeviceError
from qairt._targets.interface import Channel
from qairt._targets.remote.shell import START_MARK, Shell

COMMAND_SECONDS = 120.0
"""The longest that a housekeeping command may take on a device that still answers."""
MAX_REPLY_BYTES = 1 << 20
CHUNK_BYTES = 32 << 10
UNREACHABLE = "became unreachable"
_KEPT_LOG_BYTES = 64 << 10
_GRACE_SECONDS = 1.0
_STARTED = re.compile(START_MARK.encode() + rb"([0-9]{1,10})\r?\n")
# The host may be Windows, whose `signal` module lacks these.
_SIGNALS = {1: "HUP", 4: "ILL", 6: "ABRT", 7: "BUS", 8: "FPE", 9: "KILL", 11: "SEGV", 15: "TERM"}

_T = TypeVar("_T")


def to_printable(data: bytes | bytearray | str) -> str:
    """A device's text without the control characters that would drive a terminal."""
    text = data if isinstance(data, str) else data.decode(errors="replace")
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def take_last_lines(text: str, count: int = 6) -> str:
    return "\n".join(line[:300] for line in text.strip().splitlines()[-count:])


class Completed(NamedTuple):
    """A command that has ended, with what it printed."""

    status: int
    output: bytes
    errors: str

    def values(self, key: str) -> list[str]:
        """What the `key=value` lines of the output say."""
        lines = (line.partition("=") for line in to_printable(self.output).splitlines())
        return [value.strip() for name, _, value in lines if name == key]


class Stream(ABC):
    """One command on a connection. A step that times out may be repeated."""

    def __init__(self) -> None:
        self.status: int | None = None
        """The exit status, once `receive` has reached the end; None if the connection was lost."""
        self.errors = bytearray()

    def keep_errors(self, data: bytes) -> None:
        self.errors += data
        del self.errors[:-_KEPT_LOG_BYTES]

    @abstractmethod
    def send(self, data: bytes, seconds: float) -> int:
        """Write at most CHUNK_BYTES to standard input, and return how much was taken."""

    @abstractmethod
    def end_input(self) -> None: ...

    @abstractmethod
    def receive(self, seconds: float) -> bytes:
        """Some standard output, or nothing at its end."""

    @abstractmethod
    def close(self) -> None: ...


class Process(Channel):
    """A script running on a device. While it is silent, the device is asked whether it lives."""

    def __init__(self, transport: "Transport", stream: Stream, deadline: float) -> None:
        self._transport = transport
        self._stream = stream
        self._unread = memoryview(b"")
        self._ended = self._unreachable = False
        self._ending: str | None = None
        self.id = 0
        """The process id of the device's shell."""
        self._deadline: float | None = None
        greeting = b""
        try:
            while len(greeting) < MAX_REPLY_BYTES and (data := self.read(deadline)):
                greeting += data
                if started := _STARTED.search(greeting):
                    self.id, self._unread = int(started[1]), memoryview(greeting)[started.end() :]
                    return
            if self._ended:
                self.require_status()
            raise DeviceError(
                f"{transport.label} did not run a shell command: "
                f"{take_last_lines(to_printable(greeting + stream.errors)) or 'it said nothing'}\n"
                "Check that the device's type is right, and that this user has a shell."
            )
        except BaseException:
            stream.close()
            raise

    @property
    def status(self) -> int | None:
        return self._stream.status

    def require_status(self) -> int:
        """Return the exit status of a script that has ended, unless the connection ended first."""
        if self.status is None:
            raise ConnectionError("the connection closed")
        return self.status

    def _wait_for(self, step: Callable[[float], _T], deadline: float | None) -> _T:
        timeout = self._transport.timeout
        while True:
            left = float("inf") if deadline is None else deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError("it did not answer in time")
            try:
                return step(min(left, timeout))
            except TimeoutError:
                pass
            except ConnectionResetError as error:
                raise BrokenPipeError("the connection closed") from error
            if left > timeout and not self._transport.is_alive():
                self._unreachable = True
                raise BrokenPipeError(f"it has been silent for over {timeout:g} s")

    @contextlib.contextmanager
    def limit_time(self, seconds: float) -> Iterator[None]:
        self._deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self._deadline = None

    def write(self, pieces: Sequence[bytes | bytearray | memoryview]) -> None:
        # One packet for a small request: each costs a wake-up on both sides.
        whole = b"".join(pieces)
        sent = 0

        def send_some(seconds: float) -> int:
            return self._stream.send(whole[sent : sent + CHUNK_BYTES], seconds)

        while sent < len(whole):
            sent += self._wait_for(send_some, self._deadline)

    def end_input(self) -> None:
        self._stream.end_input()

    def read(self, deadline: float | None) -> bytes:
        """Some output, or nothing at its end."""
        if self._unread:
            data, self._unread = bytes(self._unread), memoryview(b"")
            return data
        data = b"" if self._ended else self._wait_for(self._stream.receive, deadline)
        self._ended = not data
        return data

    def read_into(self, buffer: memoryview) -> int:
        unread = self._unread or memoryview(self.read(self._deadline))
        size = min(len(buffer), len(unread))
        buffer[:size], self._unread = unread[:size], unread[size:]
        return size

    def take_log(self) -> str:
        if not self._stream.errors:
            return ""
        log = to_printable(self._stream.errors)
        self._stream.errors.clear()
        return log

    def close(self) -> str:
        if self._ending is None:
            self._ending = self._end()
            self._stream.close()
        return self._ending

    def _end(self) -> str:
        if self._unreachable:
            return f"{UNREACHABLE}: the device stopped answering"
        try:
            if not self._ended:
                self.end_input()
            deadline = time.monotonic() + min(_GRACE_SECONDS, self._transport.timeout)
            while self.read(deadline):
                pass
        except TimeoutError:
            if self.id > 1:
                self._transport.attempt(self._transport.shell.kill(self.id))
            return "was stopped"
        except OSError:
            pass
        return describe_status(self.status)


def describe_status(status: int | None) -> str:
    if status is None:
        return f"{UNREACHABLE}: the connection dropped"
    if status - 128 in _SIGNALS:
        return f"was killed by SIG{_SIGNALS[status - 128]}"
    return f"exited with status {status}"


class Transport(ABC):
    """A way to a device. It connects when first used, and again after a loss. Thread-safe."""

    def __init__(self, label: str, shell: Shell, timeout: float) -> None:
        self.label = label
        self.shell = shell
        self.timeout = timeout
        """Seconds of silence after which a connection counts as dead."""
        self.lost = False
        """Whether the last attempt at contact failed, so that tidying up would only wait."""
        self._postponed: list[str] = []

    @abstractmethod
    def _open(self, command_line: str) -> Stream: ...

    @abstractmethod
    def upload(self, chunks: Iterable[bytes], path: str) -> None:
        """Write a file in a folder that exists."""

    @abstractmethod
    def _download(self, path: str) -> Iterator[bytes]: ...

    @contextlib.contextmanager
    def report_loss(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            if getattr(error, "filename", None) is not None:
                raise
            self.lost = True
            reason = "it did not answer in time" if isinstance(error, TimeoutError) else error
            raise DeviceError(
                f"Lost contact with {self.label}: {str(reason) or 'the connection closed'}. "
                f"{self.remedy_for_loss}"
            ) from error

    @property
    def remedy_for_loss(self) -> str:
        return (
            "Check its cable, network and power; the next call connects again. For a slow device, "
            f"raise QAIRT_DEVICE_TIMEOUT (now {self.timeout:g} s)."
        )

    def start(self, script: str, seconds: float = COMMAND_SECONDS) -> Process:
        with self.report_loss():
            stream = self._open(self.shell.wrap(script))
            process = Process(self, stream, time.monotonic() + seconds)
        self.lost = False
        return process

    def run(
        self, script: str, seconds: float = COMMAND_SECONDS, limit: int = MAX_REPLY_BYTES
    ) -> Completed:
        process = self.start(script, seconds)
        with self.report_loss(), contextlib.closing(process):
            deadline = time.monotonic() + seconds
            chunks = iter(lambda: process.read(deadline), b"")
            output = b"".join(self._limit(chunks, limit, "a command's output"))
            return Completed(process.require_status(), output, process.take_log())

    def check(self, script: str, purpose: str, seconds: float = COMMAND_SECONDS) -> Completed:
        """Run a script that must succeed. `purpose` completes "Could not ..."."""
        completed = self.run(script, seconds)
        if completed.status != 0:
            raise self.make_refusal(purpose, completed.errors or describe_status(completed.status))
        return completed

    def make_refusal(self, purpose: str, reason: str) -> DeviceError:
        full = re.search(r"no space left|quota|not enough space|disk.* full", reason, re.IGNORECASE)
        first_step = (
            "Its disk is full. Free space with `qairt devices clean`"
            if full
            else "Check the folder's permissions and free space"
        )
        return DeviceError(
            f"Could not {purpose} on {self.label}: {take_last_lines(reason)}\n"
            f"{first_step}, or set QAIRT_DEVICE_DIR to another folder on the device."
        )

    def attempt(self, script: str) -> bool:
        """Run a short script whose failure is no news. False if the device did not answer."""
        try:
            self.run(script, self.timeout)
        except DeviceError:
            self.lost = True
            return False
        return True

    def tidy(self, script: str) -> None:
        """Run a script that can wait: now, or with the next one once the device is back."""
        self._postponed.append(script)
        with contextlib.suppress(IndexError):
            while not self.lost:
                if not self.attempt(script := self._postponed.pop()):
                    self._postponed.append(script)

    def is_alive(self) -> bool:
        return self.attempt("")

    def download(self, path: str, limit: int) -> Iterator[bytes]:
        """A file's bytes. They go where the caller puts them: no name comes from the device."""
        with self.report_loss():
            yield from self._limit(self._download(path), limit, path)

    def _limit(self, chunks: Iterable[bytes], limit: int, what: str) -> Iterator[bytes]:
        size = 0
        for chunk in chunks:
            size += len(chunk)
            if size > limit:
                raise DeviceError(
                    f"{self.label} sent more than the {limit:,} bytes expected of {what}. "
                    "Check that it is the device you meant, and that its tools are intact."
                )
            yield chunk
