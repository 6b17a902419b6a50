"""Makes a model of its own of one stage."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from qairt._compiler.conversion import derive, load_graph
from qairt._compiler.source import Source
from qairt._core.tensors import Values

if TYPE_CHECKING:
    import onnx_ir as ir


def make_stage_source(
    source: Source, name: str, inputs: Sequence[str], outputs: Sequence[str], on_npu: bool
) -> Source:
    """Give the part of a source between these tensors, without samples."""

    def rewrite(model: "ir.Model", _: object) -> None:
        from qairt._graph.builder import build_on
        from qairt._graph.graphs import read_encoding, tidy
        from qairt._graph.rounding import round_to
        from qairt._graph.subgraphs import extract, map_tensors

        values = map_tensors(model.graph)
        encodings = [read_encoding(values[n].producer(), "DequantizeLinear") for n in inputs]
        extract(model, inputs, outputs)
        # A tensor travels as floats. Rounding it again gives the NPU the same integers.
        for value, encoding in zip(model.graph.inputs, encodings if on_npu else (), strict=False):
            if encoding and encoding.dtype.itemsize <= 2:
                round_to(build_on(model, value), encoding).interpose(value)
        tidy(model)

    key = ("stage", tuple(inputs), tuple(outputs), on_npu)
    return replace(derive(Source(source.name, source.entry), key, rewrite, is_part=True), name=name)


def measure_samples(source: Source, names: Iterable[str]) -> list[Values]:
    """Give the named tensors for each of a source's samples."""
    from qairt._graph.evaluation import EvaluationError, run_on_cpu

    samples, names = [*source.list_samples(), *source.calibration_samples[:1]], list(names)
    if not samples:
        return []
    with contextlib.suppress(EvaluationError):
        inner = [name for name in dict.fromkeys(names) if name not in samples[0]]
        found = run_on_cpu(load_graph(source), samples, inner)
        merged = ({**sample, **tensors} for sample, tensors in zip(samples, found, strict=True))
        return [{name: each[name] for name in names} for each in merged]
    # Verification will tell of a model that the CPU cannot run.
    return []
