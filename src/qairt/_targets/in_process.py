"""Sessions that run an engine in the caller's own process."""

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from qairt._core.errors import ExecutionError, UnsupportedError
from qairt._core.tensors import Array
from qairt._protocol.messages import EngineError, Libraries, Load
from qairt._protocol.options import EngineOptions
from qairt._targets.interface import Inference, Inputs, Program, Schedule, Session, make_load_report
from qairt._targets.worker import emit_native, translate_failure
from qairt._worker.ort_engine import OrtProgram
from qairt._worker.qnn import log
from qairt._worker.qnn.program import QnnProgram

# ONNX Runtime holds a trace in memory until it ends.
_TRACED_RUNS = 128

_qnn_lock = threading.RLock()
_qnn_process: list[int] = []


class OrtSession(Session):
    """An ONNX program in this process's ONNX Runtime."""

    def __init__(self, program: Program, options: EngineOptions) -> None:
        try:
            self.engine = OrtProgram(str(program.path), options)
        except EngineError as error:
            raise translate_failure(f"load {program}", error) from error
        self._names = [tensor.name for tensor in program.graphs[0].inputs]
        self._tracing = threading.Lock()
        self.report = make_load_report(self.engine.report, self.engine.optimized_graph)

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        try:
            return Inference(*self.engine.run(dict(zip(self._names, inputs)), timeout))  # noqa: B905
        except EngineError as error:
            raise translate_failure(f"run graph {graph!r}", error) from error

    def run_all(
        self, graph: str, inputs: Inputs, schedule: Schedule, timeout: float | None = None
    ) -> Iterator[Inference]:
        inferences = super().run_all(graph, inputs, schedule, timeout)
        return self._attach_events(inferences) if self.engine.traces else inferences

    def _attach_events(self, inferences: Iterator[Inference]) -> Iterator[Inference]:
        while True:
            with self._tracing:
                try:
                    chunk = list(itertools.islice(inferences, _TRACED_RUNS))
                finally:
                    events = self.engine.take_events()
            if not chunk:
                return
            for inference, its_events in zip(chunk, events, strict=True):
                yield Inference(inference.outputs, inference.seconds, its_events)

    def close(self) -> None:
        """Do nothing: the session ends with its last reference, after any run in progress."""


class QnnSession(Session):
    """A QNN program under `QAIRT_IN_PROCESS=1`: no copies, and no protection from a crash."""

    def __init__(self, program: Program, libraries: Libraries, options: EngineOptions) -> None:
        request = Load(0, program.format, str(program.path), options, libraries, program.soc_model)
        if not _qnn_process:
            _qnn_process.append(os.getpid())
        _refuse_after_fork()
        with _qnn_lock:
            try:
                engine = QnnProgram(request)
            except EngineError as error:
                raise translate_failure(f"load {program}", error) from error
            finally:
                _forward_log()
        self._engine = engine
        self._outputs = {
            name: [(tensor.fixed_shape, tensor.dtype) for tensor in graph.outputs]
            for name, graph in program.batch_graphs(options.batch_multiplier).items()
        }
        self._free = weakref.finalize(self, _free, engine)
        # At exit the backend goes as a whole, and may be gone already.
        self._free.atexit = False
        self.report = make_load_report(engine.report)

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        if timeout is not None:
            raise UnsupportedError(
                "`timeout` needs a worker that can be stopped. Unset QAIRT_IN_PROCESS to use it."
            )
        _refuse_after_fork()
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs[graph]]
        arrays = (*inputs, *outputs)
        addresses = list(map(_get_address, arrays))
        with _qnn_lock:
            if not self._free.alive:
                raise ExecutionError(f"Graph {graph!r} was destroyed during the call. Call again.")
            try:
                return Inference(
                    outputs, *self._engine.run(graph, addresses, [a.nbytes for a in arrays])
                )
            except EngineError as error:
                raise translate_failure(f"run graph {graph!r}", error) from error
            finally:
                if log.forwarded:
                    _forward_log()

    def close(self) -> None:
        self._free()


def _get_address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        # For a read-only or empty array; this way takes three times as long.
        return int(array.ctypes.data)


def _free(engine: QnnProgram) -> None:
    if _qnn_process == [os.getpid()]:
        with _qnn_lock:
            engine.close()


def _refuse_after_fork() -> None:
    if _qnn_process[0] != os.getpid():
        raise UnsupportedError(
            "QNN was loaded before this process was forked, and would hang in it. Unset "
            "QAIRT_IN_PROCESS, or start processes with the 'spawn' method."
        )


def _forward_log() -> None:
    for level, line in log.take_forwarded():
        emit_native(level, line)
