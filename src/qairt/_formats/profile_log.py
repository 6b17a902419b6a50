"""Profile events in the JSON form that Qualcomm's profile viewer writes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from qairt._formats.result_tree import report_write_errors
from qairt._protocol.messages import ProfileEvent

_HEADER = {
    "header_version": {"major": 1, "minor": 0, "patch": 0},
    "version": {"major": 2, "minor": 0, "patch": 0},
    "artifact_type": "QNN_PROFILE",
}


class ProfileLog:
    """A log that grows on disk with each call, and is valid JSON once its `with` block ends."""

    def __init__(self, path: Path) -> None:
        self._path, self._clock, self._separator = path, 0.0, "\n"

    def __enter__(self) -> Self:
        self._file = self._path.open("w", encoding="utf-8")
        self._file.write(json.dumps(make_log([])).removesuffix("]}"))
        return self

    def __exit__(self, *_: object) -> None:
        with report_write_errors(self._path), self._file:
            self._file.write("\n]}\n")

    def add(self, method: str, seconds: float, events: Sequence[ProfileEvent]) -> None:
        with report_write_errors(self._path):
            entry = json.dumps(make_message(method, self._clock, seconds, events))
            self._file.write(self._separator + entry)
        self._clock, self._separator = self._clock + seconds, ",\n"


def make_log(messages: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"header": _HEADER, "messages": list(messages)}


def make_message(
    method: str, start: float, seconds: float, events: Sequence[ProfileEvent]
) -> dict[str, Any]:
    """One call to a backend. Figures about nodes go under the total in their unit."""
    entries: list[dict[str, Any]] = []
    totals: dict[str, dict[str, Any]] = {}
    for event in events:
        entry = {"identifier": event.name, "value": event.value, "unit": event.unit}
        if event.node is None:
            entries.append(entry)
            totals[event.unit] = entry
            continue
        if event.unit not in totals:
            whole = sum(e.value for e in events if e.node is not None and e.unit == event.unit)
            totals[event.unit] = {"identifier": "All nodes", "value": whole, "unit": event.unit}
            entries.append(totals[event.unit])
        is_cost = event.name == "node"
        entry["identifier"] = f"{event.node} {f'({event.unit})' if is_cost else event.name}"
        totals[event.unit].setdefault("sub-events", []).append(entry)
    begin = round(start * 1e6)
    return {
        "method": method,
        "appMetrics": {"startTime": begin, "stopTime": begin + round(seconds * 1e6)},
        "profilingEvents": entries,
    }
