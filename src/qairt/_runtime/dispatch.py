"""Picks the loaded graph for a call's inputs."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qairt._compiler.conversion import specialize
from qairt._compiler.source import Source
from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array, GraphSpec, format_shape
from qairt._runtime.codec import native_input_names
from qairt._runtime.inputs import InputForm, multiplied
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.loader import Loader
from qairt._runtime.options import RunOptions
from qairt._targets.interface import Target

_MOST_KEPT = 16


def make_room(kept: dict[Hashable, Any]) -> None:
    """Forget the oldest; a graph's session is freed with its last reference."""
    # Another thread may be doing the same.
    for key in list(kept)[: 1 - _MOST_KEPT]:
        kept.pop(key, None)


class Dispatcher:
    """The loaded graphs behind one signature, by the shapes and parameter values that each takes.

    Without `graphs`, the loader's source is specialized for each new set of them.
    """

    def __init__(
        self,
        spec: GraphSpec,
        graphs: Sequence[LoadedGraph],
        loader: Loader,
        options: RunOptions,
        target: Target,
    ) -> None:
        self._loader, self._options, self._target = loader, options, target
        self._multiplier = options.engine.batch_multiplier
        self._source = loader.model if isinstance(loader.model, Source) and not graphs else None
        self._parameters = self._source.parameter_inputs if self._source else ()
        if self._multiplier > 1 and self._parameters:
            raise ArgumentError(
                f"batch_multiplier cannot apply to {self._parameters[0]!r}, which gives the graph "
                "a size, an axis or a branch. Fix it with convert(constant_inputs=...)."
            )
        self.form = InputForm(spec, self._multiplier, _native_dtypes(spec, graphs, options))
        self.only = graphs[0] if len(graphs) == 1 else None
        """The graph that takes every call, if one does."""
        self._graphs: dict[Hashable, LoadedGraph] = {
            tuple(multiplied(t, self._multiplier).shape for t in graph.manifest.spec.inputs): graph
            for graph in graphs
        }
        self._lock = threading.Lock()

    def pick(self, inputs: Mapping[str, Array]) -> LoadedGraph:
        if self.only is not None:
            return self.only
        key = (
            *(array.shape for array in inputs.values()),
            *(inputs[name].tobytes() for name in self._parameters),
        )
        with self._lock:
            if key not in self._graphs:
                graph = self._load_for(inputs)
                make_room(self._graphs)
                self._graphs[key] = graph
            return self._graphs[key]

    def swap(self, old: LoadedGraph, new: LoadedGraph) -> None:
        """Send the calls that went to `old` to `new`."""
        with self._lock:
            self._graphs = {k: new if each is old else each for k, each in self._graphs.items()}
            self.only = new if self.only is old else self.only

    def _load_for(self, inputs: Mapping[str, Array]) -> LoadedGraph:
        if self._source is None:
            raise self._no_graph_for(inputs)
        shapes = {
            tensor.name: shape and (shape[0] // self._multiplier, *shape[1:])
            for tensor in self._source.spec.inputs
            if not tensor.is_fixed and tensor.name not in self._parameters
            for shape in [inputs[tensor.name].shape]
        }
        special = specialize(self._source, shapes, {n: inputs[n] for n in self._parameters})
        return self._loader.load(special, special.name, self._options, self._target)

    def _no_graph_for(self, inputs: Mapping[str, Array]) -> ArgumentError:
        def show(shapes: Any) -> str:
            return ", ".join(map("{!r} {}".format, inputs, map(format_shape, shapes)))

        given = show(array.shape for array in inputs.values())
        return ArgumentError(
            f"{self.form.graph.name!r} has no graph for {given}. It was compiled for "
            f"{'; '.join(map(show, self._graphs))}. Pad the inputs to one of these, or add "
            "theirs to `shapes`."
        )


def _native_dtypes(
    spec: GraphSpec, graphs: Sequence[LoadedGraph], options: RunOptions
) -> dict[str, np.dtype[Any]]:
    """The types of the inputs that the caller gives unconverted."""
    dtypes = {t.name: t.quantization.dtype if t.quantization else t.dtype for t in spec.inputs}
    if graphs:
        manifest = graphs[0].manifest
        own = {tensor.name: tensor.dtype for tensor in manifest.native.inputs}
        dtypes |= {b.source.name: own[b.native] for b in manifest.inputs if b.native is not None}
    wanted = native_input_names(spec.inputs, options)
    return {name: dtype for name, dtype in dtypes.items() if name in wanted}


def common_spec(name: str, graphs: Sequence[GraphSpec]) -> GraphSpec:
    """One model's graphs as one, whose inputs are open where they differ."""
    inputs = tuple(
        replace(same[0], shape=_common_shape([tensor.fixed_shape for tensor in same]))
        for same in zip(*(graph.inputs for graph in graphs), strict=True)
    )
    return GraphSpec(name, inputs, graphs[0].outputs)


def _common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int | None, ...] | None:
    if len({len(shape) for shape in shapes}) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
