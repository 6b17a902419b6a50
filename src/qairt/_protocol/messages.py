"""Every request that a worker answers, and every reply. docs/protocol.md specifies them.

Raise `VERSION` with any change to these records or to the options that they hold.
"""

from typing import NamedTuple

from .options import EngineOptions, FileFormat

VERSION = 6
MICROSECONDS = "us"
CYCLES = "cycles"
NODE_SUFFIX = r":OpId_\d+.*| \((?:cycles|us)\)$"
"""What QNN appends to a node's name in a profile."""


class Libraries(NamedTuple):
    """A QNN backend library and the System library, by the worker's paths."""

    backend: str
    system: str


class Load(NamedTuple):
    """Load a file as the program with this number."""

    program: int
    format: FileFormat
    path: str
    options: EngineOptions
    libraries: Libraries | None = None
    soc_model: int | None = None
    cwd: str | None = None


class ProfileEvent(NamedTuple):
    """One figure. `node` is the executed graph's name for the node, on per-node figures."""

    name: str
    value: float
    unit: str
    node: str | None = None


class LoadResult(NamedTuple):
    """The reply to `Load`. With a profile by node, a blob may hold the optimized ONNX graph."""

    seconds: float
    unapplied: dict[str, str]
    events: tuple[ProfileEvent, ...] = ()
    cpu_nodes: tuple[str, ...] = ()
    adapter: str | None = None
    software_adapter: bool = False


class Tensor(NamedTuple):
    """A tensor of `size` bytes: in a buffer, at an offset of shared memory, or in the next blob."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    offset: int | None = None
    buffer: int | None = None


class Run(NamedTuple):
    """Run a graph once."""

    program: int
    graph: str
    inputs: tuple[Tensor, ...]
    output_buffers: tuple[int | None, ...]
    fetch: bool = False
    """Whether the outputs that go to buffers are also sent."""
    output_offset: int | None = None
    """Where outputs may start in shared memory."""


class RunResult(NamedTuple):
    """The reply to `Run`. The time is the first blob, so that the header stays the same."""

    outputs: tuple[Tensor | None, ...]
    events: tuple[ProfileEvent, ...] = ()


class Share(NamedTuple):
    """Map the host's shared memory, in place of any earlier one."""

    name: str
    size: int


class Allocate(NamedTuple):
    """Make the buffer with this number, of `size` zero bytes."""

    buffer: int
    size: int


class Transfer(NamedTuple):
    """Fill a buffer from the request's blob, or without one, send it as the reply's."""

    buffer: int


class Chain(NamedTuple):
    """Fill buffers, run QNN graphs on them, send some and copy between them, in one round trip.

    The first blob says which slots to copy, so that the header stays the same.
    """

    writes: tuple[int, ...]
    runs: tuple[Run, ...]
    splices: tuple[tuple[int, int, int, int], ...]
    """A source, a destination, the number of rows of both, and the bytes of a slot."""
    reads: tuple[int, ...]
    """They come together, at the places that `compute_offsets` gives."""
    is_shared: bool
    """Whether that is in the shared memory, and not in a blob."""

    def __hash__(self) -> int:
        # Each token looks its chain up in caches, and all of it would be hundreds of tensors.
        return hash(self.reads)


class Free(NamedTuple):
    """Free programs and buffers, which are numbered in one series."""

    numbers: tuple[int, ...]


class Identify(NamedTuple):
    """Load a backend library, or with None ONNX Runtime, and send its version as a blob."""

    library: str | None = None


class Probe(NamedTuple):
    """Ask this HTP library which chip it runs on."""

    library: str


class Npu(NamedTuple):
    """The reply to `Probe`."""

    soc_model: int
    arch: int
    vtcm_mb: int


class Lower(NamedTuple):
    """Have the QNN provider lower the ONNX graph in the blob, and write its files to `folder`."""

    weights_folder: str
    folder: str
    provider_options: dict[str, str]


class LowerResult(NamedTuple):
    """The reply to `Lower`, with the name, operator and reason of each node left to the CPU."""

    rejected: tuple[tuple[str, str, str], ...]
    failure: str | None = None


class Dlc(NamedTuple):
    """A DLC to compile, with a new name for its only graph and tensors to turn into outputs."""

    path: str
    graph_name: str | None = None
    exposed: tuple[str, ...] = ()


class Compile(NamedTuple):
    """Write the graphs of DLCs to `path` as one context binary."""

    dlcs: tuple[Dlc, ...]
    libraries: Libraries
    soc_model: int | None
    options: EngineOptions
    path: str


class Describe(NamedTuple):
    """Read the graphs of a binary or a DLC with this System library, without loading it."""

    format: FileFormat
    path: str
    system: str


class TensorInfo(NamedTuple):
    """An input or output of a QNN graph. `scale` is None unless it is quantized."""

    id: int
    name: str
    data_type: int
    dtype: str
    shape: tuple[int, ...]
    scale: float | None
    offset: int
    optional: bool


NodeInfo = tuple[str, str, tuple[str, ...], tuple[str, ...]]
"""A node's name, operator, inputs and outputs."""


class GraphDescription(NamedTuple):
    """A QNN graph. A binary does not keep its nodes."""

    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    settings: dict[str, int]
    nodes: tuple[NodeInfo, ...] | None = None
    costs: tuple[ProfileEvent, ...] = ()
    """From `Compile`: the memory traffic that HTP's compiler logs, and its profile's events."""
    spill_fill_bytes: int = 0
    """The main memory in which it keeps what does not fit into VTCM."""


class Description(NamedTuple):
    """The reply to `Describe` and `Compile`: what a binary or a DLC says of itself."""

    graphs: tuple[GraphDescription, ...]
    backend_id: int | None = None
    sdk_version: str | None = None
    soc_model: int | None = None
    arch: int | None = None
    elements: int = 0
    """The size of all the tensors that a DLC's nodes compute."""
    events: tuple[ProfileEvent, ...] = ()
    other_chips: tuple[tuple[int, int], ...] = ()
    """Of a binary for several chips: the soc_model and the architecture of each after the first."""


class Done(NamedTuple):
    """The reply to any other request."""


class EngineError(Exception):
    """What engines raise. `code` is QNN's, and `unavailable` marks a missing library."""

    def __init__(self, message: str, code: int | None = None, *, unavailable: bool = False) -> None:
        super().__init__(message)
        self.message, self.code, self.unavailable = message, code, unavailable


class Failure(NamedTuple):
    """The reply to a request that failed: an `EngineError`, or a frame that was `unreadable`."""

    message: str
    code: int | None = None
    unavailable: bool = False
    unreadable: bool = False


class Log(NamedTuple):
    """Lines of QNN's log, each with a level of Python's `logging`. One may precede any reply."""

    lines: tuple[tuple[int, str], ...]


_Running = Load | Run | Share | Allocate | Transfer | Chain | Free | Identify | Probe
Request = _Running | Lower | Compile | Describe
Reply = LoadResult | RunResult | Npu | LowerResult | Description | Done | Failure | Log
Message = Request | Reply
