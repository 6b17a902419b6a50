"""Runs a binary that came without a checksum, which damage can make crash or loop for ever."""

import contextlib
from collections.abc import Iterator, Sequence

from qairt._core.errors import ExecutionError, WorkerLostError
from qairt._core.tensors import Array
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import Inference, Program, Session, Target

# Over ten times what the emulator has needed for real models, by the size of binary and tensors.
_LEAST_SECONDS = 20.0
_SECONDS_PER_MB = 60.0
_CANNOT_CREATE_FROM_BINARY = 5005


class UncheckedSession(Session):
    """Unless a call sets `timeout`, loading and each graph's first inference get a generous one."""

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
        self._patience = round(_LEAST_SECONDS + megabytes * _SECONDS_PER_MB)
        with self._suspecting_damage():
            self._session = session = target.open(program, options, timeout or self._patience)
        self.report, self.isolated = session.report, session.isolated
        # Only a worker can be stopped.
        self._untried = {graph.name for graph in program.graphs if session.isolated}

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        if graph not in self._untried:
            return self._session.run(graph, inputs, timeout)
        with self._suspecting_damage():
            inference = self._session.run(graph, inputs, timeout or self._patience)
        self._untried.discard(graph)
        return inference

    def close(self) -> None:
        self._session.close()

    @contextlib.contextmanager
    def _suspecting_damage(self) -> Iterator[None]:
        try:
            yield
        except ExecutionError as error:
            if isinstance(error, WorkerLostError) or error.code == _CANNOT_CREATE_FROM_BINARY:
                error.args = (
                    f"Damaged file? {self._origin} came without a manifest, so nothing could "
                    f"check it. Copy it again, or compile the model again. {error}",
                )
            raise
