import numpy as np
import pytest

import qairt
from tests.quantization.helpers import quantize
from tests.speed.graphs import Graph
from tests.support.graphs import on_cpu, sqnr_db

W4A16 = {"weights_precision": 4, "act_precision": 16}
INPUTS, OUTPUTS = 576, 384


def uneven(g, *shape, axis=0):
    """Weights whose size changes with every 16 inputs."""
    gains = np.repeat(g.random.choice(np.float32([0.1, 0.1, 0.1, 1]), shape[axis] // 16), 16)
    return np.moveaxis(np.moveaxis(g.weights(*shape), axis, -1) * gains, -1, axis)


LAYERS = {
    "matmul": lambda g: g.linear(g.input(1, 9, INPUTS), INPUTS, OUTPUTS),
    "vector": lambda g: g("MatMul", g.input(INPUTS), g.weights(INPUTS, OUTPUTS)),
    "gemm": lambda g: g(
        "Relu", g("Gemm", g.input(2, INPUTS), g.weights(INPUTS, OUTPUTS), g.weights(OUTPUTS))
    ),
    "conv": lambda g: g("Relu", g.conv(g.input(1, INPUTS, 3, 3), INPUTS, OUTPUTS, 1, 1)),
}


@pytest.mark.parametrize(
    ("layer", "size", "chip"),
    [
        ("matmul", 64, "SM8650"),
        ("vector", 16, "SM8750"),
        ("gemm", 128, "SA8797"),
        ("conv", 32, "QCS6490"),
    ],
)
def test_blocks_are_right_on_the_npu_and_take_about_4_bits(layer, size, chip, tmp_path):
    LAYERS[layer](g := Graph())
    config, sizes = qairt.CompileConfig(backend="HTP", soc_details=chip), []
    for fields in ({"act_precision": 16}, W4A16 | {"block_size": size}):
        model = quantize(g.make_proto(), [g.sample], **fields)
        # The blocks outlast a saved file.
        compiled = qairt.compile(qairt.convert(model.save(tmp_path / "m.onnx")), config=config)
        sizes.append(compiled.save(tmp_path / "m.bin").stat().st_size)
    assert sqnr_db(model(g.sample)["y"], compiled(g.sample)["y"]) > 55
    assert sizes[1] < sizes[0] - 0.35 * INPUTS * OUTPUTS
    (entry,) = (e for e in model.quantization_report["tensors"].values() if e["kind"] == "weight")
    assert (entry["bits"], entry["block_size"]) == (4, min(size, 64))


@pytest.mark.parametrize("algorithms", [[], ["gptq"]])
def test_blocks_are_more_accurate_than_channels(algorithms):
    g = Graph()
    g("MatMul", g.input(256, 128), uneven(g, 128, 64))
    expected, fields = on_cpu(g.make_proto(), g.sample)["y"], W4A16 | {"algorithms": algorithms}
    channels, blocks = (
        sqnr_db(expected, model(g.sample, backend="HTP")["y"])
        for size in (None, 16)
        for model in [quantize(g.make_proto(), [g.sample], block_size=size, **fields)]
    )
    assert blocks > channels + 3


def test_layers_that_the_npu_gets_wrong_in_blocks_are_named_and_go_without():
    g = Graph()
    g.linear(g.linear(g.linear(g.input(4, 144), 144, 64), 64, 96), 96, 1)
    with pytest.warns(qairt.AccuracyWarning, match=r"2 layer\(s\).*'matmul0', 'matmul4'"):
        model = quantize(g.make_proto(), [g.sample], block_size=16, **W4A16)
    assert sqnr_db(model(g.sample)["y"], model(g.sample, backend="HTP")["y"]) > 55


def test_blocks_that_could_have_no_effect_are_refused():
    with pytest.raises(ValueError, match="--precision w4a16"):
        qairt.CalibrationConfig(weights_precision=4, block_size=32)
    g = Graph()
    g.conv(g.input(1, 32, 5, 5), 32, 8, 3, 3)
    with pytest.raises(ValueError, match="leaves none to it"):
        quantize(g.make_proto(), [g.sample], block_size=32, **W4A16)
