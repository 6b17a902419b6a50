"""Answers the host's requests, one at a time, on standard input and output.

Each new process waits for this module to load, so what only some requests need is imported late.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._protocol import frames
from .._protocol.errors import EngineError
from .._protocol.options import EngineOptions
from .._protocol.pipes import eager_reader, write_all
from .._protocol.shared_memory import SharedMemory, address_of, offsets_of
from .allocation import keep_freed_memory, return_freed_memory
from .lifeline import follow_host
from .qnn import log, system
from .qnn.backend import Libraries, build_id_of
from .qnn.program import QnnProgram

if TYPE_CHECKING:
    from .ort_engine import OrtProgram

_Request = dict[str, Any]
_Reply = tuple[dict[str, Any], Sequence[frames.Blob]]


class Server:
    """A request's `op` names the method that answers it."""

    def __init__(self) -> None:
        self._qnn: dict[int, QnnProgram] = {}
        self._ort: dict[int, OrtProgram] = {}
        self._memory: SharedMemory | None = None

    def answer(self, request: _Request, blobs: list[bytearray]) -> _Reply:
        try:
            reply, payload = getattr(self, request["op"])(request, blobs)
        except EngineError as error:
            reply = {"error": str(error), "code": error.code, "unavailable": error.unavailable}
            payload = ()
        except (OSError, MemoryError) as error:
            reply, payload = {"error": f"{type(error).__name__}: {error}"}, ()
        if log.forwarded:
            reply["log"] = log.take_forwarded()
        return reply, payload

    def describe(self, request: _Request, _: object) -> _Reply:
        """Read a binary's or a DLC's graphs without loading it."""
        library = system.System.at(request["system"])
        if request["kind"] == "dlc":
            from .qnn import prepare

            return prepare.describe_dlc(library, request["path"]), ()
        return library.describe_file(request["path"]), ()

    def build_id(self, request: _Request, _: object) -> _Reply:
        """A backend library's own account of its version, such as "v2.51.0.260929181845"."""
        return {"build_id": build_id_of(request["library"])}, ()

    def lower(self, request: _Request, blobs: list[bytearray]) -> _Reply:
        from .lowering import lower

        reply = lower(bytes(blobs[0]), **request["arguments"])
        return_freed_memory()  # The worker that finalizes needs as much next.
        return reply, ()

    def warm_up(self, request: _Request, _: object) -> _Reply:
        """Load what lowering needs while the host is still rewriting the graph."""
        from .lowering import warm_up

        warm_up()
        return {}, ()

    def compile(self, request: _Request, _: object) -> _Reply:
        from .qnn import prepare

        return prepare.compile_binary(
            [prepare.Dlc(*dlc) for dlc in request["dlcs"]],
            Libraries(*request["libraries"]),
            request["soc_model"],
            EngineOptions.from_json(request["options"]),
            request["path"],
        ), ()

    def open(self, request: _Request, _: object) -> _Reply:
        options = EngineOptions.from_json(request["options"])
        number, kind, path = request["id"], request["kind"], request["path"]
        if options.host_cores and sys.platform == "linux":
            # The emulator's threads start later, and inherit this.
            os.sched_setaffinity(0, options.host_cores)
        if kind != "onnx":
            libraries = Libraries(*request["libraries"])
            self._qnn[number] = QnnProgram(kind, path, libraries, request["soc_model"], options)
            return self._qnn[number].report, ()
        from .ort_engine import OrtProgram

        if request.get("cwd"):
            # Providers take relative paths, and dump their files there.
            os.chdir(request["cwd"])
        self._ort[number] = OrtProgram(path, options)
        return self._ort[number].report, ()

    def close(self, request: _Request, _: object) -> _Reply:
        for number in request["ids"]:
            if self._ort.pop(number, None) is None:
                self._qnn.pop(number).close()
        return {}, ()

    def execute(self, request: _Request, blobs: list[bytearray]) -> _Reply:
        """Run a QNN graph. `sizes` are the inputs' and the outputs'; the time is the first blob."""
        program, sizes = self._qnn[request["id"]], request["sizes"]
        outputs = []
        if "memory" in request:
            start = self._mapped(*request["memory"]).address
            addresses = [start + offset for offset in offsets_of(sizes)[:-1]]
        else:
            outputs = list(map(bytearray, sizes[len(blobs) :]))
            addresses = list(map(address_of, blobs + outputs))
        seconds, events = program.run(request["graph"], addresses, sizes)
        return {"events": events} if events else {}, [frames.SECONDS.pack(seconds), *outputs]

    def run(self, request: _Request, blobs: list[bytearray]) -> _Reply:
        """Run an ONNX model, whose outputs' sizes are not known beforehand."""
        program, sizes = self._ort[request["id"]], request["sizes"]
        if "memory" not in request:
            return program.run_on_bytes(request["tensors"], blobs)
        memory = self._mapped(*request["memory"])
        placed = zip(offsets_of(sizes), sizes, strict=False)
        inputs = [memory.view[start : start + size] for start, size in placed]
        reply, outputs = program.run_on_bytes(request["tensors"], inputs)
        *starts, end = offsets_of([*sizes, *map(len, outputs)])[len(sizes) :]
        if end > memory.size:
            return reply, outputs
        for start, output in zip(starts, outputs, strict=True):
            memory.view[start : start + len(output)] = output
        return reply | {"starts": starts}, ()

    def _mapped(self, name: str, size: int) -> SharedMemory:
        if self._memory is None or self._memory.name != name:
            self._memory = SharedMemory(size, name)
        return self._memory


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

    server, reader = Server(), frames.FrameReader(eager_reader(requests))
    try:
        while True:
            write_all(replies, frames.encode(*server.answer(*reader.read())))
    except (EOFError, BrokenPipeError):
        # The libraries' exit handlers can crash or hang, and there is nothing left to save.
        os._exit(0)
