"""Receives the libraries' log, which holds the real reason behind an error code."""

import ctypes
import re
import sys
from collections import deque

from .abi import decode

ERROR, WARN, INFO, VERBOSE = 1, 2, 3, 4
_PYTHON_LEVELS = {ERROR: 40, WARN: 30, INFO: 20}
_DEBUG = 10
# Logged as errors by compilations that succeed.
_HARMLESS = r"unexpected GraphHtpSettings option|Failed to create HTP power config"
_TRAFFIC = r"(spill|fill|write_total|read_total)_bytes=(\d+)"
_PREFIX = r"^\s*(QnnDsp\s*)?(<[EWIV]>\s*)?"

errors: deque[str] = deque(maxlen=200)
forwarded: deque[tuple[int, str]] = deque(maxlen=20_000)
"""Lines for the host's `logging`, with Python's levels."""
forward_from: int | None = None
traffic: dict[str, int] = {}
"""The bytes to and from main memory of the last graph that was finalized at the level INFO."""

_vsnprintf = (ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)).vsnprintf
_vsnprintf.argtypes = (ctypes.c_char_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)


def to_qnn_level(python_level: int | None) -> int:
    if python_level is None:
        return ERROR
    return next((qnn for qnn, level in _PYTHON_LEVELS.items() if python_level >= level), VERBOSE)


def _receive(template: int, level: int, _timestamp: int, arguments: int) -> None:
    buffer = ctypes.create_string_buffer(1024)
    _vsnprintf(buffer, len(buffer), template, arguments)
    if level == INFO and forward_from is None and b"_bytes=" not in buffer.value:
        return
    line = re.sub(_PREFIX, "", decode(buffer.value)).strip()
    if found := re.fullmatch(_TRAFFIC, line):
        traffic[found[1]] = int(found[2])
    harmless = re.search(_HARMLESS, line)
    if level == ERROR and not harmless:
        errors.append(line)
    python_level = _DEBUG if harmless else _PYTHON_LEVELS.get(level, _DEBUG)
    if forward_from is not None and python_level >= forward_from:
        forwarded.append((python_level, line))


callback = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint64, ctypes.c_void_p
)(_receive)


def take_errors(most: int = 6) -> str:
    """The first errors since the last call, as indented lines: later ones only repeat the code."""
    lines = list(dict.fromkeys(errors))[:most]
    errors.clear()
    return "".join(f"\n  {line}" for line in lines)


def take_forwarded() -> tuple[tuple[int, str], ...]:
    return tuple(forwarded.popleft() for _ in range(len(forwarded)))
