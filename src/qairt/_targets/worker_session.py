"""A program loaded in a worker, and how its tensors travel there and back."""

import functools
import itertools
import struct
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qairt._core.errors import ExecutionError, UnsupportedError
from qairt._core.source_map import Node
from qairt._core.tensors import Array, GraphSpec
from qairt._protocol import frames
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._protocol.profile import ProfileEvent
from qairt._protocol.shared_memory import SharedMemory, offsets_of
from qairt._targets.interface import Inference, LoadReport, Program, Session
from qairt._worker.qnn.backend import Libraries

if TYPE_CHECKING:
    from qairt._targets.worker_target import WorkerTarget

# Below this, the pipe is as quick.
_LEAST_SHARED_BYTES = 16 << 10
_program_ids = itertools.count(1)


def output_forms(graph: GraphSpec, multiplier: int) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """Each output's shape and dtype."""
    forms = [(tensor.fixed_shape, tensor.dtype) for tensor in graph.outputs]
    return [(shape and (shape[0] * multiplier, *shape[1:]), dtype) for shape, dtype in forms]


def load_report(fields: dict[str, Any]) -> LoadReport:
    return LoadReport(
        seconds=fields["seconds"],
        events=[ProfileEvent(*event) for event in fields.get("events", ())],
        unapplied=dict(fields["unapplied"]),
        cpu_nodes=tuple(fields.get("cpu_nodes", ())),
        adapter=fields.get("adapter"),
        software_adapter=bool(fields.get("software_adapter")),
        nodes=[Node(n, op, tuple(i), tuple(o)) for n, op, i, o in fields.get("nodes", ())],
    )


def _bytes_of(array: Array) -> memoryview:
    return array.data.cast("B") if array.size else memoryview(b"")


class WorkerSession(Session):
    isolated = True

    def __init__(
        self,
        target: "WorkerTarget",
        program: Program,
        options: EngineOptions,
        timeout: float | None,
    ) -> None:
        self._target, self._program, self._options = target, program, options
        self._id = next(_program_ids)
        self._graphs = {graph.name: graph for graph in program.graphs}
        self._soc_model = program.chip.soc_model if program.chip else None
        libraries = target.libraries(program, options)
        self._worker = target.worker_for(libraries, self._soc_model, options)
        weakref.finalize(self, self._worker.drop, self._id).atexit = False
        with self._worker.lock:
            self._load(libraries, timeout)

    def _load(self, libraries: Libraries | None, timeout: float | None) -> None:
        target, program, worker = self._target, self._program, self._worker
        packages = tuple(
            package._replace(path=target.stage(Path(package.path)))
            for package in self._options.op_packages
        )
        request = {
            "op": "open",
            "id": self._id,
            "kind": program.format.name.lower(),
            "path": target.stage(program.path, program.companions),
            "libraries": libraries,
            "soc_model": self._soc_model,
            "options": self._options._replace(op_packages=packages)._asdict(),
            "cwd": str(Path.cwd()) if self._options.provider and target.is_local else None,
        }
        action = f"load {' and '.join(map(repr, self._graphs))} on {program.backend}"
        try:
            reply, _ = worker.request(request, action=action, timeout=timeout)
            worker.loaded.add(self._id)
            self.report = load_report(reply)
        except ExecutionError as error:
            raise target.explain(error) from error.__cause__
        except (KeyError, TypeError, ValueError) as error:
            raise self._bad_reply(action, error) from error
        finally:
            self._forward_log()
            worker.stop_when_idle()

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        worker = self._worker
        with worker.lock:
            if self._id not in worker.loaded:
                self._load(self._target.libraries(self._program, self._options), timeout)
            try:
                return self._run(graph, inputs, timeout)
            except (LookupError, TypeError, ValueError, struct.error) as error:
                raise self._bad_reply(f"run graph {graph!r}", error) from error
            except ExecutionError as error:
                raise self._target.explain(error) from error.__cause__
            finally:
                self._forward_log()

    @abstractmethod
    def _run(self, graph: str, inputs: Sequence[Array], timeout: float | None) -> Inference: ...

    def _bad_reply(self, action: str, error: Exception) -> ExecutionError:
        return self._worker.lost(action, frames.ProtocolError(f"bad reply: {error!r}"))

    def _shares(self, sizes: Sequence[int]) -> bool:
        return self._target.shares_memory and sum(sizes) >= _LEAST_SHARED_BYTES

    def _placed(self, inputs: Sequence[Array], starts: Sequence[int]) -> SharedMemory:
        """Shared memory that holds the inputs, and has room up to the last of `starts`."""
        memory = self._worker.memory(starts[-1])
        for array, start in zip(inputs, starts, strict=False):
            memory.view[start : start + array.nbytes] = _bytes_of(array)
        return memory

    def _forward_log(self) -> None:
        if self._options.log_level is not None and self._program.format is FileFormat.ONNX:
            self._worker.forward_log(self._options.log_level)

    def close(self) -> None:
        self._worker.free(self._id)


