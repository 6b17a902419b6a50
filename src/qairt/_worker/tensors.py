"""Where the tensors of a run lie in a worker: in blobs, in shared memory, or in buffers."""

from .._protocol.messages import EngineError, Run, RunResult, Tensor
from .._protocol.shared_memory import SharedMemory, compute_offsets, get_address


class TensorStore:
    """A worker's buffers, by number, and the memory that it shares with the host."""

    def __init__(self) -> None:
        self.buffers: dict[int, bytearray] = {}
        self.shared = memoryview(b"")

    def share(self, name: str, size: int) -> None:
        self.shared = SharedMemory(size, name).view

    def get_buffer(self, number: int, size: int) -> memoryview:
        buffer = self.buffers[number]
        if len(buffer) != size:
            raise EngineError(f"a buffer of {len(buffer)} bytes was given for a tensor of {size}")
        return memoryview(buffer)

    def find(self, tensor: Tensor) -> memoryview | None:
        """Return a tensor's memory, or None if it travels as a blob."""
        if tensor.buffer is not None:
            return self.get_buffer(tensor.buffer, tensor.size)
        return None if tensor.offset is None else self.shared[tensor.offset :][: tensor.size]


class Outputs:
    """The memory for a run's outputs, and how it reaches the buffers and the host."""

    def __init__(self, store: TensorStore, request: Run, forms: tuple[Tensor, ...]) -> None:
        pairs = list(zip(forms, request.output_buffers, strict=True))
        sent = [form if request.fetch or number is None else None for form, number in pairs]
        *offsets, end = compute_offsets([form.size if form else 0 for form in sent])
        if (start := request.output_offset) is not None and start + end <= len(store.shared):
            placed = zip(sent, offsets, strict=True)
            sent = [form and form._replace(offset=start + at) for form, at in placed]
        self.result = RunResult(tuple(sent))
        self.targets: list[memoryview] = []
        """Where the engine writes each output."""
        self.copies: list[tuple[memoryview, memoryview]] = []
        """What to copy afterwards, as destination and source."""
        self.blobs: list[memoryview] = []
        read = {tensor.buffer for tensor in request.inputs}
        for (form, number), tensor in zip(pairs, sent, strict=True):
            shared = None if tensor is None else store.find(tensor)
            buffer = None if number is None else store.get_buffer(number, form.size)
            # An engine may write an output before it has read all of an input.
            target = shared if buffer is None or number in read else buffer
            target = target or memoryview(bytearray(form.size))
            self.targets.append(target)
            self.copies += [(to, target) for to in (shared, buffer) if to and to is not target]
            if tensor is not None and shared is None:
                self.blobs.append(target)


class BoundRun:
    """The addresses for a QNN graph, which stay the same for a request but for its blobs."""

    def __init__(self, store: TensorStore, request: Run, forms: tuple[Tensor, ...]) -> None:
        self.outputs = Outputs(store, request, forms)
        self._tensors = [*map(store.find, request.inputs), *self.outputs.targets]
        self._in_blobs = [index for index, data in enumerate(self._tensors) if data is None]
        self.addresses = [get_address(data) if data else 0 for data in self._tensors]
        self.sizes = [len(data) if data else 0 for data in self._tensors]

    def point_at(self, blobs: list[bytearray]) -> None:
        for index, blob in zip(self._in_blobs, blobs, strict=True):
            self.addresses[index], self.sizes[index] = get_address(blob), len(blob)
