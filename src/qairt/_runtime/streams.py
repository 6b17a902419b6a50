"""Runs a stream of inputs on several sessions at once, and gives the results in order."""

import functools
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, Literal, NamedTuple

from qairt._core.errors import DeviceError, WorkerLostError, warn
from qairt._core.parallel import collect_in_order
from qairt._core.tensors import Values
from qairt._protocol.platforms import count_usable_cores
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._targets.interface import Schedule, Session

# Handing work to a thread costs tens of microseconds, so quick inferences travel in groups.
_GROUP_SECONDS = 0.004
_MAX_IN_GROUP = 64
_BATCHED_GROUP = 32


class Stream(NamedTuple):
    """A place for one inference at a time: one of a target's `total`."""

    pick: Callable[[Values], LoadedGraph]
    number: int
    total: int
    label: str | None = None

    def run(self, group: Sequence[Values], timeout: float | None) -> Iterator[Step]:
        for graph, same in itertools.groupby(group, self.pick):
            items, session = list(same), open_streams(graph, self.total)[self.number]
            tensors = functools.partial(map, graph.encode, items)
            inferences = session.run_all(graph.native_name, tensors, Schedule(), timeout)
            yield from map(graph.make_step, items, inferences)


def open_streams(graph: LoadedGraph, count: int) -> list[Session]:
    """Give sessions of a graph on which this many inferences can be under way together."""
    if count == 1 or graph.session.concurrent:
        return [graph.session] * count
    if count not in graph.stream_sessions:
        engine = graph.plan.engine
        if graph.backend.is_reference:
            # One session takes concurrent calls, and so holds the weights once.
            engines = [engine._replace(threads=max(count_usable_cores() // count, 1))] * count
        else:
            cores = _list_cores(graph, count)
            engines = [engine._replace(stream=i, host_cores=cores[i::count]) for i in range(count)]
        graph.stream_sessions[count] = [
            graph.pool.open(graph.plan, each, graph.target, graph.options.timeout)
            for each in engines
        ]
    return graph.stream_sessions[count]


def close_streams(graph: LoadedGraph, count: int) -> None:
    for session in graph.stream_sessions.pop(count, ()):
        if session is not graph.session:
            session.close()


def _list_cores(graph: LoadedGraph, streams: int) -> tuple[int, ...]:
    """Give the cores to share out: an emulator's threads spin on every one that they reach."""
    if sys.platform != "linux" or not (graph.plan.emulated and graph.target.is_local):
        return ()
    cores = tuple(sorted(os.sched_getaffinity(0)))
    return cores if streams <= len(cores) else ()


class _Pool:
    """The free streams. With `spare_devices`, one that is lost leaves its work to the others."""

    def __init__(
        self, streams: Sequence[Stream], timeout: float | None, spare_devices: bool
    ) -> None:
        self._free: queue.SimpleQueue[Stream | None] = queue.SimpleQueue()
        for stream in streams:
            self._free.put(stream)
        self._left, self._timeout, self._spare_devices = len(streams), timeout, spare_devices
        self._lock = threading.Lock()
        self.losses: list[tuple[Stream, Exception]] = []
        self.group_size = 1

    def run(self, group: Sequence[Values]) -> tuple[list[Step], Exception | None]:
        """Give the steps that were done, and any error that ended the group early."""
        steps: list[Step] = []
        while (stream := self._free.get()) is not None:
            start, done_before = perf_counter(), len(steps)
            try:
                for step in stream.run(group[len(steps) :], self._timeout):
                    steps.append(step)
            except Exception as error:  # noqa: BLE001 - raised again, in its place in the order.
                if self._spare_devices and isinstance(error, WorkerLostError | DeviceError):
                    self._lose(stream, error)
                    continue
                self._free.put(stream)
                return steps, error
            self._free.put(stream)
            each = (perf_counter() - start) / (len(steps) - done_before)
            fitting = min(int(_GROUP_SECONDS / max(each, 1e-6)), _MAX_IN_GROUP)
            self.group_size = _BATCHED_GROUP if steps[0].graph.session.batched else max(fitting, 1)
            return steps, None
        self._free.put(None)
        reasons = "".join(f"\n  {stream.label}: {error}" for stream, error in self.losses)
        return steps, DeviceError(f"Every device was lost, so the rest cannot run:{reasons}")

    def _lose(self, stream: Stream, error: Exception) -> None:
        with self._lock:
            self.losses.append((stream, error))
            self._left -= 1
            if not self._left:
                self._free.put(None)


class _DaemonThreads:
    """A thread pool that the process need not wait for after Ctrl-C."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._tasks = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._work, name="qairt-stream", daemon=True).start()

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


def run_on_streams(
    streams: Sequence[Stream],
    inputs: Iterable[Values],
    timeout: float | None,
    queue_depth: int | None = None,
    spare_devices: bool = False,
    isolated: bool = False,
) -> Iterator[Step]:
    """Run inputs on streams, reading at most `queue_depth` inputs ahead, or two groups a stream.

    `isolated` streams only wait for workers. Others run native code, which must end before Python.
    """
    pool, warned = _Pool(streams, timeout, spare_devices), 0
    groups = _group(inputs, lambda: 1 if queue_depth else pool.group_size)
    count = len(streams)
    threads = _DaemonThreads(count) if isolated else ThreadPoolExecutor(count, "qairt-stream")
    window = queue_depth or 2 * count
    try:
        for steps, error in collect_in_order(
            lambda group: threads.submit(pool.run, group), groups, window
        ):
            yield from steps
            if error is not None:
                raise error
            for stream, loss in pool.losses[warned:]:
                warned += 1
                warn(f"{stream.label} was lost, and its work goes to the other devices. {loss}")
    finally:
        threads.shutdown(wait=False)


def _group(inputs: Iterable[Values], size: Callable[[], int]) -> Iterator[list[Values]]:
    group: list[Values] = []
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
