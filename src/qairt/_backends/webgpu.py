"""ONNX Runtime's WebGPU provider: what `backend="GPU"` means on any GPU but an Adreno."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qairt._backends.interface import LoadPlan
from qairt._backends.ort import ProviderBackend
from qairt._compiler.artifact import AnyModel
from qairt._compiler.conversion import load_graph
from qairt._compiler.source import Source
from qairt._core.backends import GPU
from qairt._core.cache import find_or_build, make_key
from qairt._core.chips import Chip
from qairt._core.findings import InputLimit
from qairt._protocol.options import EngineOptions
from qairt._protocol.platforms import is_arm
from qairt._targets.chip_names import is_snapdragon

_PROVIDER = "WebGpuExecutionProvider"
_INT64_LIMIT = InputLimit(
    -(2**31), 2**31 - 1, "WebGPU computes int64 in 32 bits, unless allow_cpu_fallback is set"
)


class WebGpuBackend(ProviderBackend):
    """The provider behind `backend="GPU"` away from a Snapdragon, and `provider="WebGPU"`."""

    needs_fixed_shapes = True

    def takes(self, model: AnyModel) -> bool:
        if self.spec == GPU and self.options.leaves_engine_open and isinstance(model, Source):
            return not has_adreno(self.target.find_facts(GPU).chip, self.target.is_local)
        return self.options.engine.provider == _PROVIDER

    @property
    def _narrows_int64(self) -> bool:
        """Left to itself, the provider gives int64 nodes to the CPU."""
        return self.options.engine.provider is None and not self.options.allow_cpu_fallback

    def plan(self, model: AnyModel, graph: str) -> LoadPlan:
        plan = super().plan(model, graph)
        if not self._narrows_int64:
            return plan
        inputs = tuple(
            binding._replace(limit=_INT64_LIMIT) if binding.source.dtype == np.int64 else binding
            for binding in plan.graph.inputs
        )
        return plan._replace(graph=replace(plan.graph, inputs=inputs))

    def _configure(
        self, source: Source, unapplied: dict[str, str]
    ) -> tuple[EngineOptions, Chip | None]:
        engine = self.options.engine
        given = choose_safe_options(source) | dict(engine.provider_options)
        if self._narrows_int64:
            given["enableInt64"] = "1"
        return engine._replace(provider=_PROVIDER, provider_options=tuple(given.items())), None


def has_adreno(chip: Chip | None, is_local: bool) -> bool:
    """Whether a target's GPU takes QNN's library. `chip` is its own, never an emulated one."""
    if not is_local:
        return chip is not None
    # Off Arm, libQnnGpu starts only in tuning mode, which opens a network connection.
    return is_arm() and (chip is not None or is_snapdragon())


def choose_safe_options(source: Source) -> dict[str, str]:
    """Give provider options under which this model's results are right.

    In its default and faster layout, NHWC, the provider gets a Conv wrong when the input channels
    are a multiple of 3 but not of 4, except for 3 itself.
    """

    def build(_: Path) -> dict[str, Any]:
        from qairt._graph.graphs import infer_shapes

        model = load_graph(source)
        infer_shapes(model)
        filters = [node.inputs[1] for node in model.graph.all_nodes() if node.op_type == "Conv"]
        channels = [value.shape[1] if value and value.shape else None for value in filters]
        affected = (not isinstance(n, int) or (n > 3 and n % 12 in (3, 6, 9)) for n in channels)
        return {"affected": any(affected)}

    affected = find_or_build(make_key("webgpu", source.key), build).facts["affected"]
    return {"preferredLayout": "NCHW"} if affected else {}
