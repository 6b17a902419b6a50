"""The time and memory that one step of a compilation may take before it counts as a runaway."""

import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple

from qairt._core.errors import ArgumentError, CompileError

_SECONDS, _GIGABYTES = "QAIRT_COMPILE_TIMEOUT", "QAIRT_COMPILE_MAX_GB"


class ModelSize(NamedTuple):
    """What the compiler's effort grows with. Each allowance is several times the measured cost."""

    stored_bytes: int = 0
    nodes: int = 0
    elements: int = 0
    """Of all the tensors that nodes compute, which the compiler cuts into tiles."""

    @property
    def seconds(self) -> float:
        return 60 + 600e-9 * self.stored_bytes + 0.2 * self.nodes + 2e-6 * self.elements

    @property
    def gigabytes(self) -> float:
        return 2 + (16 * self.stored_bytes + 1e6 * self.nodes + 32 * self.elements) / 1e9


class Budget:
    """The limits of one step. `action` completes "Cannot ..."."""

    def __init__(self, action: str, measure: Callable[[], ModelSize]) -> None:
        self._action = action
        self._measure = functools.cache(measure)
        self._seconds = _read_limit(_SECONDS, "seconds, such as 3600")
        self._gigabytes = _read_limit(_GIGABYTES, "gigabytes, such as 32")

    def check(self, seconds: float, grown_bytes: int) -> None:
        """Raise `CompileError` if the compiler has used more than it may."""
        gigabytes, least = grown_bytes / 1e9, ModelSize()
        # Nearly all models stay within what an empty one may take, and are never measured.
        if seconds > (self._seconds or least.seconds):
            self._require(seconds, self._seconds or self._measure().seconds, "s", _SECONDS)
        if gigabytes > (self._gigabytes or least.gigabytes):
            limit = self._gigabytes or self._measure().gigabytes
            self._require(gigabytes, limit, "GB of memory", _GIGABYTES)

    def _require(self, used: float, limit: float, unit: str, variable: str) -> None:
        if used > limit:
            raise CompileError(
                f"Cannot {self._action}: the compiler took more than the limit of "
                f"{round(limit, 2):g} {unit} and was stopped. If the model needs more, set "
                f"{variable} higher. If no limit is enough, Qualcomm's compiler runs away on one "
                "of its layers: compile parts of the model to find it, or try another precision."
            )


def _read_limit(variable: str, expected: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not limit > 0:
        raise ArgumentError(
            f"{variable} is {text!r}. Set it to a positive number of {expected}, or to 'inf'."
        )
    return limit
