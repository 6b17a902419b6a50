import numpy as np
import pytest

import qairt
from qairt._core.errors import ArgumentError, CompileError
from tests.operators.building import assert_agrees, floats, ints, model_of, repaired
from tests.support.graphs import normal, on_cpu, parse

X = {"x": normal(3, 3)}


@pytest.mark.parametrize(
    ("body", "inputs", "weights", "message"),
    [
        ("r = Relu(x)  y = Det(r)", X, {}, "Det 'Det_y': the NPU has no Det"),
        ("y = NonZero(x)", X, {}, "size of its result depends on the data.*End the model before"),
        ("y = IsNaN(x)", X, {}, "have no NaN"),
        ("y = BitwiseNot(x)", {"x": ints(1)}, {}, "no operations on bits"),
        ("y = LogSoftmax(x)", {"x": normal(0, 3)}, {}, r"'x' has shape \[0, 3\].*no empty tensors"),
        ("y, s, z = DynamicQuantizeLinear(x)", X, {}, "quantize it with `calibration_config`"),
        (
            "y = Resize(x, , s)",
            {"x": normal(1, 1, 2, 2), "s": floats(1, 1, 2, 2)},
            {},
            "needs 's' when it compiles.*`constant_inputs`",
        ),
        (
            "y = GatherElements(x, i)",
            {"x": normal(2, 2, 2, 2, 2, 3)},
            {"i": np.zeros((1, 2, 2, 2, 2, 2), np.int64)},
            "rank 6 exceeds 5 at node 'GatherElements_y'",
        ),
        (
            'y = ScatterND<reduction="max">(x, i, x)',
            X,
            {"i": ints([0], [0], [1])},
            r"lacks this form of ScatterND.*reduction max",
        ),
        ("y = DFT(x)", {"x": normal(1, 5000, 1)}, {}, "length is 5000.*can afford 4096"),
    ],
)
def test_a_node_that_cannot_run_is_named_with_a_reason(body, inputs, weights, message):
    with pytest.raises(CompileError, match=message):
        qairt.compile(qairt.convert(model_of(body, inputs, **weights)))


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        ("LogSoftmax", "off by about 64.*Add 'rewrite-reductions' to `repairs`"),
        ("Erf", "the NPU has no Erf.*Add 'rewrite-elementwise' to `repairs`"),
    ],
)
def test_a_refusal_names_the_repair_that_is_off(operator, message):
    model = qairt.convert(model_of(f"y = {operator}(x)", X))
    others = qairt.CompileConfig(backend="HTP", repairs=["reduce-rank"])
    with pytest.raises(CompileError, match=message):
        qairt.compile(model, config=others)


def test_with_fallback_a_refused_node_runs_on_the_cpu_and_is_right():
    inputs = {"x": floats(0, -30, -100)}
    source = model_of("r = Add(x, x)  y = LogSoftmax(r)", inputs)
    config = qairt.CompileConfig(backend="HTP", repairs=False, allow_cpu_fallback=True)
    with qairt.compile(qairt.convert(source), config=config) as compiled:
        result = compiled(inputs, verify="off")
    assert list(result.run.cpu_nodes) == ["LogSoftmax_y"]
    assert_agrees(dict(result), on_cpu(source, inputs), 1e-3)


def test_a_long_recurrence_is_refused_before_it_is_unrolled():
    weights = {"w": normal(1, 2, 2), "r": normal(1, 2, 2)}
    source = model_of("y = RNN<hidden_size=2>(x, w, r)", {"x": normal(9000, 1, 2)}, **weights)
    model, context = repaired(source)
    assert [node.op_type for node in model.graph] == ["RNN"]
    assert "9000 steps" in context.rejected[0].reason


def test_an_unknown_repair_gets_the_nearest_name():
    with pytest.raises(ArgumentError, match=r"no repair named 'reduce-ranks'.*'reduce-rank'"):
        repaired(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }"), ["reduce-ranks"])


def test_an_operator_with_typed_attributes_is_not_narrowed():
    source = parse("""g (int64[3] x) => (int64[3] y) {
        e = ai.onnx.ml.LabelEncoder<keys_int64s=[1, 2], values_int64s=[5, 6]>(x)
        y = Add(e, e) }""")
    source.opset_import.add(domain="ai.onnx.ml", version=4)
    model, x = qairt.convert(source), ints(2, 1, 7)
    with pytest.raises(CompileError, match="LabelEncoder 'LabelEncoder_e': the NPU has no"):
        qairt.compile(model)
    assert model(x, backend="HTP", allow_cpu_fallback=True)["y"].tolist() == [12, 10, -2]


@pytest.mark.parametrize(
    ("body", "index", "message"),
    [
        ("Gather(x, i)", [0, 99], "index 99 is out of range for 8, the size of axis 0 of 'x'"),
        ("Gather<axis=-1>(x, i)", [-3], "index -3 is out of range for 2"),
        ("GatherElements(x, i)", [[8, -1]], "index 8 is out of range for 8"),
        ("GatherND(x, i)", [[7, 2]], "index 2 is out of range for 2, the size of axis 1"),
        ("ScatterElements(x, i, row)", [[-9, 0]], "index -9 is out of range for 8"),
        ("ScatterND(x, i, row)", [[99]], "index 99 is out of range for 8"),
    ],
)
def test_a_constant_index_out_of_range_is_named(body, index, message):
    constants = {"i": np.array(index), "row": np.ones((1, 2), np.float32)}
    source = parse(f"g (float[8,2] x) => (y) {{ y = {body} }}", **constants)
    with pytest.raises(ArgumentError, match=message):
        qairt.compile(qairt.convert(source))
