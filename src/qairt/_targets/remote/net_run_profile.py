"""Times and profile events from qnn-net-run's log, which only the SDK's viewer can read."""

import json
import math
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qairt._protocol.messages import CYCLES, MICROSECONDS, NODE_SUFFIX, ProfileEvent
from qairt._targets.remote.transport import COMMAND_SECONDS, take_last_lines, to_printable

LOG_NAME = "qnn-profiling-data_0.log"
MAX_PROFILE_BYTES = 256 << 20
_MAX_EVENT_DEPTH = 8
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)
_LOADING = ("APP_CONTEXT_CREATE", "APP_COMPOSE_GRAPHS", "BACKEND_FINALIZE")


class UnreadableProfileError(Exception):
    """A profile log gives no times."""


class Viewer(NamedTuple):
    """qnn-profile-viewer for this machine, and its JSON reader."""

    program: Path
    reader: Path


class Timed(NamedTuple):
    """The time and the events of one step."""

    seconds: float
    events: Sequence[ProfileEvent] = ()


class Profile(NamedTuple):
    """The steps of one invocation."""

    loading: Timed
    inferences: list[Timed]


def _parse_events(entries: Any, depth: int = 0) -> Iterator[ProfileEvent]:
    if entries and depth > _MAX_EVENT_DEPTH:
        raise ValueError(f"events are nested more than {_MAX_EVENT_DEPTH} deep")
    for entry in entries or ():
        name, value = to_printable(str(entry["identifier"])), float(entry["value"])
        unit = str(entry.get("unit", "")).lower()
        if unit not in (MICROSECONDS, CYCLES, "bytes", "count"):
            unit = CYCLES if "cycles" in f"{unit} {name}" else MICROSECONDS
        node, is_node = re.subn(NODE_SUFFIX, "", name) if depth else (name, 0)
        yield (
            ProfileEvent("node", value, unit, node) if is_node else ProfileEvent(name, value, unit)
        )
        yield from _parse_events(entry.get("sub-events"), depth + 1)


def _parse_step(message: Any) -> Timed:
    metrics = message["appMetrics"]
    seconds = (float(metrics["stopTime"]) - float(metrics["startTime"])) / 1e6
    if not 0 <= seconds < math.inf:
        raise ValueError(f"a step took {seconds} s")
    return Timed(seconds, list(_parse_events(message.get("profilingEvents"))))


def parse_profile(text: bytes) -> Profile:
    try:
        messages = json.loads(text)["messages"]
        loading = [_parse_step(message) for message in messages if message["method"] in _LOADING]
        runs = [
            _parse_step(message) for message in messages if message["method"] == "BACKEND_EXECUTE"
        ]
    except _MALFORMED as error:
        raise UnreadableProfileError(f"its JSON has an unknown form: {error!r}") from None
    events = [event for step in loading for event in step.events]
    return Profile(Timed(sum(step.seconds for step in loading), events), runs)


def view(viewer: Viewer, log: Path) -> Profile:
    output = log.with_suffix(".json")
    flags = {"--input_log": log, "--reader": viewer.reader, "--output": output}
    command = [str(viewer.program), *(str(word) for flag in flags.items() for word in flag)]
    try:
        viewed = subprocess.run(
            command, capture_output=True, cwd=log.parent, timeout=COMMAND_SECONDS, check=False
        )
        if viewed.returncode != 0:
            said = take_last_lines(to_printable(viewed.stdout + viewed.stderr))
            raise UnreadableProfileError(f"{viewer.program} failed: {said}")
        if output.stat().st_size > MAX_PROFILE_BYTES:
            raise UnreadableProfileError(f"it is larger than {MAX_PROFILE_BYTES:,} bytes")
        return parse_profile(output.read_bytes())
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnreadableProfileError(f"{viewer.program} failed: {error}") from None
