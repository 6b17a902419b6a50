import numpy as np
import onnx
import pytest

import qairt
from qairt._core.errors import ArgumentError, CompileError
from tests.operators.building import floats, ints, model_of, repaired
from tests.support.graphs import normal, on_cpu

ONE = ints(1)


def limits_of(body, inputs, **options):
    _, context = repaired(model_of(body, inputs, **options))
    return {name: (limit.low, limit.high) for name, limit in context.input_limits.items()}


@pytest.mark.parametrize("repairs", [True, False])
def test_an_int64_beyond_32_bits_is_an_error_that_names_the_input_and_the_limit(repairs):
    source = model_of("y = Add(count, one)", {"count": ONE}, one=ONE)
    config = qairt.CompileConfig(backend="HTP", repairs=repairs)
    with qairt.compile(qairt.convert(source), config=config) as compiled:
        result = compiled(ints(2**31 - 2), verify="off")["y"]
        assert (result.dtype, result.item()) == (np.int64, 2**31 - 1)
        with pytest.raises(ArgumentError, match=r"'count' holds 2147483653.* to 2147483646.*Add_y"):
            compiled(ints(2**31 + 5), verify="off")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Add(a, b)", {"a": 2**30 - 1, "b": 2**30 - 1}),
        ("y = Mul(a, b)", {"a": 46340, "b": 46340}),
        ("p = Mul(a, thousand)  y = Max(p, b)", {"a": 2147483, "b": 2**31 - 1}),
        ("s = ReduceSum(a)  y = Mod(s, b)", {"a": 2**22, "b": 2**31 - 1}),
        ("f = Cast<to=1>(a)  g = Neg(f)  y = Less(a, b)", {"a": 65504, "b": 2**31 - 1}),
        # A comparison ends the chain: whatever follows counts only zeros and ones.
        (
            "e = Equal(a, b)  m = Cast<to=7>(e)  y = Mul(m, thousand)",
            dict.fromkeys("ab", 2**31 - 1),
        ),
    ],
)
def test_limits_follow_the_arithmetic(body, expected):
    inputs = {"a": ints(1, 2, 3, 4), "b": ints(1, 2, 3, 4)}
    outputs = "y, g" if "g =" in body else "y"
    limits = limits_of(body, inputs, outputs=outputs, thousand=ints(1000))
    assert {name: high for name, (_, high) in limits.items()} == expected


def test_token_ids_are_limited_to_the_table_that_they_index():
    body = "flat = Reshape(ids, shape)  y = Gather(table, flat)"
    assert limits_of(body, {"ids": ints([1, 2])}, shape=ints(-1), table=normal(50, 4)) == {
        "ids": (-50, 49)
    }


def test_a_column_of_indices_does_not_limit_the_other_columns():
    body = "ids = Gather<axis=1>(x, zero)  y = Gather(table, ids)"
    limits = limits_of(body, {"x": ints([1, 900])}, zero=np.int64(0), table=normal(50, 4))
    assert limits == {"x": (-(2**31), 2**31 - 1)}


def test_short_integers_and_ordinary_floats_have_no_limit():
    assert limits_of("y = Mul(x, x)", {"x": ints(1, dtype="u1")}) == {}
    assert limits_of("y = Mul(x, x)", {"x": floats(1)}) == {}


def test_logits_whose_differences_fp16_cannot_hold_are_an_error_but_masks_are_not():
    with qairt.convert(model_of("y = Softmax(x)", {"x": floats(0, 0)})) as model:
        masked = model(floats(-np.inf, 3), backend="HTP", verify="off")["y"]
        np.testing.assert_allclose(masked, [0, 1], atol=2e-3)
        with pytest.raises(ArgumentError, match=r"'x' holds 10001.*16-bit floats"):
            model(floats(10000, 10001), backend="HTP", verify="off")


def test_a_constant_beyond_32_bits_is_refused():
    source = model_of("y = Mul(x, prime)", {"x": ONE}, prime=ints(2**40 + 15))
    with pytest.raises(CompileError, match="'prime' holds 1099511627791, beyond the NPU's 32-bit"):
        qairt.compile(qairt.convert(source))


def test_int64_stays_at_the_boundary_so_that_a_saved_model_needs_no_cpu_node(tmp_path):
    inputs = {"ids": ints([1, -1, 2]), "mask": ints(1, 1, 0, 1)}
    body = "g = Gather(table, ids)  m = Cast<to=1>(mask)  p = Mul(g, m)  y = ArgMax<axis=2>(p)"
    source = model_of(body, inputs, table=normal(5, 4))
    with qairt.compile(qairt.convert(source)) as compiled:
        np.testing.assert_array_equal(compiled(inputs)["y"], on_cpu(source, inputs)["y"])
        with pytest.raises(ValueError, match="'mask' holds 4294967297"):
            compiled(inputs | {"mask": ints(2**32 + 1, 1, 0, 1)})
        saved = onnx.load(compiled.save(tmp_path / "m.onnx"))
    assert [node.op_type for node in saved.graph.node] == ["EPContext"]
