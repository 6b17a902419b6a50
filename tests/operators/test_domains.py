"""An operator is known by its domain as well as by its name."""

import numpy as np
import pytest

import qairt
from qairt._core.errors import ArgumentError, CompileError
from tests.operators.building import assert_agrees, ints, repaired
from tests.support.graphs import normal, on_cpu, parse


def with_domain(domain, text, **weights):
    model = parse(text, **weights)
    model.opset_import.add(domain=domain, version=1)
    return model


def test_a_file_laid_out_for_one_cpu_is_refused():
    source = with_domain(
        "com.microsoft.nchwc",
        "g (float[1,16,8,8] x) => (float[1,16,6,6] y) { y = com.microsoft.nchwc.Conv(x, w) }",
        w=normal(16, 16, 3, 3),
    )
    with pytest.raises(ArgumentError, match=r"one kind of CPU: node 'Conv_y'.*the original model"):
        qairt.convert(source)


def test_a_namesake_is_refused_and_right_with_fallback():
    source = with_domain(
        "com.microsoft",
        "g (float[2,3] x) => (float[3,5] y) { r = Relu(x)  y = com.microsoft.Pad(r, p) }",
        p=ints(1, 0, 0, 2),
    )
    model, inputs = qairt.convert(source), {"x": normal(2, 3)}
    with pytest.raises(CompileError, match=r"'Pad_y': it is the Pad of com\.microsoft"):
        qairt.compile(model)
    with model:
        result = model(inputs, backend="HTP", allow_cpu_fallback=True, verify="off")
    assert_agrees(dict(result), on_cpu(source, inputs), 1e-3)


def test_repairs_leave_a_namesake_alone():
    source = with_domain(
        "ours",
        "g (float[4] x) => (float[4] y, float[4] z)"
        "{ s = Add(x, mask)  y = ours.Softmax(s)  z = ours.Sin(x) }",
        mask=np.float32([0, 0, 0, -1e9]),
    )
    _, context = repaired(source)
    assert (context.applied, context.input_limits) == ([], {})
    assert [rejection.node for rejection in context.rejected] == ["Softmax_y", "Sin_z"]
