"""Says in plain words why a node stays off the NPU, and what to do about it."""

import re
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.chips import Chip
from qairt._core.errors import UnsupportedError, cite
from qairt._core.findings import Rejection
from qairt._graph.encodings import get_dequantizer
from qairt._graph.expressions import is_float
from qairt._graph.graphs import get_constant, get_inputs, get_name, get_op, get_shape, is_random
from qairt._graph.parameters import find_runtime_parameters
from qairt._graph.passes import PassContext
from qairt._graph.rules import REMEDY, RuleSet
from qairt._graph.site import ADDED_BY, Obstacle, explain_unknown

HIGHEST_RANK = 5
FIRST_WITH_16_BIT_WEIGHTS = 73
_WITH_WEIGHTS = traits.PRODUCTS | {"LayerNormalization"}

_SIZED_BY_DATA = Obstacle(
    "the size of its result depends on the data, and the NPU's tensors have fixed sizes",
    "End the model before it with `end_at`, or pass `allow_cpu_fallback=True`.",
)
_DYNAMIC = Obstacle(
    "the model uses its integers themselves, where the NPU can only compute the floats that they "
    "stand for",
    "Start from the float model, and quantize it with `calibration_config`.",
)
_RANDOM = Obstacle(
    "the NPU cannot draw the random numbers that ONNX asks for",
    "Draw them in Python and pass them as an input.",
)
_OBSTACLES = {
    **dict.fromkeys(traits.SIZED_BY_DATA, _SIZED_BY_DATA),
    **dict.fromkeys(["ConvInteger", "DynamicQuantizeLinear", "MatMulInteger"], _DYNAMIC),
    **dict.fromkeys(
        ["BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"],
        Obstacle("the NPU has no operations on bits"),
    ),
    "IsInf": Obstacle("the NPU's floats have no infinity: they saturate"),
}
_NO_NAN = Obstacle(
    "the NPU's floats have no NaN, so it cannot find one in an input",
    "Replace NaN before the call, or pass `allow_cpu_fallback=True`.",
)
_NPU_TYPES = frozenset(
    ir.DataType[name] for name in ("BOOL", "FLOAT", "FLOAT16", "INT32", "INT64", "UINT8")
)
# What the provider says when Qualcomm's validator, which gives no reason, turns a node down.
_OPAQUE = re.compile(r"Failed to (add|create|validate)|error code|^$")
_NO_KERNEL = "are not supported by QNN EP"
_PREFIX = re.compile(r"^(QNN EP|QNN)\s*:\s*")


def refuse_faults(model: ir.Model, context: PassContext, rule_sets: Sequence[RuleSet]) -> None:
    """Keep from the provider the nodes that it would accept and get wrong, or crash on."""
    for node in model.graph:
        faults = (rules.find_fault(model, node) for rules in rule_sets)
        if obstacle := find_obstacle(node):
            if _is_namesake(node):  # A rule for its own domain knows better what is wrong.
                obstacle = next(filter(None, faults), obstacle)
            context.refuse(node, obstacle.reason, obstacle.remedy)
        elif context.chip and ADDED_BY in node.meta and lacks_floats(context.chip, node):
            context.refuse(
                node,
                f"it is right on the NPU only rewritten in floats, which {context.chip} lacks",
                "Quantize the float model with fixed shapes and a dataset, choose a newer chip, "
                "or pass `allow_cpu_fallback=True`.",
            )
        elif fault := next(filter(None, faults), None):
            context.refuse(node, fault.reason, fault.remedy)


def find_obstacle(node: ir.Node) -> Obstacle | None:
    """Find what rules a node out whatever the provider says, and no repair removes."""
    if get_op(node) in _OBSTACLES:
        return _OBSTACLES[node.op_type]
    if is_random(node):
        return _RANDOM
    if _is_namesake(node):
        return Obstacle(
            f"it is the {node.op_type} of {node.domain}, which the NPU would take for ONNX's",
            "Export the model with ONNX's own operators, or pass `allow_cpu_fallback=True`.",
        )
    if node.op_type == "IsNaN" and any(value and value.is_graph_input() for value in node.inputs):
        return _NO_NAN
    # An empty constant stands for an input that is left out, such as the region of a Resize.
    for value in _list_tensors(node):
        shape = get_shape(value) or ()
        if 0 in shape and value.const_value is None:
            return Obstacle(
                f"{value.name!r} has shape {list(shape)}, and the NPU has no empty tensors",
                "Give the tensor at least one element, or pass `allow_cpu_fallback=True`.",
            )
        if len(shape) > HIGHEST_RANK:
            return Obstacle(
                f"rank {len(shape)} exceeds {HIGHEST_RANK} at node {node.name!r}: "
                f"{value.name!r} has shape {list(shape)}",
                "Merge axes with Reshape in the model (the repair 'reduce-rank' does so for most "
                "operators), or pass `allow_cpu_fallback=True`.",
            )
    return None


def is_ruled_out(node: ir.Node) -> bool:
    """Whether the NPU cannot run the node's operator at any shape."""
    return get_op(node) in _OBSTACLES or is_random(node) or _is_namesake(node)


