"""Times one way of compiling: by the compiler's estimate, here or on a cluster, or on a device."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qairt._accuracy.judged import JudgedExecutor
from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.compilation import compile_sources
from qairt._compiler.request import CompileOptions
from qairt._compiler.simulation import TIMED_CHIPS, get_free_estimate, simulate
from qairt._compiler.source import Source
from qairt._core.cache import find_or_build
from qairt._core.chips import Chip
from qairt._core.costs import add_costs
from qairt._core.errors import ArgumentError, CompileError
from qairt._core.parallel import collect_in_order, estimate_capacity, is_dask_client, submit
from qairt._core.tensors import Values
from qairt._targets.interface import Schedule, Target
from qairt._tuning.accuracy import list_inputs

_INFERENCES = 50


class Timing(NamedTuple):
    """The seconds of one way of compiling, with the rewrites that it made and declined."""

    latencies: dict[str, float]
    made: Sequence[str] = ()
    declined: Sequence[str] = ()
    untimed_nodes: Sequence[str] = ()
    failure: str | None = None


class _Parcel(NamedTuple):
    """A source with its files, for a machine that has another cache."""

    name: str
    key: str
    facts: dict[str, Any]
    files: dict[str, bytes]
    samples: Sequence[Values]

    @classmethod
    def pack(cls, source: Source) -> "_Parcel":
        files = {path.name: path.read_bytes() for path in (source.path, *source.companions)}
        return cls(source.name, source.key, source.entry.facts, files, source.list_samples())

    def unpack(self) -> Source:
        def write(folder: Path) -> dict[str, Any]:
            for name, data in self.files.items():
                (folder / name).write_bytes(data)
            return self.facts

        return Source(self.name, find_or_build(self.key, write), sample_data=self.samples)


class Timer:
    """The clock of a search."""

    def __init__(
        self, models: Sequence[AnyModel], default: Artifact, device: Target | None, executor: Any
    ) -> None:
        if device is not None and executor is not None:
            raise ArgumentError(
                "Tuning takes a `device` to measure on, or an `executor` to share estimates. "
                "Give one of them."
            )
        if dlc := next((model for model in models if not isinstance(model, Source)), None):
            raise ArgumentError(
                f"{dlc.name!r} is a DLC, which can be neither rewritten nor verified. Tune the "
                "model that it was made from."
            )
        self._sources = [model for model in models if isinstance(model, Source)]
        self._device, self._executor, self._parcels = device, executor, None
        # A gain counts for a chip without a timing model only if it holds by all of them.
        own = default.chip if get_free_estimate(default) else None
        self._chips = (own,) if own else TIMED_CHIPS

    def time_each(self, trials: Iterable[CompileOptions]) -> Iterator[Timing]:
        executor = self._executor
        if (device := self._device) is not None:
            return (_measure(self._sources, options, device) for options in trials)
        if executor is None:
            return (_estimate(self._sources, options, self._chips) for options in trials)
        window = estimate_capacity(executor)
        if self._parcels is None:
            parcels: Any = list(map(_Parcel.pack, self._sources))
            self._parcels = executor.scatter(parcels) if is_dask_client(executor) else parcels
        return collect_in_order(
            lambda options: submit(executor, _estimate_sent, self._parcels, options, self._chips),
            trials,
            window,
        )


def _estimate_sent(
    parcels: Sequence[_Parcel], options: CompileOptions, chips: Sequence[Chip]
) -> Timing:
    return _estimate([parcel.unpack() for parcel in parcels], options, chips)


def _estimate(sources: Sequence[Source], options: CompileOptions, chips: Sequence[Chip]) -> Timing:
    try:
        costs, made, declined = simulate(sources, options, chips)
    except CompileError as error:
        return Timing({}, failure=str(error))
    totals = {chip: add_costs(own.values()) for chip, own in costs.items()}
    untimed = [f"{chip} {node}" for chip, total in totals.items() for node in total.untimed_nodes]
    return Timing({chip: t.seconds or 0 for chip, t in totals.items()}, made, declined, untimed)


def _measure(sources: Sequence[Source], options: CompileOptions, device: Target) -> Timing:
    try:
        artifact = compile_sources(sources, options)
    except CompileError as error:
        return Timing({}, failure=str(error))
    timed, seconds = RunOptions(verify="off", schedule=Schedule(_INFERENCES), streams=1), 0.0
    with contextlib.closing(JudgedExecutor(artifact)) as judged:
        for name, source in artifact.sources.items():
            inputs = dict(list_inputs(source)[0])
            if judged.run(inputs, RunOptions(verify="off"), device, name).run.emulated:
                raise ArgumentError(
                    f"{device.label or 'This machine'} has no NPU, and the emulator's time is not "
                    "a device's. Leave `device` out, to tune by the compiler's estimate."
                )
            seconds += judged.run(inputs, timed, device, name).run.latency.median
    made = {n: None for graph in artifact.manifest.graphs for g in graph.built for n in g.rewrites}
    label = device.label or "this machine"
    return Timing({label: seconds}, list(made), artifact.entry.facts["declined"])
