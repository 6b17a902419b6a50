"""Finds the numeric risks that remain in a model once it has been repaired."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qairt._accuracy.check.report import Risk
from qairt._accuracy.defects import PROBABILITIES
from qairt._accuracy.replay import operator_behind, origin_of
from qairt._compiler.boundary import quantization_at
from qairt._compiler.conversion import load_graph
from qairt._compiler.legalize.numeric.masks import MASK_SIZE, applies_mask, masked_among
from qairt._compiler.legalize.numeric.measuring import peaks_on, tensors_on
from qairt._compiler.lower.lowering import Assessment
from qairt._compiler.source import Source
from qairt._core import operator_traits as traits
from qairt._core.metrics import FEWEST_LEVELS, FP16_MAX, LARGEST_DIVISOR
from qairt._core.source_map import SourceMap
from qairt._core.tensors import Array
from qairt._graph.evaluation import peak_of
from qairt._graph.expressions import scalar_of
from qairt._graph.graphs import constant_of, name_of, operands, operator_of

Samples = Sequence[Mapping[str, Array]]

_FP16, _MASK, _INT64, _RANGES = "fp16 range", "mask constant", "int64", "unlike ranges"
_INT32 = np.iinfo(np.int32)
# To these a saturated input is as good as the true one.
_SATURATING = frozenset({"Tanh", "Sigmoid", "Erf", "Clip", "Min", "Max", "Sign", "HardSigmoid"})
_SMALLER_UNITS = "Change the model so that the tensor has smaller units."


def _subject(value: ir.Value, source_map: SourceMap) -> str:
    node = value.producer()
    if own := source_map.producer_of(name_of(value)):
        return own.name
    return (name_of(node), *source_map.sources_of(name_of(node)))[-1] if node else name_of(value)


def _large_constants(model: ir.Model, source_map: SourceMap) -> Iterator[Risk]:
    for node in model.graph:
        constants = (constant_of(value) for value in node.inputs)
        floats = (array for array in constants if array is not None and array.dtype.kind == "f")
        peak, result = max(map(peak_of, floats), default=0.0), node.outputs[0]
        if peak <= FP16_MAX or operator_of(node) in _SATURATING | traits.QUANTIZERS:
            continue
        subject = _subject(result, source_map)
        found = f"Its constant of size {peak:.3g} saturates in fp16"
        if applies_mask(result):
            found += ". Only masks that lead to a Softmax are clamped."
            remedy = "That is harmless before a maximum. Otherwise mask with -10000."
            yield Risk(_MASK, "warning", subject, found, remedy)
        elif peak < 1e30:
            found += f", which ends at {FP16_MAX:.0f}."
            remedy = "Give typical `samples`, so that it is rescaled."
            yield Risk(_FP16, "warning", subject, found, remedy)


def _unmeasured(model: ir.Model, source_map: SourceMap) -> Iterator[Risk]:
    """The model's own powers and exponentials that no repair has made safe."""
    own = {node.name for node in source_map.source}
    for node in model.graph:
        if node.name not in own or node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        inputs = operands(node)
        power = (scalar_of(inputs[1]) or 0) if operator_of(node) == "Pow" else 0
        if operator_of(node) == "Mul" and inputs[0] is inputs[1]:
            power = 2
        if power >= 2 or operator_of(node) == "Exp":
            limit = FP16_MAX ** (1 / power) if power else np.log(FP16_MAX)
            found = f"It overflows fp16 if its input exceeds {limit:.3g}."
            remedy = "Give typical `samples`: the range is then measured, and rescaled if need be."
            yield Risk(_FP16, "warning", name_of(node), found, remedy)


def _measured(model: ir.Model, source_map: SourceMap, samples: Samples) -> Iterator[Risk]:
    peaks = peaks_on(model, samples)
    beyond = {value for value, peak in peaks.items() if peak > FP16_MAX} - masked_among(peaks)

    def matters(value: ir.Value) -> bool:
        return value.is_graph_output() or any(
            operator_of(user) not in _SATURATING or user.outputs[0] in beyond
            for user in value.consumers()
            if user.outputs[0] not in beyond or matters(user.outputs[0])
        )

    for value, peak in peaks.items():
        inputs, subject = operands(value), _subject(value, source_map)
        if value in beyond and beyond.isdisjoint(inputs) and matters(value):
            found = f"It reaches {peak:.6g} on the samples, and fp16 ends at {FP16_MAX:.0f}."
            yield Risk(_FP16, "error", subject, found, _SMALLER_UNITS)
        divisor = peaks.get(inputs[-1], 0) if operator_of(value) in traits.DIVIDING else 0
        if LARGEST_DIVISOR < divisor <= FP16_MAX:
            found = f"It divides by {divisor:.6g}, and above {LARGEST_DIVISOR:.0f} the NPU gives 0."
            yield Risk(_FP16, "error", subject, found, _SMALLER_UNITS)


