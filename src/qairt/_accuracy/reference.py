"""Runs the source behind a loaded graph, on the CPU or again on the accelerator."""

import contextlib
from dataclasses import replace

from qairt._backends.options import RunOptions
from qairt._compiler.source import Source
from qairt._core.backends import CPU
from qairt._core.tensors import Array, Values
from qairt._protocol.options import EngineOptions
from qairt._runtime.loaded import LoadedGraph
from qairt._runtime.sessions import SessionPool
from qairt._runtime.staged import load_graph_on
from qairt._targets.local import LOCAL


class Runs:
    """The runs that verification needs. What nearly every call needs stays loaded."""

    def __init__(self, graph: LoadedGraph) -> None:
        asked, program = graph.options.engine, graph.plan.program
        engine = EngineOptions(
            library=asked.library,
            op_packages=asked.op_packages,
            provider=asked.provider,
            provider_options=asked.provider_options,
        )
        compiled_with = graph.plan.artifact.options
        self._accelerator = RunOptions(
            program.backend,
            program.chip,
            engine,
            compiled_with and replace(compiled_with, engine=engine, backend_binary=None),
            # An exposed layer may be one that the NPU takes only fused.
            allow_cpu_fallback=graph.options.allow_cpu_fallback or program.backend.per_chip,
            debug=True,
            verify="off",
            timeout=graph.options.timeout,
        )
        packages = tuple(package for package in asked.op_packages if package.target == CPU.name)
        # Under this profile idle threads do not spin, which would take cores from the emulator.
        cpu = EngineOptions(op_packages=packages, exact_quantization=True, perf_profile="balanced")
        self._cpu = RunOptions(CPU, engine=cpu)
        self._target, self._pool = graph.target, SessionPool()
        self._on_cpu: dict[str, LoadedGraph] = {}

    def load_on_cpu(self, source: Source) -> LoadedGraph:
        if (key := source.key) not in self._on_cpu:
            self._on_cpu[key] = load_graph_on(source, source.name, self._cpu, LOCAL, self._pool)
        return self._on_cpu[key]

    def run_on_cpu(self, source: Source, inputs: Values) -> dict[str, Array]:
        return _run(self.load_on_cpu(source), inputs)

    def run_layers(self, source: Source, inputs: Values, on_cpu: bool) -> dict[str, Array]:
        """Give every layer's output."""
        options = replace(self._cpu, debug=True) if on_cpu else self._accelerator
        target = LOCAL if on_cpu else self._target
        with contextlib.closing(SessionPool()) as pool:
            return _run(load_graph_on(source, source.name, options, target, pool), inputs)


def _run(graph: LoadedGraph, inputs: Values) -> dict[str, Array]:
    return graph.run(inputs, graph.options.timeout).outputs or {}
