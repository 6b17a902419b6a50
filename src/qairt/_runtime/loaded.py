"""One graph, loaded on one target with one set of options."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence

from qairt._compiler.artifact import Artifact
from qairt._compiler.source import Source
from qairt._core.errors import UnsupportedError
from qairt._core.findings import Rejection, Verification, placement_error
from qairt._core.source_map import SourceMap
from qairt._core.tensors import Array
from qairt._protocol.options import FileFormat
from qairt._runtime.codec import Codec
from qairt._runtime.options import RunOptions
from qairt._runtime.preparation import prepare
from qairt._runtime.record import Latency, ProfilingData, RunRecord
from qairt._runtime.sessions import SessionPool
from qairt._targets.interface import Inference, Session, Target
from qairt._worker.ort_engine import usable_cores


class LoadedGraph:
    """A graph that is ready to run. `encode` and `decode` convert to its tensors and from them."""

    def __init__(
        self,
        model: Source | Artifact,
        name: str,
        options: RunOptions,
        target: Target,
        pool: SessionPool,
    ) -> None:
        self.model, self.options, self.target, self.pool = model, options, target, pool
        self.prepared = prepared = prepare(model, name, options, target)
        self.manifest, self.native_name = prepared.graph, prepared.graph.native.name
        codec = Codec(self.manifest, options)
        self.encode, self.decode = codec.encode, codec.decode
        self._lanes: dict[int, list[Session]] = {}
        self.streams: int | None = None
        """The number that measuring has found best."""
        self.session = pool.open(prepared, prepared.engine, target, options.timeout)

        report, program = self.session.report, prepared.program
        self.unapplied = {**options.unapplied, **prepared.unapplied, **report.unapplied}
        self.emulated = prepared.emulated or report.software_adapter
        self._where = (
            program.backend.name,
            program.chip.name if program.chip else None,
            self.emulated,
            target.label,
            report.adapter,
            self.manifest.cpu_nodes or self._nodes_left_to_cpu(report.cpu_nodes),
        )

    def run(self, inputs: Mapping[str, Array], timeout: float | None) -> Inference:
        return self.session.run(self.native_name, self.encode(inputs), timeout)

    def lanes(self, streams: int) -> list[Session]:
        """Sessions on which this many inferences can be under way together."""
        if streams == 1 or self.session.concurrent:
            return [self.session] * streams
        if streams not in self._lanes:
            engine = self.prepared.engine
            if self.prepared.program.format is FileFormat.ONNX and engine.provider is None:
                # One session takes concurrent calls, and so holds the weights once.
                engines = [engine._replace(threads=max(usable_cores() // streams, 1))] * streams
            else:
                engines = [
                    engine._replace(stream=stream, host_cores=self._cores_of(stream, streams))
                    for stream in range(streams)
                ]
            self._lanes[streams] = [
                self.pool.open(self.prepared, each, self.target, self.options.timeout)
                for each in engines
            ]
        return self._lanes[streams]

    def _cores_of(self, stream: int, streams: int) -> tuple[int, ...]:
        """An emulator's threads spin on every core that they can reach, so each gets its own."""
        if sys.platform != "linux" or not self.prepared.emulated or not self.target.is_local:
            return ()
        cores = sorted(os.sched_getaffinity(0))
        return tuple(cores[stream::streams]) if streams <= len(cores) else ()

    def drop_lanes(self, streams: int) -> None:
        for session in self._lanes.pop(streams, ()):
            if session is not self.session:
                session.close()

    def record(self, latency: Latency, verified: Verification) -> RunRecord:
        return RunRecord(*self._where, self.unapplied.copy(), verified, latency)

    def new_profile(self, model: str) -> ProfilingData:
        backend, chipset, emulated, device = self._where[:4]
        option = "optrace" if self.options.engine.optrace else None
        level, report = str(self.options.profiling_level), self.session.report
        return ProfilingData(
            "execute", model, level, option, backend, chipset, emulated, device,
            report.seconds, report.events,
        )  # fmt: skip

    @functools.cached_property
    def executed_map(self) -> SourceMap | None:
        """The source map of the nodes that a profile names."""
        source_map, nodes = self.manifest.source_map, self.session.report.nodes
        if source_map is None or not nodes:
            return source_map
        return source_map.followed_to(
            nodes, (tensor.name for tensor in self.manifest.native.inputs)
        )

    def require_node_events(self, inference: Inference) -> None:
        if self.prepared.engine.profiling_level not in ("detailed", "linting"):
            return
        if not any(event.node for event in inference.events):
            level = self.options.profiling_level
            raise UnsupportedError(
                f"{self.prepared.program.backend} gave no figures for the nodes of "
                f"{self.manifest.name!r}, so there is no {level!r} profile. A binary must be "
                f"compiled for it, with CompileConfig(profiling_level={level!r}); 'basic' works "
                "for any."
            )

    def _nodes_left_to_cpu(self, nodes: Sequence[str]) -> tuple[str, ...]:
        source_map = self.manifest.source_map if nodes else None
        if source_map is None:
            return tuple(nodes)
        names = dict.fromkeys(n for node in nodes for n in source_map.sources_of(node) or [node])
        if self.prepared.must_place_all:
            op_types = {node.name: node.op_type for node in source_map.source}
            reason = "The provider does not take this operator with these types or shapes"
            rejected = [Rejection(name, op_types.get(name, "Node"), reason) for name in names]
            raise placement_error(self.manifest.name, str(self.prepared.engine.provider), rejected)
        return tuple(names)
