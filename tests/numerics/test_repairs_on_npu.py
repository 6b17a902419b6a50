"""What the numeric repairs do for Qualcomm's emulator."""

import numpy as np
import pytest

import qairt
from qairt._compiler.legalize.registry import list_repair_names
from tests.numerics import cases
from tests.support.graphs import on_cpu, parse, sqnr_db


def on_npu(model, inputs, samples=None, **config):
    converted = qairt.convert(model, samples=samples)
    with qairt.compile(converted, config=qairt.CompileConfig(backend="HTP", **config)) as compiled:
        result = compiled(inputs, verify="off", debug=config.get("debug", False))
    assert result.run.cpu_nodes == ()
    return result


def db_of(case, **options):
    return sqnr_db(on_cpu(*case)["y"], on_npu(*case, **options)["y"])


OVERFLOWING = {
    "fuse-norms": (cases.NORMS, "flax"),
    "fuse-softmax": (cases.SOFTMAXES, "unshifted"),
    "scale-roots": (cases.ROOTS, "magnitude"),
    "scale-sums": (cases.SUMS, "divided"),
    "split-factors": (cases.FACTORS, "large divisor"),
    "rescale-measured": (cases.RANGES, "residual"),
}


@pytest.mark.parametrize("repair", OVERFLOWING)
def test_each_repair_alone_turns_garbage_into_the_answer(repair):
    group, name = OVERFLOWING[repair]
    case = group[name]
    others = [name for name in list_repair_names() if name not in OVERFLOWING]
    assert db_of(case, repairs=others) < 20
    assert db_of(case, samples=[case.inputs], repairs=[*others, repair]) > 40


BY_PATTERN = cases.GELUS | cases.NORMS | cases.SUMS | cases.FACTORS | cases.MASKS
BY_PATTERN |= {f"root: {name}": case for name, case in cases.ROOTS.items()}


@pytest.mark.parametrize("name", BY_PATTERN)
def test_patterns_are_right_with_no_samples(name):
    assert db_of(BY_PATTERN[name]) > 50


@pytest.mark.parametrize("name", cases.RANGES)
def test_measured_ranges_are_right(name):
    assert db_of(cases.RANGES[name], samples=[cases.RANGES[name].inputs]) > 50


def test_rms_norm_at_1000_is_one():
    model, inputs = cases.NORMS["rms"]
    result = on_npu(model, {"x": np.full_like(inputs["x"], 1000)})
    np.testing.assert_allclose(result["y"], 1, rtol=2e-3)


def test_norms_of_zeros_stay_zero():
    for model, inputs in (cases.NORMS["unit length"], cases.ROOTS["length"]):
        assert not on_npu(model, {"x": 0 * inputs["x"]})["y"].any()


def test_square_over_itself_at_400_is_400_with_samples():
    model, inputs = cases.RANGES["square"]
    result = on_npu(model, inputs, samples=[inputs], debug=True)
    np.testing.assert_allclose(result["y"], 400, rtol=2e-3)
    np.testing.assert_allclose(result["q"], 160000, rtol=2e-3)


@pytest.mark.parametrize("case", [cases.GELUS["tensorflow"], cases.NORMS["pytorch layer norm"]])
def test_debug_mode_needs_no_fallback(case):
    assert db_of(case, debug=True) > 50


def test_a_wholly_masked_row_stays_uniform():
    model, inputs = cases.MASKS["multiplied"]
    result = on_npu(model, inputs | {"m": 0 * inputs["m"]})
    np.testing.assert_allclose(result["y"], 1 / 8, rtol=1e-2)


@pytest.mark.parametrize(("bits", "least_db"), [(16, 35), (8, 22)])
@pytest.mark.parametrize("name", ["multiplied", "filled", "causal", "fed", "small", "cancelling"])
def test_masked_softmax_survives_quantization(name, bits, least_db):
    model, inputs = (cases.MASKS | {"fed": cases.FED_MASK, "small": cases.SMALL_MASK})[name]
    calibration = qairt.CalibrationConfig(dataset=[inputs], act_precision=bits)
    with qairt.convert(model, calibration_config=calibration) as quantized:
        result = quantized(inputs, backend="HTP")
    assert result.run.verified.status == "passed"
    assert sqnr_db(on_cpu(model, inputs)["y"], result["y"]) > least_db


@pytest.mark.parametrize("logit", [-9, -3, 4])
def test_a_lone_probability_is_right_however_faint(logit):
    model = qairt.convert(parse("g (float[1,1] x) => (float y) { p = Sigmoid(x)  y = Squeeze(p) }"))
    probability = model(np.float32([[logit]]), backend="HTP")["y"].item()
    assert probability == pytest.approx(1 / (1 + np.exp(-logit)), rel=0.003)
