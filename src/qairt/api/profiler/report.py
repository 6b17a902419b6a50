"""Reports on what a `Profiler` captured."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from qairt._core.atomic import write_atomically
from qairt._core.errors import ArgumentError
from qairt._core.paths import require_ending
from qairt._profiling.summary import summarize
from qairt._profiling.text import as_csv, as_dict, as_text
from qairt._profiling.trace import as_trace
from qairt.api._base import ConfigEnum
from qairt.api.configs._profiling import ProfilingData

__all__ = ["EventType", "OpTraceReport", "ProfilerEvent", "ProfilingReport", "ReportGenerator"]


class EventType(ConfigEnum):
    """What an event measured."""

    COMPILE = "compile"
    EXECUTE = "execute"


class ProfilerEvent(NamedTuple):
    """One compilation or one call, with its `ProfilingData`; or whatever was captured by hand."""

    name: str
    type: EventType | str
    data: Any


class ProfilingReport:
    """The figures of one compilation or one call, by source node. `print` shows them as tables."""

    def __init__(self, profiling_data: ProfilingData) -> None:
        if not isinstance(profiling_data, ProfilingData):
            raise ArgumentError(
                f"A report needs ProfilingData, and got {profiling_data!r:.60}. Call the model "
                "with a profiling_level, or inside `with Profiler() as profiler:`."
            )
        self._profile = profiling_data
        self._graphs = summarize(profiling_data)

    @property
    def data(self) -> dict[str, Any]:
        """The report as plain values, which is what a `.json` file holds."""
        return as_dict(self._profile, self._graphs)

    def table(self, top: int | None = None) -> str:
        """Give aligned text. With `top`, all but that many of the costliest nodes share a row."""
        return as_text(self._profile, self._graphs, top)

    def dump(self, path: str | os.PathLike[str]) -> Path:
        """Write a `.json`, `.csv` or `.txt` file, or a Chrome `.trace.json`. Returns the path."""
        match require_ending(path, "report"):
            case ".trace.json" | ".trace":
                text = json.dumps(as_trace(self._profile, self._graphs))
            case ".json":
                text = json.dumps(self.data, indent=2)
            case ".csv":
                text = as_csv(self._profile, self._graphs)
            case _:
                text = self.table()
        write_atomically(Path(path), (text.removesuffix("\n") + "\n").encode())
        return Path(path)

    def __str__(self) -> str:
        return self.table(top=20)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._profile.model!r}, {self._profile.stage})"


class OpTraceReport(ProfilingReport):
    """A report whose `data`, and so its `.json` file, is a Chrome trace as well."""

    @property
    def data(self) -> dict[str, Any]:
        return as_trace(self._profile, self._graphs) | super().data


class ReportGenerator:
    """Makes a report of an event. Give a `Profiler` a subclass to get reports of your own."""

    def generate_report(self, event: ProfilerEvent) -> ProfilingReport:
        """Make the report. Raises a `QairtError` unless the event holds `ProfilingData`."""
        if not isinstance(event.data, ProfilingData):
            raise ArgumentError(
                f"The event {event.name!r} holds a {type(event.data).__name__}, and reports are "
                "made of ProfilingData. Pass the Profiler a report_generator that reads it."
            )
        return (OpTraceReport if event.data.option == "optrace" else ProfilingReport)(event.data)
