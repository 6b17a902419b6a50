"""Takes out of a text whatever could tell who ran something, or where."""

import contextlib
import getpass
import ipaddress
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

_HIDDEN = "<hidden>"
# A device's log may hold anything.
_LOG = re.compile(r"\nThe log of .* ends with:(?:\n  .*)*")
_USER_FOLDER = re.compile(r"(?i)(?<=[/\\])(users|home)([/\\]+)[^/\\\n]+(?=[/\\])")
_FOLDERS = re.compile(
    r"(?<![\w.*>-])(?!/(?:dev|sys|proc)/)(?:[A-Za-z]:|~)?(?:[/\\]+[^\s/\\]+)+[/\\]+"
)
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b|[0-9A-Fa-f]*:[0-9A-Fa-f:]*:[0-9A-Fa-f:]*")
_OTHERS = re.compile(r"[\w.+-]+@[\w.-]+|SHA256:\S+|\b(?:[0-9A-Fa-f]{2}:){5}[0-9A-Fa-f]{2}\b")


def list_own_secrets() -> list[str]:
    names = [socket.gethostname(), os.environ.get("QAIRT_SSH_PASSWORD", "")]
    # Neither is known for a user without an account, as in a container.
    with contextlib.suppress(OSError, KeyError, RuntimeError):
        names += [getpass.getuser(), Path.home().name]
    return names


def _hide_address(found: re.Match[str]) -> str:
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(found[0]) and found[0] != "::":
            return _HIDDEN
    return found[0]


def scrub(text: str, secrets: Iterable[str]) -> str:
    """Hide these words, and all logins, addresses and folders. The names of files stay."""
    text = _USER_FOLDER.sub(r"\1\2user", _LOG.sub("", text))
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(secret)}(?![a-z0-9])", "\0", text)
    text = _OTHERS.sub(_HIDDEN, _FOLDERS.sub(".../", text))
    return _ADDRESS.sub(_hide_address, text).replace("\0", _HIDDEN)
