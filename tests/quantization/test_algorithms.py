import numpy as np
import pytest

import qairt
from qairt._quantization.algorithms.feedback import round_with_feedback
from tests.speed.graphs import Graph
from tests.support.graphs import on_cpu, sqnr_db


def draw(g, count, seed, gains=1):
    """Inputs whose channels go together, as those of real data do."""
    shape, random = g.sample["x0"].shape, np.random.default_rng(seed)
    axis = 1 if len(shape) == 4 else -1
    mixer = np.random.default_rng(9).standard_normal((4, shape[axis]))
    few = random.standard_normal((count, *np.delete(shape, axis), 4))
    mixed = few @ mixer / 2 + 0.05 * random.standard_normal((*few.shape[:-1], shape[axis]))
    return [np.moveaxis(each * gains, -1, axis).astype(np.float32) for each in mixed]


def quantize(g, count=16, gains=1, **fields):
    """The report, and the SQNR on the NPU for inputs outside the calibration data."""
    config = qairt.CalibrationConfig(dataset=draw(g, count, 0, gains), **fields)
    model, unseen = (
        qairt.convert(g.make_proto(), calibration_config=config),
        draw(g, 3, 1, gains * 0.8),
    )
    expected = [on_cpu(g.make_proto(), {"x0": x})["y"] for x in unseen]
    found = model(unseen, backend="HTP", verify="off")["y"]
    return model.quantization_report, sqnr_db(np.array(expected), np.array(found))


def list_kept(report):
    return [record["name"] for record in report["algorithms"] if record["kept"]]


def convolutions(**fields):
    g = Graph()
    x = g("Relu", g.conv(g.input(1, 16, 9, 9), 16, 24, 3, 3, pads=[1, 0, 1, 2], **fields))
    g.conv(x, 24, 8, 1, 1)
    return g


def linear_layers():
    g = Graph()
    x = g("Relu", g.linear(g.input(2, 12, 48), 48, 160))
    g("Gemm", g("Reshape", x, [24, 160]), g.weights(8, 160), g.weights(8), transB=1)
    return g


def uneven_depthwise():
    g, gains = Graph(), np.geomspace(1, 60, 16, dtype=np.float32).reshape(-1, 1, 1, 1)
    x = g("Relu", g("Conv", g.input(1, 8, 8, 8), g.weights(16, 8, 1, 1) * gains, g.weights(16)))
    x = g("Relu", g("Conv", x, g.weights(16, 1, 3, 3) / gains, group=16, pads=[1] * 4))
    g.conv(x, 16, 8, 1, 1)
    return g


def uneven_norm():
    g, gains = Graph(), np.where(np.arange(32) < 2, 60, 1).astype(np.float32)
    x = g("LayerNormalization", g.input(1, 16, 32), gains, g.weights(32))
    g("MatMul", x, g.weights(32, 32) / gains[:, None])
    return g


def outliers_in_a_residual():
    g, spike = Graph(), np.where(np.arange(256) < 1, 300, 0).astype(np.float32)
    g("Add", g("Add", g.linear(g.input(1, 8, 32), 32, 256), spike), -spike)
    return g


@pytest.mark.parametrize(
    "build",
    [convolutions, lambda: convolutions(group=2, strides=[2, 1], dilations=[1, 2]), linear_layers],
)
def test_fitted_rounding_beats_the_nearest_at_4_bits(build):
    plain, before = quantize(build(), weights_precision=4, algorithms=[])
    report, after = quantize(build(), weights_precision=4)
    assert (plain["algorithms"], "gptq" in list_kept(report)) == ([], True)
    assert after > before + 3
    assert {e["bits"] for e in report["tensors"].values() if e["origin"] == "fitted"} == {4}


@pytest.mark.parametrize(
    ("build", "name", "fields"),
    [
        (uneven_depthwise, "equalize", {"per_channel_quantization": False}),
        (uneven_depthwise, "smooth", {}),
        (uneven_norm, "smooth", {}),
        (outliers_in_a_residual, "widen", {}),
    ],
)
def test_an_algorithm_gains_where_it_should_and_auto_does_as_well(build, name, fields):
    _, before = quantize(build(), algorithms=[], **fields)
    report, after = quantize(build(), algorithms=[name], **fields)
    assert list_kept(report) == [name]
    assert min(after, quantize(build(), **fields)[1]) > before + 5
    assert bool(report["widened"]) == (name == "widen")


def test_widening_leaves_no_narrow_layer_between_two_wide_ones():
    g, spike = Graph(), np.where(np.arange(256) < 1, 300, 0).astype(np.float32)
    x = g("Add", g("Add", g.linear(g.input(1, 8, 32), 32, 256), spike), -spike)
    g("Add", g("Add", g("Sigmoid", x), spike), -spike)
    report, _ = quantize(g, algorithms=["widen"])
    assert report["widened"]["sigmoid4"]["reason"] == "it saves conversions"


def test_16_bit_ranges_leave_room_for_larger_inputs_than_were_seen():
    g = linear_layers()
    sizes = [1, 1, 1, 1.4, 1, 1, 1, 1]
    data = [x * size for x, size in zip(draw(g, 8, 0), sizes, strict=True)]
    unseen, found = data[3] * 1.3, []
    for algorithms in ([], "auto"):
        config = qairt.CalibrationConfig(dataset=data, act_precision=16, algorithms=algorithms)
        model = qairt.convert(g.make_proto(), calibration_config=config)
        result = model(unseen, backend="HTP", verify="off")
        found.append(sqnr_db(on_cpu(g.make_proto(), {"x0": unseen})["y"], result["y"]))
    assert "headroom" in list_kept(model.quantization_report)
    assert found[1] > found[0] + 5


def test_a_tensor_that_an_algorithm_rescales_loses_its_name():
    report, _ = quantize(uneven_norm(), algorithms=["SmoothQuant"])
    assert "layernormalization0.out" not in report["tensors"]
    assert "layernormalization0.out/balanced" in report["tensors"]


def test_an_algorithm_that_does_not_help_is_not_kept():
    report, _ = quantize(convolutions(), act_precision=8)
    for record in report["algorithms"]:
        assert record["kept"] == (record["gain_db"] >= 0.2)
    assert not all(record["kept"] for record in report["algorithms"])
    assert quantize(convolutions(), count=3, weights_precision=4)[0]["algorithms"] == []


def test_unknown_algorithms_are_refused():
    with pytest.raises(ValueError, match=r"no algorithm 'gtpq'.*'gptq'"):
        qairt.CalibrationConfig(algorithms=["gtpq"])


def test_feedback_is_plain_rounding_for_independent_inputs_and_better_for_others():
    random = np.random.default_rng(0)
    weights = random.uniform(-7, 7, (2, 300, 5)).astype(np.float32)
    ones, identity = np.ones_like(weights), np.tile(np.eye(300, dtype=np.float32), (2, 1, 1))
    assert (round_with_feedback(identity.copy(), weights, ones, 4) == np.rint(weights)).all()
    x = random.standard_normal((2, 100, 300)).astype(np.float32)
    steps = round_with_feedback(x.swapaxes(1, 2) @ x + identity, weights, ones, 8)
    errors = [np.square(x @ (each - weights)).sum() for each in (steps, np.rint(weights))]
    assert errors[0] < errors[1] / 3
