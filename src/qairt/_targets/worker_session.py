"""A program loaded in a worker, its buffers, and how tensors travel there and back."""

import itertools
import math
import struct
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qairt._core.errors import ExecutionError, QairtError, UnsupportedError, WorkerLostError
from qairt._core.tensors import Array, TensorSpec, format_shape
from qairt._protocol import frames, messages
from qairt._protocol.messages import Done, Libraries, Run, RunResult, Tensor
from qairt._protocol.options import EngineOptions, FileFormat
from qairt._protocol.shared_memory import compute_offsets
from qairt._targets.interface import (
    Buffer,
    Chain,
    Inference,
    Program,
    RunChain,
    Session,
    make_load_report,
)
from qairt._targets.worker_target import WorkerTarget

# Below this, the pipe is as quick.
_MIN_SHARED_BYTES = 16 << 10
_MAX_CALLS = 64
_ARRAYS = (np.ndarray, np.generic)
_STATE_IS_GONE = "The state in its buffers is gone. Start again from a state that you have kept."
# No number comes twice, so a buffer of an earlier worker never stands for a later one's memory.
_numbers = itertools.count(1)


def _view_bytes(array: Array) -> memoryview:
    return array.data.cast("B") if array.size else memoryview(b"")


@dataclass
class _Call:
    """What stays the same between runs of a graph with the same shapes and buffers."""

    request: Run
    action: str
    shared_bytes: int
    """The shared memory that it needs; 0 if its tensors take the channel."""
    max_reply_bytes: int
    checked_outputs: object = None


