"""The open sessions of one model."""

import threading
import weakref
from collections.abc import Hashable

from qairt._protocol.options import EngineOptions, FileFormat
from qairt._runtime.preparation import Prepared
from qairt._targets.interface import Session, Target

OPEN_SESSIONS: "weakref.WeakSet[Session]" = weakref.WeakSet()


class SessionPool:
    """Sessions that graphs of one file share. Each is freed with the last graph that uses it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.sessions: weakref.WeakValueDictionary[Hashable, Session]
        self.sessions = weakref.WeakValueDictionary()

    def open(
        self, prepared: Prepared, engine: EngineOptions, target: Target, timeout: float | None
    ) -> Session:
        program = prepared.program
        key = (target, program.path, program.backend, program.chip, engine)
        with self._lock:
            if (session := self.sessions.get(key)) is None:
                self.sessions[key] = session = _open(prepared, engine, target, timeout)
                OPEN_SESSIONS.add(session)
            return session

    def close(self) -> None:
        with self._lock:
            sessions = list(self.sessions.values())
            self.sessions.clear()
        for session in sessions:
            session.close()


def _open(
    prepared: Prepared, engine: EngineOptions, target: Target, timeout: float | None
) -> Session:
    program, origin = prepared.program, prepared.artifact.unchecked
    in_local_worker = (
        target.is_local and program.format is FileFormat.BINARY and not engine.extension
    )
    if origin is None or not in_local_worker:
        return target.open(program, engine, timeout)
    from qairt._runtime.unchecked import UncheckedSession

    return UncheckedSession(origin, target, program, engine, timeout)
