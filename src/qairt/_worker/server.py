"""Answers the host's requests, one at a time, on standard input and output.

Each new process waits for this module to load, so what only some requests need is imported late.
"""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._protocol import frames, messages
from .._protocol.messages import Done, EngineError, Failure
from .._protocol.options import FileFormat
from .chains import BoundChain
from .process import follow_host, keep_freed_memory, return_freed_memory
from .qnn import log
from .qnn.backend import probe_npu, read_build_id
from .qnn.program import QnnProgram
from .tensors import BoundRun, Outputs, TensorStore

if TYPE_CHECKING:
    from .ort_engine import OrtProgram

_Answer = tuple[messages.Reply, Sequence[frames.Blob]]


class Server:
    """Holds the programs and buffers of one host, and answers its requests."""

    def __init__(self) -> None:
        self._programs: dict[int, QnnProgram | OrtProgram] = {}
        self._store = store = TensorStore()
        self._bind = functools.lru_cache(maxsize=256)(
            lambda request, graph: BoundRun(store, request, graph.outputs)
        )
        self._bind_chain = functools.lru_cache(maxsize=64)(self._make_chain)
        self._unfinished: BoundChain | None = None

    def answer(self, request: messages.Message, blobs: list[bytearray]) -> _Answer:
        try:
            if type(request) is messages.Run:
                return self._run(request, blobs)
            if type(request) is messages.Chain:
                chain = self._bind_chain(request)
                reply, self._unfinished = chain.run(blobs), chain
                return Done(), reply
            # Any other request may free or replace the memory that a run was bound to.
            self._bind.cache_clear()
            self._bind_chain.cache_clear()
            return self._dispatch(request, blobs)
        except EngineError as error:
            return Failure(str(error), error.code, error.unavailable), ()
        except (OSError, MemoryError, LookupError, ValueError) as error:
            return Failure(f"{type(error).__name__}: {error}"), ()

    def _dispatch(self, request: messages.Message, blobs: list[bytearray]) -> _Answer:
        match request:
            case messages.Load():
                return self._load(request)
            case messages.Share(name, size):
                self._store.share(name, size)
            case messages.Allocate(number, size):
                self._store.buffers[number] = bytearray(size)
            case messages.Transfer(number) if blobs:
                self._store.get_buffer(number, len(blobs[0]))[:] = blobs[0]
            case messages.Transfer(number):
                return Done(), [self._store.buffers[number]]
            case messages.Free(numbers):
                for number in numbers:
                    self._store.buffers.pop(number, None)
                    if isinstance(program := self._programs.pop(number, None), QnnProgram):
                        program.close()
                        return_freed_memory()
            case messages.Identify(str(library)):
                return Done(), [read_build_id(library)]
            case messages.Identify():
                from .ort_library import import_onnxruntime

                return Done(), [import_onnxruntime().__version__.encode()]
            case messages.Probe(library):
                return probe_npu(library), ()
            case messages.Lower():
                from .lowering import lower

                return lower(request, bytes(blobs[0])), ()
            case messages.Compile():
                from .qnn.prepare import compile_binary

                return compile_binary(request), ()
            case messages.Describe():
                from .qnn.prepare import describe_file

                return describe_file(request), ()
            case _:
                raise frames.ProtocolError(f"it sent the reply {type(request).__name__}")
        return Done(), ()

    def _load(self, request: messages.Load) -> _Answer:
        if request.options.host_cores and sys.platform == "linux":
            # The emulator's threads start later, and inherit this.
            os.sched_setaffinity(0, request.options.host_cores)
        if request.format is not FileFormat.ONNX:
            self._programs[request.program] = qnn = QnnProgram(request)
            return qnn.report, ()
        from .ort_engine import OrtProgram

        if request.cwd:
            # Providers take relative paths, and dump their files there.
            os.chdir(request.cwd)
        self._programs[request.program] = ort = OrtProgram(request.path, request.options)
        return ort.report, [ort.optimized_graph]

    def _make_chain(self, request: messages.Chain) -> BoundChain:
        programs = (self._programs[run.program] for run in request.runs)
        return BoundChain(self._store, request, [p for p in programs if isinstance(p, QnnProgram)])

    def finish(self) -> None:
        """Do what the last reply did not have to wait for, while the host works on that reply."""
        if self._unfinished is not None:
            self._unfinished.splice()
            self._unfinished = None

    def _run(self, request: messages.Run, blobs: list[bytearray]) -> _Answer:
        program, store = self._programs[request.program], self._store
        if isinstance(program, QnnProgram):
            bound = self._bind(request, program.graphs[request.graph])
            bound.point_at(blobs)
            seconds, events = program.run(request.graph, bound.addresses, bound.sizes)
            outputs = bound.outputs
        else:
            found = map(store.find, request.inputs)
            inputs = [blobs.pop(0) if data is None else data for data in found]
            # ONNX Runtime knows the shapes of its outputs only afterwards.
            forms, results, seconds, events = program.run_on_bytes(request.inputs, inputs)
            outputs = Outputs(store, request, forms)
            outputs.copies[:0] = zip(outputs.targets, results, strict=True)
        for destination, source in outputs.copies:
            destination[:] = source
        result = outputs.result._replace(events=tuple(events)) if events else outputs.result
        return result, [frames.SECONDS.pack(seconds), *outputs.blobs]


def _serve(pipes: frames.Pipes) -> None:
    server, reader = Server(), frames.FrameReader(pipes.read_into)
    try:
        while True:
            reply = frames.encode(*server.answer(*reader.read()))
            if log.forwarded:
                pipes.write(frames.encode(messages.Log(log.take_forwarded())))
            pipes.write(reply)
            server.finish()
    except frames.ProtocolError as error:
        pipes.write(frames.encode(Failure(str(error), unreadable=True)))


def main(lifeline: int | None = None) -> None:
    # Native libraries print to standard output, so frames get descriptors of their own.
    requests, replies = io.FileIO(os.dup(0), "rb"), io.FileIO(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform == "win32":
        import msvcrt

        for stream in (requests, replies):
            msvcrt.setmode(stream.fileno(), os.O_BINARY)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # numpy would start a thread for each core, for algebra that a worker never does.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    keep_freed_memory()
    follow_host(requests.fileno(), lifeline)
    with contextlib.suppress(EOFError, BrokenPipeError):
        _serve(frames.Pipes(requests, replies))
    # The libraries' exit handlers can crash or hang, and there is nothing left to save.
    os._exit(0)
