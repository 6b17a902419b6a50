"""Chooses how many inferences run at once, by measuring on the user's own inputs.

Several single-threaded streams beat one stream with all cores on small models and lose on large
convolutions. A trial needs another load, so it is made only once a run has lasted long enough to
pay for that; every inference of a trial counts towards the results. The choice is remembered.
"""

import itertools
import platform
from collections.abc import Callable, Generator, Iterator
from time import perf_counter

from qairt._protocol.options import FileFormat
from qairt._runtime.lanes import Inputs, Step
from qairt._runtime.loaded import LoadedGraph
from qairt._worker.ort_engine import usable_cores

_LEAST_TRIAL_SECONDS = 0.15
_LEAST_TRIAL_INFERENCES = 3
# More streams hold more memory, so they must be clearly quicker.
_WORTHWHILE = 1.05
_MOST_WORKERS = 8

RunWith = Callable[[int, Iterator[Inputs]], Iterator[Step]]


def candidates(graph: LoadedGraph) -> list[int]:
    """Numbers of streams worth a trial. A real accelerator is one resource, and gets one."""
    prepared, cores = graph.prepared, usable_cores()
    engine = prepared.engine
    if graph.target.label or engine.perf_profile or engine.profiling_level or engine.provider:
        return [1]
    if prepared.program.format is not FileFormat.ONNX:
        cores = min(cores, _MOST_WORKERS) if prepared.emulated and graph.session.isolated else 1
    return sorted({1, cores, *(2**power for power in range(cores.bit_length()))})


def run_tuned(graph: LoadedGraph, inputs: Iterator[Inputs], run_with: RunWith) -> Iterator[Step]:
    choices, entry = candidates(graph), graph.prepared.artifact.entry
    subject = f"streams {graph.manifest.name} {platform.node()} {choices} {graph.prepared.engine}"
    best = 1 if len(choices) == 1 else graph.streams or entry.note(subject)
    if best is None:
        seconds = max(_LEAST_TRIAL_SECONDS, 2 * graph.session.report.seconds)
        best, best_rate = 1, 0.0
        for streams in choices:
            rate = yield from _trial(graph, streams, inputs, seconds, run_with)
            if rate is None:
                return
            if rate < best_rate * _WORTHWHILE:
                graph.drop_lanes(streams)
                break
            graph.drop_lanes(best)
            best, best_rate = streams, rate
        entry.set_note(subject, best)
    graph.streams = best
    yield from run_with(best, inputs)


def _trial(
    graph: LoadedGraph, streams: int, inputs: Iterator[Inputs], seconds: float, run_with: RunWith
) -> Generator[Step, None, float | None]:
    """Inferences per second, or None if the inputs ended first."""
    # The first inference of each stream loads and warms up.
    done = 0
    for step in run_with(streams, itertools.islice(inputs, streams)):
        done += 1
        yield step
    if done < streams:
        return None
    finished, start = False, perf_counter()

    def for_a_while() -> Iterator[Inputs]:
        nonlocal finished
        for count, item in enumerate(inputs, start=1):
            yield item
            enough = count >= _LEAST_TRIAL_INFERENCES * streams and count % streams == 0
            if enough and perf_counter() - start >= seconds:
                finished = True
                return

    done = 0
    for step in run_with(streams, for_a_while()):
        done += 1
        yield step
    return done / (perf_counter() - start) if finished else None
