import numpy as np
import onnx_ir as ir
import pytest

import qairt
from qairt._graph.parameters import find_parameter_inputs
from tests.operators.building import assert_agrees, floats, ints, model_of
from tests.support.graphs import normal, on_cpu, parse

BRANCH = """y = If(c) <then_branch = a () => (float[4] t) {{ t = {} }},
                       else_branch = b () => (float[4] e) {{ e = Neg(x) }}>"""


@pytest.mark.parametrize(
    ("declared", "body", "expected"),
    [
        ("int64[1] p", "y = ReduceSum(x, p)", ("p",)),
        ("int64[1] p", "n = Add(p, one)  y = Slice(x, one, n)", ("p",)),
        ("float[1] p", "y = Resize(x, , p)", ("p",)),
        ("int64 p", "c = Equal(p, one)  " + BRANCH.format("Relu(x)"), ("p",)),
        # Data, though it may also give a size or decide a branch.
        ("int64[1] p", "y = Gather(x, p)", ()),
        ("int64[1] p", "t = Tile(x, p)  f = Cast<to=1>(p)  y = Mul(t, f)", ()),
        ("int64 p", "c = Equal(p, one)  " + BRANCH.format("Gather(x, p)"), ()),
        ("float p", "c = Greater(p, half)  " + BRANCH.format("Relu(x)"), ()),
        ("int64[1,8] p", "n = ReduceSum(p)  y = Slice(x, one, n)", ()),
        # Only its shape is read, which is fixed without freezing it.
        ("int64[2] p", "s = Shape(p)  y = Tile(x, s)", ()),
    ],
)
def test_only_inputs_that_end_in_axes_sizes_or_a_branch_are_parameters(declared, body, expected):
    text = f"g (float[4] x, {declared}) => (float[N] y) {{ {body} }}"
    assert (
        find_parameter_inputs(ir.from_proto(parse(text, one=ints(1), half=floats(0.5)))) == expected
    )


def test_a_call_follows_the_values_of_its_parameters():
    x = normal(3, 3)
    source = model_of("y = ReduceMax<keepdims=0>(x, axes)", {"x": x, "axes": ints(0)})
    with qairt.convert(source) as model:
        for axis in (0, 1):
            inputs = {"x": x, "axes": np.array([axis])}
            result = model(inputs, backend="HTP", verify="off")
            assert_agrees(dict(result), on_cpu(source, inputs), 1e-3)
