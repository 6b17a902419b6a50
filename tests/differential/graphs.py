"""Random ONNX graphs with their inputs, each a function of a seed."""

import math

import numpy as np
import onnx
import onnxruntime

OPSET = 21
# The largest magnitude of any tensor lies within these, unless it is all zeros.
_SMALLEST, _LARGEST = 1e-7, 1e6
# The same for a float model's own inputs and outputs, which must fit fp16.
_SMALLEST_FP16, _LARGEST_FP16 = 1e-3, 6e4
_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 8, 16)
# The compiler cuts larger tensors into tiles, and picks other kernels for them.
_LARGE_SIZES = (1, 1, 2, 3, 4, 8, 9, 16, 21, 32, 33, 64, 70)


def generate(seed, fit_fp16=True, large=False):
    """A model and its inputs. With `fit_fp16`, fp16 holds its inputs and outputs."""
    builder = _Builder(np.random.default_rng(seed), fit_fp16, large)
    builder.add_input(builder.draw_shape())
    steps, weights = zip(*_STEPS.items(), strict=True)
    wanted = builder.rng.integers(1, 9)
    while wanted:
        step = steps[builder.rng.choice(len(steps), p=np.divide(weights, sum(weights)))]
        wanted -= builder.attempt(step)
    return builder.finish(f"seed_{seed}")


def open_session(model):
    """Stock ONNX Runtime on the CPU, running each node as it is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def evaluate(model, inputs):
    """The CPU's outputs by name, for a ModelProto or a path."""
    session = open_session(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assemble(name, nodes, values, inputs, outputs):
    """A model of `nodes`. Whatever else they read becomes a constant, taken from `values`."""

    def declare(tensor):
        if tensor not in values:
            return onnx.helper.make_empty_tensor_value_info(tensor)
        kind = onnx.helper.np_dtype_to_tensor_dtype(values[tensor].dtype)
        return onnx.helper.make_tensor_value_info(tensor, kind, values[tensor].shape)

    known = {"", *inputs, *(tensor for node in nodes for tensor in node.output)}
    read = dict.fromkeys(tensor for node in nodes for tensor in node.input if tensor not in known)
    constants = [onnx.numpy_helper.from_array(values[tensor], tensor) for tensor in read]
    graph = onnx.helper.make_graph(
        nodes, name, list(map(declare, inputs)), list(map(declare, outputs)), constants
    )
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)


def fits_fp16(array):
    peak = _measure_peak(array)
    return array.dtype.kind != "f" or peak == 0 or _SMALLEST_FP16 <= peak <= _LARGEST_FP16


def _measure_peak(array):
    return float(np.abs(array.astype(np.float64)).max())


class _Unfit(Exception):
    """The step does not suit the tensor that it drew."""


def _require(condition):
    if not condition:
        raise _Unfit


