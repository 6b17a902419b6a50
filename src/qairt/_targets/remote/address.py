"""Where a device is, as plain values, and the text forms of that."""

import enum
import ipaddress
import re
from dataclasses import dataclass, field

from qairt._core.errors import ArgumentError

ADB_SERVER_PORT = 5037
SSH_PORT = 22
THIS_MACHINE = "127.0.0.1"
MAX_IDENTIFIER_LENGTH = 1024

_ADB_FORM = "Write it as serial[@host][:port], such as 'a1234bc' or 'a1234bc@lab-pc:5037'."
_LOGIN_FORM = "Write it as username[:password]@hostname[:port], such as 'root@192.168.1.20'."
_HOST_AND_PORT = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|(\w[\w.-]*))(?::([0-9]{1,5}))?")


class System(enum.StrEnum):
    """A device's operating system."""

    ANDROID = "Android"
    LINUX = "Linux"
    QNX = "QNX"
    WINDOWS = "Windows"


@dataclass(frozen=True)
class AdbAddress:
    """A device behind the adb server at `host` and `port`. Without a serial, its only one."""

    serial: str | None = None
    host: str | None = None
    port: int | None = None
    default_port: int = ADB_SERVER_PORT
    default_host: str = THIS_MACHINE

    def __str__(self) -> str:
        host = f"@{bracket_host(self.host)}" if self.host else ""
        return f"{self.serial or 'adb'}{host}{f':{self.port}' if self.port else ''}"


@dataclass(frozen=True)
class SshAddress:
    """A login over ssh. What is None here may come from ~/.ssh/config."""

    host: str
    port: int | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    key_file: str | None = None
    check_host_key: bool = True

    def __str__(self) -> str:
        user = f"{self.username}@" if self.username else ""
        return f"{user}{bracket_host(self.host)}{f':{self.port}' if self.port else ''}"


def bracket_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text.removeprefix("[").removesuffix("]"))
    except ValueError:
        return text == "localhost"
    return True


def split_host(text: str) -> tuple[str, int | None] | None:
    """The parts of `host[:port]`, or None if the text is not of that form."""
    if text.count(":") > 1 and not text.startswith("[") and is_ip_address(text):
        return text, None
    match = _HOST_AND_PORT.fullmatch(text)
    if match is None or (match[3] and not 0 < int(match[3]) < 65536):
        return None
    return match[1] or match[2], int(match[3]) if match[3] else None


def _require_text(identifier: object, kind: str, form: str) -> None:
    if not isinstance(identifier, str):
        raise ArgumentError(f"{kind} is text, not {type(identifier).__name__}. {form}")
    if not identifier.strip() or len(identifier) > MAX_IDENTIFIER_LENGTH:
        raise ArgumentError(f"{kind} is empty, or over {MAX_IDENTIFIER_LENGTH} characters. {form}")


def split_adb_target(adb_identifier: str) -> tuple[str, str | None, int | None]:
    """Split `serial[@host][:port]` into those three. The serial ends at the last `@`."""
    _require_text(adb_identifier, "An adb identifier", _ADB_FORM)
    serial, at, server = adb_identifier.strip().rpartition("@")
    place: tuple[str | None, int | None] | None
    if at:
        place = split_host(server)
    elif ":" in server and not server.endswith("]"):
        serial, _, port = server.rpartition(":")
        valid = re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536
        place = (None, int(port)) if valid else None
    else:
        serial, place = server, (None, None)
    # The text is not repeated: it may be a login with its password.
    if place is None:
        raise ArgumentError(f"The adb identifier has no valid host or port (1-65535). {_ADB_FORM}")
    if not serial or not serial.isprintable():
        raise ArgumentError(f"The adb identifier has no printable serial. {_ADB_FORM}")
    return serial, place[0], place[1]


def split_login_identifier(login_identifier: str) -> tuple[str, str | None, str, int | None]:
    """Split `username[:password]@hostname[:port]` into those four, at the last `@`."""
    _require_text(login_identifier, "A login identifier", _LOGIN_FORM)
    login, _, server = login_identifier.strip().rpartition("@")
    username, _, password = login.partition(":")
    if not username or not username.isprintable():
        raise ArgumentError(f"The login identifier has no username. {_LOGIN_FORM}")
    place = split_host(server)
    if place is None:
        raise ArgumentError(
            f"The login identifier has no valid hostname or port (1-65535). {_LOGIN_FORM}"
        )
    return username, password or None, *place
