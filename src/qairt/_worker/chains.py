"""Chains of runs on a worker's buffers. Each token of a language model waits for one."""

from .._protocol.frames import SECONDS, SLOTS, Blob
from .._protocol.messages import Chain, EngineError
from .._protocol.shared_memory import compute_offsets
from .qnn.program import QnnProgram
from .tensors import BoundRun, TensorStore

_NO_LIMIT = 1 << 32


class BoundChain:
    """A chain whose graphs and buffers are looked up, and checked, only once."""

    def __init__(self, store: TensorStore, request: Chain, programs: list[QnnProgram]) -> None:
        self._writes = [memoryview(store.buffers[number]) for number in request.writes]
        self._runs = [
            (program, run.graph, BoundRun(store, run, program.graphs[run.graph].outputs))
            for program, run in zip(programs, request.runs, strict=True)
        ]
        reads = [store.buffers[number] for number in request.reads]
        *offsets, size = compute_offsets(map(len, reads))
        reply = store.shared if request.is_shared else memoryview(bytearray(size))
        self._reads = [(reply[at:][: len(b)], b) for at, b in zip(offsets, reads, strict=True)]
        self._blobs = [] if request.is_shared else [reply]

        self._splices = []
        self._source_slots = self._target_slots = _NO_LIMIT
        for source_number, target_number, rows, slot in request.splices:
            source, target = store.buffers[source_number], store.buffers[target_number]
            if min(rows, slot) < 1 or len(source) % rows or len(target) % rows:
                raise EngineError(f"the buffers to splice do not have {rows} rows of slots")
            self._splices.append((source, target, rows, slot))
            self._source_slots = min(self._source_slots, len(source) // rows // slot)
            self._target_slots = min(self._target_slots, len(target) // rows // slot)

    def run(self, blobs: list[bytearray]) -> list[Blob]:
        """Do all but the splices, and give the reply's blobs."""
        (slots, *given), seconds = blobs, 0.0
        if len(slots) != SLOTS.size:
            raise EngineError(f"the slots to copy came in {len(slots)} bytes, not {SLOTS.size}")
        self._slots = first, to, count = SLOTS.unpack(slots)
        if first + count > self._source_slots or to + count > self._target_slots:
            raise EngineError(f"{count} slots from {first} to {to} lie outside a buffer")
        for buffer, blob in zip(self._writes, given, strict=True):
            buffer[:] = blob
        for program, graph, bound in self._runs:
            seconds += program.run(graph, bound.addresses, bound.sizes)[0]
            for destination, source in bound.outputs.copies:
                destination[:] = source
        for destination, read in self._reads:
            destination[:] = read
        return [SECONDS.pack(seconds), *self._blobs]

    def splice(self) -> None:
        """Copy the slots of the last run. This cannot fail, so it may follow the reply."""
        first, to, count = self._slots
        for source, target, rows, slot in self._splices:
            source_row, target_row = len(source) // rows, len(target) // rows
            read, write, size = first * slot, to * slot, count * slot
            # Whichever takes fewer steps of Python: byte by byte down all rows, or row by row.
            if size < rows:
                for byte in range(size):
                    target[write + byte :: target_row] = source[read + byte :: source_row]
            else:
                for _ in range(rows):
                    target[write : write + size] = source[read : read + size]
                    read, write = read + source_row, write + target_row
