"""~/.ssh/config, with the `Include` lines that paramiko passes over."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

import paramiko

from qairt._core.errors import DeviceError
from qairt._targets.remote.address import SSH_PORT

_MAX_INCLUDE_DEPTH = 16


def read_settings(host: str) -> paramiko.SSHConfigDict:
    file = Path.home() / ".ssh" / "config"
    try:
        settings = _look_up(host, "\n".join(_read_lines(file, host, file.parent)))
        int(settings.get("port", SSH_PORT))
    except (OSError, ValueError, ImportError, paramiko.SSHException) as error:
        raise DeviceError(f"Cannot read {file}: {error}. Correct or remove that entry.") from error
    return settings


def _look_up(host: str, text: str) -> paramiko.SSHConfigDict:
    return paramiko.SSHConfig.from_text(text).lookup(host)


def _read_lines(file: Path, host: str, folder: Path, depth: int = 0) -> Iterator[str]:
    """The lines of a file, with those of the files that it includes for `host` in their place."""
    if depth > _MAX_INCLUDE_DEPTH:
        raise ValueError(f"Include leads in a circle through {file}")
    # ssh takes any bytes, so they are kept as they are.
    text = file.read_text("utf-8-sig", "surrogateescape") if file.is_file() else ""
    block = "Host *"
    for line in text.splitlines():
        if re.match(r"(?i)\s*(host|match)[\s=]", line):
            block = line
        include = re.match(r"(?i)\s*include[\s=]+(.*)", line)
        if include is None:
            yield line
        elif "applies" in _look_up(host, f"{block}\nApplies yes"):
            for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', include[1]):
                pattern = str(Path(quoted or bare).expanduser())
                for name in sorted(glob.glob(pattern, root_dir=folder)):  # noqa: PTH207
                    yield from _read_lines(folder / name, host, folder, depth + 1)
                    yield block
