"""The run loops: each takes one graph's inputs through a schedule, and yields unjudged steps."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array
from qairt._runtime import tuning
from qairt._runtime.dispatch import Dispatcher
from qairt._runtime.feedback import Feedback
from qairt._runtime.inputs import InputForm, detached, restartable
from qairt._runtime.lanes import Inputs, Lane, Step, run_on_lanes
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.options import RunOptions
from qairt._targets.interface import Schedule

_Restart = Callable[[], Iterable[Inputs]]
# A batch's inputs stay in memory until its results are judged.
_MOST_BATCH_BYTES = 512 << 20


class Clock:
    """The time that counts towards a `duration`."""

    def __init__(self) -> None:
        self._paused = 0.0

    def read(self) -> float:
        return perf_counter() - self._paused

    def turn_back(self, reading: float) -> None:
        """Leave out the time since an earlier reading."""
        self._paused += self.read() - reading


def run_steps(
    dispatcher: Dispatcher, inputs: Any, options: RunOptions, clock: Clock
) -> Iterator[Step]:
    """`inputs` are an iterable of each inference's, or the path of an input list."""
    schedule, graph = options.schedule, dispatcher.only
    start = restartable(dispatcher.form, inputs, schedule.repeats)
    streams = options.streams
    # An iterator may make each item from the last result, and a schedule is a measurement.
    if streams is None and (isinstance(inputs, Iterator) or schedule.repeats):
        streams = 1
    if not streams and (graph is None or tuning.candidates(graph) == [1]):
        streams = 1
    in_turn = streams == 1 and options.queue_depth is None
    if in_turn and graph is not None and graph.session.batched:
        return _run_in_batches(graph, start, options)

    def run_with(count: int, items: Iterator[Inputs]) -> Iterator[Step]:
        if count == 1 and options.queue_depth is None:
            return (run_once(dispatcher.pick(item), item, options) for item in items)
        lanes = [Lane(dispatcher.pick, stream, count) for stream in range(count)]
        ahead = _safe_to_read_ahead(items, inputs)
        isolated = graph is not None and graph.session.isolated
        return run_on_lanes(lanes, ahead, options.timeout, options.queue_depth, isolated=isolated)

    # Loading is not timed, so it comes first.
    if streams and graph is not None:
        graph.lanes(streams)
    if graph is None and schedule.seconds is not None:
        for first in itertools.islice(start(), 1):
            dispatcher.pick(first)
    items = schedule.cycled(start, clock.read)
    if in_turn and graph is not None and options.profiling_level is not None:
        return _run_traced(graph, _safe_to_read_ahead(items, inputs), options)
    if graph is not None and not streams:
        return tuning.run_tuned(graph, items, run_with)
    return run_with(streams or 1, items)


def _safe_to_read_ahead(items: Iterator[Inputs], origin: object) -> Iterator[Inputs]:
    return items if isinstance(origin, list | tuple | str) else map(detached, items)


def run_once(graph: LoadedGraph, inputs: Inputs, options: RunOptions) -> Step:
    if options.profiling_level is None:
        return Step(graph, inputs, graph.run(inputs, options.timeout))
    (step,) = _run_traced(graph, [inputs], options)
    return step


def _run_traced(graph: LoadedGraph, items: Iterable[Inputs], options: RunOptions) -> Iterator[Step]:
    """ONNX Runtime gives its trace for many inferences at once, so the session reads ahead."""
    waiting: deque[Inputs] = deque()

    def encode_each() -> Iterator[Sequence[Array]]:
        for item in items:
            waiting.append(item)
            yield graph.encode(item)

    for inference in graph.session.run_all(
        graph.native_name, encode_each, Schedule(), options.timeout
    ):
        yield Step(graph, waiting.popleft(), inference)


def _run_in_batches(graph: LoadedGraph, start: _Restart, options: RunOptions) -> Iterator[Step]:
    """The session gets the schedule itself, since each call to it starts a process."""
    schedule = options.schedule
    items = map(detached, itertools.islice(start(), schedule.count))
    while batch := list(items if schedule.repeats else _take_batch(items)):
        if schedule.keep is not None and options.verify != "off":
            schedule = schedule._replace(keep=max(schedule.keep, len(batch)))
        tensors = functools.partial(map, graph.encode, batch)
        inferences = graph.session.run_all(graph.native_name, tensors, schedule, options.timeout)
        yield from map(Step, itertools.repeat(graph), itertools.cycle(batch), inferences)


def _take_batch(items: Iterator[Inputs]) -> Iterator[Inputs]:
    size = 0
    for item in items:
        yield item
        size += sum(array.nbytes for array in item.values())
        if size >= _MOST_BATCH_BYTES:
            return


def make_feedback(form: InputForm, options: RunOptions, state: Mapping[str, str]) -> Feedback:
    if (options.streams or 1) > 1 or options.queue_depth is not None:
        raise ArgumentError(
            "With `state`, each inference needs the one before, so they cannot overlap. Leave out "
            "streams and synchronous=False."
        )
    encodings = {t.name: t.quantization for t in (*form.graph.inputs, *form.graph.outputs)}
    feedback = Feedback(state, form)
    if (options.native_inputs or options.native_outputs) and any(
        encodings[name] for pair in state.items() for name in pair
    ):
        raise ArgumentError(
            "`state` feeds real values back, but these tensors are quantized, each on a scale of "
            "its own. Leave out the options for native data."
        )
    return feedback


def run_with_state(
    dispatcher: Dispatcher, inputs: Any, options: RunOptions, clock: Clock, feedback: Feedback
) -> Iterator[Step]:
    """The caller gives `feedback` each step's outputs, once they are judged."""
    start = feedback.restartable(inputs, options.schedule.repeats)
    for index, item in enumerate(options.schedule.cycled(start, clock.read)):
        checked = feedback.completed(index, item)
        yield run_once(dispatcher.pick(checked), checked, options)


def run_on_devices(
    form: InputForm, lanes: Sequence[Lane], inputs: Any, options: RunOptions, clock: Clock
) -> Iterator[Step]:
    start = restartable(form, inputs, options.schedule.repeats)
    ahead = _safe_to_read_ahead(options.schedule.cycled(start, clock.read), inputs)
    return run_on_lanes(lanes, ahead, options.timeout, options.queue_depth, spare_devices=True)
