"""Real models run wholly on the NPU with the CPU's answer, and verification stays quiet."""

import shutil
import textwrap
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import qairt
from qairt._compiler.conversion import load_graph
from qairt._compiler.legalize.numeric.measuring import measure_peaks
from qairt._compiler.legalize.registry import repair
from qairt._core.metrics import FP16_MAX
from qairt._graph.passes import PassContext
from tests.support import real_models
from tests.support.graphs import on_cpu, sqnr_db
from tests.support.rigs import require_rig
from tests.support.speech import RATE, make_frames


def assert_trusted(result):
    assert (result.run.backend, result.run.cpu_nodes) == ("HTP", ())
    assert result.run.verified.status == "passed"


def test_magika_needs_no_samples_and_no_options():
    text = Path(textwrap.__file__).read_bytes()
    inputs = {"bytes": np.array([[*text[:1024], *text[-1024:]]], np.int32)}
    expected = on_cpu(real_models.magika(), inputs)["target_label"]

    with qairt.convert(real_models.magika()) as model:
        result = model(inputs, backend="HTP")

    assert_trusted(result)
    assert result["target_label"].argmax() == expected.argmax()
    assert sqnr_db(expected, result["target_label"]) >= 30


def test_magikas_sum_of_squares_is_repaired_and_not_left_to_the_compiler():
    text = Path(textwrap.__file__).read_bytes()
    inputs = {"bytes": np.array([[*text[:1024], *text[-1024:]]], np.int32)}
    model = load_graph(qairt.convert(real_models.magika(), batch=1)._model)
    assert max(measure_peaks(model, [inputs]).values()) > 2 * FP16_MAX
    repair(model, PassContext(), None)
    assert max(measure_peaks(model, [inputs]).values()) < FP16_MAX


@pytest.fixture(scope="module")
def speech():
    """Frames with the CPU's probabilities."""
    require_rig(shutil.which("espeak-ng"), "espeak-ng")
    frames = make_frames()

    session = onnxruntime.InferenceSession(real_models.silero_vad())
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for frame in frames:
        output, state = session.run(None, {"input": frame, "state": state, "sr": np.array(RATE)})
        probabilities.append(output.item())
    return frames, np.array(probabilities)


@pytest.mark.parametrize("rate_is", ["constant", "an input"])
def test_silero_decides_as_the_cpu_does(speech, rate_is):
    frames, expected = speech
    rate = {"sr": np.array(RATE)}
    constants, fed = (rate, {}) if rate_is == "constant" else (None, rate)
    stream = [{"input": frame, **fed} for frame in frames]
    stream[0]["state"] = np.zeros((2, 1, 128), np.float32)

    with qairt.convert(real_models.silero_vad(), constant_inputs=constants) as model:
        results = list(model.map(stream, state={"stateN": "state"}, backend="HTP"))

    for result in results:
        assert_trusted(result)
    actual = np.array([result["output"].item() for result in results])
    assert 50 < np.sum(expected > 0.5) < 150
    np.testing.assert_array_equal(actual > 0.5, expected > 0.5)
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_minilm_is_quiet():
    inputs = real_models.minilm_inputs("A short sentence leaves most of the row to the padding.")
    with qairt.convert(real_models.minilm()) as model:
        result = model(inputs, backend="HTP")
    assert_trusted(result)
    expected = on_cpu(real_models.minilm(), inputs)["last_hidden_state"]
    assert sqnr_db(expected, result["last_hidden_state"]) >= 35


@pytest.mark.parametrize("precision", ["float", "w8a8"])
def test_resnet18_is_quiet(precision):
    photographs = [real_models.photograph(name) for name in ("astronaut", "coffee", "rocket")]
    calibration = qairt.CalibrationConfig(dataset=photographs) if precision == "w8a8" else None
    with qairt.convert(real_models.resnet18(), calibration_config=calibration) as model:
        result = model(real_models.photograph("chelsea"), backend="HTP")
    assert_trusted(result)
    assert "no layer is at fault" not in result.run.verified.reason
