"""The profiler whose `with` block is running, if any."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from qairt._runtime.record import ProfilingData


class Recording(NamedTuple):
    """Calls and compilations profile at `level`, and hand what they measure to `add`."""

    level: str
    option: str | None
    add: Callable[[ProfilingData], None]


ACTIVE: ContextVar[Recording | None] = ContextVar("qairt_profiler", default=None)
