"""Lays a long sequence of tokens out as an image, from each linear layer for as far as it can."""

import functools
import math

from qairt._compiler.speed.spot import Rewrite, Spot, is_constant
from qairt._core import operator_traits as traits
from qairt._graph.builder import Tensor
from qairt._graph.expressions import look_behind

_ALONG_ONE_AXIS = traits.NORMS - {"InstanceNormalization"} | {"Concat", "Softmax", "Split"}
_BLOCK_ROWS, _BLOCK_COLUMNS = 8, 4
_MOST_ROWS = 32
_LEAST_FILLED = 0.8
_FEWEST_TOKENS, _FEWEST_FOR_SURE = 64, 768


@functools.cache
def _choose_rows(tokens: int) -> int | None:
    """Choose the divisor with which the NPU's blocks are fullest."""

    def measure_fill(rows: int) -> float:
        blocks = math.ceil(rows / _BLOCK_ROWS) * math.ceil(tokens / rows / _BLOCK_COLUMNS)
        return tokens / (blocks * _BLOCK_ROWS * _BLOCK_COLUMNS)

    rows = max((n for n in range(1, _MOST_ROWS + 1) if tokens % n == 0), key=measure_fill)
    return rows if tokens >= _FEWEST_TOKENS and measure_fill(rows) >= _LEAST_FILLED else None


def _tile(op: Spot, *inputs: Tensor | None) -> None:
    result = op.outputs[0]
    op.require(result.is_float and 2 <= result.rank <= 4)
    tokens = math.prod(result.shape[:-1])
    rows = _choose_rows(tokens) or 0
    op.require(rows and result.shape[:-1] != (grid := (1, rows, tokens // rows)))
    changes = {}
    if op.op_type in _ALONG_ONE_AXIS:
        default = 0 if op.op_type == "Split" else -1
        op.require(op.attribute("axis", default) % result.rank == result.rank - 1)
        op.require(op.op_type == "Split" or len(op.outputs) == 1)
        changes["axis"] = 3
    count = len(inputs) if op.op_type in traits.BROADCASTING | {"Concat"} else 1
    data = [x for x in inputs[:count] if x and math.prod(x.shape[:-1]) > 1]
    op.require(all(x.shape[:-1] == result.shape[-x.rank : -1] for x in data))
    op.require(all(math.prod(x.shape[:-1]) == tokens for x in data))
    is_linear = False
    if op.op_type == "MatMul" and (matrix := inputs[1]):
        op.require(matrix.rank >= 2 and math.prod(matrix.shape[:-2]) == 1)
        is_linear = is_constant(matrix)
    sources = (Tensor(op, look_behind(x.value, {"Reshape"})) for x in data)
    if not any(each.shape[:-1] == grid for each in sources):
        op.require(is_linear)
        op.require_gain(op.quantized and tokens % _BLOCK_ROWS and tokens >= _FEWEST_FOR_SURE)
    tiled = [x.reshape(*grid, -1) if x and x in data else x for x in inputs]
    results = zip(op.again_with_all_outputs(tiled, **changes), op.outputs, strict=True)
    op.replace([new.reshape(*old.shape) for new, old in results])


TILE_TOKENS = Rewrite(
    "tile-tokens", traits.UNARY | traits.BROADCASTING | _ALONG_ONE_AXIS | {"MatMul"}, _tile
)
