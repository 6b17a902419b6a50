"""Climbs from the default way of compiling, one change at a time, while that gains."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.compilation import compile_sources, identify_request
from qairt._compiler.request import CompileOptions
from qairt._core.cache import find_or_build, make_key
from qairt._core.errors import QairtError, UnsupportedError
from qairt._core.progress import track
from qairt._protocol.options import GraphOptions
from qairt._targets.interface import Target
from qairt._tuning.accuracy import Comparer
from qairt._tuning.report import Trial, Tuning, measure_gains
from qairt._tuning.timing import Timer, Timing

# A smaller gain is within a device's noise, and not worth another round.
_WORTHWHILE = 1.01


class _Choice(NamedTuple):
    """What a trial changes of the user's options."""

    rewrites: frozenset[tuple[str, bool]] = frozenset()
    level: int | None = None

    def change(self, names: Sequence[str], is_on: bool) -> "_Choice":
        changed = dict(self.rewrites) | dict.fromkeys(names, is_on)
        return self._replace(rewrites=frozenset(changed.items()))


def tune(
    models: Sequence[AnyModel],
    options: CompileOptions,
    seconds: float,
    device: Target | None,
    executor: Any,
) -> tuple[CompileOptions, Tuning]:
    """Give the fastest options that are found in time, and are as accurate as the given ones."""
    if not options.backend.per_chip:
        raise UnsupportedError(f"Only HTP is tuned, not {options.backend}. Leave `tune` out.")
    default = compile_sources(models, options)
    search = _Search(models, default, Timer(models, default, device, executor), device)
    key = make_key("tune", identify_request(models, options), seconds, device and device.label)
    facts = find_or_build(key, lambda _: search.run(seconds)).facts
    trials = tuple(Trial(*fields) for fields in facts["trials"])
    kept = trials[facts["kept"]]
    tuning = Tuning(trials, kept, device is not None, facts["finished"])
    return search.apply(_Choice(frozenset(kept.rewrites.items()), kept.optimization_type)), tuning


class _Search:
    """The trials of one compilation."""

    def __init__(
        self, models: Sequence[AnyModel], default: Artifact, timer: Timer, device: Target | None
    ) -> None:
        assert default.options is not None
        self._models, self._default, self._options = models, default, default.options
        self._timer, self._device = timer, device
        self._trials: dict[_Choice, Trial] = {}
        self._timings: dict[_Choice, Timing] = {}
        self._is_finished = False

    def apply(self, choice: _Choice) -> CompileOptions:
        """Add a choice to the user's options, which keep all that they set."""
        options = self._options
        graphs = {graph.name: graph for graph in options.engine.graphs}
        for name in self._default.graphs if choice.level else ():
            own = graphs.get(name, GraphOptions(name))
            graphs[name] = own._replace(optimization_level=own.optimization_level or choice.level)
        asked = options.rewrites
        rewrites = None if asked is None else tuple(sorted({*asked, *choice.rewrites}))
        engine = options.engine._replace(graphs=tuple(graphs.values()))
        return replace(options, rewrites=rewrites, engine=engine)

    def run(self, seconds: float) -> dict[str, Any]:
        for _ in track(self._climb(monotonic() + seconds), f"Tuning {self._default.name}", None):
            pass
        kept = self._choose()
        trials = list(self._trials.values())
        return {
            "trials": trials,
            "kept": [*self._trials].index(kept),
            "finished": self._is_finished,
        }

    def _climb(self, deadline: float) -> Iterator[None]:
        best = _Choice()
        (timing,) = self._timer.time_each([self._options])
        if timing.failure:
            raise UnsupportedError(f"Cannot tune {self._default.name!r}. {timing.failure}")
        self._record(best, timing)
        while steps := [c for c in dict.fromkeys(self._list_steps(best)) if c not in self._trials]:
            in_time = itertools.takewhile(lambda _: monotonic() < deadline, steps)
            timings = self._timer.time_each(map(self.apply, in_time))
            for choice, timing in zip(steps, timings, strict=False):
                self._record(choice, timing)
                yield
            if steps[-1] not in self._trials:
                return
            leader = max(self._trials, key=self._score)
            if self._score(leader) < _WORTHWHILE * self._score(best):
                break
            best = leader
        self._is_finished = True

    def _record(self, choice: _Choice, timing: Timing) -> None:
        self._timings[choice] = timing
        objection = timing.failure and timing.failure.partition("\n")[0]
        if set(timing.untimed_nodes) - set(self._timings[_Choice()].untimed_nodes):
            objection = "it has steps that the timing model lacks"
        rewrites = dict(sorted(choice.rewrites))
        self._trials[choice] = Trial(rewrites, choice.level, timing.latencies, objection)

    def _score(self, choice: _Choice) -> float:
        """Give the mean gain over the default; zero if it loses by any timing model."""
        if self._trials[choice].objection:
            return 0
        gains = measure_gains(self._trials[_Choice()], self._trials[choice])
        return float(math.prod(gains) ** (1 / len(gains))) if min(gains) >= 1 else 0

    def _list_steps(self, start: _Choice) -> Iterator[_Choice]:
        """List the choices near one, those that most often win first."""
        timing, fixed = self._timings[start], dict(self._options.rewrites or ())
        more = [name for name in timing.declined if name not in fixed]
        # Some rewrites gain only together, or only at one level.
        for names in ([], more, *([name] for name in more)):
            yield from (start.change(names, True)._replace(level=each) for each in self._levels)
        for pair in sorted(start.rewrites):
            yield start._replace(rewrites=start.rewrites - {pair})
        yield from (start.change([name], False) for name in timing.made if name not in fixed)

    @property
    def _levels(self) -> list[int | None]:
        given = {graph.name for graph in self._options.engine.graphs if graph.optimization_level}
        if given.issuperset(self._default.graphs):
            return [None]
        usual = (g.settings.get("optimization_level") for g in self._default.manifest.graphs)
        return [2 if 3 in usual else 3, None]

    def _choose(self) -> _Choice:
        """Take the fastest trial that compiles for the chip itself, and loses no accuracy."""
        comparer = Comparer(self._default, self._device)
        for choice in sorted(self._trials, key=self._score, reverse=True):
            if self._score(choice) < _WORTHWHILE:
                break
            try:
                objection = comparer.object_to(compile_sources(self._models, self.apply(choice)))
            except QairtError as error:
                objection = str(error).partition("\n")[0]
            if objection is None:
                return choice
            self._trials[choice] = self._trials[choice]._replace(objection=objection)
        return _Choice()
