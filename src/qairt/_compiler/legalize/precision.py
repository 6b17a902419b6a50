"""Refuses a precision that the chip lacks."""

import onnx_ir as ir

from qairt._core import operator_traits as traits
from qairt._core.chips import Chip
from qairt._core.errors import UnsupportedError, cite
from qairt._graph.encodings import get_dequantizer
from qairt._graph.graphs import get_constant, get_name, get_op

_FIRST_WITH_16_BIT_WEIGHTS = 73
_WITH_WEIGHTS = traits.PRODUCTS | {"LayerNormalization"}


def _has_16_bit_weights(node: ir.Node) -> bool:
    dequantizer = get_dequantizer(node.inputs[1]) if get_op(node) in _WITH_WEIGHTS else None
    stored = dequantizer.inputs[0] if dequantizer else None
    if stored is None or stored.dtype not in (ir.DataType.INT16, ir.DataType.UINT16):
        return False
    is_narrowed = node.op_type == "MatMul" and stored.dtype == ir.DataType.UINT16
    # The lowering itself narrows the second operand of a MatMul, if it is computed and unsigned.
    return not is_narrowed or get_constant(stored) is not None


def require_precision(model: ir.Model, chip: Chip) -> None:
    """Raise `UnsupportedError` if a quantized graph needs kernels that `chip` does not have."""
    if chip.arch is None or chip.arch >= _FIRST_WITH_16_BIT_WEIGHTS:
        return
    if wide := [get_name(node) for node in model.graph if _has_16_bit_weights(node)]:
        raise UnsupportedError(
            f"{chip} cannot multiply by 16-bit weights, which needs "
            f"v{_FIRST_WITH_16_BIT_WEIGHTS} or later, and these layers have them: {cite(wide)}. "
            "Quantize with weights_precision=8 (act_precision=16 is fine), and with a lower "
            "target_sqnr_db if that widened them; or choose a newer chip."
        )
