"""Logging in over ssh, with what ~/.ssh/config adds to an address."""

import contextlib
import logging
import shlex
import socket
import time
from pathlib import Path
from typing import Any

import paramiko

from qairt._core.errors import DeviceError, cite
from qairt._targets.remote.address import SSH_PORT, SshAddress, split_host
from qairt._targets.remote.host_keys import HostKeyCheck
from qairt._targets.remote.proxy_command import start_proxy
from qairt._targets.remote.ssh_config import read_settings

_MAX_JUMPS = 8

# Without a handler, paramiko's thread prints a traceback for each failure that we report.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class _TimeoutSocket(socket.socket):
    """A socket that gives up on a peer that stopped reading, where paramiko retries for ever."""

    send_seconds: float

    def send(self, data: Any, flags: int = 0, /) -> int:
        deadline = time.monotonic() + self.send_seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(TimeoutError):
                return super().send(data, flags)
        self.shutdown(socket.SHUT_RDWR)
        raise ConnectionError("it stopped reading")


class Login:
    """An open connection, and those of the jump hosts that carry it."""

    def __init__(
        self, address: SshAddress, timeout: float, via: "Login | None" = None, jumps: int = 0
    ) -> None:
        self._address, self._timeout, self._via = address, timeout, via
        self._settings = settings = read_settings(address)
        self._host, self._port, self._user = settings.host, settings.port, settings.user
        self._client = paramiko.SSHClient()
        try:
            self._log_in(self._connect(jumps))
        except BaseException:
            self.close()
            raise
        transport = self._client.get_transport()
        assert transport is not None
        self.transport: paramiko.Transport = transport

    def close(self) -> None:
        self._client.close()
        if self._via is not None:
            self._via.close()

    def _make_unreachable_error(self, error: BaseException) -> DeviceError:
        return DeviceError(
            f"Cannot reach {self._address} over ssh ({self._host}, port {self._port}): "
            f"{str(error) or 'it did not answer'}. Check that it is on, and that sshd runs there."
        )

    def _connect(self, jumps: int) -> Any:
        """Something like a socket that leads to the server."""
        if self._via is None and (hops := self._settings.proxy_jump):
            for hop in hops.split(","):
                user, _, server = hop.strip().removeprefix("ssh://").rpartition("@")
                if (place := split_host(server)) is None or jumps >= _MAX_JUMPS:
                    raise DeviceError(
                        f"ProxyJump {hops!r} in ~/.ssh/config is malformed, or leads in a circle. "
                        "Write it as [user@]host[:port], for the device's Host only."
                    )
                hop_address = SshAddress(*place, username=user or None)
                self._via = Login(hop_address, self._timeout, self._via, jumps + 1)
        try:
            if self._via is not None:
                return self._via.transport.open_channel(
                    "direct-tcpip", (self._host, self._port), ("", 0), timeout=self._timeout
                )
            if command := self._settings.proxy_command:
                plain = start_proxy(command)
            else:
                plain = socket.create_connection((self._host, self._port), self._timeout)
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except (OSError, UnicodeError, EOFError, paramiko.SSHException) as error:
            raise self._make_unreachable_error(error) from error
        connected = _TimeoutSocket(fileno=plain.detach())
        connected.send_seconds = self._timeout
        return connected

    def _make_host_key_check(self) -> HostKeyCheck:
        usual_port = self._port == SSH_PORT
        name = self._host if usual_port else f"[{self._host}]:{self._port}"
        port = [] if usual_port else ["-p", str(self._port)]
        return HostKeyCheck(
            self._settings.host_key_alias or name,
            self._settings.known_hosts,
            self._settings.checking if self._address.check_host_key else "no",
            login=shlex.join(["ssh", *port, f"{self._user}@{self._address.host}"]),
        )

    def _list_key_files(self) -> list[str]:
        if self._address.key_file is not None:
            file = Path(self._address.key_file).expanduser()
            if not file.is_file():
                raise DeviceError(f"The key_file {file} does not exist. Name a private key.")
            return [str(file)]
        if self._address.password is not None:
            return []
        return [str(file) for file in self._settings.key_files if file.is_file()]

    def _log_in(self, route: Any) -> None:
        check, password = self._make_host_key_check(), self._address.password

        def offer_known_key_types_first(*arguments: Any, **keywords: Any) -> paramiko.Transport:
            transport = paramiko.Transport(*arguments, **keywords)
            options = transport.get_security_options()
            options.key_types = sorted(options.key_types, key=check.knows_type, reverse=True)
            return transport

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(route.close)
            key_files = self._list_key_files()
            on_failure.pop_all()
        # A server allows few attempts, so what was given explicitly is all that is tried.
        search = password is None and self._address.key_file is None
        self._client.set_missing_host_key_policy(check)
        started = time.monotonic()
        try:
            self._client.connect(
                self._host,
                self._port,
                self._user,
                password,
                key_filename=key_files or None,
                sock=route,
                allow_agent=search,
                look_for_keys=False,
                timeout=self._timeout,
                banner_timeout=self._timeout,
                # Servers delay their answer to a wrong password.
                auth_timeout=self._timeout + 5,
                transport_factory=offer_known_key_types_first,
            )
        except (OSError, EOFError, ValueError, paramiko.SSHException) as error:
            transport = self._client.get_transport()
            if transport is None or not transport.initial_kex_done:
                timed_out = time.monotonic() - started >= self._timeout
                raise self._make_unreachable_error(TimeoutError() if timed_out else error) from None
            if password is None and self._log_in_without_secret(transport):
                return
            means = {
                f"the key {cite(key_files)}": bool(key_files),
                "the password": password is not None,
                "any key of ssh-agent or ~/.ssh": search,
            }
            tried = [name for name, was_tried in means.items() if was_tried]
            raise DeviceError(
                f"{self._address} refused the login of {self._user!r} with {' or '.join(tried)} "
                f"({str(error).rstrip('.')}). Check the username, and give the right password or "
                "key_file in DeviceCredentials."
            ) from None

    def _log_in_without_secret(self, transport: paramiko.Transport) -> bool:
        """Try a login with no password, which development boards often allow for root."""
        with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
            transport.auth_none(self._user)
        return transport.is_authenticated()
