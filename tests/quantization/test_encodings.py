import json

import numpy as np
import pytest

import qairt
from tests.quantization.helpers import accuracy, images, stored_constants, two_layers
from tests.support.graphs import normal, on_cpu, parse, sqnr_db

WEIGHT_SCALES = [0.02 + channel / 1000 for channel in range(8)]
ACTIVATIONS = {"x": (8, [1 / 32], [-128]), "r": (8, [0.1], [0]), "y": (16, [0.01], [-30000])}
PARAMETERS = {"w": (8, WEIGHT_SCALES, [-128] * 8), "v": (8, [0.03], [-128])}


def write(folder, activations=ACTIVATIONS, parameters=PARAMETERS, version="1.0.0"):
    def section(entries):
        if version == "1.0.0":
            return [
                {"name": name, "bw": bits, "dtype": "INT" if scale else "FLOAT"}
                | {"scale": scale, "offset": offset}
                for name, (bits, scale, offset) in entries.items()
            ]
        return {
            name: [{"bitwidth": bits, "scale": s, "offset": o} for s, o in zip(*rest, strict=True)]
            for name, (bits, *rest) in entries.items()
        }

    sections = {"activation_encodings": activations, "param_encodings": parameters}
    path = folder / "net.encodings"
    path.write_text(json.dumps({"version": version} | {k: section(v) for k, v in sections.items()}))
    return path


def origins(model):
    return {name: entry["origin"] for name, entry in model.quantization_report["tensors"].items()}


@pytest.mark.parametrize("version", ["0.6.1", "1.0.0"])
def test_the_files_encodings_are_the_models(tmp_path, version):
    source = two_layers()
    model = qairt.convert(source, encodings=write(tmp_path, version=version))
    stored = stored_constants(model, tmp_path)
    np.testing.assert_array_equal(stored["w_scale"], np.float32(WEIGHT_SCALES))
    assert (stored["x_scale"], stored["x_zero_point"]) == (1 / 32, 128)
    assert (stored["y_scale"], stored["y_zero_point"]) == (np.float32(0.01), 30000)
    expected = dict.fromkeys("xwrvy", "file") | {"f": "shared", "b": "derived", "a": "derived"}
    assert origins(model) == expected
    assert accuracy(source, model, images(), backend="HTP") > 30


def test_calibration_fills_what_the_file_leaves_out(tmp_path):
    path = write(tmp_path, {"x": ACTIVATIONS["x"]}, {})
    with pytest.raises(ValueError, match=r"without a range: 'r', 'y'.*calibration_config"):
        qairt.convert(two_layers(), encodings=path)
    config = qairt.CalibrationConfig(dataset=images())
    found = origins(qairt.convert(two_layers(), encodings=path, calibration_config=config))
    assert (found["x"], found["r"], found["w"]) == ("file", "calibration", "values")


def test_a_name_that_matches_nothing_is_an_error(tmp_path):
    path = write(tmp_path, parameters={"conv.weight": PARAMETERS["w"]})
    with pytest.raises(ValueError, match=r"does not have: 'conv\.weight'"):
        qairt.convert(two_layers(), encodings=path)


@pytest.mark.parametrize(
    ("activations", "parameters", "message"),
    [
        ({}, {"w": (8, [0.1] * 3, [-128] * 3)}, "'w' has 3 channels.*takes 8"),
        ({}, {"w": (8, [0.1] * 8, [-100] * 8)}, "'w' is asymmetric"),
        ({"r": (4, [1], [0])}, {}, "'r' has 4 bits"),
    ],
)
def test_an_encoding_that_does_not_fit_is_named(tmp_path, activations, parameters, message):
    path = write(tmp_path, ACTIVATIONS | activations, PARAMETERS | parameters)
    with pytest.raises(ValueError, match=message):
        qairt.convert(two_layers(), encodings=path)


@pytest.mark.parametrize(
    ("activations", "parameters"),
    [
        pytest.param({"f": (8, [0.09], [0])}, {}, id="another scale after a reshape"),
        pytest.param({"r": (8, [0.2], [-128])}, {}, id="negative range after a relu"),
        pytest.param({"c": (8, [0.2], [-128])}, {}, id="before a relu"),
        pytest.param({}, {"v": (8, [0.03], [-120])}, id="asymmetric weight"),
    ],
)
def test_unusual_encodings_are_kept(tmp_path, activations, parameters):
    path = write(tmp_path, ACTIVATIONS | activations, PARAMETERS | parameters)
    model = qairt.convert(two_layers(), encodings=path)
    for name, (_, [scale], [offset]) in (activations | parameters).items():
        entry = model.quantization_report["tensors"][name]
        assert (entry["scale"], entry["offset"]) == (pytest.approx(scale), offset)
    assert accuracy(two_layers(), model, images(), backend="HTP") > 28


