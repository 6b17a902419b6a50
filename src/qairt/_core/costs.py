"""What Qualcomm's compiler says that a graph will cost on a device. None of it is measured."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qairt._core.errors import cite, format_count


class Cost(NamedTuple):
    """The figures of one graph. Without a timing model for the chip, it has only the bytes."""

    ddr_bytes: int
    spill_bytes: int
    cycles: int | None = None
    seconds: float | None = None
    low: float | None = None
    high: float | None = None
    untimed_steps: int = 0
    untimed_nodes: tuple[str, ...] = ()
    """Known only from a detailed profile."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Cost":
        return cls(**{**fields, "untimed_nodes": tuple(fields["untimed_nodes"])})


def add_costs(costs: Iterable[Cost]) -> Cost:
    *figures, nodes = zip(Cost(0, 0, 0, 0, 0, 0), *costs, strict=True)
    totals: list[Any] = [None if None in column else sum(column) for column in figures]
    return Cost(*totals)._replace(untimed_nodes=tuple(dict.fromkeys(sum(nodes, ()))))


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


@dataclass(frozen=True)
class Estimate:
    """Qualcomm's estimate of one inference on the NPU. Over several graphs, it is their sum."""

    model: str
    chipset: str
    simulated_as: str
    """The chip whose timing model gave the latency and the cycles."""
    latency: float
    """In seconds."""
    latency_bounds: tuple[float, float]
    cycles: int
    ddr_bytes: int
    """All that is read from main memory and written to it, on `chipset` itself."""
    spill_bytes: int
    """What is written there only because the NPU's own memory is full."""
    untimed_steps: int
    """How many of the NPU's steps the timing model lacks. The latency leaves those out."""
    untimed_nodes: tuple[str, ...]
    """Their source nodes, unless the model is a loaded binary."""
    cpu_nodes: tuple[str, ...]
    """Source nodes on the host, which the latency leaves out too."""
    graphs: Mapping[str, float]
    """The latency of each graph."""

    def to_dict(self) -> dict[str, Any]:
        """Give the estimate as plain values, for JSON."""
        return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}

    def __str__(self) -> str:
        low, high = map(format_seconds, self.latency_bounds)
        lines = [
            f"{self.model} on {self.chipset}: {format_seconds(self.latency)} ({low} to {high}), "
            "by Qualcomm's estimate and not measured",
            f"{self.cycles:,} cycles, {self.ddr_bytes / 1e6:,.2f} MB to and from main memory, "
            f"{self.spill_bytes / 1e6:,.2f} MB spilled",
        ]
        if len(self.graphs) > 1:
            each = (f"{name} {format_seconds(seconds)}" for name, seconds in self.graphs.items())
            lines.append(f"That is the sum of its graphs: {', '.join(each)}")
        if self.simulated_as != self.chipset:
            lines.append(
                f"Simulated as {self.simulated_as}, since the compiler has no timing model for "
                f"{self.chipset}"
            )
        if self.untimed_steps:
            steps = format_count(self.untimed_steps, "step")
            place = f", in {cite(self.untimed_nodes)}" if self.untimed_nodes else ""
            lines.append(f"Too low by {steps} that the timing model lacks{place}")
        if nodes := self.cpu_nodes:
            lines.append(f"Too low by {format_count(len(nodes), 'node')} on the CPU: {cite(nodes)}")
        return "\n".join(lines)
