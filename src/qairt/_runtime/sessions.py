"""The open sessions of one model."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from qairt._backends.interface import LoadPlan
from qairt._core.errors import ExecutionError, WorkerLostError
from qairt._core.tensors import Array
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._targets.interface import Inference, Program, Session, Target

OPEN_SESSIONS: "weakref.WeakSet[Session]" = weakref.WeakSet()
# Over ten times what the emulator has needed for real models, by the size of binary and tensors.
_MIN_SECONDS, _SECONDS_PER_MB = 20.0, 60.0
_CANNOT_CREATE_FROM_BINARY = 5005
_MAX_KEPT = 16


def make_room(kept: dict[Hashable, Any]) -> None:
    """Forget the oldest; a graph's session is freed with its last reference."""
    # Another thread may be doing the same.
    for key in list(kept)[: 1 - _MAX_KEPT]:
        kept.pop(key, None)


class SessionPool:
    """Sessions that graphs of one file share. Each is freed with the last graph that uses it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.sessions: weakref.WeakValueDictionary[Hashable, Session]
        self.sessions = weakref.WeakValueDictionary()

    def open(
        self, plan: LoadPlan, engine: EngineOptions, target: Target, timeout: float | None
    ) -> Session:
        program, origin = plan.program, plan.artifact.unchecked
        key = (target, program.path, program.backend, program.chip, engine)
        in_worker = target.is_local and program.format is FileFormat.BINARY and not engine.extension
        with self._lock:
            if (session := self.sessions.get(key)) is None:
                if origin is not None and in_worker:
                    session = _UncheckedSession(origin, target, program, engine, timeout)
                else:
                    session = target.open(program, engine, timeout)
                self.sessions[key] = session
                OPEN_SESSIONS.add(session)
            return session

    def close(self) -> None:
        with self._lock:
            sessions = list(self.sessions.values())
            self.sessions.clear()
        for session in sessions:
            session.close()


class _UncheckedSession(Session):
    """The session of a binary that came without a checksum, which damage can make loop for ever.

    Unless a call sets `timeout`, loading and each graph's first inference get a generous one.
    """

    def __init__(
        self,
        origin: str,
        target: Target,
        program: Program,
        options: EngineOptions,
        timeout: float | None,
    ) -> None:
        self._origin = origin
        tensors = (tensor for graph in program.graphs for tensor in (*graph.inputs, *graph.outputs))
        size = program.path.stat().st_size + sum(tensor.nbytes for tensor in tensors)
        megabytes = size * options.batch_multiplier / 1e6
        self._timeout = round(_MIN_SECONDS + megabytes * _SECONDS_PER_MB)
        with self._suspect_damage():
            self._session = session = target.open(program, options, timeout or self._timeout)
        self.report, self.isolated = session.report, session.isolated
        # Only a worker can be stopped.
        self._untried = {graph.name for graph in program.graphs if session.isolated}

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        if graph not in self._untried:
            return self._session.run(graph, inputs, timeout)
        with self._suspect_damage():
            inference = self._session.run(graph, inputs, timeout or self._timeout)
        self._untried.discard(graph)
        return inference

    def close(self) -> None:
        self._session.close()

    @contextlib.contextmanager
    def _suspect_damage(self) -> Iterator[None]:
        try:
            yield
        except ExecutionError as error:
            if isinstance(error, WorkerLostError) or error.code == _CANNOT_CREATE_FROM_BINARY:
                error.args = (
                    f"Damaged file? {self._origin} came without a manifest, so nothing could "
                    f"check it. Copy it again, or compile the model again. {error}",
                )
            raise
