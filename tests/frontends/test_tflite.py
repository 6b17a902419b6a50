"""TFLite files, against LiteRT's own interpreter."""

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from numpy.testing import assert_allclose
from PIL import Image

import qairt
from qairt._cli.main import main
from qairt._frontends.tflite import translation  # noqa: F401 - it fills the table.
from qairt._frontends.tflite.calls import TRANSLATIONS
from qairt.api import tools
from tests.frontends.tflite_files import Graph, on_litert, open_interpreter, quantize
from tests.support import real_models
from tests.support.graphs import normal, sqnr_db

pytestmark = pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")
SAME, VALID = 0, 1
RELU, RELU6, TANH = 1, 3, 4
ONE = {"strideH": 1, "strideW": 1}


def conv(g, x, channels=4, given=4, kernel=1, **fields):
    weights = normal(channels, kernel, kernel, given) / kernel
    return g("CONV_2D", x, weights, normal(channels), options="Conv2D", **ONE | fields)


def flag(g, x):
    return g("GREATER", x, np.float32(0.5), gives="bool")


def lstm(g, x):
    states = [g.tensor("float32", (5, 3)) for _ in range(2)]
    for index in states:
        g.body.tensors[index].isVariable = True
    weights = [normal(3, size, seed=seed) for seed, size in enumerate([4] * 4 + [3] * 4)]
    biases = [normal(3, seed=seed) for seed in range(4)]
    inputs = (g("RESHAPE", x, [5, 6, 4]), *weights, -1, -1, -1, *biases, -1, -1, *states)
    fields = {"fusedActivationFunction": TANH, "cellClip": 0.8}
    return g(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, options="UnidirectionalSequenceLSTM", **fields
    )


def transform(g, x):
    return g("RFFT2D", g("RESHAPE", x, [4, 1, 30]), [1, 32], gives="complex64")


def spectrum(g, x):
    waves = transform(g, x)
    return g(
        "COMPLEX_ABS", g("SQUEEZE", waves, options="Squeeze", squeezeDims=[1], gives="complex64")
    )


def by_shape(g, x):
    shape = g("SHAPE", x, options="Shape", outType=schema.TensorType.INT32, gives="int32")
    rows = g(
        "STRIDED_SLICE",
        shape,
        [1],
        [2],
        [1],
        options="StridedSlice",
        shrinkAxisMask=1,
        gives="int32",
    )
    twice = g("MUL", rows, np.int32(2), options="Mul", gives="int32")
    return g(
        "RESHAPE", x, g("PACK", twice, np.int32(-1), options="Pack", valuesCount=2, gives="int32")
    )


def unary(name):
    return lambda g, x: g(name, g("ABS", x) if name in ("LOG", "SQRT", "RSQRT") else x)


def binary(name, gives="float32"):
    other = np.abs(normal(6, 4)) + 0.5
    return lambda g, x: g(name, g("ABS", x) if name == "POW" else x, other, gives=gives)


def resize(name, options, corners, half):
    fields = {"options": options, "alignCorners": corners, "halfPixelCenters": half}
    return lambda g, x: g(name, x, [8, 13], **fields)


def reduce(name, axes, keep):
    return lambda g, x: g(name, x, axes, options="Reducer", keepDims=keep)


def strided(begin, end, steps, **masks):
    return lambda g, x: g("STRIDED_SLICE", x, begin, end, steps, options="StridedSlice", **masks)


