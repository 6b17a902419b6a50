"""The run loops: each takes one graph's inputs through a schedule, and yields unjudged steps."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from qairt._backends.options import RunOptions
from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array, Values, copy_values
from qairt._runtime import tuning
from qairt._runtime.dispatch import Dispatcher
from qairt._runtime.inputs import Signature
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._runtime.streams import Stream, open_streams, run_on_streams
from qairt._targets.interface import Schedule

Restart = Callable[[], Iterable[Any]]
"""Starts a call's inputs afresh, for a schedule that goes round them."""

_MAX_RECORDED = 4096
_MAX_RECORDED_BYTES = 256 << 20
# A batch's inputs stay in memory until its results are judged.
_MAX_BATCH_BYTES = 512 << 20


class Clock:
    """The time that counts towards a `duration`."""

    def __init__(self) -> None:
        self._paused = 0.0

    def read(self) -> float:
        return perf_counter() - self._paused

    def turn_back(self, reading: float) -> None:
        """Leave out the time since an earlier reading."""
        self._paused += self.read() - reading


class Recorder:
    """Copies of an iterator's items, to go through again. An endless one must not fill memory."""

    def __init__(self, items: Iterator[Values]) -> None:
        self._items = items
        self._kept: list[Values] | None = []
        self._bytes = 0

    def __call__(self) -> Iterator[Values]:
        if self._kept is None:
            raise ArgumentError(
                "The iterator of inputs ended before num_inferences or duration, and is too long "
                f"to repeat: at most {_MAX_RECORDED:,} items and {_MAX_RECORDED_BYTES >> 20} MB "
                "are kept. Pass a list or an input list."
            )
        yield from self._kept
        for item in self._items:
            self._bytes += sum(array.nbytes for array in item.values())
            is_too_large = self._bytes > _MAX_RECORDED_BYTES
            if self._kept is None or len(self._kept) == _MAX_RECORDED or is_too_large:
                self._kept = None
            else:
                self._kept.append(copy_values(item))
            yield item


def _make_restart(signature: Signature, inputs: Any, repeats: bool) -> Restart:
    """Make a function that gives the checked inputs afresh on each call."""
    if repeats and isinstance(inputs, list | tuple):
        checked = list(signature.check_each(inputs))
        return lambda: checked
    if repeats and isinstance(inputs, Iterator):
        return Recorder(signature.check_each(inputs))
    return lambda: signature.check_each(inputs)


def run_steps(
    dispatcher: Dispatcher, inputs: Any, options: RunOptions, clock: Clock
) -> Iterator[Step]:
    """Run an iterable of inputs, or an input list, in the way that suits the session."""
    schedule, graph = options.schedule, dispatcher.only
    start = _make_restart(dispatcher.signature, inputs, schedule.repeats)
    streams = options.streams
    # An iterator may make each item from the last result, and a schedule is a measurement.
    if streams is None and (isinstance(inputs, Iterator) or schedule.repeats):
        streams = 1
    if not streams and (graph is None or tuning.list_candidates(graph) == [1]):
        streams = 1
    in_turn = streams == 1 and options.queue_depth is None
    if in_turn and graph is not None and graph.session.batched:
        return _run_in_batches(graph, start, options)

    def run_with(count: int, items: Iterator[Values]) -> Iterator[Step]:
        if count == 1 and options.queue_depth is None:
            return (dispatcher.pick(item).run_once(item, options.timeout) for item in items)
        slots = [Stream(dispatcher.pick, number, count) for number in range(count)]
        ahead = _detach(items, inputs)
        isolated = graph is not None and graph.session.isolated
        return run_on_streams(slots, ahead, options.timeout, options.queue_depth, isolated=isolated)

    # Loading is not timed, so it comes first.
    if streams and graph is not None:
        open_streams(graph, streams)
    if graph is None and schedule.seconds is not None:
        for first in itertools.islice(start(), 1):
            dispatcher.pick(first)
    items = schedule.cycle(start, clock.read)
    if in_turn and graph is not None and options.profiling_level is not None:
        return _run_traced(graph, _detach(items, inputs), options)
    if graph is not None and not streams:
        return tuning.run_tuned(graph, items, run_with)
    return run_with(streams or 1, items)


def _detach(items: Iterator[Values], origin: object) -> Iterator[Values]:
    """Make items safe to read ahead: a generator may refill its arrays."""
    return items if isinstance(origin, list | tuple | str) else map(copy_values, items)


def _run_traced(graph: LoadedGraph, items: Iterable[Values], options: RunOptions) -> Iterator[Step]:
    """Let the session read ahead, since ONNX Runtime traces many inferences at once."""
    waiting: deque[Values] = deque()

    def encode_each() -> Iterator[Sequence[Array]]:
        for item in items:
            waiting.append(item)
            yield graph.encode(item)

    for inference in graph.session.run_all(
        graph.native_name, encode_each, Schedule(), options.timeout
    ):
        yield graph.make_step(waiting.popleft(), inference)


def _run_in_batches(graph: LoadedGraph, start: Restart, options: RunOptions) -> Iterator[Step]:
    """Hand the session the whole schedule, since each call to it starts a process."""
    schedule = options.schedule
    items = map(copy_values, itertools.islice(start(), schedule.count))
    while batch := list(items if schedule.repeats else _take_batch(items)):
        if schedule.keep is not None and options.verify != "off":
            schedule = schedule._replace(keep=max(schedule.keep, len(batch)))
        tensors = functools.partial(map, graph.encode, batch)
        inferences = graph.session.run_all(graph.native_name, tensors, schedule, options.timeout)
        yield from map(graph.make_step, itertools.cycle(batch), inferences)


def _take_batch(items: Iterator[Values]) -> Iterator[Values]:
    size = 0
    for item in items:
        yield item
        size += sum(array.nbytes for array in item.values())
        if size >= _MAX_BATCH_BYTES:
            return


def run_on_devices(
    signature: Signature, streams: Sequence[Stream], inputs: Any, options: RunOptions, clock: Clock
) -> Iterator[Step]:
    start = _make_restart(signature, inputs, options.schedule.repeats)
    ahead = _detach(options.schedule.cycle(start, clock.read), inputs)
    return run_on_streams(streams, ahead, options.timeout, options.queue_depth, spare_devices=True)
