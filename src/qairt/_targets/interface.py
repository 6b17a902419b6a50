"""What every target offers: facts about itself, and sessions that run a program."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from qairt._core.backends import BackendSpec
from qairt._core.chips import Chip
from qairt._core.source_map import Node
from qairt._core.tensors import Array, GraphSpec, TensorSpec
from qairt._protocol.frames import ProtocolError
from qairt._protocol.messages import LoadResult, ProfileEvent
from qairt._protocol.options import EngineOptions, FileFormat

_Item = TypeVar("_Item")
Inputs = Callable[[], Iterable[Sequence[Array]]]
"""Starts the inputs of a schedule afresh."""


@dataclass(frozen=True)
class Program:
    """A file for an engine to load, with its graphs' tensors as the engine has them."""

    format: FileFormat
    path: Path
    backend: BackendSpec
    graphs: tuple[GraphSpec, ...]
    chip: Chip | None = None
    """The chip to run as; an emulator is set to it."""
    companions: tuple[Path, ...] = ()
    """Files that must lie beside `path`, under their own names: ONNX external data."""
    sdk_version: str | None = None
    """The SDK that compiled it."""

    @property
    def soc_model(self) -> int | None:
        return self.chip.soc_model if self.chip else None

    def batch_graphs(self, multiplier: int) -> dict[str, GraphSpec]:
        """Return the graphs by name, with dimension 0 of each tensor multiplied."""

        def batch(tensors: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
            return tuple(tensor.multiply_batch(multiplier) for tensor in tensors)

        return {g.name: GraphSpec(g.name, batch(g.inputs), batch(g.outputs)) for g in self.graphs}

    def __str__(self) -> str:
        return f"{' and '.join(repr(graph.name) for graph in self.graphs)} on {self.backend}"


class TargetFacts(NamedTuple):
    """What a target can tell before anything is loaded."""

    chip: Chip | None
    """None where the target emulates whichever chip is named, or cannot tell."""
    emulated: bool
    sdk_version: str | None
    runs_onnx: bool = True
    """False where CPU and GPU models must come as DLCs, for QNN's own libraries."""
    unknown_chip: str | None = None
    """Of hardware whose NPU could not be identified: the refusal to run on it without a name."""


@dataclass(slots=True)
class Inference:
    """The result of one run. `outputs` follow the graph's order, and are None if not kept."""

    outputs: list[Array] | None
    seconds: float
    events: Sequence[ProfileEvent] = ()
    stages: Sequence[Any] = ()
    """Of a graph in stages: each one that ran, with its own step."""


class Schedule(NamedTuple):
    """How often to run: through the inputs until `count` or `seconds`, or with neither, once."""

    count: int | None = None  # type: ignore[assignment]
    seconds: float | None = None
    keep: int | None = None

    @property
    def repeats(self) -> bool:
        return self.count is not None or self.seconds is not None

    def keeps(self, index: int) -> bool:
        return self.keep is None or index < self.keep

    def cycle(
        self, items: Callable[[], Iterable[_Item]], clock: Callable[[], float] = time.perf_counter
    ) -> Iterator[_Item]:
        """Yield items for as long as scheduled, timed from the first. `items` starts afresh."""
        if not self.repeats:
            yield from items()
            return
        end = clock() + (math.inf if self.seconds is None else self.seconds)
        done, done_before = 0, -1
        while done > done_before:
            done_before = done
            for item in items():
                yield item
                done += 1
                if done == self.count or clock() >= end:
                    return


@dataclass
class LoadReport:
    """What loading a program took, and how the engine has placed it."""

    seconds: float = 0.0
    events: Sequence[ProfileEvent] = ()
    unapplied: dict[str, str] = field(default_factory=dict)
    """Hints that the target could not take, by option name, with the reason."""
    cpu_nodes: tuple[str, ...] = ()
    """Nodes of an ONNX program that its provider left to the CPU."""
    adapter: str | None = None
    software_adapter: bool = False
    nodes: Sequence[Node] = ()
    """With a profile by node: the graph as the engine has optimized it, if that is known."""


class Buffer(ABC):
    """A tensor that stays with a session's engine between runs, in the engine's own type."""

    tensor: TensorSpec

    @property
    @abstractmethod
    def is_lost(self) -> bool:
        """Whether the worker that held it has ended. Using it then raises `WorkerLostError`."""

    @abstractmethod
    def read(self) -> Array:
        """Copy its contents to the host."""

    @abstractmethod
    def write(self, array: Array) -> None:
        """Replace its contents with an array of its shape and dtype."""


class Link(NamedTuple):
    """A run of one session's graph, with a buffer for each of its tensors."""

    session: "Session"
    graph: str
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]


class Chain(NamedTuple):
    """Work on buffers that takes one round trip, in this order."""

    writes: Sequence[Buffer] = ()
    links: Sequence[Link] = ()
    reads: Sequence[Buffer] = ()
    splices: Sequence[tuple[Buffer, Buffer, int]] = ()
    """Some positions along that axis are copied from the first buffer to the second."""


