"""This machine behind the interface of a device, for its log and for the SDK's own tools."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from qairt._targets.remote.transport import CHUNK_BYTES, Stream, Transport


def _pump(pipe: IO[bytes] | None, deliver: Callable[[bytes], None]) -> threading.Thread:
    """Read a pipe in a thread, since Windows cannot wait on one with a timeout."""

    def read_all() -> None:
        assert pipe is not None
        with pipe:
            while data := pipe.read(CHUNK_BYTES):
                deliver(data)
        deliver(b"")

    thread = threading.Thread(target=read_all, daemon=True)
    thread.start()
    return thread


class _ChildStream(Stream):
    """A command in a subprocess."""

    def __init__(self, command_line: str) -> None:
        super().__init__()
        self._child = subprocess.Popen(
            command_line if sys.platform == "win32" else ["/bin/sh", "-c", command_line],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._output: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        _pump(self._child.stdout, self._output.put)
        self._error_reader = _pump(self._child.stderr, self.keep_errors)

    def send(self, data: bytes, seconds: float) -> int:
        assert self._child.stdin is not None
        return os.write(self._child.stdin.fileno(), data)

    def end_input(self) -> None:
        assert self._child.stdin is not None
        self._child.stdin.close()

    def receive(self, seconds: float) -> bytes:
        try:
            if data := self._output.get(timeout=seconds):
                return data
            self._output.put(b"")
            self.status = self._child.wait(seconds)
        except (queue.Empty, subprocess.TimeoutExpired):
            raise TimeoutError from None
        self._error_reader.join(seconds)
        return b""

    def close(self) -> None:
        self.end_input()
        self._child.kill()
        self._child.wait()


class LocalTransport(Transport):
    """Runs commands and copies files on this machine."""

    def _open(self, command_line: str) -> Stream:
        return _ChildStream(command_line)

    @contextlib.contextmanager
    def _open_file(self, path: str, mode: str, purpose: str) -> Iterator[IO[bytes]]:
        try:
            with Path(path).open(mode) as file:
                yield file
        except OSError as error:
            raise self.make_refusal(f"{purpose} {path}", str(error)) from None

    def upload(self, chunks: Iterable[bytes], path: str) -> None:
        with self._open_file(path, "wb", "write") as file:
            file.writelines(chunks)

    def _download(self, path: str) -> Iterator[bytes]:
        with self._open_file(path, "rb", "read") as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
