"""Sessions that are loaded only while they run, so that one binary at a time takes memory."""

import contextlib
import functools
from collections.abc import Callable, Sequence

from qairt._backends.interface import LoadPlan
from qairt._core.tensors import Array
from qairt._protocol.options import EngineOptions
from qairt._runtime.sessions import SessionPool
from qairt._targets.interface import Inference, LoadReport, Session, Target


class BriefPool(SessionPool):
    """A pool that keeps nothing loaded."""

    def open(
        self, plan: LoadPlan, engine: EngineOptions, target: Target, timeout: float | None
    ) -> Session:
        return _BriefSession(functools.partial(target.open, plan.program, engine, timeout))


class _BriefSession(Session):
    def __init__(self, load: Callable[[], Session]) -> None:
        self._load, self.report = load, LoadReport()

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        with contextlib.closing(self._load()) as session:
            return session.run(graph, inputs, timeout)

    def close(self) -> None:
        """Nothing is loaded between runs."""
