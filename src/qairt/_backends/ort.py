"""ONNX Runtime, which runs a source as it is: on the CPU, or on an execution provider."""

from dataclasses import replace

from qairt._backends.interface import Backend, LoadPlan
from qairt._compiler.artifact import AnyModel
from qairt._compiler.compilation import prepare_for_onnx_runtime
from qairt._compiler.source import Source
from qairt._core.backends import CPU
from qairt._core.chips import Chip
from qairt._core.errors import UnsupportedError
from qairt._protocol.options import EngineOptions


class ProviderBackend(Backend):
    """The execution provider that the options name."""

    needs_fixed_shapes = False

    def takes(self, model: AnyModel) -> bool:
        return self.options.engine.provider is not None

    def plan(self, model: AnyModel, graph: str) -> LoadPlan:
        assert isinstance(model, Source)
        options = self.options
        require_onnx_runtime_takes(options.engine, self.spec.name)
        unapplied = {}
        if options.strict:
            unapplied["cache_compatibility_mode"] = (
                "only a context binary has a compatibility to check"
            )
        engine, chip = self._configure(model, unapplied)
        if options.debug:
            engine = engine._replace(exact_quantization=self.is_reference)
        shows_layers = engine.exact_quantization or options.set_output_tensors
        if model.as_written and self.is_reference and not shows_layers:
            model = replace(model.as_written, name=model.name)  # The file's own result.
        artifact = prepare_for_onnx_runtime(model, options.debug, options.set_output_tensors)
        program = self._make_program(artifact, chip)
        strictly = not (self.is_reference or options.allow_cpu_fallback)
        return LoadPlan(
            artifact, artifact.get_graph(graph), program, engine, unapplied, must_place_all=strictly
        )

    def _configure(
        self, source: Source, unapplied: dict[str, str]
    ) -> tuple[EngineOptions, Chip | None]:
        """Give the engine's options for this source, and the chip that it runs as."""
        return self.options.engine, None


class CpuBackend(ProviderBackend):
    """ONNX Runtime's own CPU provider."""

    is_reference = True

    def takes(self, model: AnyModel) -> bool:
        is_asked = self.spec == CPU and self.options.leaves_engine_open
        return is_asked and isinstance(model, Source) and self.target.find_facts(CPU).runs_onnx


def require_onnx_runtime_takes(engine: EngineOptions, place: str) -> None:
    """Refuse the options that only QNN's own API has."""
    if engine.platform_options is not None:
        raise UnsupportedError(
            f"platform_options {engine.platform_options!r} are for a QNN backend library, but "
            f"this model runs on {place} through ONNX Runtime. Leave them out."
        )
    if engine.profiling_level == "linting":
        raise UnsupportedError(
            "The profiling level 'linting' needs a model that runs wholly on HTP. Use 'detailed'."
        )
