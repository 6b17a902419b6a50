"""Quantized models on a chip that has no floating point, against the float model on the CPU."""

import numpy as np
import pytest

import qairt
from tests.operators.building import floats, ints, model_of
from tests.quantization.helpers import quantize
from tests.support.graphs import normal, on_cpu, parse, sqnr_db

QCS6490 = {"backend": "HTP", "verify": "off", "soc_details": "chipset:QCS6490"}
LSTM = "y = LSTM<hidden_size=8>(x, w, r)"
ROWS = {"x": normal(6, 4), "i": ints(4, -5).reshape(2, 1), "u": 3 * normal(2, 4, seed=1)}


def recurrent(gates, hidden=8):
    shapes = {"w": (1, gates * hidden, 8), "r": (1, gates * hidden, hidden)}
    return {name: normal(*shape, seed=1) / shape[-1] ** 0.5 for name, shape in shapes.items()}


def pool(kernel, pad):
    return f"y = AveragePool<kernel_shape=[{kernel},{kernel}], pads=[{pad},{pad},{pad},{pad}]>(x)"


# The nodes, their inputs and their constants.
CASES = {
    "lstm": (LSTM, {"x": normal(6, 1, 8)}, recurrent(4)),
    "wide gru": ("y = GRU<hidden_size=96>(x, w, r)", {"x": normal(2, 1, 8)}, recurrent(3, 96)),
    "gru with fed weights": (
        "y = GRU<hidden_size=8>(x, w, r)",
        {"x": normal(2, 3, 8), **recurrent(3)},
        {},
    ),
    "top values": (
        "m = MatMul(x, w)  s = Sigmoid(m)  y, i = TopK(s, k)",
        {"x": normal(2, 16)},
        {"w": normal(16, 40) / 4, "k": ints(3)},
    ),
    "scatter": ("y = ScatterND(x, i, u)", ROWS, {}),
    "adding scatter": ('y = ScatterND<reduction="add">(x, i, u)', ROWS, {}),
    "scatter of elements": (
        "y = ScatterElements(x, i, u)",
        ROWS | {"u": floats(9, -7).reshape(2, 1)},
        {},
    ),
    "negative rows": ("y = Gather(x, i)", {"x": ROWS["x"], "i": ROWS["i"]}, {}),
    "reciprocal": (
        "c = Conv(x, w, b)  y = Reciprocal(c)",
        {"x": normal(1, 3, 8, 8)},
        {"w": normal(2, 3, 3, 3) / 20, "b": floats(3, -3)},
    ),
    "table": ("y = Sinh(x)", {"x": normal(4, 8)}, {}),
    "length": ("y = ReduceL2(x, k)", {"x": normal(4, 16)}, {"k": ints(1)}),
    "dot product": (
        "m = Mul(a, b)  y = ReduceSum<keepdims=0>(m)",
        {"a": floats(1.4, 1.9, 1.3), "b": floats(0.7, 0.9, 0.9)},
        {},
    ),
    "outer product": (
        "c = Unsqueeze(a, last)  r = Unsqueeze(b, middle)  y = Mul(c, r)",
        {"a": normal(4, 8), "b": normal(4, 8, seed=1)},
        {"last": ints(2), "middle": ints(1)},
    ),
    "pool of one channel": (pool(3, 1), {"x": normal(1, 1, 6, 6)}, {}),
    "widely padded pool": (pool(3, 2), {"x": normal(1, 4, 6, 6)}, {}),
    "fed kernel": (
        "y = Conv(x, w, b)",
        {"x": normal(1, 3, 6, 6), "w": normal(4, 3, 3, 3), "b": normal(4)},
        {},
    ),
    "fed norm": (
        "y = LayerNormalization(x, w, b)",
        {"x": normal(3, 8), "w": normal(8, seed=1), "b": normal(8, seed=2)},
        {},
    ),
}


@pytest.mark.parametrize(("bits", "least_db"), [(8, 30), (16, 45)])
@pytest.mark.parametrize("case", CASES)
def test_it_is_right_on_integers_alone(case, bits, least_db):
    body, inputs, constants = CASES[case]
    source = model_of(body, inputs, **constants)
    result = quantize(source, [inputs], act_precision=bits)(inputs, **QCS6490)
    assert sqnr_db(on_cpu(source, inputs)["y"], result["y"]) > least_db


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_gives_onnxs_indices_among_equal_values(largest):
    inputs = {"x": floats(3, -1, 3, -2, -1, 7, -4, 3)}
    source = model_of(f"y, i = TopK<largest={largest}>(x, k)", inputs, "y, i", k=ints(4))
    result = quantize(source, [inputs], act_precision=16)(inputs, **QCS6490)
    for name, expected in on_cpu(source, inputs).items():
        np.testing.assert_array_equal(result[name], expected)


def test_negative_whole_numbers_are_cast_exactly():
    inputs = {"x": np.arange(-9, 4, dtype=np.float32)}
    source = model_of("y = Cast<to=6>(x)  n = Neg(x)", inputs, "y, n")
    found = quantize(source, [inputs], act_precision=16)(inputs, **QCS6490)["y"]
    assert found.tolist() == list(range(-9, 4))


def test_attention_hides_large_values_behind_a_fed_mask():
    inputs = {name: normal(1, 1, 4, 8, seed=seed) for seed, name in enumerate("qkv")}
    inputs["v"][:, :, -1], inputs["m"] = 100, np.tile(floats(0, 0.3, -1, -np.inf), (4, 1))
    source = model_of("y = Attention(q, k, v, m)", inputs, opset=23)
    result = quantize(source, [inputs], act_precision=16)(inputs, **QCS6490)
    assert sqnr_db(on_cpu(source, inputs)["y"], result["y"]) > 40


def test_a_decomposed_node_keeps_its_name_and_its_state_one_encoding():
    source = parse(
        "g (float[1,1,8] x, float[1,1,8] before) => (float[1,1,1,8] y, float[1,1,8] after)"
        "{ [cell] y, after = GRU<hidden_size=8>(x, w, r, , , before) }",
        **recurrent(3),
    )
    frames = [{"x": frame} for frame in normal(6, 1, 1, 8)]
    model = quantize(source, frames, act_precision=16, state={"after": "before"})
    report = model.quantization_report
    assert report["decomposed"] == {"cell": "unrolled over its steps"}
    assert report["tensors"]["after"]["scale"] == report["tensors"]["before"]["scale"]
    config = qairt.CompileConfig(backend="HTP", soc_details="chipset:QCS6490")
    result = qairt.compile(model, config=config)(
        frames[0] | {"before": np.zeros((1, 1, 8), np.float32)}, profiling_level="basic"
    )
    (graph,) = result.profiling_data.graphs
    assert {node for origin in graph.source_map.origins.values() for node in origin.nodes} == {
        "cell"
    }


def test_with_an_open_dimension_it_needs_floats_and_the_refusal_says_what_to_do():
    source = parse(f"g (float[t,1,8] x) => (float[t,1,1,8] y) {{ {LSTM} }}", **recurrent(4))
    inputs = {"x": normal(3, 1, 8)}
    model = quantize(source, [inputs], act_precision=16)
    assert sqnr_db(on_cpu(source, inputs)["y"], model(inputs, backend="HTP")["y"]) > 45
    with pytest.raises(qairt.QairtError, match=r"LSTM 'LSTM_y'.*with fixed shapes"):
        model(inputs, **QCS6490)
