"""Keeps the graphs of one model loaded between calls, and runs them."""

import functools
import os
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from qairt._backends.options import RunOptions
from qairt._backends.selection import select_backend
from qairt._compiler.artifact import AnyModel
from qairt._compiler.source import Source
from qairt._core.errors import DeviceError, ExecutionError, WorkerLostError
from qairt._core.tensors import Values, merge_specs
from qairt._runtime import loops
from qairt._runtime.dispatch import Dispatcher, Loader
from qairt._runtime.graph_names import require_graph, require_known_names
from qairt._runtime.loaded import LoadedGraph, Step
from qairt._runtime.sessions import OPEN_SESSIONS, make_room
from qairt._runtime.streams import Stream
from qairt._targets.interface import Target

_executors: "weakref.WeakSet[Executor]" = weakref.WeakSet()
# ONNX Runtime's threads do not survive a fork, so freeing a parent's session would wait for ever.
_inherited: list[object] = []


class Executor:
    """One model, with a dispatcher for each graph, set of options and target that was asked for.

    A `graph` of None is the model's only one, or whichever fits the inputs' shapes.
    """

    def __init__(self, model: AnyModel) -> None:
        self.model, self.graphs = model, model.graphs
        self._only_graph = next(iter(self.graphs)) if len(self.graphs) == 1 else None
        self._reset()
        _executors.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._dispatchers: dict[Hashable, Dispatcher] = {}
        self.loader = Loader(self.model)

    def load(self, graph: str | None, options: RunOptions, target: Target) -> Dispatcher:
        """Give a graph's dispatcher, loading the graph unless that needs the inputs' shapes."""
        name = self._only_graph if graph is None else graph
        key = (name, options.key, target)
        if dispatcher := self._dispatchers.get(key):
            return dispatcher
        with self._lock:
            if key not in self._dispatchers:
                dispatcher = self._make_dispatcher(name, options, target)
                make_room(self._dispatchers)
                self._dispatchers[key] = dispatcher
            return self._dispatchers[key]

    def run(self, dispatcher: Dispatcher, inputs: Any, options: RunOptions) -> Step:
        """Check one inference's inputs, and run it."""
        checked = dispatcher.signature.check(inputs)
        graph = dispatcher.only or dispatcher.pick(checked)
        try:
            return graph.run(checked, options.timeout)
        except ExecutionError:
            dispatcher.signature.require_agreement(checked)
            raise

    def map(
        self,
        graph: str | None,
        inputs: Any,
        options: RunOptions,
        targets: Sequence[Target],
        clock: loops.Clock,
    ) -> Iterator[Step]:
        """Run an iterable of inputs, or an input list, lazily and in order."""
        if len(targets) == 1:
            return loops.run_steps(self.load(graph, options, targets[0]), inputs, options, clock)

        def pick_on(target: Target, item: Values) -> LoadedGraph:
            return self.load(graph, options, target).pick(item)

        count = options.streams or 1
        streams = [
            Stream(functools.partial(pick_on, target), index, count, target.label)
            for target in targets
            for index in range(count)
        ]
        for target in targets:
            try:
                signature = self.load(graph, options, target).signature
                break
            except (DeviceError, WorkerLostError):
                # Its stream fails again, and is then reported as lost.
                if target is targets[-1]:
                    raise
        return loops.run_on_devices(signature, streams, inputs, options, clock)

    def swap(self, old: LoadedGraph, new: LoadedGraph) -> None:
        """Send the calls that went to `old` to `new`."""
        with self._lock:
            for dispatcher in self._dispatchers.values():
                dispatcher.swap(old, new)

    def close(self) -> None:
        with self._lock:
            self.loader.pool.close()
            self._dispatchers.clear()

    def _make_dispatcher(self, name: str | None, options: RunOptions, target: Target) -> Dispatcher:
        if name is not None:
            require_graph(name, self.graphs, "graph_names")
            require_known_names(name, self.graphs, options)
            graphs = self._load_up_front(name, options, target)
            return Dispatcher(self.graphs[name], graphs, self.loader, options, target)
        names = options.engine.enable_graphs or self.graphs
        graphs = [graph for n in names if (graph := self.load(n, options, target).only)]
        spec = merge_specs(self.model.name, [self.graphs[name] for name in names])
        return Dispatcher(spec, graphs, self.loader, options, target)

    def _load_up_front(self, name: str, options: RunOptions, target: Target) -> list[LoadedGraph]:
        """Load the graph, unless it has to be specialized for each call's inputs."""
        source = self.model if isinstance(self.model, Source) else None
        is_open = source is not None and not source.is_static
        if is_open and select_backend(self.model, options, target).needs_fixed_shapes:
            return []
        try:
            return [self.loader.load(self.model, name, options, target)]
        except ExecutionError:
            # ONNX Runtime wants every branch to fit the shapes, even one that is never taken.
            if source and source.parameter_inputs:
                return []
            raise


def _forget_sessions() -> None:
    import ctypes

    _inherited.extend(OPEN_SESSIONS)
    for executor in list(_executors):
        _inherited.append(executor._dispatchers)
        executor._reset()
    # Not even the interpreter's exit may free them. This function is part of Python's stable ABI.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_inherited))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_sessions)
