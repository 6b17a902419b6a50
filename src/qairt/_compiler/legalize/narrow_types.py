"""The NPU computes in int32 and in floats of up to 32 bits: other types become those.

Each node is first wrapped in casts. Casts between two narrowed nodes never appear, and those at the
graph's inputs and outputs are left to the host where the NPU lacks them. The host checks the range.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._graph.expressions import look_behind
from qairt._graph.graphs import find_nodes, get_constant, get_inputs, get_op, has_subgraph
from qairt._graph.inference import get_schema
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import ANY_OPERATOR, Obstacle, RuleSet, Site, Tensor

NARROW_TYPES = RuleSet("narrow-types")

_INT32 = np.iinfo(np.int32)
# On a Cast that this repair added, and that changes no value.
_NARROWS, _RESTORES = "qairt.narrows", "qairt.restores"
# Results that can leave the range of a short type, in which they wrap around.
_WRAPPING = frozenset({"Abs", "Add", "CumSum", "Div", "Mul", "ReduceSum", "Sub"})
# A bound beyond int32 acts as int32's own limit does.
_BOUNDING = frozenset({"Clip", "Max", "Min"})
# What may lie between a QuantizeLinear and its DequantizeLinear. Conversion drops an Identity.
_MOVING = traits.REARRANGING - {"Identity"} | traits.SLICES | {"Concat", "Gather"}
# The width of the type is part of what these compute.
_WIDTH_MATTERS = ("Bit", "QLinear", "Quantize", "Dequantize", "Cast", *traits.SHAPE_READERS)


def _narrow_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind in "iu":
        return np.dtype(np.int32)
    return np.dtype(np.float32) if dtype == np.float64 else dtype


def _is_wide(x: Tensor | None) -> bool:
    if x is None or not isinstance(x.value.type, ir.TensorType):
        return False
    return _narrow_dtype(x.dtype) != x.dtype


@NARROW_TYPES.rule("Cast", "computed in int32 or float32")
def _cast(op: Site, x: Tensor) -> Tensor | None:
    (y,) = op.outputs
    if _NARROWS in op.node.meta or _RESTORES in op.node.meta:
        return None
    if not _is_wide(x) and not _is_wide(y):
        return None
    result = _narrow(op, x).cast(_narrow_dtype(y.dtype))
    if x.is_integer and not np.can_cast(x.dtype, y.dtype):
        result = _wrap_around(op, result, y.dtype)
    return _restore(result, y.dtype)


@NARROW_TYPES.rule(ANY_OPERATOR, "computed in int32 or float32")
def _narrow_node(op: Site, *inputs: Tensor | None) -> list[Tensor] | None:
    if not any(map(_is_wide, inputs)) or op.op_type.startswith(_WIDTH_MATTERS):
        return None
    # `reduce-rank` puts Reshapes around our Casts. Narrowing those would add Casts without end.
    if op.op_type == "Reshape" and op.was_added_by(NARROW_TYPES.name):
        return None
    schema = get_schema(op.model, op.node)
    # Outside the standard domain, types are also tied to attributes, such as a tree's splits.
    if schema is None or op.node.domain or has_subgraph(op.node) or _holds_quantized(op.node):
        return None

    # Inputs that share a type variable change together. Constant axes and sizes stay.
    formals = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(inputs))]
    changed = {
        formal.type_str
        for formal, x in zip(formals, inputs, strict=True)
        if x
        and _is_wide(x)
        and (get_constant(x.value) is None or formal.type_str == schema.outputs[0].type_str)
        and ("tensor(int32)" if x.is_integer else "tensor(float)") in formal.types
    }
    if not changed or (op.op_type == "Slice" and changed != {formals[0].type_str}):
        return None
    narrow = [
        _narrow(op, x) if x and formal.type_str in changed else x
        for formal, x in zip(formals, inputs, strict=True)
    ]
    results = []
    for new, old in zip(op.again_with_all_outputs(narrow), op.outputs, strict=True):
        fitted = _wrap_around(op, new, old.dtype) if op.op_type in _WRAPPING else new
        results.append(_restore(fitted, old.dtype) if old.value.name else new)
    return results


def _holds_quantized(node: ir.Node) -> bool:
    """Whether the node's integers are the stored form of quantized floats."""
    if get_op(node) not in _MOVING:
        return False
    if get_op(look_behind(node.outputs[0], _MOVING)) == "QuantizeLinear":
        return True
    later = node
    while get_op(later) in _MOVING and (users := later.outputs[0].consumers()):
        later = users[0]
    return get_op(later) == "DequantizeLinear"


