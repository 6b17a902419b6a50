"""Checking an ssh server's key against OpenSSH's known_hosts files."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence
from pathlib import Path

import paramiko

from qairt._core.errors import DeviceError


def _matches(patterns: str, name: str) -> bool:
    if patterns.startswith("|1|"):
        with contextlib.suppress(ValueError, AssertionError):
            return paramiko.HostKeys.hash_host(name, patterns) == patterns
        return False
    # Brackets belong to names such as [board]:2222.
    matching = [
        pattern
        for pattern in patterns.lower().split(",")
        if fnmatch.fnmatchcase(name, pattern.removeprefix("!").replace("[", "[[]"))
    ]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def _read_entries(files: Sequence[Path], name: str) -> Iterator[tuple[str | None, str, str]]:
    """The marker, key type and key of each line about `name`. paramiko cannot read markers."""
    for file in filter(Path.is_file, files):
        for line in file.read_text(encoding="utf-8", errors="replace").splitlines():
            fields = line.split()
            marker = fields.pop(0) if fields and fields[0].startswith("@") else None
            if len(fields) >= 3 and not line.startswith("#") and _matches(fields[0], name):
                yield marker, fields[1], fields[2]


class HostKeyCheck(paramiko.MissingHostKeyPolicy):
    """Decides on every key. `checking` is a value of OpenSSH's StrictHostKeyChecking."""

    def __init__(self, name: str, files: Sequence[Path], checking: str, login: str) -> None:
        self._name, self._files, self._checking, self._login = name.lower(), files, checking, login
        entries = list(_read_entries(files, self._name))
        self._trusted = {key: kind for marker, kind, key in entries if marker is None}
        self._revoked = {key for marker, _, key in entries if marker == "@revoked"}

    def knows_type(self, algorithm: str) -> bool:
        kind = "ssh-rsa" if algorithm.startswith("rsa-sha2") else algorithm
        return kind in self._trusted.values()

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        shown = f"{key.get_name()} {key.fingerprint}"
        if key.get_base64() in self._revoked:
            raise DeviceError(
                f"The host key of {self._name} ({shown}) is marked as revoked in known_hosts. "
                "Give the device a new key."
            )
        if key.get_base64() in self._trusted or self._checking in ("no", "off", "false"):
            return
        if self._trusted:
            raise DeviceError(
                f"The host key of {self._name} has changed, to {shown}; nothing was sent to it. "
                f"If the device was reflashed, forget the old key with `ssh-keygen -R "
                f"'{self._name}'`, then log in once with `{self._login}`."
            )
        if self._checking != "accept-new" or not self._files:
            raise DeviceError(
                f"The host key of {self._name} ({shown}) is not in known_hosts. Log in once "
                f"with `{self._login}` to check and record it, or pass "
                "credentials=DeviceCredentials(check_host_key=False) on a network that you trust."
            )
        self._files[0].parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._files[0].open("a", encoding="utf-8") as known_hosts:
            known_hosts.write(f"\n{self._name} {key.get_name()} {key.get_base64()}\n")
