"""Each numeric repair fires on its patterns, leaves look-alikes alone and keeps the answer."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qairt._compiler.legalize.registry import STAGES
from qairt._quantization.prepare import BEFORE_QUANTIZATION
from tests.numerics import cases
from tests.numerics.cases import LOWEST, X, case, op_types, rewritten
from tests.support.graphs import normal, on_cpu, sqnr_db

ALL = (*STAGES["fuse"].passes, *STAGES["rescale"].passes)
FIRES = {
    "fuse-gelu": cases.GELUS,
    "fuse-norms": cases.NORMS,
    "fuse-softmax": cases.SOFTMAXES,
    "scale-roots": cases.ROOTS,
    "scale-sums": cases.SUMS,
    "split-factors": cases.FACTORS,
    "clamp-masks": cases.MASKS,
    "rescale-measured": cases.RANGES,
}


def only(name):
    return [next(step for step in ALL if step.name == name)]


def every_tensor(model, inputs):
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = {name for node in model.graph.node for name in node.output}
    names -= {output.name for output in model.graph.output}
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return on_cpu(exposed, inputs)


def test_every_repair_has_cases():
    assert {step.name for step in ALL} == FIRES.keys()


@pytest.mark.parametrize(
    ("repair", "name"), [(repair, name) for repair, group in FIRES.items() for name in group]
)
def test_every_source_name_keeps_its_value(repair, name):
    model, inputs = FIRES[repair][name]
    after, context = rewritten(model, only(repair), [inputs])

    assert context.applied
    before, tensors = every_tensor(model, inputs), every_tensor(after, inputs)
    restored = {origin.source: tensors[n] * origin.scale for n, origin in context.renamed.items()}
    assert "y" in tensors
    for tensor, values in (tensors | restored).items():
        if tensor in before:
            assert sqnr_db(before[tensor], values) > (75 if repair == "fuse-gelu" else 100), tensor


@pytest.mark.parametrize("name", cases.GELUS)
def test_gelu_becomes_one_node(name):
    assert op_types(rewritten(cases.GELUS[name].model, ALL)[0]) == ["Gelu"]


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("pytorch layer norm", "LayerNormalization"),
        ("flax", "LayerNormalization"),
        ("llama", "RMSNormalization"),
        ("unit length", "SimplifiedLayerNormalization"),
    ],
)
def test_norm_takes_in_its_gain_and_bias(name, fused):
    assert op_types(rewritten(cases.NORMS[name].model, ALL)[0]) == [fused]


@pytest.mark.parametrize("group", [cases.NORMS, cases.ROOTS], ids=["norms", "roots"])
def test_epsilon_is_kept(group):
    for name, (model, inputs) in group.items():
        faint = {key: values * np.float32(1e-6) for key, values in inputs.items()}
        after = rewritten(model, ALL)[0]
        assert sqnr_db(on_cpu(model, faint)["y"], on_cpu(after, faint)["y"]) > 90, name


SQUARE = normal(8, 8)
LOOK_ALIKES = {
    "another curve": ("fuse-gelu", case("e = Erf(x) s = Add(e, c) y = Mul(x, s)", X, c=1.0)),
    "another gate": (
        "fuse-gelu",
        case("d = Mul(x, r) e = Erf(d) s = Add(e, c) h = Mul(z, k) y = Mul(h, s)",
             {"x": X, "z": -X}, r=0.5**0.5, c=1.0, k=0.5),
    ),
    "statistic of the other axis": (
        "fuse-norms", case("r = ReduceL2<keepdims=0>(x, a) y = Div(x, r)", SQUARE, a=[1]),
    ),
    "norm of another tensor": (
        "fuse-norms", case("r = ReduceL2(z, a) y = Div(x, r)", {"x": X, "z": X + 1}, a=[2]),
    ),
    "norm with a real floor": (
        "fuse-norms", case("r = ReduceL2(x, a) f = Max(r, c) y = Div(x, f)", X, a=[2], c=6.0),
    ),
    "sum of the other axis": (
        "fuse-softmax",
        case("e = Exp(x) s = ReduceSum<keepdims=0>(e, a) y = Div(e, s)", SQUARE, a=[1]),
    ),
    "low temperature": ("clamp-masks", case("s = Mul(x, c) y = Softmax(s)", X, c=-1e6)),
    "low temperature and a bias": (
        "clamp-masks", case("t = Mul(x, c) s = Add(t, b) y = Softmax(s)", X, c=1e6, b=cases.BIAS),
    ),
    "large offsets": (
        "clamp-masks", case("s = Add(x, c) y = Softmax(s)", X, c=cases.BIAS - 50000),
    ),
    "log of masked scores": (
        "clamp-masks",
        case("s = Add(x, c) y = LogSoftmax(s)", SQUARE, c=np.where(cases.FUTURE, -1e9, 0)),
    ),
    "mask as a factor": ("split-factors", case("i = Sub(k, x) y = Mul(i, c)", X, k=1.0, c=1e9)),
    "healthy ranges": ("rescale-measured", case("q = Mul(x, x) y = Div(q, x)", X)),
    "closed gate": (
        "rescale-measured", case("g = Sigmoid(x) p = Mul(g, x) y = Add(p, x)", X / 10 - 14),
    ),
    "masked maximum": (
        "rescale-measured",
        case("w = Where(m, c, x) r = Transpose(w) y = ReduceMax(r, a)",
             {"x": SQUARE, "m": cases.FUTURE}, c=-1e9, a=[0]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    repair, (model, inputs) = LOOK_ALIKES[name]
    after, context = rewritten(model, only(repair), [inputs])
    assert not context.applied
    assert op_types(after) == op_types(model)


@pytest.mark.parametrize("measured", [False, True])
@pytest.mark.parametrize("name", cases.MASKS)
def test_masks_are_small_enough_to_quantize(name, measured):
    model, inputs = cases.MASKS[name]
    after, _ = rewritten(model, BEFORE_QUANTIZATION, [inputs] * measured)

    tensors = every_tensor(after, inputs)
    assert max(np.abs(values).max() for values in tensors.values()) <= (50 if measured else 200)
    np.testing.assert_allclose(tensors["y"], on_cpu(model, inputs)["y"], atol=1e-5)


def test_measured_mask_outweighs_large_scores():
    model, inputs = cases.MASKS["multiplied"]
    inputs = inputs | {"x": np.where(cases.KEEP, cases.SCORES, cases.SCORES + 300)}
    after, _ = rewritten(model, BEFORE_QUANTIZATION, [inputs])
    np.testing.assert_allclose(on_cpu(after, inputs)["y"], on_cpu(model, inputs)["y"], atol=1e-5)


def test_a_small_mask_that_large_scores_outweigh_is_left_alone():
    model, inputs = cases.SMALL_MASK
    inputs = inputs | {"x": np.where(cases.KEEP, cases.SCORES, cases.SCORES + 1000)}
    after, context = rewritten(model, BEFORE_QUANTIZATION, [inputs])
    assert not context.applied
    np.testing.assert_array_equal(on_cpu(after, inputs)["y"], on_cpu(model, inputs)["y"])


def test_other_readers_of_a_mask_see_the_source_constant():
    model, inputs = case(
        "b = Where(m, c, zero) s = Add(x, b) y = Softmax(s) hidden = Equal(b, c)",
        {"x": SQUARE, "m": cases.FUTURE},
        outputs="float[] y, bool[] hidden",
        c=LOWEST,
        zero=0.0,
    )
    after, context = rewritten(model, ALL)
    assert [repair.node for repair in context.applied] == ["Softmax_y"]
    np.testing.assert_array_equal(on_cpu(after, inputs)["hidden"], cases.FUTURE)


def test_patterns_are_found_with_an_open_batch():
    for model, inputs in (cases.NORMS["flax"], cases.GELUS["pytorch"], cases.MASKS["filled"]):
        model = onnx.ModelProto.FromString(model.SerializeToString())
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        after, context = rewritten(model, BEFORE_QUANTIZATION)
        assert context.applied
        first = {name: values[:1] for name, values in inputs.items()}
        assert sqnr_db(on_cpu(model, first)["y"], on_cpu(after, first)["y"]) > 90


@pytest.mark.parametrize("name", cases.RANGES)
def test_measured_tensors_fit_in_fp16(name):
    model, inputs = cases.RANGES[name]
    after, _ = rewritten(model, only("rescale-measured"), [inputs])
    constants = map(onnx.numpy_helper.to_array, after.graph.initializer)
    assert all(np.abs(values).max() < 65504 for values in constants)
    for values in every_tensor(after, inputs).values():
        assert 2**-14 <= np.abs(values).max() < 65504


STEPS = ["Mul({0}, {1})", "Add({0}, {1})", "Div({0}, {1})", "Max({0}, {1})", "Sqrt({0})"]
STEPS += ["Mul({0}, big)", "Add({0}, big)", "Mul(small, {0})", "Tanh({0})", "Reciprocal({0})"]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=2, max_size=5),
    st.sampled_from([0.01, 1, 300]),
)
def test_rescaling_keeps_the_value_of_any_formula(steps, size):
    names, lines = ["x"], []
    for step, other in steps:
        lines.append(f"t{len(names)} = {step.format(names[-1], names[other % len(names)])}")
        names.append(f"t{len(names)}")
    body = " ".join([*lines, f"y = Identity({names[-1]})"])
    model, inputs = case(body, size * (1 + np.abs(SQUARE)), big=3e5, small=1e-6)
    after, _ = rewritten(model, only("rescale-measured"), [inputs])
    np.testing.assert_allclose(on_cpu(after, inputs)["y"], on_cpu(model, inputs)["y"], rtol=1e-4)