def _input_limits(assessment: Assessment, source: Source) -> Iterator[Risk]:
    dtypes = {tensor.name: tensor.dtype for tensor in source.spec.inputs}
    for name, (low, high, reason) in assessment.input_limits.items():
        kind = _INT64 if dtypes[name] == np.int64 else "input range"
        found = f"It must lie between {low:.10g} and {high:.10g}: {reason.rstrip('.')}."
        arrays = [sample[name] for sample in source.samples() if sample[name].size]
        if outside := [x for a in arrays for x in (a.min(), a.max()) if not low <= x <= high]:
            remedy = "Bring the input into that range, or run the model on the CPU."
            yield Risk(kind, "error", name, f"{found} A sample holds {outside[0]}.", remedy)
        else:
            yield Risk(kind, "limit", name, f"{found} A call refuses other values.")


def _wide_integers(model: ir.Model, source: Source) -> Iterator[Risk]:
    computed = (value for node in model.graph for value in node.outputs)
    wide = {name_of(value): value for value in computed if value.dtype == ir.DataType.INT64}
    reached: dict[ir.Value, int] = {}
    for tensors in tensors_on(model, source.samples(), list(wide)) if wide else ():
        for name, value in wide.items():
            for extreme in (tensors[name].min(initial=0), tensors[name].max(initial=0)):
                if not _INT32.min <= extreme <= _INT32.max:
                    reached[value] = int(extreme)
    for value, number in reached.items():
        if reached.keys().isdisjoint(operands(value)):
            found = f"It reaches {number} on the samples, and the NPU's integers have 32 bits."
            remedy = "Do this arithmetic outside the model."
            yield Risk(_INT64, "error", _subject(value, source.source_map), found, remedy)


def _span(value: ir.Value) -> float | None:
    """The width of the range that a tensor was quantized for."""
    encoding = quantization_at(value)
    return encoding.scale * (2 ** (8 * encoding.dtype.itemsize) - 1) if encoding else None


def _stretched_ranges(model: ir.Model, source_map: SourceMap) -> Iterator[Risk]:
    for node in model.graph:
        result = node.outputs[0]
        inputs, encoding = operands(result), quantization_at(result)
        if operator_of(node) == "Softmax" and (span := _span(inputs[0]) or 0) >= MASK_SIZE:
            step = getattr(quantization_at(inputs[0]), "scale", 0)
            found = f"Its scores are quantized over a range of {span:.3g}, in steps of {step:.3g}."
            remedy = "Quantize the float model with `qairt.convert`, which clamps masks first."
            subject = _subject(result, source_map)
            yield Risk(_MASK, "error" if step >= 1 else "warning", subject, found, remedy)
        for part in inputs if operator_of(node) == "Concat" and encoding else ():
            span = 1.0 if operator_behind(part) in PROBABILITIES else _span(part) or np.inf
            if encoding and (levels := span / encoding.scale) < FEWEST_LEVELS:
                yield Risk(
                    _RANGES,
                    "error" if levels < 4 else "warning",
                    _subject(result, source_map),
                    f"On the scale of this Concat, all values of {name_of(origin_of(part))!r} "
                    f"fall within {levels:.2g} steps.",
                    "Make its parts separate outputs, or give it 16 bits.",
                )


def risks_of(source: Source, assessment: Assessment) -> list[Risk]:
    repaired, source_map, samples = assessment.model, assessment.source_map, source.samples()
    risks = [*_input_limits(assessment, source)]
    if samples:
        risks += _wide_integers(load_graph(source), source)
    if source.quantized:
        risks += _stretched_ranges(load_graph(source), source.source_map)
    else:
        risks += _large_constants(repaired, source_map)
        if samples:
            risks += _measured(repaired, source_map, samples)
        else:
            risks += _unmeasured(repaired, source_map)
    return list(dict.fromkeys(risks))