def _narrow(op: Site, x: Tensor) -> Tensor:
    if not _is_wide(x):
        return x
    producer = x.value.producer()
    if producer is not None and _RESTORES in producer.meta:
        return x.operands[0]
    contents = get_constant(x.value)
    if contents is None:
        return _mark(x.cast(_narrow_dtype(x.dtype)), _NARROWS)
    if not x.is_integer:
        with np.errstate(over="ignore"):
            return x.cast(np.float32)
    low, high = int(contents.min(initial=0)), int(contents.max(initial=0))
    if op.op_type not in _BOUNDING and not _INT32.min <= low <= high <= _INT32.max:
        raise Obstacle(
            f"its constant {x.value.name!r} holds {max(low, high, key=abs)}, beyond the NPU's "
            "32-bit integers",
            "Compute this part outside the model, or with smaller numbers.",
        )
    return op.constant(contents.astype(np.float64).clip(_INT32.min, _INT32.max), np.int32)


def _restore(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return x if x.dtype == dtype else _mark(x.cast(dtype), _RESTORES)


def _mark(cast: Tensor, mark: str) -> Tensor:
    if (node := cast.value.producer()) is not None:
        node.meta[mark] = True
    return cast


def _wrap_around(op: Site, x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Wrap an int32 result around, as a shorter type would have."""
    if dtype.kind not in "iu" or dtype.itemsize >= 4:
        return x
    limits, period = np.iinfo(dtype), 256**dtype.itemsize
    if op.op_type not in ("Abs", "Add", "Div", "Sub"):
        x = x - x / period * period
    return op.where(x > limits.max, x - period, op.where(x < limits.min, x + period, x))


@make_pass(NARROW_TYPES.name)
def cast_at_boundary(model: ir.Model, context: PassContext) -> bool:
    casts = find_nodes(model, "Cast")
    for node in casts:
        (source,), result = get_inputs(node), node.outputs[0]
        if _is_kept_on_npu(source, result):
            continue
        dtype = result.dtype.numpy() if result.dtype else "another type"
        if _NARROWS in node.meta and source.is_graph_input():
            is_only_narrowed = all(_NARROWS in n.meta for n in source.consumers())
            if source.dtype != result.dtype and is_only_narrowed and not source.is_graph_output():
                context.report(node, f"the host casts the input {source.name!r} to {dtype}")
                source.type = result.type
            if source.dtype == result.dtype:
                _bypass(model.graph, node)
        elif _RESTORES in node.meta and not result.uses():
            if result.is_graph_output():
                context.report(node, f"the host casts the output {result.name!r} to {dtype}")
            result.type = source.type
            _bypass(model.graph, node)
    return find_nodes(model, "Cast") != casts


def _is_kept_on_npu(source: ir.Value, result: ir.Value) -> bool:
    """Whether the NPU keeps a Cast: uint8 images are small, and int64 then needs no CPU node."""
    types = {source.dtype, result.dtype}
    is_plain = result.shape is not None and 1 <= len(result.shape) <= 4
    return ir.DataType.UINT8 in types or (is_plain and ir.DataType.INT64 in types)


def _bypass(graph: ir.Graph, cast: ir.Node) -> None:
    """Remove a Cast that now changes nothing. Its result's name lives on where it can."""
    (source,), (result,) = cast.inputs, cast.outputs
    assert source is not None
    can_take_name = source.producer() is not None and not source.is_graph_output()
    if result.is_graph_output() and not can_take_name:
        cast.op_type = "Identity"
        cast.attributes.clear()
        return
    result.replace_all_uses_with(source, replace_graph_outputs=True)
    graph.remove(cast, safe=True)
    if can_take_name:
        source.name = result.name
