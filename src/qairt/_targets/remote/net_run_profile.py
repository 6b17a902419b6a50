"""Times and profile events from qnn-net-run's log, which only the SDK's viewer can read."""

import json
import math
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qairt._protocol.profile import CYCLES, MICROSECONDS, NODE_SUFFIX, ProfileEvent
from qairt._targets.remote.transport import COMMAND_SECONDS, last_lines, printable

LOG_NAME = "qnn-profiling-data_0.log"
LARGEST_PROFILE = 256 << 20
_DEEPEST_EVENT = 8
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


def _events(entries: Any, depth: int = 0) -> Iterator[ProfileEvent]:
    if entries and depth > _DEEPEST_EVENT:
        raise ValueError(f"events are nested more than {_DEEPEST_EVENT} deep")
    for entry in entries or ():
        name, value = printable(str(entry["identifier"])), float(entry["value"])
        unit = str(entry.get("unit", "")).lower()
        if unit not in (MICROSECONDS, CYCLES, "bytes", "count"):
            unit = CYCLES if "cycles" in f"{unit} {name}" else MICROSECONDS
        node, is_node = re.subn(NODE_SUFFIX, "", name) if depth else (name, 0)
        yield (
            ProfileEvent("node", value, unit, node) if is_node else ProfileEvent(name, value, unit)
        )
        yield from _events(entry.get("sub-events"), depth + 1)


def _timed(message: Any) -> Timed:
    metrics = message["appMetrics"]
    seconds = (float(metrics["stopTime"]) - float(metrics["startTime"])) / 1e6
    if not 0 <= seconds < math.inf:
        raise ValueError(f"a step took {seconds} s")
    return Timed(seconds, list(_events(message.get("profilingEvents"))))


def parse_profile(text: bytes) -> Profile:
    try:
        messages = json.loads(text)["messages"]
        loading = [_timed(message) for message in messages if message["method"] in _LOADING]
        runs = [_timed(message) for message in messages if message["method"] == "BACKEND_EXECUTE"]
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
            said = last_lines(printable(viewed.stdout + viewed.stderr))
            raise UnreadableProfileError(f"{viewer.program} failed: {said}")
        if output.stat().st_size > LARGEST_PROFILE:
            raise UnreadableProfileError(f"it is larger than {LARGEST_PROFILE:,} bytes")
        return parse_profile(output.read_bytes())
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnreadableProfileError(f"{viewer.program} failed: {error}") from None
