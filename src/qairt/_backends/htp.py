"""The Hexagon NPU, or its emulator."""

from dataclasses import replace

from qairt._backends.interface import LoadPlan
from qairt._backends.ort import require_onnx_runtime_takes
from qairt._backends.qnn_provider import QNN_PROVIDER
from qairt._backends.sdk import SdkBackend
from qairt._compiler.artifact import AnyModel, Artifact
from qairt._compiler.compilation import compile_sources
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.backends import HTP
from qairt._core.chips import Chip
from qairt._core.errors import UnsupportedError
from qairt._protocol.options import FileFormat, GraphOptions
from qairt._targets.interface import TargetFacts


class HtpBackend(SdkBackend):
    """A QNN library whose graphs get watches, and may have nodes on the CPU."""

    rescales = True

    def takes(self, model: AnyModel) -> bool:
        return self.spec == HTP

    def plan(self, model: AnyModel, graph: str) -> LoadPlan:
        plan = super().plan(model, graph)
        return _plan_mixed(plan) if plan.artifact.format is FileFormat.ONNX else plan

    def _build(
        self, model: AnyModel, graph: str, chip: Chip, facts: TargetFacts, unapplied: dict[str, str]
    ) -> Artifact:
        artifact = super()._build(model, graph, chip, facts, unapplied)
        if artifact is model and self._needs_watches(artifact, facts):
            artifact = _add_watches(artifact)
        if artifact.manifest.weight_sharing and facts.emulated:
            artifact = _unshare_weights(artifact, unapplied)
        return artifact

    def _make_compile_options(
        self, model: AnyModel, chip: Chip, facts: TargetFacts
    ) -> CompileOptions:
        options = super()._make_compile_options(model, chip, facts)
        graphs = {graph.name: graph for graph in options.engine.graphs}
        for name in model.graphs if self.options.strict else ():
            # Only a graph that has all of the chip's VTCM passes the strict check.
            graph = graphs.get(name, GraphOptions(name))
            graphs[name] = graph._replace(vtcm_mb=graph.vtcm_mb or 0)
        return replace(
            options,
            engine=options.engine._replace(graphs=tuple(graphs.values())),
            watch=isinstance(model, Source) and self._needs_watches(model, facts),
        )

    def _needs_watches(self, model: AnyModel, facts: TargetFacts) -> bool:
        """Whether a guard will read them. Beside the emulator, every call is verified instead."""
        is_hardware = self.target.is_device or not facts.emulated
        return is_hardware and self.options.may_watch and not model.quantized


def _add_watches(artifact: Artifact) -> Artifact:
    """Compile it again with the output that a guard reads, where there can be one."""
    if artifact.recipe is None or all(graph.stages for graph in artifact.manifest.graphs):
        return artifact
    options = replace(artifact.recipe, watch=True, backend_binary=None)
    return compile_sources(list(artifact.sources.values()), options, artifact.chosen_by_shape)


def _unshare_weights(artifact: Artifact, unapplied: dict[str, str]) -> Artifact:
    reason = "the emulator cannot load a binary with shared weights"
    if (options := artifact.recipe) is None:
        raise UnsupportedError(
            f"Cannot run {artifact.name!r} here: {reason}. Run it on a device, or compile it "
            "without weight_sharing_enabled, which gives the same results."
        )
    unapplied["weight_sharing_enabled"] = f"{reason}, so it runs the same graphs without"
    options = replace(options, engine=options.engine._replace(weight_sharing=False))
    return compile_sources(list(artifact.sources.values()), options)


def _plan_mixed(plan: LoadPlan) -> LoadPlan:
    """Hand the options to the QNN provider, for an EPContext model that it has partitioned."""
    engine, chip = plan.engine, plan.program.chip
    require_onnx_runtime_takes(engine, "HTP and the CPU")
    if engine.profiling_level == "detailed":
        raise UnsupportedError(
            f"{plan.artifact.name!r} has nodes on the CPU, so the NPU's nodes cannot be profiled "
            "one by one. Use the level 'basic', or compile its source with open-qairt."
        )
    profile = engine.perf_profile
    settings = {
        "backend_path": engine.library,
        "soc_model": chip and chip.soc_model,
        "offload_graph_io_quantization": 0,
        "htp_performance_mode": None if profile in ("custom", "system_settings") else profile,
        "rpc_control_latency": engine.rpc_control_latency,
        "qnn_context_priority": engine.context_priority,
        "device_id": engine.device_id or None,
    }
    lacking = {
        "rpc_polling_time": engine.rpc_polling_time is not None,
        "core_id": engine.core_id,
        "pd_session": engine.signed_pd,
        "use_mmap": engine.use_mmap,
    }
    reason = "ONNX Runtime, which runs models with CPU nodes, has no such setting"
    unapplied = {name: reason for name, is_given in lacking.items() if is_given}
    engine = engine._replace(
        provider=QNN_PROVIDER,
        provider_options=tuple((k, str(v)) for k, v in settings.items() if v is not None),
        context_priority="normal",
        use_mmap=False,
    )
    return plan._replace(engine=engine, unapplied={**plan.unapplied, **unapplied})
