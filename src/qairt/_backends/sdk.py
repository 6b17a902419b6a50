"""Any of QNN's backend libraries: AIC, HTP MCP and LPAI, and QNN's own CPU and GPU."""

from dataclasses import replace

from qairt._backends.compatibility import require_compatible, require_unchanged
from qairt._backends.interface import Backend, LoadPlan
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.compilation import compile_sources, lower_source
from qairt._compiler.lower.sdk_tools import rename_graphs
from qairt._compiler.lower.settings import list_ignored
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.chips import Chip
from qairt._core.errors import UnsupportedError
from qairt._targets.interface import TargetFacts


class SdkBackend(Backend):
    """A QNN library, which loads a context binary, or a DLC if it prepares graphs as it loads."""

    def takes(self, model: AnyModel) -> bool:
        return True

    def plan(self, model: AnyModel, graph: str) -> LoadPlan:
        options, facts = self.options, self.target.find_facts(self.spec)
        unapplied: dict[str, str] = {}
        chip = self._choose_chip(facts, model.chip, unapplied)
        if self.spec.per_chip:
            chip.require_htp()
        artifact = self._build(model, graph, chip, facts, unapplied)
        if artifact.is_compiled:
            require_compatible(artifact, chip, facts, self.target.label, options.strict)

        natives = {each.name: each.native.name for each in artifact.manifest.graphs}
        chosen = map(artifact.get_graph, options.engine.enable_graphs)
        enabled = tuple(each.native.name for graph in chosen for each in graph.built)
        engine = options.engine._replace(graphs=(), weight_sharing=False, enable_graphs=enabled)
        if engine.extension is not None:
            engine = engine._replace(extension=rename_graphs(engine.extension, natives))
        program = self._make_program(artifact, chip if self.spec.in_npu else None)
        return LoadPlan(
            artifact, artifact.get_graph(graph), program, engine, unapplied, facts.emulated
        )

    def _build(
        self, model: AnyModel, graph: str, chip: Chip, facts: TargetFacts, unapplied: dict[str, str]
    ) -> Artifact:
        """Give the file to load."""
        if isinstance(model, Artifact) and model.is_compiled:
            require_unchanged(model, model.get_graph(graph), self.options)
            return model
        options = self._make_compile_options(model, chip, facts)
        if self.spec.compiles_ahead:
            artifact = compile_sources([model], options)
            unapplied |= list_ignored(options, artifact.manifest)
            return artifact
        if isinstance(model, Source):
            return lower_source(model, options)
        if options.debug or options.set_output_tensors:
            raise UnsupportedError(
                f"Intermediate tensors of the DLC {model.name!r} can be had on HTP only. Use debug "
                "or set_output_tensors on the ONNX model."
            )
        return model

    def _make_compile_options(
        self, model: AnyModel, chip: Chip, facts: TargetFacts
    ) -> CompileOptions:
        options, asked = self.options, self.options.engine
        base = options.compile or CompileOptions(chip)
        graphs = {graph.name: graph for graph in (*base.engine.graphs, *asked.graphs)}
        engine = base.engine._replace(
            library=asked.library,
            graphs=tuple(graphs.values()),
            weight_sharing=asked.weight_sharing,
            op_packages=asked.op_packages,
            extension=asked.extension,
            # The lower levels need nothing from the compiler.
            profiling_level=None if asked.profiling_level == "basic" else asked.profiling_level,
            optrace=asked.optrace,
        )
        return replace(
            base,
            chip=chip,
            backend=self.spec,
            allow_cpu_fallback=options.allow_cpu_fallback,
            debug=options.debug,
            set_output_tensors=options.set_output_tensors,
            engine=engine,
        )