def is_certain(node: ir.Node, provider_reason: str, chip: Chip) -> bool:
    """Whether the provider would reject the node among any neighbours."""
    return _NO_KERNEL in provider_reason or lacks_floats(chip, node)


def _is_namesake(node: ir.Node) -> bool:
    """Whether another domain's operator has a name of ONNX's: the provider goes by names alone."""
    return get_op(node) != node.op_type and onnx.defs.has(node.op_type)


def explain(node: ir.Node, provider_reason: str, chip: Chip) -> Rejection:
    """Explain the provider's rejection of a node, with a reason and a remedy."""
    obstacle = find_obstacle(node) or _explain_tensors(node, chip) or _reword(node, provider_reason)
    remedy = node.meta.get(REMEDY, obstacle.remedy)
    return Rejection(node.name or "", node.op_type, obstacle.reason, remedy)


def _list_tensors(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]


def _explain_tensors(node: ir.Node, chip: Chip) -> Obstacle | None:
    tensors = _list_tensors(node)
    if parameters := find_runtime_parameters(node):
        return explain_unknown(parameters[0])
    for value in tensors:
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return Obstacle(f"{value.name!r} is a {value.type}, and the NPU has only tensors")
    for value in filter(None, node.inputs):
        if get_shape(value) is None:
            return Obstacle(f"the shape of {value.name!r} is not known before the model runs")
    unrounded = (v for v in get_inputs(node) if is_float(v) and get_op(v) != "DequantizeLinear")
    is_fed_floats = get_op(node) in traits.PRODUCTS and any(unrounded)
    if lacks_floats(chip, node) or (chip.fp16 is False and is_fed_floats):
        return Obstacle(
            f"{chip} has no floating point, and this node is left in floats",
            "`calibration_config` quantizes all of a float model but its branches and what needs "
            "exact values. For those, choose a newer chip, or pass `allow_cpu_fallback=True`.",
        )
    return None


def lacks_floats(chip: Chip, node: ir.Node) -> bool:
    """Whether the node computes in floats, and the chip cannot."""
    if chip.fp16 is not False or get_op(node) in traits.QUANTIZERS:
        return False
    return not all(map(_is_quantized_next, node.outputs))


def _is_quantized_next(value: ir.Value) -> bool:
    if value.dtype is None or not value.dtype.is_floating_point():
        return True
    # An encoding's own range stands in for a Relu or Clip before it.
    return not value.is_graph_output() and all(
        get_op(user) == "QuantizeLinear"
        or (get_op(user) in traits.CLIPPING and _is_quantized_next(user.outputs[0]))
        for user in value.consumers()
    )


def _reword(node: ir.Node, provider_reason: str) -> Obstacle:
    if _NO_KERNEL in provider_reason:
        domain = f" of {node.domain}" if node.domain else ""
        return Obstacle(f"the NPU has no {node.op_type}{domain}")
    if not _OPAQUE.search(provider_reason):
        words = _PREFIX.sub("", provider_reason.strip().splitlines()[0]).rstrip(".!")
        return Obstacle(f"the NPU lacks this form of {node.op_type} ({words})")
    tensors = [value for value in _list_tensors(node) if value.const_value is None]
    for value in tensors:
        if value.dtype is not None and value.dtype not in _NPU_TYPES:
            return Obstacle(
                f"the NPU has no {node.op_type} for {value.dtype.numpy()}, "
                f"the type of {value.name!r}",
                "Use float32 or int32 here, or pass `allow_cpu_fallback=True`.",
            )
    inputs = ", ".join(
        f"{value.dtype.numpy()}{list(value.shape)}"
        for value in node.inputs
        if value is not None and value.dtype is not None and value.shape is not None
    )
    return Obstacle(f"the NPU's {node.op_type} does not take inputs of {inputs}")


def _has_16_bit_weights(node: ir.Node) -> bool:
    dequantizer = get_dequantizer(node.inputs[1]) if get_op(node) in _WITH_WEIGHTS else None
    stored = dequantizer.inputs[0] if dequantizer else None
    if stored is None or stored.dtype not in (ir.DataType.INT16, ir.DataType.UINT16):
        return False
    # The second operand of a product is narrowed or split, if it is computed.
    return get_op(node) not in traits.PRODUCTS or get_constant(stored) is not None


def require_precision(model: ir.Model, chip: Chip) -> None:
    """Raise `UnsupportedError` if a quantized graph needs kernels that `chip` does not have."""
    if chip.arch is None or chip.arch >= FIRST_WITH_16_BIT_WEIGHTS:
        return
    if wide := [get_name(node) for node in model.graph if _has_16_bit_weights(node)]:
        raise UnsupportedError(
            f"{chip} cannot multiply by 16-bit weights, which needs "
            f"v{FIRST_WITH_16_BIT_WEIGHTS} or later, and these layers have them: {cite(wide)}. "
            "Quantize with weights_precision=8 (act_precision=16 is fine), and with a lower "
            "target_sqnr_db if that widened them; or choose a newer chip."
        )