def test_a_float_entry_keeps_its_layer_in_floating_point(tmp_path):
    stays = (16, [], [])
    path = write(tmp_path, ACTIVATIONS | {"y": stays}, PARAMETERS | {"v": stays})
    model = qairt.convert(two_layers(), encodings=path)
    assert model.quantization_report["float_nodes"] == ["Gemm_y"]
    assert stored_constants(model, tmp_path)["v"].dtype == np.float32
    assert accuracy(two_layers(), model, images(), backend="HTP") > 33


def test_a_layer_that_reads_a_float_entry_needs_no_range_for_it(tmp_path):
    stays = (16, [], [])
    path = write(tmp_path, ACTIVATIONS | {"x": stays}, PARAMETERS | {"w": stays})
    model = qairt.convert(two_layers(), encodings=path)
    assert model.quantization_report["float_nodes"] == ["Conv_c"]
    assert accuracy(two_layers(), model, images(), backend="HTP") > 33


def test_a_transposed_weight_is_found_under_its_own_name(tmp_path):
    source = parse(
        "g (float[1,128] x) => (float[1,96] y) { t = Transpose(w)  y = MatMul(x, t) }",
        w=normal(96, 128),
    )
    activations = {"x": ACTIVATIONS["x"], "y": (8, [0.4], [-128])}
    path = write(tmp_path, activations, {"w": (8, [0.04] * 96, [-128] * 96)})
    model = qairt.convert(source, encodings=path)
    assert origins(model)["w"] == "file"
    assert accuracy(source, model, [{"x": normal(1, 128, seed=1)}]) > 30


def test_an_entry_for_a_tensor_that_was_fused_away_is_reported(tmp_path):
    source = parse(
        "g (float[1,8] x) => (float[1,8] y) {"
        " d = Div(x, root)  e = Erf(d)  p = Add(e, one)  m = Mul(x, p)  y = Mul(m, half) }",
        root=np.float32(2**0.5),
        one=np.float32(1),
        half=np.float32(0.5),
    )
    path = write(tmp_path, dict.fromkeys("xey", ACTIVATIONS["x"]), {})
    with pytest.warns(UserWarning, match="not applied.*'e'"):
        assert qairt.convert(source, encodings=path).quantization_report["unused_encodings"] == [
            "e"
        ]


def overrides(folder, **widths):
    entries = {name: [entry] for name, entry in widths.items()}
    path = folder / "overrides.json"
    path.write_text(json.dumps({"activation_encodings": entries}))
    return path


def test_an_entry_with_only_a_width_is_calibrated_at_that_width(tmp_path):
    source, config = two_layers(), qairt.CalibrationConfig(dataset=images())
    wide, even = {"bitwidth": 16}, {"bitwidth": 16, "is_symmetric": "True"}
    path = overrides(tmp_path, x=wide, r=wide, y=even, v={"bitwidth": 4})
    model = qairt.convert(source, encodings=path, calibration_config=config)
    tensors = model.quantization_report["tensors"]
    assert [tensors[name]["bits"] for name in "xrywv"] == [16, 16, 16, 8, 4]
    assert (tensors["y"]["origin"], tensors["y"]["offset"]) == ("calibration", -32768)
    assert accuracy(source, model, images(), backend="HTP") > 15


def test_a_width_needs_data_and_must_suit_its_tensor(tmp_path):
    with pytest.raises(qairt.QairtError, match=r"without a range: 'x'.*dataset"):
        qairt.convert(two_layers(), encodings=overrides(tmp_path, x={"bitwidth": 16}))
    config, path = qairt.CalibrationConfig(dataset=images()), overrides(tmp_path, r={"bw": 4})
    with pytest.raises(qairt.QairtError, match="4 bits for 'r', but the NPU takes 8 or 16"):
        qairt.convert(two_layers(), encodings=path, calibration_config=config)


def test_entries_apply_behind_another_dtype_and_layout(tmp_path):
    source = parse(
        "net (float[1,3,8,8] x) => (float[1,4,6,6] y) { y = Conv(x, w) }", w=normal(4, 3, 3, 3) / 50
    )
    model = qairt.convert(
        source,
        encodings=write(tmp_path, {"x": (8, [1], [0]), "y": (8, [0.5], [-128])}, {}),
        input_tensor_config=[{"name": "x", "datatype": "uint8", "layout": "NHWC"}],
        output_tensor_config=[{"name": "y", "datatype": "float64", "layout": "NHWC"}],
    )
    assert origins(model)["x"] == origins(model)["y"] == "file"
    pixels = np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)
    expected = on_cpu(source, {"x": pixels.transpose(0, 3, 1, 2).astype(np.float32)})["y"]
    found = qairt.compile(model)(pixels)["y"]
    assert sqnr_db(expected.transpose(0, 2, 3, 1), found) > 30
