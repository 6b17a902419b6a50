"""What each repair costs, by the compiler's estimate, beside the same graph left unrepaired.

    python -m benchmarks.repairs [--only TEXT] [--above 1.5]

A case is an operator at a usual size, between two convolutions or after a linear layer. The
unrepaired graph is often wrong, and has no figure where the provider rejects it.
"""

import argparse
from unittest import mock

import numpy as np

from qairt import QairtError
from qairt._compiler.lower import lowering
from qairt._compiler.request import CompileOptions
from qairt._compiler.simulation import TIMED_CHIPS, simulate
from qairt._core.costs import add_costs
from qairt._quantization import decomposition
from tests.speed.graphs import Graph

C, SIDE, TOKENS, WIDTH = 32, 40, 128, 256


def on_image(build, channels=C):
    g = Graph()
    x = g.conv(g.input(1, C, SIDE, SIDE), C, C, 3, 3, pads=[1] * 4)
    g.conv(build(g, x), channels, C, 3, 3, pads=[1] * 4)
    return g


def on_rows(build, tokens=TOKENS, width=WIDTH):
    g = Graph()
    build(g, g.linear(g.input(1, tokens, WIDTH), WIDTH, width))
    return g


def image(op_type, *constants, channels=C, **attributes):
    return lambda: on_image(lambda g, x: g(op_type, x, *constants, **attributes), channels)


def rows(op_type, *constants, **attributes):
    return lambda: on_rows(lambda g, x: g(op_type, x, *constants, **attributes))


def resize(size, mode="nearest", coordinates="half_pixel", **fields):
    fields |= {"mode": mode, "coordinate_transformation_mode": coordinates}
    return lambda: on_image(lambda g, x: g("Resize", x, "", "", [1, C, size, size], **fields))


def conv(kernel, op_type="Conv", group=1, **fields):
    def build(g, x):
        return g(op_type, x, g.weights(C, C // group, kernel, kernel) / C, group=group, **fields)

    return lambda: on_image(build)


def recurrent(op_type, gates, **fields):
    def build(g, x):
        weights = (g.weights(1, gates * 128, 128, fan_in=128) for _ in "wr")
        steps = g("Reshape", x, [32, 1, 128])
        g(op_type, steps, *weights, g.weights(1, gates * 256), hidden_size=128, **fields)

    return lambda: on_rows(build, 32, 128)


def positive(op_type, *constants):
    return lambda: on_rows(lambda g, x: g(op_type, g("Abs", x), *constants))


def pair(first, second):
    return lambda: on_image(lambda g, x: g(second[0], g(first[0], x, *first[1:]), *second[1:]))


def sample_grid(mode):
    def build(g, x):
        return g("GridSample", x, g.input(1, SIDE, SIDE, 2), mode=mode)

    return lambda: on_image(build)


def top(k):
    def build(g, x):
        g("TopK", x, [k])
        g.nodes[-1].output.append("places")

    return lambda: on_rows(build, 1, 1000)


def attend(g, x):
    scores = g("MatMul", x, g("Transpose", x, perm=[0, 2, 1]))
    hidden = g("Mul", g("Cast", g.input(1, 1, TOKENS, below=2), to=1), -3e38)
    g("MatMul", g("Softmax", g("Add", g("Mul", scores, 0.06), hidden)), x)


def normalize(g, x):
    mean = g("ReduceMean", g("Pow", x, 2.0), [-1])
    g("Mul", g("Div", x, g("Sqrt", g("Add", mean, 1e-6))), g.weights(WIDTH))


def spell_gelu(g, x):
    g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, 2**0.5)), 1.0)), 0.5)


