"""Chooses how many inferences run at once, by measuring on the user's own inputs.

Several single-threaded streams beat one stream with all cores on small models and lose on large
convolutions. A trial needs another load, so it is made only once a run has lasted long enough to
pay for that; every inference of a trial counts towards the results. The choice is remembered.
"""

import itertools
import platform
from collections.abc import Callable, Generator, Iterator
from time import perf_counter

from qairt._core.tensors import Values
from qairt._protocol.platforms import count_usable_cores
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._runtime.streams import close_streams

_MIN_TRIAL_SECONDS = 0.15
_MIN_TRIAL_INFERENCES = 3
# More streams hold more memory, so they must be clearly quicker.
_WORTHWHILE = 1.05
_MAX_WORKERS = 8

RunWith = Callable[[int, Iterator[Values]], Iterator[Step]]


def list_candidates(graph: LoadedGraph) -> list[int]:
    """Give the numbers of streams worth a trial. A real accelerator is one resource."""
    engine, cores = graph.plan.engine, count_usable_cores()
    if graph.target.label or engine.perf_profile or engine.profiling_level or engine.provider:
        return [1]
    if not graph.backend.is_reference:
        cores = min(cores, _MAX_WORKERS) if graph.plan.emulated and graph.session.isolated else 1
    return sorted({1, cores, *(2**power for power in range(cores.bit_length()))})


def run_tuned(graph: LoadedGraph, inputs: Iterator[Values], run_with: RunWith) -> Iterator[Step]:
    choices, entry = list_candidates(graph), graph.plan.artifact.entry
    subject = f"streams {graph.manifest.name} {platform.node()} {choices} {graph.plan.engine}"
    best = 1 if len(choices) == 1 else graph.best_streams or entry.note(subject)
    if best is None:
        seconds = max(_MIN_TRIAL_SECONDS, 2 * graph.session.report.seconds)
        best, best_rate = 1, 0.0
        for streams in choices:
            rate = yield from _run_trial(graph, streams, inputs, seconds, run_with)
            if rate is None:
                return
            if rate < best_rate * _WORTHWHILE:
                close_streams(graph, streams)
                break
            close_streams(graph, best)
            best, best_rate = streams, rate
        entry.set_note(subject, best)
    graph.best_streams = best
    yield from run_with(best, inputs)


def _run_trial(
    graph: LoadedGraph, streams: int, inputs: Iterator[Values], seconds: float, run_with: RunWith
) -> Generator[Step, None, float | None]:
    """Return the inferences per second, or None if the inputs ended first."""
    # The first inference of each stream loads and warms up.
    done = 0
    for step in run_with(streams, itertools.islice(inputs, streams)):
        done += 1
        yield step
    if done < streams:
        return None
    finished, start = False, perf_counter()

    def feed() -> Iterator[Values]:
        nonlocal finished
        for count, item in enumerate(inputs, start=1):
            yield item
            enough = count >= _MIN_TRIAL_INFERENCES * streams and count % streams == 0
            if enough and perf_counter() - start >= seconds:
                finished = True
                return

    done = 0
    for step in run_with(streams, feed()):
        done += 1
        yield step
    return done / (perf_counter() - start) if finished else None