RunChain = Callable[[Sequence[Array], tuple[int, int, int]], Inference]
"""Takes the arrays to write, then the first position to copy from, the first to, and how many."""


class Session(ABC):
    """A loaded program. Inputs are contiguous arrays in the graph's order, shapes and dtypes.

    Dimension 0 of every tensor is `EngineOptions.batch_multiplier` times the graph's. Sessions are
    thread-safe, and one whose worker or connection was lost loads itself again when next used.
    """

    report: LoadReport
    concurrent = False
    """Whether calls from several threads run at the same time by themselves."""
    isolated = False
    """Whether it runs in a worker, so that sessions of other streams run at the same time."""
    batched = False
    """Whether each call has a high fixed cost, so that inputs should come together in `run_all`."""

    has_buffers = False
    """Whether it has memory apart from the caller's, and so `allocate` and `run_with_buffers`."""

    @abstractmethod
    def run(self, graph: str, inputs: Sequence[Array], timeout: float | None = None) -> Inference:
        """Run once. The outputs are new arrays that belong to the caller."""

    def allocate(self, tensor: TensorSpec) -> Buffer:
        """Make a buffer of zeros with this fixed shape. It is freed with its last reference."""
        raise NotImplementedError

    def run_with_buffers(
        self,
        graph: str,
        inputs: Sequence[Array | Buffer],
        outputs: Mapping[int, Buffer],
        fetch: bool,
        timeout: float | None = None,
    ) -> Inference:
        """Run once, writing the outputs at these positions to buffers.

        Unless `fetch` is set they are not sent to the host, which gets an empty array for each.
        An output may go to a buffer that is also an input, at the cost of a copy in the worker.
        """
        raise NotImplementedError

    def plan_chain(self, chain: Chain) -> RunChain:
        """Prepare a chain, which may use any session and buffer of the same worker."""
        raise NotImplementedError

    def run_all(
        self, graph: str, inputs: Inputs, schedule: Schedule, timeout: float | None = None
    ) -> Iterator[Inference]:
        """Run a whole schedule, lazily and in order."""
        for done, tensors in enumerate(schedule.cycle(inputs)):
            inference = self.run(graph, tensors, timeout)
            yield inference if schedule.keeps(done) else replace(inference, outputs=None)

    @abstractmethod
    def close(self) -> None:
        """Free what was loaded. Closing twice is harmless."""


class Target(ABC):
    """A place to run programs. Constructing one never connects."""

    label: str | None = None
    """Names a device in results and errors; None for this machine. Never holds a password."""
    is_device = False
    """Whether it stands for hardware, even if it turns out to have only the emulator."""

    @property
    def is_local(self) -> bool:
        return self.label is None

    @abstractmethod
    def find_facts(self, backend: BackendSpec) -> TargetFacts: ...

    @abstractmethod
    def open(self, program: Program, options: EngineOptions, timeout: float | None) -> Session:
        """Load a program. An option that the target cannot honour raises, unless it is a hint."""


class Channel(ABC):
    """A byte stream to a running worker."""

    @abstractmethod
    def write(self, pieces: Sequence[bytes | bytearray | memoryview]) -> None:
        """Send everything, or raise OSError."""

    @abstractmethod
    def read_into(self, buffer: memoryview) -> int:
        """Receive at least one byte, or return 0 at the end of the stream. Raises OSError."""

    @abstractmethod
    def limit_time(self, seconds: float) -> AbstractContextManager[None]:
        """Make the block raise TimeoutError if it is still writing or reading after this long."""

    @abstractmethod
    def take_log(self) -> str:
        """What the worker has written to standard error since the last call, bounded in size."""

    @abstractmethod
    def close(self) -> str:
        """End the worker and say how it ended, such as "was killed by SIGSEGV". Never raises."""

    def abandon(self) -> None:  # noqa: B027 - most channels have nothing to let go of.
        """In a forked child: let go of the stream without disturbing the parent's worker."""


def make_load_report(result: LoadResult, optimized_graph: bytes = b"") -> LoadReport:
    report = LoadReport(**result._asdict())
    report.unapplied = dict(result.unapplied)
    if optimized_graph:
        # Only a profile by node gets here, so no other load waits for this import.
        import onnx
        from google.protobuf.message import DecodeError

        try:
            report.nodes = list(_list_nodes(onnx.load_from_string(optimized_graph).graph))
        except DecodeError:
            raise ProtocolError("it sent a graph that is not ONNX") from None
    return report


def _list_nodes(graph: Any) -> Iterator[Node]:
    """List a graph's nodes. What a node's subgraphs read counts as its input."""
    for node in graph.node:
        inner = (each for attribute in node.attribute for each in _list_nodes(attribute.g))
        inputs = (*node.input, *(name for each in inner for name in each.inputs))
        yield Node(node.name, node.op_type, inputs, tuple(node.output))