class _Builder:
    """A growing graph, with the value of each tensor."""

    def __init__(self, rng, fit_fp16, large):
        self.rng, self.fit_fp16 = rng, fit_fp16
        self.sizes, self.most_elements = (_LARGE_SIZES, 1 << 17) if large else (_SIZES, 4096)
        self.values, self.nodes = {}, []
        self.inputs, self.constants, self.tensors = [], [], []
        # The share of constants and inputs that are far from 1.
        self.wildness = self.choose(0, 0.2, 0.6)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def shape_of(self, name):
        return self.values[name].shape

    def draw_shape(self):
        while True:
            shape = [
                self.choose(*self.sizes) for _ in range(self.choose(1, 2, 2, 3, 3, 3, 4, 4, 4))
            ]
            if len(shape) > 2 and self.chance(0.7):
                shape[0] = 1
            if math.prod(shape) <= self.most_elements // 4:
                return tuple(shape)

    def draw_axis(self, name):
        rank = len(self.shape_of(name))
        _require(rank)
        return int(self.rng.integers(-rank, rank))

    def draw_values(self, shape, exponents=(-6, 5), positive=False):
        values = np.clip(self.rng.standard_normal(shape), -3, 3)
        if positive or self.chance(0.15):
            values = np.abs(values) + 0.1
        elif values.size > 2 and self.chance(0.15):
            values = np.where(self.rng.random(shape) < 0.3, 0, values)
        if self.chance(self.wildness):
            values = values * 10 ** self.rng.uniform(*exponents)
        return np.asarray(values, np.float32)

    def keep(self, prefix, array):
        name = f"{prefix}{len(self.values)}"
        self.values[name] = np.asarray(array)
        return name

    def add_input(self, shape):
        while True:
            values = self.draw_values(shape, (-3, 4.2) if self.fit_fp16 else (-6, 5))
            if not self.fit_fp16 or fits_fp16(values):
                break
        name = self.keep("x", values.astype("f2").astype("f4") if self.fit_fp16 else values)
        self.inputs.append(name)
        self.tensors.append(name)
        return name

    def add_constant(self, shape, positive=False):
        """Often one that another node reads already."""
        alike = [name for name in self.constants if self.shape_of(name) == tuple(shape)]
        alike = [name for name in alike if not positive or self.values[name].min() > 0]
        if alike and self.chance(0.6):
            return self.choose(*alike)
        self.constants.append(self.keep("c", self.draw_values(shape, positive=positive)))
        return self.constants[-1]

    def add_integers(self, values):
        return self.keep("i", np.asarray(values, np.int64))

    def add_floats(self, values):
        return self.keep("f", np.asarray(values, np.float32))

    def pick(self, *ranks):
        """A float tensor, most often the newest."""
        found = [name for name in self.tensors if not ranks or self.values[name].ndim in ranks]
        _require(found)
        return found[-1] if self.chance(0.65) else self.choose(*found)

    def pick_partner(self, name):
        """Something that broadcasts with a tensor: itself, another, a new input or a constant."""
        shape = self.shape_of(name)
        if self.chance(0.1):
            return name
        others = [t for t in self.tensors if t != name and _broadcasts(self.shape_of(t), shape)]
        if others and self.chance(0.5):
            return self.choose(*others)
        sizes = [
            size if size > 1 or self.chance(0.8) else self.choose(*self.sizes) for size in shape
        ]
        sizes = [1 if self.chance(0.3) else size for size in sizes]
        sizes = sizes[self.rng.integers(len(sizes) + 1) if self.chance(0.5) else 0 :]
        if sizes and len(self.inputs) < 3 and self.chance(0.2):
            return self.add_input(sizes)
        return self.add_constant(sizes)

    def emit(self, op_type, *inputs, outputs=1, **attributes):
        """Add a node, if the CPU runs it and its results are in range. Returns the first."""
        names = [f"t{len(self.values) + index}" for index in range(outputs)]
        node = onnx.helper.make_node(op_type, inputs, names, f"{op_type}_{names[0]}", **attributes)
        fed = {name: self.values[name] for name in inputs if name[:1] in ("x", "t")}
        try:
            results = evaluate(assemble("step", [node], self.values, fed, names), fed)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise _Unfit from error
        for result in results.values():
            _require(0 < result.size <= self.most_elements and result.ndim <= 5)
            peak = _measure_peak(result)
            _require(peak == 0 or _SMALLEST <= peak <= _LARGEST)
        self.values |= results
        self.nodes.append(node)
        self.tensors += [name for name in names if results[name].dtype == np.float32]
        return names[0]

    def attempt(self, step):
        lists = (self.nodes, self.inputs, self.constants, self.tensors)
        lengths = [len(each) for each in lists]
        try:
            step(self)
        except _Unfit:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            return False
        return True

    def finish(self, name):
        read = {tensor for node in self.nodes for tensor in node.input}
        made = [tensor for node in self.nodes for tensor in node.output]
        outputs = [tensor for tensor in made if tensor not in read or self.chance(0.08)]
        for index, tensor in enumerate(outputs):
            if self.fit_fp16 and not fits_fp16(self.values[tensor]):
                factor = 10 ** self.rng.uniform(-1, 2) / _measure_peak(self.values[tensor])
                outputs[index] = self.emit("Mul", tensor, self.add_floats(factor))
        inputs = {tensor: self.values[tensor] for tensor in self.inputs if tensor in read}
        return assemble(name, self.nodes, self.values, inputs, outputs), inputs


