"""The account that comes with every result: where it ran, how fast, and how it was checked."""

import random
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from qairt._core.errors import format_count
from qairt._core.findings import Verification, format_share
from qairt._core.source_map import SourceMap
from qairt._protocol.messages import ProfileEvent

_MAX_SAMPLES = 4096


class Latency:
    """Seconds per inference, loading aside.

    Percentiles describe the steady state, that is, all but the first of several inferences. Past
    4,096 they come from a uniform sample, so that memory stays flat.
    """

    __slots__ = ("_samples", "count", "first", "max", "min", "total")

    def __init__(self, first: float | None = None) -> None:
        self.count = 0 if first is None else 1
        self.first = self.total = self.min = self.max = first or 0.0
        self._samples: list[float] = []

    def add(self, seconds: float) -> None:
        if self.count == 0:
            self.first = self.min = seconds
        elif len(self._samples) < _MAX_SAMPLES:
            self._samples.append(seconds)
        elif (slot := _sampler.randrange(self.count)) < _MAX_SAMPLES:
            self._samples[slot] = seconds
        self.count += 1
        self.total += seconds
        self.min, self.max = min(self.min, seconds), max(self.max, seconds)

    def percentile(self, percent: float) -> float:
        """Give the seconds within which this share of the steady inferences, 0 to 100, ended."""
        return float(np.percentile(self._samples or [self.first], percent))

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    @property
    def median(self) -> float:
        return self.percentile(50)

    @property
    def p90(self) -> float:
        return self.percentile(90)

    @property
    def p99(self) -> float:
        return self.percentile(99)

    def to_dict(self) -> dict[str, float]:
        names = ("count", "first", "mean", "min", "median", "p90", "p99", "max")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        return f"Latency(count={self.count}, median={self.median:.6f}, max={self.max:.6f})"


# Its own generator, so that a run leaves the user's random state alone.
_sampler = random.Random(0)


class RunRecord(NamedTuple):
    """Proof of where a result came from. With `emulated`, times are not a device's."""

    backend: str
    chipset: str | None
    emulated: bool
    device: str | None
    adapter: str | None
    cpu_nodes: tuple[str, ...]
    unapplied: Mapping[str, str]
    verified: Verification
    latency: Latency
    npu_share: float | None = None
    """The part of the work that the NPU did, from 0 to 1, where that is known."""

    @property
    def inferences(self) -> int:
        return self.latency.count

    def to_dict(self) -> dict[str, Any]:
        """Give the record as plain values, for JSON."""
        return self._asdict() | {
            "inferences": self.inferences,
            "cpu_nodes": list(self.cpu_nodes),
            "unapplied": dict(self.unapplied),
            "verified": self.verified._asdict(),
            "latency": self.latency.to_dict(),
        }

    def __str__(self) -> str:
        place = format_place(self.backend, self.chipset, self.emulated, self.device, self.adapter)
        notes = [place, format_count(self.inferences, "inference")]
        if self.cpu_nodes:
            notes.append(f"{format_count(len(self.cpu_nodes), 'node')} on the CPU")
            if self.npu_share is not None:
                notes.append(f"{format_share(self.npu_share)} of the work on the NPU")
        return ", ".join([*notes, f"verification {self.verified}"])


def format_place(
    backend: str, chip: str | None, emulated: bool, device: str | None, adapter: str | None = None
) -> str:
    words = [backend, chip, adapter, "(emulated)" if emulated else None, device and f"on {device}"]
    return " ".join(filter(None, words))


@dataclass
class GraphProfile:
    """What was measured on one graph. Node names are the executed graph's: see `source_map`."""

    name: str
    latency: Latency = field(default_factory=Latency)
    first_events: Sequence[ProfileEvent] = ()
    steady_totals: dict[tuple[str, str, str | None], float] = field(default_factory=dict)
    source_map: SourceMap | None = None
    has_stages: bool = False
    """Whether its nodes are in the profiles of its stages."""
    ddr_bytes: int | None = None
    """The traffic to and from main memory that the compiler planned for one inference."""

    def add(self, seconds: float, events: Sequence[ProfileEvent]) -> None:
        if self.latency.count == 0:
            self.first_events = events
        else:
            for event in events:
                key = (event.name, event.unit, event.node)
                self.steady_totals[key] = self.steady_totals.get(key, 0.0) + event.value
        self.latency.add(seconds)

    @property
    def steady_events(self) -> list[ProfileEvent]:
        """Means over every inference but the first; empty after a single one."""
        return [
            ProfileEvent(name, total / (self.latency.count - 1), unit, node)
            for (name, unit, node), total in self.steady_totals.items()
        ]


@dataclass
class ProfilingData:
    """The measurements of one call or one compilation. A `Profiler` makes reports of them."""

    stage: Literal["compile", "execute"]
    model: str
    level: str
    option: str | None
    backend: str
    chipset: str | None
    emulated: bool
    device: str | None = None
    load_seconds: float = 0.0
    """The time to load the model, or to compile it."""
    load_events: Sequence[ProfileEvent] = ()
    graphs: list[GraphProfile] = field(default_factory=list)


class Recording(NamedTuple):
    """A profiler's `with` block: calls and compilations profile at `level`, and report to `add`."""

    level: str
    option: str | None
    add: Callable[[ProfilingData], None]


ACTIVE: ContextVar[Recording | None] = ContextVar("qairt_profiler", default=None)
