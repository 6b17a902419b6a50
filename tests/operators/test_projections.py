from collections import Counter

import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import qairt
from qairt._compiler.lower.projections import join_projections
from tests.operators.building import assert_agrees, evaluate, model_of, repaired
from tests.support.graphs import normal, on_cpu, sqnr_db

INPUTS = {"x": normal(2, 5, 8)}


def attention(outputs="y", query_bias=(8,)):
    weights = {f"w{name}": normal(8, 8, seed=i) / 3 for i, name in enumerate("qkvo")}
    weights |= {f"b{name}": normal(8, seed=i + 4) for i, name in enumerate("kvo")}
    return model_of(
        """n = LayerNormalization(x, gain)
        pq = MatMul(n, wq)  q = Add(bq, pq)  pk = MatMul(n, wk)  k = Add(pk, bk)
        pv = MatMul(n, wv)  v = Add(pv, bv)  kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, kt)  a = Softmax(s)  c = MatMul(a, v)
        po = MatMul(c, wo)  o = Add(po, bo)  y = Add(o, n)""",
        INPUTS,
        outputs,
        gain=normal(8),
        bq=normal(*query_bias),
        **weights,
    )


def operators_for_the_provider(model, path):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), settings)
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def test_all_four_projections_reach_the_provider_with_their_biases(tmp_path):
    model, _ = repaired(attention())
    assert operators_for_the_provider(model, tmp_path / "before.onnx")["Gemm"] == 0
    join_projections(model)
    assert operators_for_the_provider(model, tmp_path / "after.onnx")["Gemm"] == 4


@pytest.mark.parametrize(
    ("changes", "joined"), [({}, 3), ({"outputs": "y, pq"}, 2), ({"query_bias": (5, 1)}, 2)]
)
def test_no_number_changes(changes, joined):
    source = attention(**changes)
    expected = on_cpu(source, INPUTS)
    model, _ = repaired(source)
    join_projections(model)
    assert sum(node.op_type == "Gemm" for node in model.graph) == joined
    assert_agrees(evaluate(model, INPUTS, expected), expected, 1e-5)


@pytest.mark.parametrize("asked", [{"debug": True}, {"set_output_tensors": ["pq"]}])
def test_a_product_can_still_be_seen_before_its_bias(asked):
    expected = on_cpu(attention("y, pq"), INPUTS)
    with qairt.convert(attention()) as model:
        result = model(INPUTS, backend="HTP", **asked)
    assert all(sqnr_db(expected[name], result[name]) > 40 for name in expected)
