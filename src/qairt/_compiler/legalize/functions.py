"""Replaces calls with what they call: the model's own functions, and ONNX's function bodies."""

from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from qairt._graph.inference import get_schema, serialize_type
from qairt._graph.inlining import inline
from qairt._graph.passes import PassContext, make_pass
from qairt._graph.rules import ANY_OPERATOR, RuleSet, Site, Tensor

STANDARD_FUNCTIONS = RuleSet("inline-functions")

# These have a body, but the NPU's kernel or a rule of ours does better, or the body cannot run.
_KEPT_WHOLE = frozenset(
    """
    AffineGrid Attention Bernoulli Clip DepthToSpace DynamicQuantizeLinear Elu Gelu Gemm
    GreaterOrEqual GroupNormalization HardSigmoid HardSwish LayerNormalization LeakyRelu
    LessOrEqual LogSoftmax PRelu Range ReduceL2 ReduceLogSumExp Relu RMSNormalization
    RotaryEmbedding Selu SequenceMap Shrink Softmax Softplus Softsign SpaceToDepth ThresholdedRelu
    """.split()
)


@make_pass(STANDARD_FUNCTIONS.name)
def inline_local_functions(model: ir.Model, context: PassContext) -> bool:
    for node in model.graph.all_nodes():
        if node.op_identifier() in model.functions:
            context.report(node, f"replaced with the body of the function {node.op_type}")
    return bool(model.functions) and common.InlinePass()(model).modified


@STANDARD_FUNCTIONS.rule(ANY_OPERATOR, "replaced with the operators that define it in ONNX")
def _inline_body(op: Site, *inputs: Tensor | None) -> list[Tensor | None] | None:
    schema = get_schema(op.model, op.node)
    if schema is None or op.op_type in _KEPT_WHOLE or (body := _find_body(op, schema)) is None:
        return None
    if any(tensor.size == 0 for tensor in inputs if tensor and tensor.value.const_value is None):
        return None
    defaults = {
        name: ir.serde.deserialize_attribute(field.default_value)
        for name, field in schema.attributes.items()
        if field.default_value.type
    }
    return inline(op, body, inputs, {**defaults, **op.node.attributes})


def _find_body(op: Site, schema: Any) -> ir.Function | None:
    """Find the function that defines the node in an OpSchema, whose stubs omit functions."""
    opset = op.model.opset_imports[op.node.domain]
    if versions := [v for v in schema.function_opset_versions if v <= opset]:
        body = schema.get_function_with_opset_version(max(versions))
    elif versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        body = schema.get_context_dependent_function_with_opset_version(
            max(versions),
            ir.serde.serialize_node(op.node).SerializeToString(),
            [serialize_type(value).SerializeToString() for value in op.node.inputs],
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(body)
    # A body made for this node does not compute the outputs that the node leaves out.
    del function.output[len(op.outputs) :]
    return ir.serde.deserialize_function(function) if function.node else None
