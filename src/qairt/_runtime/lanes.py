"""Runs a stream of inputs on several sessions at once, and gives the results in order."""

import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, Literal, NamedTuple

from qairt._core.errors import DeviceError, WorkerLostError, warn
from qairt._core.parallel import in_order
from qairt._core.tensors import Array
from qairt._runtime.loaded import LoadedGraph
from qairt._targets.interface import Inference, Schedule

Inputs = Mapping[str, Array]

# Handing work to a thread costs tens of microseconds, so quick inferences travel in groups.
_GROUP_SECONDS = 0.004
_MOST_IN_GROUP = 64
_BATCHED_GROUP = 32


class Step(NamedTuple):
    """One inference, as the engine gave it."""

    graph: LoadedGraph
    inputs: Inputs
    inference: Inference


class Lane(NamedTuple):
    """A place for one inference at a time."""

    pick: Callable[[Inputs], LoadedGraph]
    stream: int = 0
    streams: int = 1
    label: str | None = None

    def run(self, group: Sequence[Inputs], timeout: float | None) -> Iterator[Step]:
        for graph, same in itertools.groupby(group, self.pick):
            items, session = list(same), graph.lanes(self.streams)[self.stream]
            tensors = functools.partial(map, graph.encode, items)
            inferences = session.run_all(graph.native_name, tensors, Schedule(), timeout)
            yield from map(Step, itertools.repeat(graph), items, inferences)


class _Pool:
    """Lends lanes. With `spare_devices`, a lane that is lost leaves its work to the others."""

    def __init__(self, lanes: Sequence[Lane], timeout: float | None, spare_devices: bool) -> None:
        self._free: queue.SimpleQueue[Lane | None] = queue.SimpleQueue()
        for lane in lanes:
            self._free.put(lane)
        self._left, self._timeout, self._spare_devices = len(lanes), timeout, spare_devices
        self._lock = threading.Lock()
        self.losses: list[tuple[Lane, Exception]] = []
        self.group_size = 1

    def run(self, group: Sequence[Inputs]) -> tuple[list[Step], Exception | None]:
        """The steps that were done, and the error that ended the group early, if one did."""
        steps: list[Step] = []
        while (lane := self._free.get()) is not None:
            start, done_before = perf_counter(), len(steps)
            try:
                for step in lane.run(group[len(steps) :], self._timeout):
                    steps.append(step)
            except (WorkerLostError, DeviceError) as error:
                if self._spare_devices:
                    self._lose(lane, error)
                    continue
                self._free.put(lane)
                return steps, error
            except Exception as error:  # noqa: BLE001 - raised again, in its place in the order.
                self._free.put(lane)
                return steps, error
            self._free.put(lane)
            each = (perf_counter() - start) / (len(steps) - done_before)
            fitting = min(int(_GROUP_SECONDS / max(each, 1e-6)), _MOST_IN_GROUP)
            self.group_size = _BATCHED_GROUP if steps[0].graph.session.batched else max(fitting, 1)
            return steps, None
        self._free.put(None)
        reasons = "".join(f"\n  {lane.label}: {error}" for lane, error in self.losses)
        return steps, DeviceError(f"Every device was lost, so the rest cannot run:{reasons}")

    def _lose(self, lane: Lane, error: Exception) -> None:
        with self._lock:
            self.losses.append((lane, error))
            self._left -= 1
            if not self._left:
                self._free.put(None)


class _DaemonThreads:
    """Like a ThreadPoolExecutor, but after Ctrl-C the process need not wait for a slow worker."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._work, name="qairt-lane", daemon=True).start()

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, lambda: function(*arguments)))
        return future

    def shutdown(self, wait: Literal[False]) -> None:
        for _ in range(self._count):
            self._tasks.put(None)

    def _work(self) -> None:
        for future, task in iter(self._tasks.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(task())
                except BaseException as error:  # noqa: BLE001 - the future's reader raises it.
                    future.set_exception(error)


def run_on_lanes(
    lanes: Sequence[Lane],
    inputs: Iterable[Inputs],
    timeout: float | None,
    queue_depth: int | None = None,
    spare_devices: bool = False,
    isolated: bool = False,
) -> Iterator[Step]:
    """Reads at most `queue_depth` inputs ahead; without one, two groups for each lane.

    `isolated` lanes only wait for workers. Others run native code, which must end before Python.
    """
    pool, warned = _Pool(lanes, timeout, spare_devices), 0
    groups = _grouped(inputs, lambda: 1 if queue_depth else pool.group_size)
    threads = (
        _DaemonThreads(len(lanes)) if isolated else ThreadPoolExecutor(len(lanes), "qairt-lane")
    )
    window = queue_depth or 2 * len(lanes)
    try:
        for steps, error in in_order(lambda group: threads.submit(pool.run, group), groups, window):
            yield from steps
            if error is not None:
                raise error
            for lane, loss in pool.losses[warned:]:
                warned += 1
                warn(f"{lane.label} was lost, and its work goes to the other devices. {loss}")
    finally:
        threads.shutdown(wait=False)


def _grouped(inputs: Iterable[Inputs], size: Callable[[], int]) -> Iterator[list[Inputs]]:
    group: list[Inputs] = []
    try:
        for item in inputs:
            group.append(item)
            if len(group) >= size():
                yield group
                group = []
    except Exception:
        # What came before a bad input is not lost to it.
        if group:
            yield group
        raise
    if group:
        yield group
