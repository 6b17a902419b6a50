"""Finds the numeric risks that remain in a model once it has been repaired."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from qairt._accuracy.check.report import Risk
from qairt._accuracy.defects import PROBABILITIES
from qairt._accuracy.replay import find_origin, find_scaling_op
from qairt._compiler.boundary import find_quantization
from qairt._compiler.conversion import load_graph
from qairt._compiler.legalize.numeric.masks import MASK_SIZE, applies_mask, find_masked
from qairt._compiler.legalize.numeric.measuring import measure_peaks, run_samples
from qairt._compiler.lower.lowering import Assessment
from qairt._compiler.source import Source
from qairt._core import operator_traits as traits
from qairt._core.metrics import FEWEST_LEVELS, FP16_MAX, LARGEST_DIVISOR
from qairt._core.source_map import SourceMap
from qairt._core.tensors import Values
from qairt._graph.evaluation import find_peak
from qairt._graph.expressions import get_scalar
from qairt._graph.graphs import get_constant, get_inputs, get_name, get_op

_FP16, _MASK, _INT64, _RANGES = "fp16 range", "mask constant", "int64", "unlike ranges"
_INT32 = np.iinfo(np.int32)
# To these a saturated input is as good as the true one.
_SATURATING = frozenset({"Tanh", "Sigmoid", "Erf", "Clip", "Min", "Max", "Sign", "HardSigmoid"})
_SMALLER_UNITS = "Change the model so that the tensor has smaller units."


def _name_subject(value: ir.Value, source_map: SourceMap) -> str:
    if own := source_map.find_producer(get_name(value)):
        return own.name
    if (node := value.producer()) is None:
        return get_name(value)
    return (get_name(node), *source_map.find_sources(get_name(node)))[-1]


def _check_constants(model: ir.Model, source_map: SourceMap) -> Iterator[Risk]:
    for node in model.graph:
        constants = (get_constant(value) for value in node.inputs)
        floats = (array for array in constants if array is not None and array.dtype.kind == "f")
        peak, result = max(map(find_peak, floats), default=0.0), node.outputs[0]
        if peak <= FP16_MAX or get_op(node) in _SATURATING | traits.QUANTIZERS:
            continue
        subject = _name_subject(result, source_map)
        found = f"Its constant of size {peak:.3g} saturates in fp16"
        if applies_mask(result):
            found += ". Only masks that lead to a Softmax are clamped."
            remedy = "That is harmless before a maximum. Otherwise mask with -10000."
            yield Risk(_MASK, "warning", subject, found, remedy)
        elif peak < 1e30:
            found += f", which ends at {FP16_MAX:.0f}."
            remedy = "Give typical `samples`, so that it is rescaled."
            yield Risk(_FP16, "warning", subject, found, remedy)


def _check_unmeasured(model: ir.Model, source_map: SourceMap) -> Iterator[Risk]:
    """Warn of the model's own powers and exponentials that no repair has made safe."""
    own = {node.name for node in source_map.source}
    for node in model.graph:
        if node.name not in own or node.outputs[0].dtype != ir.DataType.FLOAT:
            continue
        inputs = get_inputs(node)
        power = (get_scalar(inputs[1]) or 0) if get_op(node) == "Pow" else 0
        if get_op(node) == "Mul" and inputs[0] is inputs[1]:
            power = 2
        if power >= 2 or get_op(node) == "Exp":
            limit = FP16_MAX ** (1 / power) if power else np.log(FP16_MAX)
            found = f"It overflows fp16 if its input exceeds {limit:.3g}."
            remedy = "Give typical `samples`: the range is then measured, and rescaled if need be."
            yield Risk(_FP16, "warning", get_name(node), found, remedy)


def _check_measured(
    model: ir.Model, source_map: SourceMap, samples: Sequence[Values]
) -> Iterator[Risk]:
    peaks = measure_peaks(model, samples)
    beyond = {value for value, peak in peaks.items() if peak > FP16_MAX} - find_masked(peaks)

    def is_felt(value: ir.Value) -> bool:
        return value.is_graph_output() or any(
            get_op(user) not in _SATURATING or user.outputs[0] in beyond
            for user in value.consumers()
            if user.outputs[0] not in beyond or is_felt(user.outputs[0])
        )

    for value, peak in peaks.items():
        inputs, subject = get_inputs(value), _name_subject(value, source_map)
        if value in beyond and beyond.isdisjoint(inputs) and is_felt(value):
            found = f"It reaches {peak:.6g} on the samples, and fp16 ends at {FP16_MAX:.0f}."
            yield Risk(_FP16, "error", subject, found, _SMALLER_UNITS)
        divisor = peaks.get(inputs[-1], 0) if get_op(value) in traits.DIVIDING else 0
        if LARGEST_DIVISOR < divisor <= FP16_MAX:
            found = f"It divides by {divisor:.6g}, and above {LARGEST_DIVISOR:.0f} the NPU gives 0."
            yield Risk(_FP16, "error", subject, found, _SMALLER_UNITS)