def _broadcasts(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def _add_unary(b):
    op_type = b.choose(
        *"Relu Relu Relu Sigmoid Sigmoid Tanh Abs Neg Exp Erf Gelu Softplus HardSigmoid HardSwish "
        "Elu LeakyRelu Sin Cos Floor Ceil Round Sign Softsign Reciprocal Identity".split()
    )
    b.emit(op_type, b.pick())


def _add_root_or_log(b):
    x = b.pick()
    if b.values[x].min() <= 0:
        x = b.choose(lambda: b.emit("Abs", x), lambda: b.emit("Mul", x, x))()
        if b.chance(0.7):
            x = b.emit(b.choose("Add", "Max"), x, b.add_floats(10.0 ** b.rng.integers(-6, 1)))
    op_type = b.choose("Sqrt", "Log", "Reciprocal", "Pow")
    b.emit(op_type, x, *([b.add_floats(b.choose(0.5, -0.5, 1.5, -1))] if op_type == "Pow" else []))


def _add_power(b):
    b.emit("Pow", b.pick(), b.add_floats(b.choose(2, 2, 3)))


def _add_clip(b):
    x = b.pick()
    low, high = np.sort(b.rng.uniform(-1, 1, 2)) * _measure_peak(b.values[x])
    low, high = b.choose((low, high), (0, 6), (-1, 1))
    b.emit("Clip", x, b.add_floats(low), *([b.add_floats(high)] if b.chance(0.7) else []))


def _add_binary(b):
    x = b.pick()
    operands = [x, b.pick_partner(x)][:: b.choose(1, 1, -1)]
    b.emit(b.choose(*"Add Add Add Sub Sub Mul Mul Mul Div Div Max Min".split()), *operands)


def _add_variadic(b):
    x = b.pick()
    b.emit(b.choose("Sum", "Max", "Min"), x, b.pick_partner(x), b.pick_partner(x))


def _add_prelu(b):
    x = b.pick(1, 2, 3, 4)
    shape = b.shape_of(x)
    by_channel = (*shape[1:2], *[1] * (len(shape) - 2))
    b.emit("PRelu", x, b.add_constant(b.choose((1,), shape[-1:], by_channel, shape[1:], shape)))


def _add_matmul(b):
    x = b.pick(1, 2, 3, 4)
    shape, size = b.shape_of(x), b.choose(*b.sizes)
    form = b.choose("right", "right", "left", "vector", "batched", "transposed", "tensor")
    if form == "right":
        y = b.emit("MatMul", x, b.add_constant((shape[-1], b.choose(size, shape[-1]))))
        if b.chance(0.4):
            b.emit("Add", y, b.add_constant(b.shape_of(y)[-1:]))
    elif form == "left":
        inner = shape[-2:][0]
        b.emit("MatMul", b.add_constant((b.choose(size, inner), inner)), x)
    elif form == "vector":
        b.emit("MatMul", x, b.add_constant(shape[-1:]))
    elif form == "batched":
        b.emit("MatMul", x, b.add_constant((*shape[:-2], shape[-1], size)))
    elif form == "transposed":
        _require(len(shape) > 1)
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        b.emit("MatMul", x, b.emit("Transpose", x, perm=order))
    else:
        b.emit("MatMul", x, b.pick())


def _add_gemm(b):
    x = b.pick(2)
    flip_x, flip_weight, size = b.choose(0, 0, 1), b.choose(0, 1), b.choose(*b.sizes)
    rows, columns = b.shape_of(x)[:: -1 if flip_x else 1]
    if b.chance(0.7):
        weight = b.add_constant((columns, size)[:: -1 if flip_weight else 1])
        operands, flips, result = [x, weight], (flip_x, flip_weight), (rows, size)
    else:
        weight = b.add_constant((size, rows)[:: -1 if flip_weight else 1])
        operands, flips, result = [weight, x], (flip_weight, flip_x), (size, columns)
    if b.chance(0.7):
        operands.append(b.add_constant(b.choose(result[1:], result[1:], result, (result[0], 1))))
    factors = {"alpha": 0.5, "beta": 2.0} if b.chance(0.2) else {}
    b.emit("Gemm", *operands, transA=flips[0], transB=flips[1], **factors)


def _draw_window(b, axes):
    kernel = [b.choose(1, 2, 3, 3, 5) for _ in range(axes)]
    if b.chance(0.6):
        kernel = kernel[:1] * axes
    pads = [b.choose(0, size // 2, size // 2, size - 1) for size in kernel * 2]
    return {
        "kernel_shape": kernel,
        "strides": [b.choose(1, 1, 1, 2, 2, 3) for _ in kernel],
        "pads": pads if b.chance(0.7) else [0] * len(pads),
    }


def _add_convolution(b):
    x, op_type = b.pick(3, 4), b.choose("Conv", "Conv", "ConvTranspose")
    _, channels, *sides = b.shape_of(x)
    window = _draw_window(b, len(sides))
    group = b.choose(1, 1, 1, channels, 2 - channels % 2)
    filters = b.choose(channels, group * b.choose(1, 2, 3, 4, 8))
    first = (filters, channels // group) if op_type == "Conv" else (channels, filters // group)
    shared = [name for name in b.constants if b.values[name].ndim == len(sides) + 2]
    shared = [name for name in shared if b.shape_of(name)[op_type == "Conv"] == channels]
    if shared and b.chance(0.7):
        weight, group = b.choose(*shared), 1
        filters = b.shape_of(weight)[op_type != "Conv"]
        window["kernel_shape"] = b.shape_of(weight)[2:]
    else:
        weight = b.add_constant((*first, *window["kernel_shape"]))
    if b.chance(0.15):
        window["dilations"] = [b.choose(1, 2) for _ in sides]
    bias = [b.add_constant((filters,))] if b.chance(0.6) else []
    b.emit(op_type, x, weight, *bias, group=group, **window)


def _add_pool(b):
    x = b.pick(3, 4)
    op_type = b.choose(*["MaxPool", "AveragePool"] * 2, "GlobalAveragePool", "GlobalMaxPool")
    window = {}
    if not op_type.startswith("Global"):
        sides = b.shape_of(x)[2:]
        window = _draw_window(b, len(sides))
        padded = np.add(sides, np.reshape(window["pads"], (2, -1)).sum(axis=0))
        _require((padded >= window["kernel_shape"]).all())
    if op_type == "AveragePool":
        window["count_include_pad"] = b.choose(0, 1)
    b.emit(op_type, x, **window)


def _add_norm(b):
    op_type = b.choose("Layer", "Layer", "Batch", "Instance", "Lp") + "Normalization"
    x = b.pick(3, 4) if op_type == "InstanceNormalization" else b.pick(2, 3, 4)
    shape = b.shape_of(x)
    if op_type == "LayerNormalization":
        axis = b.choose(-1, -1, -1, -2)
        operands = [b.add_constant(shape[axis:]) for _ in range(b.choose(1, 2, 2))]
        b.emit(op_type, x, *operands, axis=axis)
    elif op_type == "LpNormalization":
        b.emit(op_type, x, axis=b.draw_axis(x), p=b.choose(1, 2, 2))
    else:
        operands = [b.add_constant(shape[1:2]) for _ in range(2)]
        if op_type == "BatchNormalization":
            operands += [b.add_constant(shape[1:2]), b.add_constant(shape[1:2], positive=True)]
        b.emit(op_type, x, *operands)


def _add_softmax(b):
    x = b.pick()
    b.emit(b.choose("Softmax", "Softmax", "LogSoftmax"), x, axis=b.choose(-1, b.draw_axis(x)))


def _add_reduction(b):
    x = b.pick()
    kind = b.choose(*"Sum Sum Mean Mean Max Min L1 L2 SumSquare LogSumExp".split())
    axes = {b.draw_axis(x) % b.values[x].ndim for _ in range(b.choose(1, 1, 2, 4))}
    b.emit(f"Reduce{kind}", x, b.add_integers(sorted(axes)), keepdims=b.choose(0, 1, 1))


def _add_cumsum(b):
    x = b.pick()
    b.emit("CumSum", x, b.add_integers(b.draw_axis(x)), reverse=b.choose(0, 0, 1))


def _add_slice(b):
    x = b.pick()
    axis = b.draw_axis(x)
    start, end = np.sort(b.rng.choice(b.shape_of(x)[axis] + 1, 2, replace=False))
    bounds = b.choose(
        (start, end, 1), (start, end, 1), (start, 2**63 - 1, 2), (end - 1, -(2**63), -1)
    )
    b.emit("Slice", x, *(b.add_integers([n]) for n in (*bounds[:2], axis, bounds[2])))


def _add_pad(b):
    x, mode = b.pick(1, 2, 3, 4), b.choose("constant", "constant", "reflect", "edge")
    shape = b.shape_of(x)
    pads = [b.choose(0, 0, 1, 2) if axis >= len(shape) - 2 else 0 for axis in range(len(shape))]
    pads += [b.choose(pad, pad, 0, 1) if pad or b.chance(0.2) else 0 for pad in pads]
    _require(mode != "reflect" or all(p < n for p, n in zip(pads, shape * 2, strict=True)))
    value = [b.add_constant(())] if mode == "constant" and b.chance(0.3) else []
    b.emit("Pad", x, b.add_integers(pads), *value, mode=mode)


def _add_concat(b):
    x = b.pick()
    shape, axis = b.shape_of(x), b.draw_axis(x)
    rest = np.delete(shape, axis).tolist()
    alike = [name for name in b.tensors if b.values[name].ndim == len(shape)]
    alike = [name for name in alike if np.delete(b.shape_of(name), axis).tolist() == rest]
    parts = [x] + [
        b.choose(*alike) if b.chance(0.75) else b.add_constant(shape)
        for _ in range(b.choose(1, 1, 2))
    ]
    b.emit("Concat", *parts[:: b.choose(1, -1)], axis=axis)


def _add_split(b):
    x = b.pick()
    axis = b.draw_axis(x)
    size = b.shape_of(x)[axis]
    _require(size > 1)
    first = b.rng.integers(1, size)
    b.emit("Split", x, b.add_integers([first, size - first]), outputs=2, axis=axis)


def _add_transpose(b):
    x = b.pick(2, 3, 4, 5)
    b.emit("Transpose", x, perm=b.rng.permutation(b.values[x].ndim).tolist())


def _add_reshape(b):
    x = b.pick()
    form = b.choose("Reshape", "Reshape", "Reshape", "Flatten", "Unsqueeze", "Squeeze")
    if form == "Reshape":
        left, shape = b.values[x].size, []
        for _ in range(b.choose(0, 1, 2, 2, 3, 3)):
            shape.append(b.choose(*(n for n in range(1, 17) if left % n == 0)))
            left //= shape[-1]
        b.emit(form, x, b.add_integers([*shape, -1]))
    elif form == "Flatten":
        b.emit(form, x, axis=b.draw_axis(x))
    else:
        b.emit(form, x, b.add_integers([b.draw_axis(x)]))


def _add_repetition(b):
    x = b.pick(1, 2, 3, 4)
    if b.chance(0.5):
        b.emit("Tile", x, b.add_integers([b.choose(1, 1, 2, 3) for _ in b.shape_of(x)]))
    else:
        b.emit("Expand", x, b.add_integers([n if n > 1 else b.choose(1, 3) for n in b.shape_of(x)]))


def _add_gather(b):
    x = b.pick()
    axis = b.draw_axis(x)
    size = b.shape_of(x)[axis]
    indices = b.rng.integers(-size, size, b.choose((), (1,), (3,), (size,), (2, 2)))
    b.emit("Gather", x, b.add_integers(indices), axis=axis)


def _add_resize(b):
    x = b.pick(3, 4)
    scales = [1, 1] + [b.choose(2, 2, 2, 1, 0.5, 1.5, 3) for _ in b.shape_of(x)[2:]]
    b.emit(
        "Resize",
        x,
        "",
        b.add_floats(scales),
        mode=b.choose("nearest", "linear"),
        coordinate_transformation_mode=b.choose("half_pixel", "asymmetric", "align_corners"),
        nearest_mode=b.choose("floor", "round_prefer_floor"),
    )


def _add_comparison(b):
    x = b.pick()
    other = b.add_floats(0) if b.chance(0.3) else b.pick_partner(x)
    op_type = b.choose("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal")
    mask = b.emit(op_type, *[x, other][:: b.choose(1, 1, -1)])
    if b.chance(0.15):
        mask = b.emit("Not", mask)
    if b.chance(0.6):
        b.emit("Where", mask, *[x, b.pick_partner(x)][:: b.choose(1, -1)])
    else:
        b.emit("Mul", b.emit("Cast", mask, to=onnx.TensorProto.FLOAT), b.pick_partner(x))


_STEPS = {
    _add_unary: 12,
    _add_root_or_log: 4,
    _add_power: 1,
    _add_clip: 2,
    _add_binary: 16,
    _add_variadic: 1,
    _add_prelu: 3,
    _add_matmul: 8,
    _add_gemm: 7,
    _add_convolution: 14,
    _add_pool: 6,
    _add_norm: 6,
    _add_softmax: 3,
    _add_reduction: 5,
    _add_cumsum: 1,
    _add_slice: 3,
    _add_pad: 3,
    _add_concat: 3,
    _add_split: 1,
    _add_transpose: 4,
    _add_reshape: 4,
    _add_repetition: 1,
    _add_gather: 2,
    _add_resize: 3,
    _add_comparison: 4,
}
