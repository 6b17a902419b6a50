"""Devices reached over ssh."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

import paramiko

from qairt._targets.remote.address import SshAddress
from qairt._targets.remote.posix import PosixShell
from qairt._targets.remote.shell import Shell
from qairt._targets.remote.ssh_login import Login
from qairt._targets.remote.transport import (
    CHUNK_BYTES,
    COMMAND_SECONDS,
    UNREACHABLE,
    Stream,
    Transport,
    describe_status,
)

_ERRORS_DRAINED_EVERY = 0.1
_LINK_ERRORS = (OSError, EOFError, paramiko.SSHException)

_transports: "weakref.WeakSet[SshTransport]" = weakref.WeakSet()
_inherited: list[Login] = []


class _ChannelStream(Stream):
    """A command on an ssh channel."""

    def __init__(self, channel: paramiko.Channel) -> None:
        super().__init__()
        self._channel = channel

    @contextlib.contextmanager
    def _as_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise
        except _LINK_ERRORS as error:
            raise BrokenPipeError("the connection closed") from error

    def _drain_errors(self) -> None:
        if self._channel.recv_stderr_ready():
            self.keep_errors(self._channel.recv_stderr(self._channel.in_window_size))

    def send(self, data: bytes, seconds: float) -> int:
        self._channel.settimeout(seconds)
        with self._as_connection_errors():
            if not (sent := self._channel.send(data)):
                raise EOFError
            return sent

    def end_input(self) -> None:
        with self._as_connection_errors():
            self._channel.shutdown_write()

    def receive(self, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        # Unread standard error shares the channel's window, and would in time block the output.
        self._channel.settimeout(min(seconds, _ERRORS_DRAINED_EVERY))
        with self._as_connection_errors():
            while True:
                try:
                    data = self._channel.recv(1 << 20)
                    break
                except TimeoutError:
                    if time.monotonic() >= deadline:
                        raise
                finally:
                    self._drain_errors()
            if not data:
                if not self._channel.status_event.wait(max(deadline - time.monotonic(), 0)):
                    raise TimeoutError
                self._drain_errors()
                status = self._channel.exit_status
                self.status = None if status == -1 else status
            return data

    def close(self) -> None:
        with contextlib.suppress(*_LINK_ERRORS):
            self._channel.close()


class SshTransport(Transport):
    """Reaches a device by ssh. Files go by `cat`, as small boards lack SFTP; on Windows by SFTP."""

    def __init__(self, address: SshAddress, shell: Shell, timeout: float) -> None:
        super().__init__(str(address), shell, timeout)
        self._address = address
        self._logins: list[Login] = []
        self._lock = threading.Lock()
        _transports.add(self)

    def _open_channel(self) -> paramiko.Channel:
        with self._lock:
            for login in list(self._logins):
                try:
                    return login.transport.open_session(timeout=self.timeout)
                except paramiko.ChannelException:
                    # sshd allows ten sessions on a connection.
                    continue
                except _LINK_ERRORS:
                    login.close()
                    self._logins.remove(login)
            self._logins.append(Login(self._address, self.timeout))
            try:
                return self._logins[-1].transport.open_session(timeout=self.timeout)
            except _LINK_ERRORS as error:
                self._logins.pop().close()
                raise ConnectionError(f"it opened no session ({error})") from error

    def _start_channel(self, request: Callable[[paramiko.Channel], None]) -> paramiko.Channel:
        channel = self._open_channel()
        # paramiko waits without limit for the answer to a request.
        watchdog = threading.Timer(self.timeout, _ChannelStream(channel).close)
        watchdog.daemon = True
        # Python refuses new threads while it exits, which is when workers are stopped.
        with contextlib.suppress(RuntimeError):
            watchdog.start()
        try:
            request(channel)
        except _LINK_ERRORS as error:
            raise ConnectionError(f"it did not start a command ({error})") from error
        finally:
            watchdog.cancel()
        return channel

    def _open(self, command_line: str) -> Stream:
        return _ChannelStream(
            self._start_channel(lambda channel: channel.exec_command(command_line))
        )

    @contextlib.contextmanager
    def _open_sftp(self, purpose: str) -> Iterator[paramiko.SFTPClient]:
        channel = self._start_channel(lambda channel: channel.invoke_subsystem("sftp"))
        channel.settimeout(self.timeout)
        try:
            yield paramiko.SFTPClient(channel)
        except (EOFError, paramiko.SSHException) as error:
            raise ConnectionError("the connection closed") from error
        except OSError as error:
            if isinstance(error, TimeoutError):
                raise
            if channel.closed:
                raise ConnectionError("the connection closed") from error
            raise self.make_refusal(purpose, str(error)) from None
        finally:
            _ChannelStream(channel).close()

    def upload(self, chunks: Iterable[bytes], path: str) -> None:
        with self.report_loss():
            if isinstance(self.shell, PosixShell):
                self._pipe(chunks, self.shell.write_file(path), f"write {path}")
                return
            with self._open_sftp(f"write {path}") as sftp:
                size = 0
                with sftp.open(_to_sftp_path(path), "wb") as file:
                    file.set_pipelined()
                    for chunk in chunks:
                        file.write(chunk)
                        size += len(chunk)
                # Pipelined writes can fail unreported.
                if sftp.stat(_to_sftp_path(path)).st_size != size:
                    raise OSError("only part of it was stored; is the disk full?")

    def _pipe(self, chunks: Iterable[bytes], script: str, purpose: str) -> None:
        with contextlib.closing(self.start(script)) as process:
            # If the command ends early, its status and message say why.
            with contextlib.suppress(ConnectionError):
                for chunk in chunks:
                    with process.limit_time(COMMAND_SECONDS):
                        process.write([chunk])
                process.end_input()
                process.read(time.monotonic() + COMMAND_SECONDS)
            ending = process.close()
            if process.status is None:
                raise ConnectionError(ending.removeprefix(f"{UNREACHABLE}: "))
            if process.status != 0:
                raise self.make_refusal(purpose, process.take_log() or ending)

    def _download(self, path: str) -> Iterator[bytes]:
        if not isinstance(self.shell, PosixShell):
            with (
                self._open_sftp(f"read {path}") as sftp,
                sftp.open(_to_sftp_path(path), "rb") as file,
            ):
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
            return
        with contextlib.closing(self.start(self.shell.read_file(path))) as process:
            yield from iter(lambda: process.read(time.monotonic() + COMMAND_SECONDS), b"")
            if process.require_status() != 0:
                reason = process.take_log() or describe_status(process.status)
                raise self.make_refusal(f"read {path}", reason)


def _to_sftp_path(path: str) -> str:
    """Spell a path for Windows' SFTP server, which writes C:/folder as /C:/folder."""
    return path if path.startswith("/") else f"/{path}"


def _disown_all() -> None:
    """Make a forked child log in for itself: it has the parent's sockets, but not its threads."""
    for transport in _transports:
        _inherited.extend(transport._logins)
        transport._logins, transport._lock = [], threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
