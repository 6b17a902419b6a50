"""Loads the graphs of one model, and warns once of what that entails."""

from qairt._compiler.artifact import Artifact
from qairt._compiler.learnt import with_learnt_samples
from qairt._compiler.source import Source
from qairt._core.errors import warn
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.options import RunOptions
from qairt._runtime.sessions import SessionPool
from qairt._targets.interface import Target

_SPECIALIZATIONS_WITHOUT_WARNING = 2


class Loader:
    def __init__(self, model: Source | Artifact) -> None:
        self.model, self.pool = model, SessionPool()
        self._specializations: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def load(
        self, model: Source | Artifact, name: str, options: RunOptions, target: Target
    ) -> LoadedGraph:
        """`model` is the loader's own, or a specialization of it."""
        special = model if isinstance(model, Source) and model is not self.model else None
        if isinstance(model, Source) and options.compiles_for_htp:
            model = with_learnt_samples(model)
        graph = LoadedGraph(model, name, options, target, self.pool)
        for option, reason in graph.unapplied.items():
            if (option, reason) not in self._warned:
                self._warned.add((option, reason))
                warn(f"{option} was not applied to {self.model.name!r}: {reason}.")
        if special and special.key not in self._specializations:
            self._specializations.add(special.key)
            if len(self._specializations) == _SPECIALIZATIONS_WITHOUT_WARNING + 1:
                warn(
                    f"{special.name!r} has now been specialized for three different shapes or "
                    "parameter values, and each new one compiles again. Pad the inputs to one "
                    "shape, or build several at once with qairt.compile(model, shapes=[...])."
                )
        return graph
