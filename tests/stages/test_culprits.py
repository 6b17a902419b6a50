"""A refusal names the culprit alone, and says what is left to do."""

import numpy as np
import onnx
import pytest

import qairt
from qairt._compiler.lower.toolchain import Toolchain, describe
from qairt._core.errors import CompilerFailedError
from qairt._protocol.messages import LowerResult
from qairt._protocol.options import FileFormat
from tests.stages.models import detector
from tests.stages.test_running import IMAGE, staged
from tests.support.graphs import normal, on_cpu, parse, sqnr_db


def blame(proto):
    """The nodes that `compile` names, which `check` must name too."""
    with pytest.raises(qairt.QairtError) as refusal:
        qairt.compile(qairt.convert(proto))
    nodes = [rejection.node for rejection in qairt.check(proto).rejected]
    named = [node.name for node in proto.graph.node if f"'{node.name}'" in str(refusal.value)]
    assert nodes == named
    return nodes, str(refusal.value)


@pytest.mark.parametrize(
    ("body", "culprits"),
    [
        ("r = Relu(x)  n = RandomNormalLike(r)  y = Add(r, n)", ["RandomNormalLike_n"]),
        ("r = Relu(x)  i = NonZero(r)  f = Cast<to=1>(i)  e = Exp(f)  y = Neg(e)", ["NonZero_i"]),
        (
            "r = Relu(x)  i = NonZero(r)  f = Cast<to=1>(i)  y = RandomUniformLike(f)",
            ["NonZero_i", "RandomUniformLike_y"],
        ),
        (
            "m = ReduceMax<keepdims=0>(x)  r = Range(zero, m, one)  s = Shape(r)"
            "  c = ConstantOfShape(s)  y = Add(r, c)",
            ["Range_r"],
        ),
        (
            "d = Cast<to=11>(x)  r = RandomUniformLike(d)  m = Mul(d, r)  y = Cast<to=1>(m)",
            ["RandomUniformLike_r"],
        ),
    ],
)
def test_sound_neighbours_are_not_named(body, culprits):
    numbers = {"zero": np.float32(0), "one": np.float32(1)}
    nodes, message = blame(parse(f"g (float[1,8] x) => (float[] y) {{ {body} }}", **numbers))
    assert nodes == culprits
    assert "constant_inputs" not in message


def test_a_refusal_gives_the_share_and_where_to_end_the_model():
    _, message = blame(detector())
    assert "100% of the work would stay on the NPU, in 1 stage," in message
    assert "end_at=['boxes', 'scores']" in message
    result = qairt.compile(qairt.convert(detector(), end_at=["boxes", "scores"]))(IMAGE)
    assert list(result.data) == ["boxes", "scores"]


def test_fallback_with_nothing_for_the_npu_is_an_error():
    proto = parse("g (float[4,4] x) => (float y) { a = Neg(x)  y = Det(a) }")
    assert staged(proto).npu_share == 0.5
    with pytest.raises(qairt.QairtError, match="None of the work would stay on the NPU"):
        staged(parse("g (float[4,4] x) => (float y) { y = Det(x) }"))


CHAIN = """g (float[1,8] x) => (float[1,8] y)
{ a = Neg(x)  b = Abs(a)  c = Tanh(b)  d = Relu(c)  y = Neg(d) }"""


@pytest.mark.parametrize("fault", ["crash in lowering", "crash in finalizing", "inserted node"])
def test_a_failure_without_a_name_is_bisected(fault, monkeypatch, cache_dir):
    lower, finalize = Toolchain.lower, Toolchain.finalize

    def fail_to_lower(toolchain, source, graph, folder):
        if all(node.op_type != "Tanh" for node in onnx.load_from_string(graph).graph.node):
            return lower(toolchain, source, graph, folder)
        if fault == "inserted node":
            return LowerResult((("Transpose_token_14", "Transpose", "Failed to add node"),))
        raise CompilerFailedError("the worker was killed by SIGSEGV")

    def fail_to_finalize(toolchain, dlcs, name, path):
        graphs = [describe(dlc.path, FileFormat.DLC).graphs[0] for dlc in dlcs]
        if any("Tanh" in node[0] for graph in graphs for node in graph.nodes):
            raise CompilerFailedError("the worker was killed by SIGSEGV")
        return finalize(toolchain, dlcs, name, path)

    if fault == "crash in finalizing":
        monkeypatch.setattr(Toolchain, "finalize", fail_to_finalize)
    else:
        monkeypatch.setattr(Toolchain, "lower", fail_to_lower)
    nodes, message = blame(parse(CHAIN))
    assert nodes == ["Tanh_c"]
    assert ("SIGSEGV" in message) == ("crash" in fault)
    result = staged(parse(CHAIN))(x := normal(1, 8))
    assert result.run.cpu_nodes == ("Tanh_c",)
    assert sqnr_db(on_cpu(parse(CHAIN), {"x": x})["y"], result["y"]) > 40


def test_no_node_is_blamed_when_every_graph_fails(monkeypatch, cache_dir):
    monkeypatch.setattr(Toolchain, "lower", lambda *_: LowerResult((), "no backend"))
    with pytest.raises(qairt.QairtError, match=r"no backend\nA graph of one node fails too"):
        qairt.compile(qairt.convert(parse(CHAIN)))


def test_a_model_can_start_and_end_at_named_tensors():
    model = qairt.convert(parse(CHAIN), start_at="b", end_at=["d", "c"])
    result = model({"b": (b := normal(1, 8))})
    assert list(result.data) == ["d", "c"]
    assert sqnr_db(np.maximum(np.tanh(b), 0), result["d"]) > 100


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"end_at": ["Tanh_c"]}, "It is a node, which gives 'c'"),
        ({"end_at": ["x"]}, "end_at names 'x', which is an input"),
        ({"start_at": ["bb"]}, "Did you mean 'b'"),
        ({"start_at": ["d"], "end_at": ["b"]}, "'d', which the outputs 'b' are not computed from"),
    ],
)
def test_a_cut_that_does_not_fit_is_explained(fields, message):
    with pytest.raises(ValueError, match=message):
        qairt.convert(parse(CHAIN), **fields)


def test_what_has_no_fallback_option_says_how_to_get_stages(tmp_path):
    model = qairt.convert(detector())
    with pytest.raises(qairt.QairtError, match="A DLC holds no stages"):
        model.save(tmp_path / "m.dlc")
    with pytest.raises(qairt.QairtError, match="give the result as `compiled`"):
        qairt.compare(model, IMAGE)


def test_a_model_that_quantizing_left_in_floats_is_not_told_to_be_quantized():
    proto = parse("g (float[1,8] x) => (int32[1,8] y) { r = Round(x)  y = Cast<to=6>(r) }")
    calibration = qairt.CalibrationConfig(dataset=[normal(1, 8)])
    model, chip = qairt.convert(proto, calibration_config=calibration), "chipset:QCS6490"
    with pytest.raises(qairt.QairtError, match=r"left the whole model in floats.*'Round_r'"):
        staged(model, soc_details=chip)
    (risk,) = qairt.check(model, soc_details=chip).risks
    assert "left the whole model in floats" in risk.remedy
