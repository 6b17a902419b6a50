"""What OpenSSH's configuration says about a login. `ssh -G` reads it, and connects to nothing."""

import getpass
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

from qairt._core.errors import DeviceError
from qairt._targets.remote.address import SSH_PORT, SshAddress
from qairt._targets.remote.transport import COMMAND_SECONDS, take_last_lines, to_printable

# A list of files is printed without quotes, and a Windows user's folder may have a space.
_BETWEEN_PATHS = r" (?=[/~]|[A-Za-z]:[/\\]|__PROGRAMDATA__)"
_DEFAULT_KEYS = ("~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519")


class SshSettings(NamedTuple):
    """The settings of one login, with its tokens filled in."""

    host: str
    port: int
    user: str
    key_files: tuple[Path, ...]
    known_hosts: tuple[Path, ...]
    host_key_alias: str | None
    checking: str
    """A value of StrictHostKeyChecking."""
    proxy_jump: str | None
    proxy_command: str | None


def read_settings(address: SshAddress) -> SshSettings:
    stated = _ask_ssh(address)

    def get(key: str) -> str | None:
        return next((value for value in stated.get(key, ()) if value != "none"), None)

    host, user = get("hostname") or address.host, address.username or get("user")
    user, port = user or getpass.getuser(), address.port or int(get("port") or SSH_PORT)
    alias, own_name = get("hostkeyalias"), socket.gethostname()
    tokens = {"%": "%", "h": host, "n": address.host, "p": str(port), "r": user}
    more = {"k": alias or address.host, "l": own_name, "L": own_name.partition(".")[0]}

    def locate(path: str) -> Path:
        local = {"d": str(Path.home()), "u": getpass.getuser()} if "%" in path else {}
        path = path.replace("__PROGRAMDATA__", os.environ.get("PROGRAMDATA", ""))
        return Path(os.path.expandvars(_fill_in(path, tokens | more | local))).expanduser()

    files = (
        *stated.get("userknownhostsfile", ["~/.ssh/known_hosts"]),
        *stated.get("globalknownhostsfile", ["/etc/ssh/ssh_known_hosts"]),
    )
    if (command := get("proxycommand")) and "%r" in command and re.search(r"[^\w.@+-]", user):
        raise DeviceError(
            f"The username {user!r} cannot go into the ProxyCommand of {address.host}, where a "
            "shell would read its punctuation. Use ProxyJump, or write the name out there."
        )
    return SshSettings(
        host,
        port,
        user,
        tuple(map(locate, stated.get("identityfile", _DEFAULT_KEYS))),
        tuple(
            locate(p) for line in files if line != "none" for p in re.split(_BETWEEN_PATHS, line)
        ),
        alias,
        get("stricthostkeychecking") or "yes",
        get("proxyjump"),
        command and _fill_in(command, tokens),
    )


def _fill_in(text: str, tokens: dict[str, str]) -> str:
    return re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), text)


def _ask_ssh(address: SshAddress) -> dict[str, list[str]]:
    if (program := shutil.which("ssh")) is None:
        if (file := Path.home() / ".ssh" / "config").exists():
            raise DeviceError(
                f"Reading {file} needs OpenSSH's `ssh`, which is not on the PATH. Install the "
                "OpenSSH client."
            )
        return {}
    # `Match` can depend on these.
    given = [f"-l{address.username}"] * bool(address.username)
    given += [f"-p{address.port}"] * bool(address.port)
    try:
        done = subprocess.run(
            [program, "-G", *given, "--", address.host],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=COMMAND_SECONDS,
            check=True,
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        reason = take_last_lines(to_printable(getattr(error, "stderr", None) or str(error)))
        raise DeviceError(
            f"ssh cannot read its settings for {address}: {reason}\nCorrect or remove that entry."
        ) from None
    stated: dict[str, list[str]] = {}
    for line in done.stdout.decode(errors="surrogateescape").splitlines():
        key, _, value = line.partition(" ")
        stated.setdefault(key, []).append(value)
    return stated
