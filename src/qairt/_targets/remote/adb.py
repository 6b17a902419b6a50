"""Devices behind an adb server, which is the user's to start."""

import contextlib
import socket
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qairt._core.errors import DeviceError, cite
from qairt._targets.remote import adb_protocol as wire
from qairt._targets.remote.adb_exec import ExecStream
from qairt._targets.remote.address import THIS_MACHINE, AdbAddress, bracket_host, is_ip_address
from qairt._targets.remote.shell import Shell
from qairt._targets.remote.transport import Stream, Transport

_REMEDIES = {
    "unauthorized": "Unlock it and accept the 'Allow USB debugging?' prompt.",
    "authorizing": "Unlock it, accept any prompt, and try again.",
    "offline": "Plug it in again, or run `adb reconnect offline`.",
    "connecting": "Try again in a moment.",
    "no permissions": "Add a udev rule for it, or join the group plugdev, and plug it in again.",
}


class AdbServer(NamedTuple):
    """Where an adb server listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{bracket_host(self.host)}:{self.port}"

    def connect(self, timeout: float) -> wire.Connection:
        try:
            connected = socket.create_connection((self.host, self.port), timeout)
        except (OSError, UnicodeError) as error:
            remedy = (
                "Start one with `adb start-server`."
                if self.host in (THIS_MACHINE, "localhost")
                else "Start one there with `adb -a start-server`. If you meant a login over ssh, "
                "write the identifier as ssh://user@host."
            )
            raise DeviceError(f"No adb server answers at {self} ({error}). {remedy}") from error
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return wire.Connection(connected)

    def list_features(self, serial: str, timeout: float) -> list[str]:
        """List what a device's adbd can do. A server that is too old to tell gives nothing."""
        with contextlib.closing(self.connect(timeout)) as connection:
            try:
                connection.request(f"host-serial:{serial}:features")
            except wire.RefusedError:
                return []
            return connection.read_text().split(",")

    def devices(self, timeout: float) -> list[wire.ListedDevice]:
        with contextlib.closing(self.connect(timeout)) as connection:
            try:
                connection.request("host:devices-l")
                return wire.parse_devices(connection.read_text())
            except (OSError, wire.RefusedError) as error:
                raise DeviceError(
                    f"The adb server at {self} did not list its devices: {error}. Check the port, "
                    "or restart it with `adb kill-server` and `adb start-server`."
                ) from error


def find_server(address: AdbAddress) -> AdbServer:
    return AdbServer(address.host or address.default_host, address.port or address.default_port)


def _locate(address: AdbAddress, timeout: float) -> tuple[AdbServer, str | None]:
    """Find the server and the serial. `name:5555` is a whole serial if one is listed so."""
    if address.serial and address.port and not address.host:
        usual = AdbServer(address.default_host, address.default_port)
        if is_ip_address(address.serial):
            return usual, str(address)
        with contextlib.suppress(DeviceError):
            if any(device.serial == str(address) for device in usual.devices(timeout)):
                return usual, str(address)
    return find_server(address), address.serial


def _require_ready(server: AdbServer, serial: str | None, timeout: float) -> str:
    states = {device.serial: device.state for device in server.devices(timeout)}
    if serial is None:
        if len(states) > 1:
            raise DeviceError(
                f"adb sees several devices: {cite(states, most=32)}. Name one, as the Device's "
                "identifier or in ANDROID_SERIAL."
            )
        if not states:
            raise DeviceError(
                f"adb sees no device (server {server}). Plug one in with USB debugging on, or run "
                "`adb connect HOST:PORT`."
            )
        [serial] = states
    if serial not in states:
        remedy = f"Run `adb connect {serial}`." if ":" in serial else "Check its serial and cable."
        raise DeviceError(
            f"adb sees no device {serial!r}; the server at {server} has {cite(states)}. {remedy}"
        )
    if states[serial] != "device":
        remedy = _REMEDIES.get(states[serial], "Boot it normally.")
        raise DeviceError(f"The adb device {serial!r} is not ready: {states[serial]}. {remedy}")
    return serial


class _ShellStream(Stream):
    """A command in adb's shell v2."""

    def __init__(self, connected: socket.socket) -> None:
        super().__init__()
        self._socket = connected
        self._received = bytearray()
        self._unsent = b""

    def send(self, data: bytes, seconds: float) -> int:
        self._socket.settimeout(seconds)
        # After a timeout the same data comes again, and its packet is part sent.
        self._unsent = self._unsent or wire.make_shell_packet(wire.STDIN, data)
        while self._unsent:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        return len(data)

    def end_input(self) -> None:
        self._socket.settimeout(1)
        self._socket.sendall(self._unsent + wire.make_shell_packet(wire.CLOSE_STDIN))
        self._unsent = b""

    def receive(self, seconds: float) -> bytes:
        deadline = time.monotonic() + seconds
        while self.status is None:
            match wire.take_shell_packet(self._received):
                case (wire.STDOUT, data) if data:
                    return data
                case (wire.STDERR, data):
                    self.keep_errors(data)
                case (wire.EXIT, data):
                    self.status = data[0]
                case None:
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError
                    self._socket.settimeout(left)
                    if not (more := self._socket.recv(1 << 16)):
                        break
                    self._received += more
        return b""

    def close(self) -> None:
        self._socket.close()


class AdbTransport(Transport):
    """Reaches a device through an adb server, with a socket for each service."""

    def __init__(self, address: AdbAddress, shell: Shell, timeout: float) -> None:
        super().__init__(str(address), shell, timeout)
        self._address = address
        self._device: tuple[AdbServer, str] | None = None
        self._has_shell_v2 = True

    def _find_device(self) -> tuple[AdbServer, str]:
        # The choice is kept, so that work never moves to another device that was plugged in.
        if self._device is None:
            server, wanted = _locate(self._address, self.timeout)
            serial = _require_ready(server, wanted, self.timeout)
            self._has_shell_v2 = "shell_v2" in server.list_features(serial, self.timeout)
            self._device = server, serial
            if wanted is None:
                self.label = serial
        return self._device

    def _open_service(self, service: str) -> wire.Connection:
        server, serial = self._find_device()
        with contextlib.ExitStack() as on_failure:
            connection = server.connect(self.timeout)
            on_failure.callback(connection.close)
            try:
                connection.request(f"host:transport:{serial}")
                connection.request(service)
            except wire.RefusedError as error:
                _require_ready(server, serial, self.timeout)
                raise DeviceError(
                    f"adb refused to open {service.partition(':')[0]!r} on {self.label}: {error}. "
                    "Restart the device's adbd, or reach it over ssh."
                ) from None
            on_failure.pop_all()
        return connection

    def _open(self, command_line: str) -> Stream:
        self._find_device()
        if not self._has_shell_v2:
            return ExecStream(self._open_service, command_line)
        return _ShellStream(self._open_service(f"shell,v2,raw:{command_line}").socket)

    def upload(self, chunks: Iterable[bytes], path: str) -> None:
        with self.report_loss(), contextlib.closing(self._open_service("sync:")) as connection:
            try:
                connection.push(chunks, path, modified=int(time.time()))
            except wire.RefusedError as error:
                raise self.make_refusal(f"write {path}", str(error)) from None

    def _download(self, path: str) -> Iterator[bytes]:
        with contextlib.closing(self._open_service("sync:")) as connection:
            try:
                yield from connection.pull(path)
            except wire.RefusedError as error:
                raise self.make_refusal(f"read {path}", str(error)) from None