def _check_input_limits(assessment: Assessment, source: Source) -> Iterator[Risk]:
    dtypes = {tensor.name: tensor.dtype for tensor in source.spec.inputs}
    for name, (low, high, reason) in assessment.input_limits.items():
        kind = _INT64 if dtypes[name] == np.int64 else "input range"
        found = f"It must lie between {low:.10g} and {high:.10g}: {reason.rstrip('.')}."
        arrays = [sample[name] for sample in source.list_samples() if sample[name].size]
        if outside := [x for a in arrays for x in (a.min(), a.max()) if not low <= x <= high]:
            remedy = "Bring the input into that range, or run the model on the CPU."
            yield Risk(kind, "error", name, f"{found} A sample holds {outside[0]}.", remedy)
        else:
            yield Risk(kind, "limit", name, f"{found} A call refuses other values.")


def _check_integers(model: ir.Model, source: Source) -> Iterator[Risk]:
    computed = (value for node in model.graph for value in node.outputs)
    wide = {get_name(value): value for value in computed if value.dtype == ir.DataType.INT64}
    reached: dict[ir.Value, int] = {}
    for tensors in run_samples(model, source.list_samples(), list(wide)) if wide else ():
        for name, value in wide.items():
            for extreme in (tensors[name].min(initial=0), tensors[name].max(initial=0)):
                if not _INT32.min <= extreme <= _INT32.max:
                    reached[value] = int(extreme)
    for value, number in reached.items():
        if reached.keys().isdisjoint(get_inputs(value)):
            found = f"It reaches {number} on the samples, and the NPU's integers have 32 bits."
            remedy = "Do this arithmetic outside the model."
            yield Risk(_INT64, "error", _name_subject(value, source.source_map), found, remedy)


def _find_span(value: ir.Value) -> float | None:
    """Find the width of the range that a tensor was quantized for."""
    encoding = find_quantization(value)
    return encoding.scale * (2 ** (8 * encoding.dtype.itemsize) - 1) if encoding else None


def _check_quantized_ranges(model: ir.Model, source_map: SourceMap) -> Iterator[Risk]:
    for node in model.graph:
        result = node.outputs[0]
        inputs, encoding = get_inputs(result), find_quantization(result)
        if get_op(node) == "Softmax" and (span := _find_span(inputs[0]) or 0) >= MASK_SIZE:
            step = getattr(find_quantization(inputs[0]), "scale", 0)
            found = f"Its scores are quantized over a range of {span:.3g}, in steps of {step:.3g}."
            remedy = "Quantize the float model with `qairt.convert`, which clamps masks first."
            subject = _name_subject(result, source_map)
            yield Risk(_MASK, "error" if step >= 1 else "warning", subject, found, remedy)
        for part in inputs if get_op(node) == "Concat" and encoding else ():
            span = 1.0 if find_scaling_op(part) in PROBABILITIES else _find_span(part) or np.inf
            if encoding and (levels := span / encoding.scale) < FEWEST_LEVELS:
                yield Risk(
                    _RANGES,
                    "error" if levels < 4 else "warning",
                    _name_subject(result, source_map),
                    f"On the scale of this Concat, all values of {get_name(find_origin(part))!r} "
                    f"fall within {levels:.2g} steps.",
                    "Make its parts separate outputs, or give it 16 bits.",
                )


def find_risks(source: Source, assessment: Assessment) -> list[Risk]:
    repaired, source_map, samples = assessment.model, assessment.source_map, source.list_samples()
    risks = [*_check_input_limits(assessment, source)]
    if samples:
        risks += _check_integers(load_graph(source), source)
    if source.quantized:
        risks += _check_quantized_ranges(load_graph(source), source.source_map)
    else:
        risks += _check_constants(repaired, source_map)
        if samples:
            risks += _check_measured(repaired, source_map, samples)
        else:
            risks += _check_unmeasured(repaired, source_map)
    return list(dict.fromkeys(risks))