class WorkerSession(Session):
    """A program of either engine, loaded in a worker."""

    isolated = has_buffers = True

    def __init__(
        self, target: WorkerTarget, program: Program, options: EngineOptions, timeout: float | None
    ) -> None:
        self._target, self._program, self._options = target, program, options
        self._number = next(_numbers)
        self._graphs = program.batch_graphs(options.batch_multiplier)
        self._is_onnx = program.format is FileFormat.ONNX
        self._calls: dict[object, _Call] = {}
        self._buffers: weakref.WeakSet[WorkerBuffer] = weakref.WeakSet()
        self._loading: messages.Load | None = None
        self._largest_reply = 0
        """The room to leave in shared memory for outputs whose shapes are open."""
        libraries = target.find_libraries(program, options)
        self._worker = target.get_worker(libraries, program.soc_model, options)
        weakref.finalize(self, self._worker.drop, self._number).atexit = False
        with self._worker.lock:
            self._load(libraries, timeout)

    def _load(self, libraries: Libraries | None, timeout: float | None) -> None:
        target, program, worker = self._target, self._program, self._worker
        packages = tuple(
            package._replace(path=target.stage(Path(package.path)))
            for package in self._options.op_packages
        )
        # Its paths keep their files on a device.
        self._loading = request = messages.Load(
            self._number,
            program.format,
            target.stage(program.path, program.companions),
            self._options._replace(op_packages=packages),
            libraries,
            program.soc_model,
            str(Path.cwd()) if self._options.provider and target.is_local else None,
        )
        action = f"load {program}"
        try:
            reply, blobs = worker.request(
                request, messages.LoadResult, action, (), timeout, frames.MAX_HEADER_BYTES
            )
            worker.loaded.add(self._number)
            self.report = make_load_report(reply, b"".join(blobs))
        except (ExecutionError, UnsupportedError) as error:
            raise target.explain(error) from error.__cause__
        except frames.ProtocolError as error:
            raise worker.give_up(action, error) from error
        finally:
            if self._is_onnx and self._options.log_level is not None:
                worker.forward_log(self._options.log_level)
            worker.stop_when_idle()

    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        return self.run_with_buffers(graph, inputs, {}, False, timeout)

    def allocate(self, tensor: TensorSpec) -> Buffer:
        buffer = WorkerBuffer(self, tensor)
        with self._worker.lock:
            request = messages.Allocate(buffer.number, tensor.nbytes)
            try:
                self._worker.request(request, Done, f"allocate a buffer for {tensor}")
            except ExecutionError as error:
                raise self._target.explain(error) from error.__cause__
            self._worker.loaded.add(buffer.number)
            self._buffers.add(buffer)
        return buffer

    def run_with_buffers(
        self,
        graph: str,
        inputs: Sequence[Array | Buffer],
        outputs: Mapping[int, Buffer],
        fetch: bool,
        timeout: float | None = None,
    ) -> Inference:
        worker, arrays, buffers = self._worker, [], [*outputs.values()]
        key: list[object] = [graph, fetch, *outputs]
        for given in inputs:
            if isinstance(given, _ARRAYS):
                arrays.append(given)
                key += given.shape, given.dtype
            else:
                buffers.append(given)
                key.append(None)
        with worker.lock:
            if buffers:
                key += map(self._find_number, buffers)
            if self._number not in worker.loaded:
                self._load(self._target.find_libraries(self._program, self._options), timeout)
            if (call := self._calls.get(tuple(key))) is None:
                if len(self._calls) == _MAX_CALLS:
                    self._calls.clear()
                call = self._calls[tuple(key)] = self._plan(graph, inputs, outputs, fetch)
            try:
                return self._exchange(call, arrays, timeout)
            except ExecutionError as error:
                raise self._explain(error, bool(buffers)) from error.__cause__
            finally:
                if self._is_onnx and self._options.log_level is not None:
                    worker.forward_log(self._options.log_level)

    def plan_chain(self, chain: Chain) -> RunChain:
        find, worker, runs = self._find_number, self._worker, []
        for session, graph, inputs, outputs in chain.links:
            assert isinstance(session, WorkerSession)
            run = session._plan(graph, inputs, dict(enumerate(outputs)), False).request
            runs.append(run._replace(output_offset=None))
        splices = []
        for source, target, axis in chain.splices:
            shape, size = source.tensor.fixed_shape, source.tensor.dtype.itemsize
            rows, slot = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * size
            splices.append((find(source), find(target), rows, slot))
        writes, reads = tuple(map(find, chain.writes)), tuple(map(find, chain.reads))
        *offsets, total = compute_offsets(each.tensor.nbytes for each in chain.reads)
        pairs = zip(chain.reads, offsets, strict=True)
        forms = [(each.tensor.fixed_shape, each.tensor.dtype, at) for each, at in pairs]
        is_shared = self._target.shares_memory and total >= _MIN_SHARED_BYTES
        request = messages.Chain(writes, tuple(runs), tuple(splices), reads, is_shared)
        sizes = [frames.SECONDS.size] if is_shared else [frames.SECONDS.size, total]
        first, action = chain.splices[0][0], f"run {self._program}"

        def run_chain(arrays: Sequence[Array], slots: tuple[int, int, int]) -> Inference:
            blobs = [memoryview(frames.SLOTS.pack(*slots)), *map(_view_bytes, arrays)]
            with worker.lock:
                # A worker loses all its buffers or none.
                find(first)
                try:
                    memory = worker.share_memory(total)[:total] if is_shared else None
                    _, data = worker.request(request, Done, action, blobs, None, sum(sizes))
                    if list(map(len, data)) != sizes:
                        raise worker.give_up(action, frames.ProtocolError("it sent too little"))
                except ExecutionError as error:
                    raise self._explain(error, had_state=True) from error.__cause__
                read = data[1] if memory is None else bytearray(memory)
            outputs: list[Array] = [np.ndarray(shape, kind, read, at) for shape, kind, at in forms]
            return Inference(outputs, frames.SECONDS.unpack(data[0])[0])

        return run_chain

    def _explain(self, error: ExecutionError, had_state: bool) -> QairtError:
        explained = self._target.explain(error)
        is_lost = had_state and isinstance(error, WorkerLostError)
        return WorkerLostError(f"{explained}\n{_STATE_IS_GONE}") if is_lost else explained

    def _find_number(self, buffer: Buffer) -> int:
        """Return the number of a buffer that this session's worker still holds."""
        if not isinstance(buffer, WorkerBuffer) or buffer.session._worker is not self._worker:
            raise ExecutionError(
                f"{self._program} got a buffer of another worker. Allocate one in this session."
            )
        if buffer.is_lost:
            raise WorkerLostError(
                f"Cannot use the buffer for {buffer.tensor}: the worker that held it has ended, or "
                f"its model was unloaded. {_STATE_IS_GONE}"
            )
        return buffer.number

    def _plan(
        self, name: str, inputs: Sequence[Array | Buffer], bound: Mapping[int, Buffer], fetch: bool
    ) -> _Call:
        graph = self._graphs[name]
        tensors = [self._bind(*pair) for pair in zip(graph.inputs, inputs, strict=True)]
        numbers: list[int | None] = [None] * len(graph.outputs)
        for index, buffer in bound.items():
            numbers[index] = self._bind(graph.outputs[index], buffer).buffer
        sent = (tensor for index, tensor in enumerate(graph.outputs) if fetch or index not in bound)
        sizes = [tensor.nbytes for tensor in sent if tensor.is_fixed]
        max_bytes = frames.MAX_BLOB_BYTES if self._is_onnx else frames.SECONDS.size + sum(sizes)
        *offsets, end = compute_offsets(t.size if t.buffer is None else 0 for t in tensors)
        shared_bytes = end + max(compute_offsets(sizes)[-1], self._largest_reply)
        request = Run(self._number, name, tuple(tensors), tuple(numbers), fetch)
        if not self._target.shares_memory or shared_bytes < _MIN_SHARED_BYTES:
            return _Call(request, f"run graph {name!r}", 0, max_bytes)
        pairs = zip(tensors, offsets, strict=True)
        placed = tuple(t._replace(offset=at) if t.buffer is None else t for t, at in pairs)
        request = request._replace(inputs=placed, output_offset=end)
        return _Call(request, f"run graph {name!r}", shared_bytes, max_bytes)

    def _bind(self, tensor: TensorSpec, given: Array | Buffer) -> Tensor:
        """Describe an array or a buffer as this tensor, which it must fit."""
        if isinstance(given, WorkerBuffer):
            shape, dtype, number = given.tensor.fixed_shape, given.tensor.dtype, given.number
        else:
            array = np.asarray(given)
            shape, dtype, number = array.shape, array.dtype, None
        if dtype.hasobject:
            raise UnsupportedError(f"{tensor.name!r} takes strings, which only the local CPU runs.")
        size = math.prod(shape) * dtype.itemsize
        if dtype != tensor.dtype or (tensor.is_fixed and size != tensor.nbytes):
            raise ExecutionError(
                f"Cannot run {self._program}: {tensor} was given {size} bytes as {dtype}"
                f"{format_shape(shape)}. Give it an array or a buffer of its own size and dtype."
            )
        shape = tensor.fixed_shape if tensor.is_fixed else shape
        return Tensor(tensor.name, dtype.name, shape, size, buffer=number)

    def _exchange(self, call: _Call, arrays: list[Array], timeout: float | None) -> Inference:
        worker, request, blobs = self._worker, call.request, list(map(_view_bytes, arrays))
        memory = None
        if call.shared_bytes:
            memory = worker.share_memory(call.shared_bytes)
            for tensor in request.inputs:
                if tensor.offset is not None:
                    memory[tensor.offset : tensor.offset + tensor.size] = blobs.pop(0)
        reply, data = worker.request(
            request, RunResult, call.action, blobs, timeout, call.max_reply_bytes
        )
        try:
            # The reader gives the same object for the same header.
            if reply.outputs is not call.checked_outputs:
                self._check_outputs(request, reply)
                call.checked_outputs = reply.outputs
            (seconds,) = frames.SECONDS.unpack(data.pop(0))
            outputs: list[Array] = []
            for sent in reply.outputs:
                if sent is None:
                    outputs.append(np.empty(0))
                elif sent.offset is None or memory is None:
                    outputs.append(np.ndarray(sent.shape, sent.dtype, data.pop(0)))
                else:
                    outputs.append(np.ndarray(sent.shape, sent.dtype, memory, sent.offset).copy())
        except (LookupError, TypeError, ValueError, struct.error) as error:
            problem = frames.ProtocolError(f"it sent outputs that do not fit ({error})")
            raise worker.give_up(call.action, problem) from error
        return Inference(outputs, seconds, reply.events)

    def _check_outputs(self, request: Run, reply: RunResult) -> None:
        """Raise ValueError unless a reply, which is not trusted, has the outputs asked for."""
        outputs = self._graphs[request.graph].outputs
        wanted = zip(outputs, request.output_buffers, strict=True)
        for (tensor, number), sent in zip(wanted, reply.outputs, strict=True):
            if sent is None:
                fits = number is not None and not request.fetch
            elif self._is_onnx:
                fits = np.dtype(np.sctypeDict[sent.dtype]).kind in "biufc"
            else:
                fits = (sent.dtype, sent.shape) == (tensor.dtype.name, tensor.shape)
            if not fits:
                raise ValueError(f"{sent!r:.200} for {tensor}")
        needed = compute_offsets(sent.size for sent in reply.outputs if sent)[-1]
        if needed > self._largest_reply and not all(tensor.is_fixed for tensor in outputs):
            self._largest_reply = needed
            self._calls.clear()

    def transfer(self, buffer: "WorkerBuffer", array: Array | None) -> bytearray:
        """Write an array to a buffer, or without one, return the buffer's bytes."""
        blobs, size = [], buffer.tensor.nbytes
        if array is not None:
            self._bind(buffer.tensor, array)
            blobs, size = [_view_bytes(np.ascontiguousarray(array))], 0
        action = f"{'write' if blobs else 'read'} the buffer for {buffer.tensor}"
        with self._worker.lock:
            request = messages.Transfer(self._find_number(buffer))
            try:
                _, data = self._worker.request(request, Done, action, blobs, None, size)
                if sum(map(len, data)) != size:
                    raise self._worker.give_up(action, frames.ProtocolError("it sent too little"))
            except ExecutionError as error:
                raise self._explain(error, had_state=True) from error.__cause__
        return bytearray().join(data)

    def close(self) -> None:
        with self._worker.lock:
            self._worker.free([self._number, *(buffer.number for buffer in self._buffers)])
            self._loading = None


class WorkerBuffer(Buffer):
    """A tensor's memory in a worker. It keeps its session loaded."""

    def __init__(self, session: WorkerSession, tensor: TensorSpec) -> None:
        self.session, self.tensor, self.number = session, tensor, next(_numbers)
        weakref.finalize(self, session._worker.drop, self.number).atexit = False

    @property
    def is_lost(self) -> bool:
        return self.number not in self.session._worker.loaded

    def read(self) -> Array:
        data = self.session.transfer(self, None)
        return np.ndarray(self.tensor.fixed_shape, self.tensor.dtype, data)

    def write(self, array: Array) -> None:
        self.session.transfer(self, array)