PADS = [[0, 0], [1, 2], [2, 0], [0, 1]]
UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGISTIC NEG RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 ROUND RSQRT SIGN SIN SQRT SQUARE TANH ZEROS_LIKE LOG_SOFTMAX"""
BINARY = "FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW PRELU SQUARED_DIFFERENCE"
COMPARING = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
# Each takes x[1, 5, 6, 4].
CASES = {
    **{name: unary(name) for name in UNARY.split()},
    **{name: binary(name) for name in BINARY.split()},
    **{name: binary(name, "bool") for name in COMPARING.split()},
    **{
        name.upper(): lambda g, x, name=name: g(
            name.upper(), x, normal(4), options=name, fusedActivationFunction=RELU6
        )
        for name in ("Add", "Sub", "Mul", "Div")
    },
    **{
        f"{name} {axes} {keep}": reduce(name, axes, keep)
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
        for axes, keep in (([1, 2], True), ([-2], False))
    },
    **{
        f"{name} {corners} {half}": resize(name, options, corners, half)
        for name, options in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for corners, half in ((False, False), (True, False), (False, True))
    },
    **{
        f"{name} {padding}": lambda g, x, name=name, padding=padding: g(
            name,
            x,
            options="Pool2D",
            filterHeight=3,
            filterWidth=2,
            strideH=2,
            strideW=1,
            padding=padding,
        )
        for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")
        for padding in (SAME, VALID)
    },
    **{
        f"TRANSPOSE_CONV {shape}": lambda g, x, shape=shape, padding=padding: g(
            "TRANSPOSE_CONV",
            shape,
            normal(2, 3, 4, 4),
            x,
            normal(2),
            options="TransposeConv",
            strideH=2,
            strideW=2,
            padding=padding,
        )
        for shape, padding in (([1, 10, 11, 2], SAME), ([1, 12, 14, 2], VALID))
    },
    "CONV_2D strided": lambda g, x: conv(
        g, x, kernel=3, strideH=2, strideW=2, fusedActivationFunction=RELU
    ),
    "CONV_2D dilated, in groups": lambda g, x: conv(
        g, x, given=2, kernel=2, dilationHFactor=2, padding=VALID
    ),
    "DEPTHWISE_CONV_2D": lambda g, x: g(
        "DEPTHWISE_CONV_2D",
        x,
        normal(1, 3, 3, 8),
        normal(8),
        options="DepthwiseConv2D",
        depthMultiplier=2,
        **ONE,
    ),
    "FULLY_CONNECTED": lambda g, x: g(
        "FULLY_CONNECTED", x, normal(3, 24), -1, options="FullyConnected"
    ),
    "FULLY_CONNECTED keeping axes": lambda g, x: g(
        "FULLY_CONNECTED", x, normal(3, 4), normal(3), options="FullyConnected", keepNumDims=True
    ),
    "BATCH_MATMUL": lambda g, x: g("BATCH_MATMUL", x, x, options="BatchMatMul", adjY=True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lstm,
    "RFFT2D COMPLEX_ABS SQUEEZE": spectrum,
    "REAL IMAG ATAN2": lambda g, x: g(
        "ATAN2", g("IMAG", waves := transform(g, x)), g("ABS", g("REAL", waves))
    ),
    "ATAN2": lambda g, x: g("ATAN2", g("FLOOR", x), np.floor(normal(*X.shape))),
    "LOCAL_RESPONSE_NORMALIZATION": lambda g, x: g(
        "LOCAL_RESPONSE_NORMALIZATION",
        x,
        options="LocalResponseNormalization",
        radius=1,
        bias=2.0,
        alpha=0.3,
        beta=0.6,
    ),
    "SPACE_TO_BATCH_ND": lambda g, x: g("SPACE_TO_BATCH_ND", x, [2, 3], [[1, 0], [1, 2]]),
    "BATCH_TO_SPACE_ND": lambda g, x: g(
        "BATCH_TO_SPACE_ND", conv(g, CASES["SPACE_TO_BATCH_ND"](g, x)), [2, 3], [[0, 1], [2, 1]]
    ),
    "BATCH_TO_SPACE_ND of a line": lambda g, x: g(
        "BATCH_TO_SPACE_ND", g("RESHAPE", x, [6, 5, 4]), [3], [[1, 0]]
    ),
    "GATHER by batches": lambda g, x: g(
        "GATHER",
        g("RESHAPE", x, [2, 3, 5, 4]),
        [[4, 0], [1, 3]],
        options="Gather",
        axis=2,
        batchDims=1,
    ),
    "SCATTER_ND": lambda g, x: g("SCATTER_ND", [[[3], [0], [3], [1], [6]]], x, [7, 6, 4]),
    "DYNAMIC_UPDATE_SLICE": lambda g, x: g(
        "DYNAMIC_UPDATE_SLICE",
        x,
        normal(1, 2, 1, 4),
        g("ARG_MAX", g("RESHAPE", x, [4, 30]), [1], options="ArgMax", outputType=2, gives="int32"),
    ),
    "DYNAMIC_UPDATE_SLICE inside": lambda g, x: g(
        "DYNAMIC_UPDATE_SLICE", x, normal(1, 2, 3, 4), [0, 1, 2, 0]
    ),
    "RANK": lambda g, x: g("MAXIMUM", x, g("CAST", g("RANK", x, gives="int32"))),
    "BROADCAST_ARGS": lambda g, x: g(
        "BROADCAST_TO", x, g("BROADCAST_ARGS", [2, 1, 1, 4], [5, 6, 1], gives="int32")
    ),
    "SHAPE PACK RESHAPE": by_shape,
    "ADD_N": lambda g, x: g("ADD_N", x, x, normal(1, 5, 6, 4)),
    "GELU": lambda g, x: g("GELU", x, options="Gelu", approximate=True),
    "LEAKY_RELU": lambda g, x: g("LEAKY_RELU", x, options="LeakyRelu", alpha=0.3),
    "SOFTMAX": lambda g, x: g("SOFTMAX", x, options="Softmax", beta=0.7),
    "L2_NORMALIZATION": lambda g, x: g("L2_NORMALIZATION", x, options="L2Norm"),
    "CAST LOGICAL_NOT": lambda g, x: g("CAST", g("LOGICAL_NOT", flag(g, x), gives="bool")),
    "LOGICAL_AND": lambda g, x: g("LOGICAL_AND", flag(g, x), normal(4) > 0, gives="bool"),
    "LOGICAL_OR": lambda g, x: g("LOGICAL_OR", flag(g, x), normal(4) > 0, gives="bool"),
    "REDUCE_ANY": lambda g, x: g("REDUCE_ANY", flag(g, x), [3], options="Reducer", gives="bool"),
    "REDUCE_ALL": lambda g, x: g("REDUCE_ALL", flag(g, x), [3], options="Reducer", gives="bool"),
    "SELECT": lambda g, x: g("SELECT", flag(g, x), x, g("NEG", x)),
    "SELECT_V2": lambda g, x: g("SELECT_V2", flag(g, x), x, normal(4)),
    "ARG_MAX": lambda g, x: g("ARG_MAX", x, [-1], options="ArgMax", outputType=4, gives="int64"),
    "ARG_MIN": lambda g, x: g("ARG_MIN", x, [1], options="ArgMin", outputType=2, gives="int32"),
    "TOPK_V2": lambda g, x: g("TOPK_V2", x, np.int32(2), gives="float32 int32"),
    "CUMSUM": lambda g, x: g("CUMSUM", x, np.int32(2), options="Cumsum", reverse=True),
    "CONCATENATION": lambda g, x: g(
        "CONCATENATION", x, normal(1, 5, 2, 4), options="Concatenation", axis=-2
    ),
    "UNPACK": lambda g, x: g("UNPACK", x, options="Unpack", axis=3, num=4, gives="float32 " * 4),
    "SPLIT": lambda g, x: g(
        "SPLIT", np.int32(3), x, options="Split", numSplits=2, gives="float32 " * 2
    ),
    "SPLIT_V": lambda g, x: g(
        "SPLIT_V", x, [1, -1], np.int32(2), options="SplitV", numSplits=2, gives="float32 " * 2
    ),
    "SLICE": lambda g, x: g("SLICE", x, [0, 1, 2, 1], [1, -1, 3, 2]),
    "STRIDED_SLICE": strided([0, 4, 1, 0], [0, 0, 6, 3], [1, -2, 2, 1], endMask=3),
    "STRIDED_SLICE shrinking": strided([0, -1], [1, 0], [1, 1], shrinkAxisMask=2),
    "STRIDED_SLICE with dots": strided(
        [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2
    ),
    "PAD": lambda g, x: g("PAD", x, PADS),
    "PADV2": lambda g, x: g("PADV2", x, PADS, np.float32(3)),
    "MIRROR_PAD": lambda g, x: g("MIRROR_PAD", x, PADS, options="MirrorPad", mode=0),
    "MIRROR_PAD symmetric": lambda g, x: g("MIRROR_PAD", x, PADS, options="MirrorPad", mode=1),
    "GATHER": lambda g, x: g("GATHER", x, [[3, 0]], options="Gather", axis=2),
    "GATHER_ND": lambda g, x: g("GATHER_ND", x, [[0, 3], [0, 1]]),
    "EMBEDDING_LOOKUP": lambda g, x: g("EMBEDDING_LOOKUP", [2, 0], g("RESHAPE", x, [30, 4])),
    "ONE_HOT": lambda g, x: g(
        "ONE_HOT",
        g("CAST", flag(g, x), gives="int32"),
        np.int32(3),
        np.float32(2),
        np.float32(-1),
        options="OneHot",
        axis=1,
    ),
    "RANGE": lambda g, x: g("MAXIMUM", x, g("RANGE", *np.float32([-1, 1, 0.5]))),
    "FILL": lambda g, x: g("MAXIMUM", x, g("FILL", [6, 1], np.float32(0.5))),
    "REVERSE_V2": lambda g, x: g("REVERSE_V2", x, [2]),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": lambda g, x: g(
        "SPACE_TO_DEPTH",
        conv(g, g("DEPTH_TO_SPACE", conv(g, x, 8), options="DepthToSpace", blockSize=2), given=2),
        options="SpaceToDepth",
        blockSize=2,
    ),
    "BROADCAST_TO": lambda g, x: g("BROADCAST_TO", x, [2, 5, 6, 4]),
    "EXPAND_DIMS": lambda g, x: g("EXPAND_DIMS", x, [-2]),
    "TILE": lambda g, x: g("TILE", x, [1, 2, 1, 3]),
    "TRANSPOSE": lambda g, x: g("TRANSPOSE", x, [0, 3, 2, 1]),
    "QUANTIZE DEQUANTIZE": lambda g, x: g(
        "DEQUANTIZE", g("QUANTIZE", x, gives="int8", encoding=(0.1, 3))
    ),
}
X = normal(1, 5, 6, 4, seed=9)


def test_every_translation_has_a_case():
    assert TRANSLATIONS.keys() <= {word for name in CASES for word in name.split()}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_litert_gives_in_both_layouts(name, tmp_path):
    g = Graph()
    x = g.input(*X.shape)
    results = [CASES[name](g, x), CASES[name](g, conv(g, x))]
    path = g.save(np.hstack(results).tolist(), tmp_path / "m.tflite")
    result, expected = qairt.convert(path)(X), on_litert(path, {"x": X})
    assert list(result.data) == list(expected)
    for output, array in expected.items():
        assert result[output].dtype == array.dtype
        assert_allclose(result[output], array, rtol=1e-3, atol=1e-4, strict=True)


def network(path):
    g = Graph()
    a = conv(g, g.input(1, 8, 8, 3), 8, given=3, kernel=3, fusedActivationFunction=RELU6)
    gate = g("LOGISTIC", conv(g, g("MEAN", a, [1, 2], options="Reducer", keepDims=True), 8, 8))
    b = g("ADD", g("MUL", a, gate, options="Mul"), a, options="Add")
    c = conv(g, g("PAD", b, [[0, 0], [1, 1], [1, 1], [0, 0]]), 4, 8, 3, padding=VALID)
    y = g("FULLY_CONNECTED", c, normal(32, 256) / 16, normal(32), options="FullyConnected")
    g.save(y, path)
    # The quantizer reads the shapes that a converter writes.
    for details in open_interpreter(path).get_tensor_details()[: len(g.body.tensors)]:
        g.body.tensors[details["index"]].shape = details["shape"].tolist()
    return g.save(y, path)


def test_no_transpose_is_left_between_convolutions(tmp_path):
    saved = qairt.convert(network(tmp_path / "m.tflite")).save(tmp_path / "m.onnx")
    operators = [node.op_type for node in onnx.load(saved).graph.node]
    places = [index for index, op_type in enumerate(operators) if op_type == "Conv"]
    assert len(places) == 3
    assert "Transpose" not in operators[places[0] : places[-1]]


def to_real(details, array):
    scale, zero_point = details["quantization"]
    return (array.astype(np.float32) - zero_point) * scale if scale else array


@pytest.mark.parametrize(
    ("recipe", "chip"),
    [
        ("static_wi8_ai8", "SM8650"),
        ("static_wi8_ai8", "QCS6490"),
        ("static_wi8_ai16", "SM8650"),
        ("dynamic_wi8_afp32", "SM8650"),
        ("weight_only_wi4_afp32", "SM8650"),
    ],
)
def test_a_quantized_file_is_as_close_to_float_as_on_litert(recipe, chip, tmp_path):
    samples = [{"x": normal(1, 8, 8, 3, seed=seed)} for seed in range(8)]
    original = network(tmp_path / "float.tflite")
    path = quantize(original, recipe, samples, tmp_path / "m.tflite")
    interpreter = open_interpreter(path)
    (taken,), (given,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = taken["quantization"]
    compiled = qairt.compile(
        qairt.convert(path), config=qairt.CompileConfig(backend="HTP", soc_details=chip)
    )
    rows = []
    for sample in samples:
        x = (np.rint(sample["x"] / scale) + zero_point if scale else sample["x"]).astype(
            taken["dtype"]
        )
        ours = compiled(x)[given["name"]]
        assert ours.dtype == given["dtype"]
        theirs = on_litert(path, {"x": x})[given["name"]]
        rows.append(
            [
                on_litert(original, sample)[given["name"]],
                to_real(given, theirs),
                to_real(given, ours),
            ]
        )
    exact, theirs, ours = np.swapaxes(rows, 0, 1)
    assert sqnr_db(exact, ours) > sqnr_db(exact, theirs) - 2


def test_scales_and_zero_points_are_kept_exactly(tmp_path):
    g, scales = Graph(), np.float32([0.011, 0.013])
    x = g.input(1, 4, 4, 3, dtype="uint8", encoding=(0.0173, 131))
    signed = g("QUANTIZE", x, gives="int8", encoding=(0.0173, 3))
    w = g.constant(np.rint(normal(2, 1, 1, 3) * 40).astype(np.int8), (scales, [0, 0]))
    b = g.constant(np.int32([5, -7]), (scales * np.float32(0.0173), [0, 0]))
    y = g("CONV_2D", signed, w, b, options="Conv2D", gives="int8", encoding=(0.0291, -9), **ONE)
    path = g.save(y, tmp_path / "m.tflite")
    pixels = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8)
    (expected,) = on_litert(path, {"x": pixels}).values()
    for backend in ("CPU", "HTP"):
        ((_, actual),) = qairt.convert(path)(pixels, backend=backend)
        assert actual.dtype == np.int8
        assert np.abs(actual.astype(int) - expected).max() <= 1


def signed(g, operator, *inputs, encoding=(0.05, 3), **fields):
    return g(operator, *inputs, gives="int8", encoding=encoding, **fields)


def upsample(g, x):
    w = g.constant(np.rint(normal(2, 1, 1, 4) * 40).astype(np.int8), ([0.01, 0.02], [0, 0]))
    b = g.constant(np.int32([500, -700]), ([0.0002, 0.0004], [0, 0]))
    fields = {"options": "TransposeConv", "strideH": 2, "strideW": 2}
    return signed(g, "TRANSPOSE_CONV", [1, 10, 12, 2], w, x, b, **fields)


INTEGER_CASES = {
    "SQUARED_DIFFERENCE": lambda g, x: signed(
        g, "SQUARED_DIFFERENCE", x, g.constant(np.int8([-20, 0, 9, 30]), (0.03, 2))
    ),
    "RSQRT": lambda g, x: signed(g, "RSQRT", signed(g, "ABS", x, encoding=(0.02, -128))),
    "L2_NORMALIZATION": lambda g, x: signed(
        g, "L2_NORMALIZATION", x, options="L2Norm", encoding=(1 / 128, 0)
    ),
    "SOFTMAX": lambda g, x: signed(
        g, "SOFTMAX", x, options="Softmax", beta=0.7, encoding=(1 / 256, -128)
    ),
    "TRANSPOSE_CONV": upsample,
}
LEVELS = np.rint(X * 40).clip(-128, 127).astype(np.int8)


@pytest.mark.parametrize("name", INTEGER_CASES)
def test_an_integer_operator_runs_on_a_chip_without_floats(name, tmp_path):
    g = Graph()
    x = g.input(*X.shape, dtype="int8", encoding=(0.02, -5))
    path = g.save(INTEGER_CASES[name](g, x), tmp_path / "m.tflite")
    ((_, actual),) = qairt.convert(path)(LEVELS, backend="HTP", soc_details="QCS6490")
    (expected,) = on_litert(path, {"x": LEVELS}).values()
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("dtype", "encoding", "level"),
    [("uint8", (1 / 128, 128), 204), ("int8", (1 / 128, 0), 76), ("int16", (1e-4, 0), 8000)],
)
def test_an_integer_input_takes_an_image_and_explains_floats(dtype, encoding, level, tmp_path):
    g = Graph()
    x = g.input(1, 2, 2, 3, dtype=dtype, encoding=encoding)
    file = g.save(g("TANH", g("DEQUANTIZE", x)), tmp_path / "m.tflite")
    model = qairt.load(file, preprocess=qairt.ImagePreprocess() if dtype == "int16" else None)
    Image.new("RGB", (2, 2), (204,) * 3).save(image := tmp_path / "grey.png")
    assert (tools.read_input(image, model.input_tensors[0]) == level).all()
    assert qairt.check(model, samples=[image]).ok
    with pytest.raises(ValueError, match=rf"takes quantized {dtype}. Pass np.rint\(x / 0\.0"):
        model(normal(1, 2, 2, 3))


def test_a_full_integer_file_is_compared_with_its_float_original(tmp_path):
    samples = [{"x": normal(1, 8, 8, 3, seed=seed)} for seed in range(2)]
    original = network(tmp_path / "float.tflite")
    path = quantize(original, "static_wi8_ai8", samples, tmp_path / "m.tflite")
    (output,) = qairt.compare(original, samples, compiled=path).outputs.values()
    assert all(15 < each.sqnr_db < 60 for each in output.stages.values())


def test_a_binary_finds_the_file_beside_it(tmp_path, monkeypatch):
    g = Graph()
    path = g.save(conv(g, g.input(*X.shape)), tmp_path / "m.tflite")
    saved = qairt.compile(qairt.convert(path, batch=2)).save(tmp_path)
    monkeypatch.setenv("QAIRT_CACHE_DIR", str(tmp_path / "empty"))
    assert qairt.load(saved)(np.concatenate([X, X])).run.verified.status == "passed"


def test_a_shape_reaches_each_of_several_files(tmp_path):
    for name in "ab":
        g = Graph()
        g.save(conv(g, g.input(*X.shape)), tmp_path / f"{name}.tflite")
    files, saved = map(str, tmp_path.glob("*.tflite")), str(tmp_path / "m.bin")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", *files, "--shape", "x=2,5,6,4", "-o", saved])
    assert [graph.inputs[0].shape[0] for graph in qairt.load(saved).graphs.values()] == [2, 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g("COS", x := g.input(4), x), "input size 2"),
        (lambda g: g("NEG", g.input(1, 5, 6 + 2**30, 4)), r"'x' would have the shape \[1, 5, 107"),
        (lambda g: g("TILE", g.input(4), [2**30]), "'t2' would have the shape"),
        (lambda g: g("MIRROR_PAD", g.input(4), [[2**30, 0]]), "'t2' would have the shape"),
    ],
)
def test_a_flipped_bit_is_named(build, message, tmp_path):
    g = Graph()
    with pytest.raises(qairt.QairtError, match=f"Damaged file.*{message}"):
        qairt.convert(g.save(build(g), tmp_path / "m.tflite"))


def test_a_composite_is_its_decomposition(tmp_path):
    g, inner = Graph(), Graph()
    inner.file = g.file
    inner.body.outputs = [inner("TANH", conv(inner, inner.input(*X.shape)))]
    g.file.subgraphs.append(inner.body)
    y = g("STABLEHLO_COMPOSITE", g.input(*X.shape))
    node = g.body.operators[0]
    node.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    options = node.builtinOptions2 = schema.StableHLOCompositeOptionsT()
    options.name, options.decompositionSubgraphIndex, options.compositeAttributes = "own", 1, []
    path = g.save(y, tmp_path / "m.tflite")
    assert_allclose(qairt.convert(path)(X)["t1"], on_litert(path, {"x": X})["t1"], atol=1e-5)


def test_another_batch_or_layout_can_be_asked_for(tmp_path):
    g = Graph()
    path = g.save(conv(g, g.input(*X.shape)), tmp_path / "m.tflite")
    (expected,) = on_litert(path, {"x": X}).values()
    ((_, doubled),) = qairt.convert(path, batch=2)(np.concatenate([X, X]))
    config = {"name": "x", "shape": (1, 4, 5, 6), "layout": "NCHW"}
    ((_, turned),) = qairt.convert(path, input_tensor_config=[config])(X.transpose(0, 3, 1, 2))
    assert_allclose([doubled[1:], turned], [expected] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g("MyLayer", x), r"not translated: the custom 'MyLayer' \(1\)"),
        (lambda g, x: g("UNIQUE", x, gives="float32 int32"), r"not translated: UNIQUE \(1\)"),
        (
            lambda g, x: g("RFFT2D", x, [2, 4], gives="complex64"),
            "The RFFT2D 't2' .* has a transform over two axes",
        ),
        (
            lambda g, x: g("RESHAPE", x, g.input(2, dtype="int32")),
            "'x1', which depends on the data",
        ),
    ],
)
def test_what_is_not_translated_is_refused_by_name(build, message, tmp_path):
    g = Graph()
    with pytest.raises(qairt.QairtError, match=message):
        qairt.load(g.save(build(g, g.input(*X.shape)), tmp_path / "m.tflite"))


def test_a_wrong_translation_is_noticed(tmp_path, monkeypatch, cache_dir):
    monkeypatch.setitem(TRANSLATIONS, "SIN", TRANSLATIONS["COS"])
    g = Graph()
    with pytest.raises(qairt.QairtError, match="differs from LiteRT: its output 't1' has an SQNR"):
        qairt.convert(g.save(g("SIN", g.input(8)), tmp_path / "m.tflite"))


@pytest.mark.parametrize("kept", [0, 6, 40, 0.5, 0.99])
def test_a_cut_file_is_named(kept, tmp_path):
    data = (path := network(tmp_path / "m.tflite")).read_bytes()
    path.write_bytes(data[: int(kept * len(data)) if 0 < kept < 1 else kept])
    with pytest.raises(ValueError, match=r"Damaged file.*m\.tflite"):
        qairt.convert(path)


def test_a_real_detector_with_sparse_float16_weights():
    path = real_models.mediapipe() / "face_detection_full_range_sparse.tflite"
    model = qairt.convert(path)
    (tensor,) = model.input_tensors
    inputs = {tensor.name: real_models.mediapipe_picture("astronaut", tensor.shape)}
    result = model(inputs, backend="HTP")
    for name, expected in on_litert(path, inputs).items():
        assert sqnr_db(expected, result[name]) > 30