class _Layout(NamedTuple):
    """What is the same in every inference of a graph."""

    request: dict[str, Any]
    head: bytes
    """Of a request that carries its inputs."""
    input_sizes: list[int]
    outputs: list[tuple[tuple[int, ...], np.dtype[Any]]]
    reply_bytes: int
    starts: list[int] | None
    """Where the tensors lie in shared memory, if they go there."""
    action: str


class QnnWorkerSession(WorkerSession):
    @functools.cached_property
    def _layouts(self) -> dict[str, _Layout]:
        return {name: self._layout_of(graph) for name, graph in self._graphs.items()}

    def _layout_of(self, graph: GraphSpec) -> _Layout:
        multiplier = self._options.batch_multiplier
        inputs, outputs = (
            [tensor.nbytes * (multiplier if tensor.shape else 1) for tensor in side]
            for side in (graph.inputs, graph.outputs)
        )
        request = {"op": "execute", "id": self._id, "graph": graph.name, "sizes": inputs + outputs}
        return _Layout(
            request,
            frames.head_of(request, inputs),
            inputs,
            output_forms(graph, multiplier),
            frames.SECONDS.size + sum(outputs),
            offsets_of(inputs + outputs) if self._shares(inputs + outputs) else None,
            f"run graph {graph.name!r}",
        )

    def _run(self, graph: str, inputs: Sequence[Array], timeout: float | None) -> Inference:
        request, head, sizes, forms, most, starts, action = self._layouts[graph]
        if (given := [array.nbytes for array in inputs]) != sizes:
            raise ExecutionError(f"Cannot {action}: it takes {sizes} bytes, but got {given}.")
        ask = self._worker.request
        if starts is None:
            blobs = list(map(_bytes_of, inputs))
            reply, (time, *data) = ask(head, blobs, action=action, timeout=timeout, most_bytes=most)
            outputs = [np.ndarray(*form, blob) for form, blob in zip(forms, data, strict=True)]
        else:
            memory = self._placed(inputs, starts)
            request = request | {"memory": (memory.name, memory.size)}
            reply, (time,) = ask(request, action=action, timeout=timeout, most_bytes=most)
            placed = zip(forms, starts[len(inputs) :], strict=False)
            outputs = [np.ndarray(*form, memory.view, start).copy() for form, start in placed]
        events = [ProfileEvent(*event) for event in reply["events"]] if "events" in reply else ()
        return Inference(outputs, frames.SECONDS.unpack(time)[0], events)


class OrtWorkerSession(WorkerSession):
    @functools.cached_property
    def _output_sizes(self) -> list[int]:
        """The room for outputs in shared memory: what they last needed. More takes the pipe."""
        (spec,) = self._graphs.values()
        return [tensor.nbytes for tensor in spec.outputs if tensor.is_fixed]

    def _run(self, graph: str, inputs: Sequence[Array], timeout: float | None) -> Inference:
        spec, sizes = self._graphs[graph], [array.nbytes for array in inputs]
        if any(array.dtype.hasobject for array in inputs):
            raise UnsupportedError(f"Graph {graph!r} takes strings, which only the local CPU runs.")
        tensors = [
            (t.name, a.dtype.name, a.shape) for t, a in zip(spec.inputs, inputs, strict=True)
        ]
        request = {"op": "run", "id": self._id, "sizes": sizes, "tensors": tensors}
        blobs, memory = list(map(_bytes_of, inputs)), None
        if self._shares(both := sizes + self._output_sizes):
            memory, blobs = self._placed(inputs, offsets_of(both)), []
            request["memory"] = (memory.name, memory.size)
        action, most = f"run graph {graph!r}", frames.MOST_BLOB_BYTES
        reply, data = self._worker.request(
            request, blobs, action=action, timeout=timeout, most_bytes=most
        )
        forms = [
            (shape, dtype) for (dtype, shape), _ in zip(reply["tensors"], spec.outputs, strict=True)
        ]
        if memory is not None and "starts" in reply:
            placed = zip(forms, reply["starts"], strict=True)
            outputs = [np.ndarray(*form, memory.view, start).copy() for form, start in placed]
        else:
            sent = zip(forms, data, strict=True)
            outputs = [np.frombuffer(blob, dtype).reshape(shape) for (shape, dtype), blob in sent]
        self._output_sizes = [array.nbytes for array in outputs]
        events = [ProfileEvent(*event) for event in reply["events"]]
        return Inference(outputs, float(reply["seconds"]), events)
