"""What holds for rewrites of every kind: names, cost, functions and quantized groups."""

import numpy as np
import onnx
import pytest

import qairt
from qairt._core.errors import CompileError
from tests.operators.building import assert_agrees, evaluate, floats, ints, model_of, repaired
from tests.support.graphs import normal, on_cpu, parse

STEP = np.float32(0.04)
ENCODING = {"step": STEP, "zero": np.uint8(128)}


def quantized(source, target):
    return (
        f"{target}_q = QuantizeLinear({source}, step, zero) "
        f"{target} = DequantizeLinear({target}_q, step, zero) "
    )


def assert_runs_on_integers(source, inputs, steps):
    """SM7325 has no floating point, so a node that lost its encodings would not compile for it."""
    with qairt.convert(source) as model:
        result = model(inputs, backend="HTP", soc_details="chipset:SM7325", verify="off")
    np.testing.assert_allclose(result["y"], on_cpu(source, inputs)["y"], atol=steps * STEP * 1.01)


@pytest.mark.parametrize(
    ("node", "shape", "weights"),
    [
        ("Transpose(a)", (2, 2, 3, 2, 3, 4), {}),
        ("Sigmoid(a)", (2, 2, 3, 2, 3, 4), {}),
        ("Concat<axis=1>(a, a)", (2, 3, 2, 3, 4), {}),
        ("Gather(a, n)", (2, 3, 2, 3, 4), {"n": ints(1)}),
        ("Resize(a, , , n)", (1, 2, 6, 8), {"n": ints(1, 2, 9, 5)}),
        ("Resize(a, , n)", (1, 2, 3, 4), {"n": floats(1, 1, 2, 2)}),
        ('Pad<mode="edge">(a, n)', (1, 2, 3, 4), {"n": ints(0, 0, 1, 1, 0, 0, 1, 1)}),
        ("Pad(a, n)", (24, 33), {"n": ints(0, 0, 0, 1)}),
        ("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)", (1, 2, 35, 34), {}),
        ("MaxPool<kernel_shape=[2,2], dilations=[2,2]>(a)", (1, 2, 6, 6), {}),
        ("MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(a)", (1, 2, 6, 6), {}),
        ('Einsum<equation="bic,bjc->bji">(a, a)', (2, 3, 2), {}),
    ],
)
def test_a_quantized_node_stays_quantized(node, shape, weights):
    inputs = {"x": normal(*shape)}
    body = f"{quantized('x', 'a')} b = {node} {quantized('b', 'y')}"
    assert_runs_on_integers(model_of(body, inputs, **ENCODING, **weights), inputs, steps=1)


def test_a_quantized_node_whose_rewrite_needs_floats_runs_only_on_chips_that_have_them():
    inputs = {"x": normal(4, 8)}
    body = f"{quantized('x', 'a')} b = LpNormalization<p=1>(a) {quantized('b', 'y')}"
    source = model_of(body, inputs, **ENCODING)
    with qairt.convert(source) as model:
        result = model(inputs, backend="HTP", verify="off")
        np.testing.assert_allclose(result["y"], on_cpu(source, inputs)["y"], atol=STEP * 1.01)
        with pytest.raises(CompileError, match=r"_b': .* rewritten in floats, which SM7325"):
            model(inputs, backend="HTP", soc_details="chipset:SM7325")


def test_a_gelu_that_was_quantized_node_by_node_is_fused():
    inputs = {"x": normal(4, 8)}
    constants = {"root": np.sqrt(2), "one": 1, "half": 0.5}
    body = "".join(f"{name} = DequantizeLinear(unit, {name}_step) " for name in constants) + (
        f"{quantized('x', 'a')} d = Div(a, root) {quantized('d', 'dq')} e = Erf(dq)"
        f"{quantized('e', 'eq')} s = Add(eq, one) {quantized('s', 'sq')} h = Mul(a, half)"
        f"{quantized('h', 'hq')} g = Mul(hq, sq) {quantized('g', 'y')}"
    ).replace(")", ") ")
    steps = {f"{name}_step": np.float32(number) for name, number in constants.items()}
    source = model_of(body, inputs, unit=np.uint8(1), **steps, **ENCODING)
    assert [applied.repair for applied in repaired(source)[1].applied] == ["fuse-gelu"]
    assert_runs_on_integers(source, inputs, steps=3)


def test_a_resize_of_a_large_image_stays_small():
    text = """g (float[1,3,1080,1920] x) => (float[1,3,360,640] y)
        { y = Resize<mode="cubic", antialias=1>(x, , , n) }"""
    model, _ = repaired(parse(text, n=ints(1, 3, 360, 640)))
    constants = sum(value.const_value.size for value in model.graph.initializers.values())
    assert "Resize" not in {node.op_type for node in model.graph}
    assert len(model.graph) < 80
    assert constants < 30 * (360 + 640)


def test_nodes_that_the_npu_runs_well_are_left_alone():
    body = """c = Conv<pads=[1,1,1,1]>(x, w)  p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)
        r = Resize<mode="linear">(p, , s)  y = LayerNormalization(r, g)"""
    weights = {"w": normal(2, 2, 3, 3), "s": floats(1, 1, 2, 2), "g": normal(8)}
    _, context = repaired(model_of(body, {"x": normal(1, 2, 4, 4)}, **weights))
    assert not context.applied


