"""Reads a graph's `Cost` from what the compiler reports as it finalizes."""

import re
from collections.abc import Sequence

from qairt._core.costs import Cost
from qairt._core.source_map import SourceMap
from qairt._protocol.messages import ProfileEvent

_TIMES = ("", " (lower estimate)", " (upper estimate)")
_UNTIMED = re.compile(r"(.*) : OpId_\d+")


def read_cost(events: Sequence[ProfileEvent], source_map: SourceMap | None) -> Cost | None:
    figures = {event.name: int(event.value) for event in events}
    if "read_total" not in figures:
        return None
    ddr, spill = figures["read_total"] + figures["write_total"], figures["spill"]
    if (cycles := figures.get("Simulated (Accelerator exec cycles)")) is None:
        return Cost(ddr, spill)
    seconds, low, high = (figures[f"Simulated (Accelerator exec time us{t})"] / 1e6 for t in _TIMES)
    names = [found[1] for name in figures if (found := _UNTIMED.fullmatch(name))]
    untimed = (
        n for name in names for n in (source_map and source_map.find_sources(name)) or [name]
    )
    steps = next(count for name, count in figures.items() if name.startswith("Missing Ops"))
    return Cost(ddr, spill, cycles, seconds, low, high, steps, tuple(dict.fromkeys(untimed)))
