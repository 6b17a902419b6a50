import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import qairt
from qairt.api import tools
from tests.support.graphs import conv, on_cpu, parse, sqnr_db

STEPS = qairt.ImagePreprocess([0.4, 0.5, 0.6], [0.2, 0.25, 0.5], channels="bgr")
FLAGS = ("--mean", "0.4,0.5,0.6", "--std", "(0.2, 0.25, 0.5)", "--bgr")
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
PREPARED = np.float32((PIXELS[..., ::-1] / 255 - STEPS.mean) / STEPS.std).transpose(2, 0, 1)[None]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS).save("photos/a.png")
    onnx.save(conv(), "conv.onnx")


def read(model):
    return tools.read_input("photos/a.png", model.input_tensors[0])


def test_a_picture_is_never_scaled_by_a_guess(run):
    for command in ("run", "check", "compare", "quantize"):
        assert "--mean 0.485,0.456,0.406" in run(
            command, "conv.onnx", "-i", "photos/a.png", status=1
        )
        run(command, "conv.onnx", "-i", "photos/a.png", *FLAGS)
    assert qairt.load("conv_quantized.onnx").input_tensors[0].preprocess == STEPS
    assert "Expected numbers" in run("run", "conv.onnx", "--scale", "1/0", status=1)


def test_a_model_and_its_files_remember_the_preprocessing():
    config = qairt.CalibrationConfig(dataset="photos", preprocess=STEPS)
    model = qairt.convert("conv.onnx", calibration_config=config)
    low = model.quantization_report["tensors"]["x"]
    assert low["offset"] * low["scale"] == pytest.approx(PREPARED.min(), abs=0.02)
    compiled = qairt.compile(model)
    saved = (
        model.save("m.onnx"),
        model.save("m.dlc"),
        compiled.save("m.bin"),
        compiled.save("c.onnx"),
    )
    for each in (model, *map(qairt.load, saved)):
        assert_allclose(read(each), PREPARED, atol=1e-5)


def test_a_binary_that_remembers_nothing_can_be_told():
    saved = qairt.compile(qairt.convert("conv.onnx")).save("m.bin")
    with pytest.raises(ValueError, match="nothing says how input 'x'"):
        read(qairt.load(saved))
    assert_allclose(read(qairt.load(saved, preprocess=STEPS)), PREPARED, atol=1e-5)


@pytest.mark.parametrize("config", [None, qairt.CalibrationConfig(dataset="photos")])
def test_folded_into_the_graph_it_takes_bytes(config):
    model = qairt.convert(
        "conv.onnx", preprocess=STEPS, fold_preprocess=True, calibration_config=config
    )
    assert str(model.input_tensors[0]) == "'x' uint8[1, 8, 8, 3]"
    assert (read(model) == PIXELS).all()
    expected = on_cpu(conv(), {"x": PREPARED})["y"]
    assert sqnr_db(expected, qairt.compile(model)(PIXELS[None])["y"]) > (30 if config else 50)


def test_pictures_are_upright_and_resized_as_asked():
    halves = np.zeros((8, 32, 3), np.uint8)
    halves[:, 8:24] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(halves)).save("photos/a.png", exif=exif)
    found = {
        resize: read(qairt.convert("conv.onnx", preprocess=qairt.ImagePreprocess(resize=resize)))[
            0, 0
        ]
        for resize in ("stretch", "crop", "letterbox")
    }
    assert found["stretch"][:, [0, 4]].tolist() == [[0, 1]] * 8
    assert (found["crop"] == 1).all()
    assert_allclose(found["letterbox"][:, 4], [114 / 255] * 3 + [1, 1] + [114 / 255] * 3)


def test_a_function_prepares_files_of_any_kind(tmp_path):
    (tmp_path / "sounds").mkdir()
    for level in (1, 7):
        (tmp_path / "sounds" / f"{level}.wav").write_text(str(level))
    config = qairt.CalibrationConfig(
        dataset="sounds", preprocess=lambda path: np.full((1, 3, 8, 8), float(path.read_text()))
    )
    report = qairt.convert("conv.onnx", calibration_config=config).quantization_report
    assert (report["samples"], round(report["tensors"]["x"]["scale"] * 255)) == (2, 7)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mean": [123.7, 116.3, 103.5]}, "give scale=1"),
        ({"std": 0}, "must be positive"),
        ({"mean": "grey"}, "Expected a number"),
        ({"resize": "pad"}, "'letterbox'"),
        ({"mean": [0.5, 0.5]}, "input 'x' has 3 channel"),
    ],
)
def test_steps_that_cannot_be_meant_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        qairt.convert("conv.onnx", preprocess=qairt.ImagePreprocess(**fields))


def test_a_model_without_pictures_refuses_steps():
    with pytest.raises(ValueError, match="none of the inputs"):
        qairt.convert(parse("g (float[2,5] x) => (float[2,5] y) { y = Relu(x) }"), preprocess=STEPS)
    with pytest.raises(ValueError, match="nothing to fold"):
        qairt.convert("conv.onnx", fold_preprocess=True)
