"""Graphs on which the rewrites for speed apply, at any size."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import qairt


class Graph:
    """A graph with random weights. A call adds a node, and turns numbers into constants."""

    def __init__(self):
        self.nodes, self.constants, self.sample = [], [], {}
        self.random = np.random.default_rng(0)

    def input(self, *shape, below=None):
        name = f"x{len(self.sample)}"
        drawn = self.random.integers(0, below, shape) if below else self.weights(*shape)
        self.sample[name] = drawn
        return name

    def weights(self, *shape, fan_in=1):
        return (self.random.standard_normal(shape) / fan_in**0.5).astype(np.float32)

    def __call__(self, op_type, *operands, **attributes):
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                array = np.float32(operand) if isinstance(operand, float) else np.asarray(operand)
                self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
            names.append(operand if isinstance(operand, str) else self.constants[-1].name)
        name = f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def linear(self, x, inputs, outputs):
        product = self("MatMul", x, self.weights(inputs, outputs, fan_in=inputs))
        return self("Add", product, self.weights(outputs))

    def conv(self, x, inputs, outputs, *kernel, **attributes):
        inputs //= attributes.get("group", 1)
        weights = self.weights(outputs, inputs, *kernel, fan_in=inputs * np.prod(kernel))
        return self("Conv", x, weights, self.weights(outputs), **attributes)

    def norm(self, x, width):
        return self("LayerNormalization", x, 1 + self.weights(width) / 8, self.weights(width) / 8)

    def make_proto(self):
        """The model, whose output is that of the last node."""
        self.nodes[-1].output[0] = "y"
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.sample.items()
        ]
        outputs = [helper.make_empty_tensor_value_info("y")]
        graph = helper.make_graph(self.nodes, "graph", inputs, outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        return onnx.shape_inference.infer_shapes(model)

    def convert(self, bits=None):
        """Convert it, in floats or with activations of so many bits."""
        config = bits and qairt.CalibrationConfig(dataset=[self.sample], act_precision=bits)
        return qairt.convert(self.make_proto(), calibration_config=config)


def stem(size=96, kernel=7, colours=3, width=32, pad=None):
    g, pad = Graph(), kernel // 2 if pad is None else pad
    x = g.input(1, colours, size, size)
    x = g("Relu", g.conv(x, colours, width, kernel, kernel, strides=[2, 2], pads=[pad] * 4))
    g.conv(x, width, 8, 3, 3, pads=[1] * 4)
    return g


def signal(
    length=960,
    channels=16,
    *,
    kernel=3,
    stride=1,
    dilation=1,
    depthwise=False,
    activation="Gelu",
    batch=1,
):
    g, pads = Graph(), [dilation * (kernel // 2)] * 2
    x = g("LeakyRelu", g.conv(g.input(batch, 8, length), 8, channels, 3, pads=[1, 1]))
    fields = {"dilations": [dilation], "group": channels if depthwise else 1, "pads": pads}
    y = g.conv(g("Relu", g.conv(x, channels, channels, kernel, **fields)), channels, channels, 1)
    x = g.conv(g("Add", x, y), channels, channels, kernel, strides=[stride], **fields)
    g.conv(g(activation, x), channels, 2, 3, pads=[1, 1])
    return g


def classifier(size=6, channels=32, width=24):
    g = Graph()
    x = g("Relu", g.conv(g.input(1, 32, size, size), 32, channels, 3, 3, pads=[1] * 4))
    x = g("Relu", g.linear(g("Flatten", x), channels * size * size, width))
    g.linear(x, width, 10)
    return g


def embedding(words=16384, width=64, tokens=16):
    g = Graph()
    x = g("Gather", g.weights(words, width), g.input(1, tokens, below=words))
    g.linear(g.norm(x, width), width, 8)
    return g


def transformer(tokens=32, width=32, heads=2, blocks=1, *, mask=None, batch=1, checks_nan=False):
    """`mask` is "keys" for one that is an input, and "zeros" for one that hides nothing."""
    g, size = Graph(), width // heads
    x = g.input(batch, tokens, width)
    added = np.zeros((tokens, tokens), np.float32) if mask == "zeros" else None
    if mask == "keys":
        hidden = g("Cast", g.input(batch, 1, 1, tokens, below=2), to=onnx.TensorProto.FLOAT)
        added = g("Mul", hidden, -20.0)
    for _ in range(blocks):
        normal = g.norm(x, width)
        q, k, v = (
            g("Reshape", g.linear(normal, width, width), [batch, tokens, heads, size])
            for _ in "qkv"
        )
        q, v = (g("Transpose", each, perm=[0, 2, 1, 3]) for each in (q, v))
        scores = g("Div", g("MatMul", q, g("Transpose", k, perm=[0, 2, 3, 1])), size**0.5)
        shares = g("Softmax", scores if added is None else g("Add", scores, added))
        if checks_nan:
            shares = g("Where", g("IsNaN", shares), 0.0, shares)
        mixed = g("Transpose", g("MatMul", shares, v), perm=[0, 2, 1, 3])
        x = g("Add", x, g.linear(g("Reshape", mixed, [batch, tokens, width]), width, width))
        wide = g("Gelu", g.linear(g.norm(x, width), width, 4 * width))
        x = g("Add", x, g("Mul", g.linear(wide, 4 * width, width), g.weights(width) / 2))
    g.norm(x, width)
    return g
