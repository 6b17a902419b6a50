"""Where the tensors of a run lie in a worker: in blobs, in shared memory, or in buffers."""

import functools
from collections.abc import Sequence

from .._protocol.errors import EngineError
from .._protocol.messages import Run, RunResult, Tensor
from .._protocol.shared_memory import SharedMemory, offsets_of

Data = bytearray | memoryview


@functools.lru_cache(maxsize=64)
def _place(request: Run, forms: tuple[Tensor, ...], shared_bytes: int) -> RunResult:
    pairs = zip(forms, request.output_buffers, strict=True)
    sent = [form if request.fetch or number is None else None for form, number in pairs]
    *offsets, end = offsets_of([form.size if form else 0 for form in sent])
    start = request.output_offset
    if start is None or start + end > shared_bytes:
        return RunResult(tuple(sent))
    placed = zip(sent, offsets, strict=True)
    return RunResult(tuple(form and form._replace(offset=start + at) for form, at in placed))


class TensorStore:
    """A worker's buffers, by number, and the memory that it shares with the host."""

    def __init__(self) -> None:
        self.buffers: dict[int, bytearray] = {}
        self._shared = memoryview(b"")

    def share(self, name: str, size: int) -> None:
        self._shared = SharedMemory(size, name).view

    def get_buffer(self, number: int, size: int) -> bytearray:
        buffer = self.buffers[number]
        if len(buffer) != size:
            raise EngineError(f"a buffer of {len(buffer)} bytes was given for a tensor of {size}")
        return buffer

    def find_inputs(self, request: Run, blobs: list[bytearray]) -> list[Data]:
        inputs: list[Data] = []
        for _, _, _, size, offset, number in request.inputs:
            if number is not None:
                inputs.append(self.get_buffer(number, size))
            else:
                inputs.append(blobs.pop(0) if offset is None else self._shared[offset:][:size])
        return inputs

    def place_outputs(self, request: Run, forms: tuple[Tensor, ...]) -> RunResult:
        """Decide how outputs of these forms reach the host: by shared memory, if they all fit."""
        return _place(request, forms, len(self._shared))

    def reserve_outputs(
        self, request: Run, forms: tuple[Tensor, ...], result: RunResult
    ) -> list[Data]:
        """Give an engine the memory in which each output will be wanted, to save a copy."""
        outputs: list[Data] = []
        for form, sent, number in zip(forms, result.outputs, request.output_buffers, strict=True):
            # An engine may write an output before it has read all of an input.
            if number is not None and all(number != given.buffer for given in request.inputs):
                outputs.append(self.get_buffer(number, form.size))
            elif sent is not None and sent.offset is not None:
                outputs.append(self._shared[sent.offset :][: form.size])
            else:
                outputs.append(bytearray(form.size))
        return outputs

    def deliver(self, request: Run, result: RunResult, outputs: Sequence[Data]) -> list[Data]:
        """Copy each output to where it is wanted, unless it is there. Returns the reply's blobs."""
        blobs = []
        for data, sent, number in zip(outputs, result.outputs, request.output_buffers, strict=True):
            if number is not None and data is not self.get_buffer(number, len(data)):
                memoryview(self.buffers[number])[:] = data
            if sent is None:
                continue
            if sent.offset is None:
                blobs.append(data)
            elif memoryview(data).obj is not self._shared.obj:
                self._shared[sent.offset :][: sent.size] = data
        return blobs