BORDER, ONES = [0, 0, 1, 1, 0, 0, 1, 1], np.ones(C, np.float32)
POOL = {"kernel_shape": [3, 3], "strides": [2, 2]}
CASES = {
    "Resize, nearest, to 70": resize(70),
    "Resize, nearest, to 70, asymmetric": resize(
        70, coordinates="asymmetric", nearest_mode="floor"
    ),
    "Resize, nearest, to 80, floor": resize(80, nearest_mode="floor"),
    "Resize, nearest, to 80": resize(80),
    "Resize, nearest, to 20": resize(20),
    "Resize, linear, to 70": resize(70, "linear"),
    "Resize, linear, to 70, symmetric": resize(70, "linear", "half_pixel_symmetric"),
    "Resize, cubic, to 80, a=-0.5": resize(80, "cubic", cubic_coeff_a=-0.5),
    "Resize, linear, to 16, antialias": resize(16, "linear", antialias=1),
    "GridSample, nearest": sample_grid("nearest"),
    "AveragePool, ceil_mode": image("AveragePool", ceil_mode=1, **POOL),
    "AveragePool, padded": image("AveragePool", pads=[1] * 4, **POOL),
    "AveragePool, counting pads": image("AveragePool", pads=[1] * 4, count_include_pad=1, **POOL),
    "MaxPool, ceil_mode": image("MaxPool", ceil_mode=1, **POOL),
    "MaxPool, SAME": image("MaxPool", auto_pad="SAME_UPPER", **POOL),
    "MaxPool, dilated": image("MaxPool", dilations=[2, 2], **POOL),
    "LpPool": image("LpPool", **POOL),
    "Conv, wide padding": conv(3, pads=[4] * 4),
    "Conv, 9 x 9, strided": conv(9, strides=[2, 2], pads=[4] * 4),
    "Conv, dilated, strided": conv(3, strides=[2, 2], dilations=[2, 2]),
    "Conv, depthwise, dilated, strided": conv(3, group=C, strides=[2, 2], dilations=[2, 2]),
    "Conv, depthwise, stride 4": conv(5, group=C, strides=[4, 4]),
    "ConvTranspose, dilated": conv(3, "ConvTranspose", dilations=[2, 2]),
    "ConvTranspose, depthwise, stride 4": conv(8, "ConvTranspose", C, strides=[4, 4]),
    "ConvTranspose, output_padding": conv(
        2, "ConvTranspose", strides=[2, 2], output_padding=[1, 1]
    ),
    "Pad, zeros": image("Pad", BORDER),
    "Pad, ones": image("Pad", BORDER, 1.0),
    "Pad, reflect": image("Pad", BORDER, mode="reflect"),
    "Pad, edge": image("Pad", BORDER, mode="edge"),
    "Crop": image("Slice", [2, 2], [38, 38], [2, 3]),
    "SpaceToDepth": image("SpaceToDepth", channels=4 * C, blocksize=2),
    "GroupNormalization": image("GroupNormalization", ONES, ONES, num_groups=8),
    "PRelu, by channel": image("PRelu", ONES[:, None, None] / 4),
    "PRelu, by pixel": image("PRelu", np.full((SIDE, SIDE), 0.25, np.float32)),
    "HardSigmoid": image("HardSigmoid"),
    "HardSwish": image("HardSwish"),
    "Sigmoid of a Conv": image("Sigmoid"),
    "Tanh of a Conv": image("Tanh"),
    "Mish": image("Mish"),
    "Softplus": image("Softplus"),
    "Clip": image("Clip", -1.0, 1.0),
    "Add, then Mul": pair(("Add", ONES[:, None, None]), ("Mul", 0.5)),
    "Small factor": image("Mul", 1e-4),
    "LogSoftmax": lambda: on_rows(lambda g, x: g("LogSoftmax", x), 100, 1000),
    "ReduceLogSumExp": rows("ReduceLogSumExp", [-1]),
    "ReduceL2": rows("ReduceL2", [-1]),
    "LpNormalization": rows("LpNormalization"),
    "CumSum": rows("CumSum", np.array(1)),
    "TopK": top(5),
    "ArgMax": rows("ArgMax", axis=-1),
    "Exp": rows("Exp"),
    "Atan": rows("Atan"),
    "Sin": rows("Sin"),
    "Erf": rows("Erf"),
    "Tan": rows("Tan"),
    "Mod": rows("Mod", 0.7, fmod=1),
    "Log": positive("Log"),
    "Pow, 2": rows("Pow", 2.0),
    "Pow, 3": rows("Pow", 3.0),
    "Pow, 0.3": positive("Pow", 0.3),
    "Gather, by data": lambda: on_rows(lambda g, x: g("Gather", x, g.input(64, below=99), axis=1)),
    "GatherElements": lambda: on_rows(
        lambda g, x: g("GatherElements", x, g.input(1, TOKENS, 16, below=99), axis=2)
    ),
    "Attention with a mask": lambda: on_rows(attend),
    "RMS norm, spelt out": lambda: on_rows(normalize),
    "GELU, spelt out": lambda: on_rows(spell_gelu),
    "LSTM": recurrent("LSTM", 4),
    "GRU": recurrent("GRU", 3, linear_before_reset=1),
}


def estimate(model, repairs):
    """Seconds by each timing model, and whether an operator is missing from any of them."""
    options = CompileOptions(TIMED_CHIPS[-1], repairs=repairs, rewrites=None)
    costs = simulate([model._model], options, TIMED_CHIPS).costs
    totals = [add_costs(own.values()) for own in costs.values()]
    return np.array([total.seconds for total in totals]), any(t.untimed_nodes for t in totals)


def convert_unrepaired(graph, bits):
    """Convert without the repairs that come before calibration, and under a key of its own."""
    graph.nodes[0].name += " unrepaired"
    with mock.patch.object(decomposition, "run_until_settled"):
        return graph.convert(bits)


def measure(build, bits):
    """Give the cell of a case, and its larger ratio."""
    try:
        model = build().convert(bits)
        after, _ = estimate(model, None)
    except QairtError:
        return "refused", 0
    try:
        with mock.patch.object(lowering, "repair"):
            before, is_untimed = estimate(convert_unrepaired(build(), bits), ())
    except QairtError:
        return "-", 0
    cell = ", ".join(f"{ratio:.2f}" for ratio in after / before)
    return (f"({cell})", 0) if is_untimed else (cell, max(after / before))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="cases whose name has this text")
    parser.add_argument("--above", type=float, default=-1, help="print only dearer cases")
    arguments = parser.parse_args()
    print(
        "Repaired over unrepaired, as SA8775 and SA8797. In brackets, the latter has untimed steps."
    )
    print("| Case | fp16 | w8a8 | w8a16 |\n|---|---|---|---|")
    for name, build in CASES.items():
        if arguments.only in name:
            cells, ratios = zip(*(measure(build, bits) for bits in (None, 8, 16)), strict=True)
            if max(ratios) > arguments.above:
                print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