@pytest.mark.parametrize(
    "body", ["y = Neg(x)", "y = ArgMax<axis=2>(x)", "a = ArgMax<axis=1>(x)  y = Add(a, a)"]
)
def test_narrowing_and_merging_axes_do_not_undo_each_other(body):
    inputs = {"x": np.random.default_rng(0).permutation(96).reshape(2, 2, 3, 2, 2, 2)}
    source = model_of(body, inputs)
    assert len(repaired(source)[0].graph) < 20
    with qairt.convert(source) as model:
        result = model(inputs, backend="HTP", verify="off")
    assert_agrees(dict(result), on_cpu(source, inputs), 0)


def test_rewritten_layers_keep_their_names_types_and_shapes_for_debugging():
    inputs = {"x": ints([1, -2], [3, 4]).reshape(1, 2, 1, 1, 1, 2)}
    source = model_of("n = Neg(x)  f = Cast<to=1>(n)  e = Erf(f)  y = Relu(e)", inputs)
    config = qairt.CompileConfig(backend="HTP", set_output_tensors=["n", "e"])
    with qairt.compile(qairt.convert(source), config=config) as compiled:
        result = compiled(inputs, verify="off")
    layers = model_of("n = Neg(x)  f = Cast<to=1>(n)  e = Erf(f)", inputs, outputs="n, e")
    assert_agrees(dict(result), on_cpu(layers, inputs), 2e-3)


def test_the_models_own_functions_are_inlined():
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[4] x) => (float[4] y) { t = own.Squash(x)  y = own.Squash(t) }
        <domain: "own", opset_import: ["": 21]>
        Squash (a) => (b) { e = Erf(a)  b = Add(e, a) }""")
    inputs = {"x": normal(4)}
    with qairt.convert(source) as model:
        result = model(inputs, backend="HTP", verify="off")
    assert_agrees(dict(result), on_cpu(source, inputs), 5e-3)


def test_an_old_opset_with_onnx_runtimes_operators_and_large_weights_is_repaired():
    inputs = {"x": normal(2, 3, 64)}
    body = """m = MatMul(x, w)  n = LayerNormalization<axis=-1>(m, g, g)
        b = com.microsoft.BiasGelu(n, g)  s = Softmax<axis=1>(b)  e = Erf(s)
        u = Unsqueeze<axes=[0]>(e)  y = Squeeze<axes=[0]>(u)"""
    source = model_of(body, inputs, opset=11, w=normal(64, 64), g=normal(64) / 2)
    with qairt.convert(source) as model:
        result = model(inputs, backend="HTP", verify="off")
    assert_agrees(dict(result), on_cpu(source, inputs), 1e-2)


@pytest.mark.parametrize("opset", [9, 11, 12])
@pytest.mark.parametrize("axis", [1, 2, -1])
def test_attributes_of_old_opsets_keep_their_meaning(opset, axis):
    inputs = {"x": normal(2, 3, 4)}
    body = f"""s = Softmax<axis={axis}>(x)  a, b = Split<axis=2, split=[1, 3]>(s)
        t = ReduceSum<axes=[2], keepdims=0>(b)  q = Squeeze<axes=[2]>(a)  d = Sub(t, q)
        l = LogSoftmax(d)  y = Unsqueeze<axes=[0, 2]>(l)"""
    source = model_of(body, inputs, opset=opset)
    model, _ = repaired(source)
    assert model.opset_imports[""] == 13
    expected = on_cpu(source, inputs)
    assert_agrees(evaluate(model, inputs, expected), expected, 1e-5)


def test_an_empty_cache_is_dropped_from_the_first_step_of_a_decoder():
    inputs = {"past": normal(1, 0, 4), "x": normal(1, 2, 4)}
    source = model_of("k = Concat<axis=1>(past, x)  y = Relu(k)", inputs)
    with qairt.convert(source) as model:
        result = model(inputs, backend="HTP", verify="off")
    assert_agrees(dict(result), on_cpu(source, inputs), 1e-3)


@pytest.mark.parametrize(
    ("fused", "standard"),
    [
        ("BiasAdd(x, a, x)", "s = Add(x, a)  y = Add(s, x)"),
        (
            "BiasSplitGelu(x, a)",
            "s = Add(x, a)  v, g = Split<axis=-1, num_outputs=2>(s)  e = Gelu(g)  y = Mul(v, e)",
        ),
        (
            "GroupNorm<groups=2, activation=1>(x, a, b)",
            """t = Transpose<perm=[0,3,1,2]>(x)  n = GroupNormalization<num_groups=2>(t, a, b)
            s = Sigmoid(n)  m = Mul(n, s)  y = Transpose<perm=[0,2,3,1]>(m)""",
        ),
    ],
)
def test_fused_operators_without_a_cpu_kernel_match_their_definitions(fused, standard):
    inputs = {"x": normal(1, 2, 3, 4)}
    source = model_of(standard, inputs, a=normal(4, seed=1), b=normal(4, seed=2))
    expected = on_cpu(source, inputs)
    del source.graph.node[:]
    source.graph.node.append(onnx.parser.parse_node(f"[fused] y = com.microsoft.{fused}"))
    source.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert_agrees(evaluate(repaired(source)[0], inputs, expected), expected, 1e-4)
