"""The traits of ONNX's operators: which of them share each property that a pass asks about.

Names are those of `get_op`. Where a pass needs more or fewer than a trait holds, it states the
exception where it uses the trait. This is plain data, so that it loads without onnx.
"""

# Operators that only move data.
RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
"""The output holds the elements of the first input, in the same order."""
REARRANGING = RESHAPES | {"Transpose"}
"""The output holds each element of the first input once."""
REPEATS = frozenset({"Expand", "Tile"})
SLICES = frozenset({"Slice", "Split"})
GATHERS = frozenset({"Gather", "GatherElements", "GatherND"})
COPYING = REARRANGING | REPEATS | SLICES | GATHERS | {"DepthToSpace", "SpaceToDepth"}
"""Each element of the output is one of the first input's, chosen by its position."""
SELECTING = COPYING | {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin"}
"""Each element of the output is one of the first input's, chosen by its position or its value."""
MOVES = COPYING | {"Trilu"}
"""As `COPYING`, but an element may also be zero."""

UNARY = frozenset(
    "Abs Clip Elu Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Neg Relu Sigmoid Tanh".split()
)
"""The common functions of one element of the first input. Other inputs are single numbers."""
BROADCASTING = frozenset({"Add", "Div", "Max", "Min", "Mul", "Sub", "Where"})
"""The common functions of one element of each input."""

QUANTIZERS = frozenset({"DequantizeLinear", "QuantizeLinear"})
CLIPPING = frozenset({"Clip", "Relu"})
"""Activations for which the range of an encoding can stand in."""
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
"""Sums of products of two inputs, the second of which is usually a weight. A third is a bias."""
ABSORBING = PRODUCTS | {"Add", "Mul", "Sub"}
"""On integers they take in a `CLIPPING` operator, which then lies before their quantizer."""
IMAGE_FILTERS = frozenset({"AveragePool", "Conv", "MaxPool"})
"""They slide a window over an image, and take a Pad before them for their own padding."""

NORMS = frozenset(
    f"{kind}Normalization" for kind in ("Instance", "Layer", "RMS", "SimplifiedLayer")
)
"""They divide by a deviation with an epsilon, over axes of the input as it is shaped."""
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
LOGICAL = frozenset({"And", "Not", "Or", "Xor"})
ROUNDING = frozenset({"Ceil", "Floor", "Round"})
DIVIDING = frozenset({"Div", "Reciprocal"})
"""The last input is a divisor."""
RANKING = frozenset({"ArgMax", "ArgMin", "TopK"})
"""They give the positions of the largest or the smallest elements."""

SHAPE_READERS = frozenset({"Shape", "Size"})
"""They read no element of their input."""
SIZED_BY_DATA = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})
"""The values of the inputs decide the size of the result."""
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
RANDOM = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
"""They give other numbers on each run. So does Dropout in training: see `is_random`."""
