"""A QNN context whose graphs are ready to run."""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any, NamedTuple

from ..._protocol.profile import ProfileEvent


class Context(NamedTuple):
    handle: c_void_p
    graphs: list[dict[str, Any]]
    """As `describe_graph` gives them."""
    graph_handles: dict[str, c_void_p]
    events: list[ProfileEvent]
