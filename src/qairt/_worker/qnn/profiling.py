"""Collects a backend's profile events."""

import ctypes
import re
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p

from ..._protocol.messages import CYCLES, MICROSECONDS, NODE_SUFFIX, ProfileEvent
from ..._protocol.options import EngineOptions
from . import abi
from .backend import Backend

_LEVELS = {"basic": 1, "detailed": 2, "linting": 7001}
_UNITS = {1: MICROSECONDS, 2: "bytes", 3: CYCLES, 4: "count"}
_NODE_EVENT = 404
_OPTRACE = 2


class _EventData(ctypes.Structure):
    """QnnProfile_EventData_t."""

    _fields_ = (("type", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p))


class Profile:
    """The profile of one call. Without a profiling level, its `handle` is null."""

    def __init__(self, backend: Backend, options: EngineOptions) -> None:
        self._backend = backend
        self.handle = c_void_p()
        if options.profiling_level is not None:
            level = options.profiling_level
            self.handle = backend.create(
                "profileCreate", backend.handle, _LEVELS[level], about=f"level {level!r}"
            )
            if options.optrace:
                configs = abi.Configs()
                configs.add(_OPTRACE, "?", True)
                backend.call("profileSetConfig", self.handle, configs.array, about="optrace")

    def __enter__(self) -> "Profile":
        return self

    def __exit__(self, *_: object) -> None:
        if self.handle:
            self._backend.try_call("profileFree", self.handle)

    def read_events(self) -> list[ProfileEvent]:
        return list(self._walk("profileGetEvents", self.handle.value, None)) if self.handle else []

    def _walk(self, getter: str, owner: int | None, node: str | None) -> Iterator[ProfileEvent]:
        ids, count = POINTER(c_uint64)(), c_uint32()
        self._backend.call(getter, owner, byref(ids), byref(count))
        for event_id in ids[: count.value]:
            data = _EventData()
            self._backend.call("profileGetEventData", event_id, byref(data))
            name, about = abi.decode(data.name), node
            if data.type == _NODE_EVENT:
                name, about = "node", re.sub(NODE_SUFFIX, "", name).strip()
            if data.unit in _UNITS:
                yield ProfileEvent(name, data.value, _UNITS[data.unit], about)
            yield from self._walk("profileGetSubEvents", event_id, about)
