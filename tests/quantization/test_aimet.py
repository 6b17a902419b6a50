"""Files that aimet-onnx writes, against its own simulation."""

import copy
import json

import onnx
import pytest

import qairt
from tests.speed import graphs
from tests.support.graphs import sqnr_db
from tests.support.rigs import require_module

pytestmark = pytest.mark.filterwarnings("ignore")

GRAPHS = {
    "transformer": lambda: graphs.transformer(8, 32, 2, mask="keys"),
    "classifier": lambda: graphs.classifier(4, 32, 32),
}
WIDE = {"activation_type": "int16"}
SETTINGS = {
    "w8a8": {},
    "w8a16": WIDE,
    "fp16": {"activation_type": "float16"},
    "lpbq": WIDE | {"blocks": "lpbq"},
    "blocks": WIDE | {"blocks": "plain"},
}


def simulate(graph, layers=("Conv", "Gemm", "MatMul"), blocks=None, **settings):
    aimet = require_module("aimet_onnx")
    simulation = aimet.QuantizationSimModel(copy.deepcopy(graph.make_proto()), **settings)
    if blocks == "lpbq":
        aimet.quantsim.set_lpbq_for_params(simulation, 4, 16, op_types=set(layers))
    elif blocks:
        aimet.quantsim.set_blockwise_quantization_for_weights(simulation, layers, 4, True, 16)
    simulation.compute_encodings([graph.sample])
    return simulation, simulation.session.run(None, graph.sample)[0]


def assert_as_simulated(model, graph, expected, setting):
    # Two roundings to 8 bits drift apart by a step here and there. So do products of activations.
    least = 24 if setting == "w8a8" else 35
    for backend in ("CPU", "HTP"):
        assert sqnr_db(expected, model(graph.sample, backend=backend)["y"]) > least


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", GRAPHS)
def test_every_export_gives_what_aimet_simulates(name, setting, tmp_path):
    graph = GRAPHS[name]()
    simulation, expected = simulate(graph, **SETTINGS[setting])
    versions = ["1.0.0", "2.0.0", *([] if "blocks" in SETTINGS[setting] else ["0.6.1"])]
    for index, version in enumerate(versions):
        simulation.export(str(tmp_path), "m", encoding_version=version, export_int32_bias=index > 0)
        model = qairt.convert(tmp_path / "m.onnx", encodings=tmp_path / "m.encodings")
        assert model.quantized == (setting != "fp16")
        # AIMET leaves the Cast of the mask in floats, and with it the Mul by this constant.
        assert model.quantization_report["unused_encodings"] in ([], ["c0"])
        assert_as_simulated(model, graph, expected, setting)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", GRAPHS)
def test_the_qdq_export_gives_what_aimet_simulates(name, setting, tmp_path):
    graph = GRAPHS[name]()
    # Its export of a Conv with blocks is no valid ONNX.
    simulation, expected = simulate(graph, ("Gemm", "MatMul"), **SETTINGS[setting])
    for int32_bias in (False, True):
        onnx.save(simulation.to_onnx_qdq(export_int32_bias=int32_bias), tmp_path / "m.onnx")
        assert_as_simulated(qairt.convert(tmp_path / "m.onnx"), graph, expected, setting)


def test_version_2_1_nests_the_scales_of_lpbq(tmp_path):
    """aimet-onnx reads this version, but does not write it."""
    graph = GRAPHS["transformer"]()
    simulation, expected = simulate(graph, **SETTINGS["lpbq"])
    simulation.export(str(tmp_path), "m", encoding_version="2.0.0")
    document = json.loads((file := tmp_path / "m.encodings").read_text())
    for entry in (entry for entry in document["encodings"] if "block_size" in entry):
        (scales,) = entry.pop("per_channel_float_scale")
        entry["y_scale"] = {"x": entry.pop("per_block_int_scale"), "x_scale": scales, "axis": 1}
    file.write_text(json.dumps(document | {"version": "2.1.0"}))
    model = qairt.convert(tmp_path / "m.onnx", encodings=file)
    assert_as_simulated(model, graph, expected, "lpbq")


@pytest.mark.parametrize("as_qdq", [False, True])
def test_lpbq_takes_4_bits_in_the_binary_and_plain_blocks_say_that_they_do_not(as_qdq, tmp_path):
    graph, sizes = graphs.Graph(), {}
    graph.linear(graph.input(1, 4, 256), 256, 1024)
    for setting in ("lpbq", "blocks"):
        simulation, _ = simulate(graph, **SETTINGS[setting])
        if as_qdq:
            model = qairt.convert(simulation.to_onnx_qdq())
        else:
            simulation.export(str(tmp_path), "m")
            model = qairt.convert(tmp_path / "m.onnx", encodings=tmp_path / "m.encodings")
            warnings = model.quantization_report["warnings"]
            assert ["take 8 bits each" in each for each in warnings] == [True] * (setting != "lpbq")
        sizes[setting] = qairt.compile(model, backend="HTP").save(tmp_path / "m.bin").stat().st_size
    assert sizes["lpbq"] < sizes["blocks"] - 0.4 * 256 * 1024
