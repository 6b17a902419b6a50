"""The profiler: it measures whatever is compiled or executed inside its `with` block."""

from collections.abc import Mapping
from contextvars import Token
from typing import Any, Self

from qairt._core.errors import ArgumentError, suggest
from qairt._runtime.record import ACTIVE, Recording
from qairt.api.configs._profiling import ProfilingData, ProfilingLevel, ProfilingOption
from qairt.api.profiler.report import EventType, ProfilerEvent, ProfilingReport, ReportGenerator

__all__ = ["Profiler"]


class Profiler:
    """Captures an event for each compilation and call that its thread makes inside `with`.

    `context` has the keys "level" (client, basic, detailed or backend; basic if absent) and
    "option" (optrace, which implies detailed).
    """

    def __init__(
        self,
        context: Mapping[str, Any] | None = None,
        report_generator: ReportGenerator | None = None,
        event_name_prefix: str = "",
    ) -> None:
        self._level, self._option = _read_context(context or {})
        self._generator = report_generator or ReportGenerator()
        self._prefix = event_name_prefix
        self._events: list[ProfilerEvent] = []
        self._tokens: list[Token[Recording | None]] = []

    @property
    def context(self) -> dict[str, Any]:
        return {"level": self._level, "option": self._option}

    def __enter__(self) -> Self:
        self._tokens.append(ACTIVE.set(Recording(self._level, self._option, self._add)))
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE.reset(self._tokens.pop())

    def _add(self, data: ProfilingData) -> None:
        self.capture_function_event(data.model, data.stage, data)

    def capture_function_event(self, name: str, type: str | EventType, data: Any) -> None:
        """Add an event, such as the `profiling_data` of a call that another thread made."""
        kind = EventType._missing_(type) or type
        self._events.append(ProfilerEvent(self._prefix + name, kind, data))

    def get_events(self, type: str | EventType | None = None) -> list[ProfilerEvent]:
        """Give the events in order, or those of one type."""
        kind = EventType._missing_(type) or type
        return [event for event in self._events if kind in (None, event.type)]

    def get_event(self, event_id: int = -1) -> ProfilerEvent:
        """Give an event by its position, by default the last. Raises if there is none."""
        self._require_events()
        if not -len(self._events) <= event_id < len(self._events):
            raise ArgumentError(
                f"The profiler has no event {event_id}. Expected 0 to {len(self._events) - 1}, "
                "or -1 for the last."
            )
        return self._events[event_id]

    def generate_report(self, event_id: int = -1) -> ProfilingReport:
        """Make the report of an event, by default the last. Raises if there is none."""
        return self._generator.generate_report(self.get_event(event_id))

    def generate_reports(self) -> list[ProfilingReport]:
        """Make a report of each event. Raises if there is none."""
        self._require_events()
        return [self._generator.generate_report(event) for event in self._events]

    def _require_events(self) -> None:
        if not self._events:
            raise ArgumentError(
                "The profiler has captured nothing. Compile or call the model inside "
                "`with Profiler(...) as profiler:`, in the thread that entered the block."
            )


def _read_context(context: Mapping[str, Any]) -> tuple[ProfilingLevel, ProfilingOption | None]:
    if not isinstance(context, Mapping):
        raise ArgumentError(
            f"The Profiler's context is {context!r}. Expected a dict like {{'level': 'detailed'}}."
        )
    if unknown := context.keys() - {"level", "option"}:
        key = unknown.pop()
        raise ArgumentError(
            f"The Profiler's context has no key {key!r}. {suggest(key, ('level', 'option'))}"
        )
    if str(context.get("level")).lower() == "linting":
        raise ArgumentError(
            "'linting' is HTP's own level. Use the level 'backend', with "
            "HtpDeviceConfig(profiling_level='linting') in the call or in the config file."
        )
    option, level = context.get("option"), context.get("level")
    option = None if option is None else ProfilingOption._parse(option, "profiling option")
    level = None if level is None else ProfilingLevel._parse(level, "profiling level")
    if option and level in (ProfilingLevel.CLIENT, ProfilingLevel.BASIC):
        raise ArgumentError(
            f"The profiling option 'optrace' needs the level 'detailed', not '{level}'. "
            "Change the level or leave it out."
        )
    return level or (ProfilingLevel.DETAILED if option else ProfilingLevel.BASIC), option
