"""The record of a search: what was tried, and what was kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qairt._core.costs import format_seconds
from qairt._core.errors import format_count


class Trial(NamedTuple):
    """One way to compile. The first two fields are what `CompileConfig` takes to repeat it."""

    rewrites: Mapping[str, bool]
    optimization_type: int | None
    latencies: Mapping[str, float]
    """Seconds, by each chip that was simulated or by the device. Empty if it failed."""
    objection: str | None = None
    """Why it could not be kept, whatever its speed."""

    def describe(self) -> str:
        changes = [f"{'+' if on else '-'}{name}" for name, on in self.rewrites.items()]
        level = [f"-O{self.optimization_type}"] if self.optimization_type else []
        return " ".join(changes + level) or "the default"


@dataclass(frozen=True)
class Tuning:
    """The trials of a search, of which the first is the default."""

    trials: tuple[Trial, ...]
    kept: Trial
    measured: bool
    """Whether a device gave the latencies. If not, they are Qualcomm's estimate."""
    finished: bool
    """Whether the search ended before its time did."""

    @property
    def speedup(self) -> float:
        """The default's latency over that of what was kept; by several timing models, the least."""
        return min(measure_gains(self.trials[0], self.kept))

    def to_dict(self) -> dict[str, Any]:
        """Give the record as plain values, for JSON."""
        trials = {"trials": [trial._asdict() for trial in self.trials], "kept": self.kept._asdict()}
        return vars(self) | trials | {"speedup": self.speedup}

    def summarize(self) -> str:
        """Say in one line what was kept."""
        basis = "measured" if self.measured else "by Qualcomm's estimate"
        gain = "" if self.kept == self.trials[0] else f", {self.speedup:.2f}x as fast ({basis})"
        ending = "" if self.finished else ", when the time ran out"
        count = format_count(len(self.trials), "trial")
        return f"kept {self.kept.describe()}{gain}, of {count}{ending}"

    def __str__(self) -> str:
        lines = [f"Tuning {self.summarize()}"]
        for trial in self.trials:
            times = (f"{name} {format_seconds(time)}" for name, time in trial.latencies.items())
            notes = ", ".join(filter(None, (*times, trial.objection)))
            lines.append(f"{'*' if trial == self.kept else ' '} {trial.describe()}: {notes}")
        return "\n".join(lines)


def measure_gains(default: Trial, trial: Trial) -> list[float]:
    # The estimate comes in whole microseconds, so a tiny graph may have none.
    return [
        max(before, 1e-6) / max(trial.latencies[name], 1e-6)
        for name, before in default.latencies.items()
    ]
