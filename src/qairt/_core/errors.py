"""Errors and warnings. A message names the object, what was found and expected, and a next step."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

_PACKAGE_FOLDER = str(Path(__file__).parents[1])


class QairtError(Exception):
    """Base class of every error that qairt raises on purpose."""


class ArgumentError(QairtError, ValueError):
    """An argument, an input or a file that was named is wrong."""


class UnsupportedError(QairtError):
    """The request is well formed, but this backend, chip or installation cannot meet it."""


class CompileError(QairtError):
    """The model cannot be turned into a program for the accelerator."""


class CompilerFailedError(CompileError):
    """Qualcomm's compiler crashed or gave up, and did not say at which node."""


class ExecutionError(QairtError):
    """A backend failed to load or run a model. `code` is QNN's, where it gave one."""

    code: int | None = None


class WorkerLostError(ExecutionError):
    """The worker crashed, hung or became unreachable. The next call starts another."""


class AccuracyError(QairtError):
    """A result is wrong, or lies beyond a limit and cannot be verified.

    `result` holds the outputs all the same. Of several inferences, `index` is the one that failed.
    """

    result: Any = None
    index: int | None = None


class DeviceError(QairtError):
    """A device cannot be reached or prepared."""


class QairtWarning(UserWarning):
    """The call went ahead, but not quite as asked."""


class AccuracyWarning(QairtWarning):
    """Quantization has lost a part of the model's accuracy."""


def warn(message: str, category: type[Warning] = QairtWarning) -> None:
    """Issue a warning that points at the user's line, however deep the call is."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def cite(names: Iterable[object], most: int = 8) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(str(name)) for name in names]
    if len(quoted) > most:
        return f"{', '.join(quoted[:most])} and {len(quoted) - most} more"
    return ", ".join(quoted) or "none"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest(name: object, choices: Iterable[str]) -> str:
    """Name the choices nearest to a misspelt name, or else all of them, in a sentence."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).casefold(), by_folded, n=3)
    if nearest:
        return f"Did you mean {' or '.join(repr(by_folded[match]) for match in nearest)}?"
    return f"Expected one of: {cite(by_folded.values(), most=16)}."
