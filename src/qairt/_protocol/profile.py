"""What an engine measures."""

from typing import NamedTuple

MICROSECONDS = "us"
CYCLES = "cycles"
NODE_SUFFIX = r":OpId_\d+.*| \((?:cycles|us)\)$"
"""What QNN appends to a node's name in a profile."""


class ProfileEvent(NamedTuple):
    """One figure. `node` is the executed graph's name for the node, on per-node figures."""

    name: str
    value: float
    unit: str
    node: str | None = None
