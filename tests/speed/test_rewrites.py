import numpy as np
import onnx
import pytest

import qairt
from qairt._compiler.lower import lowering
from qairt._compiler.speed.registry import REWRITES
from qairt._protocol.messages import LowerResult
from tests.speed import graphs
from tests.support.graphs import on_cpu, sqnr_db

FORCED = dict.fromkeys((rewrite.name for rewrite in REWRITES), True)


def configure(chip="SM8650", **fields):
    return qairt.CompileConfig(backend="HTP", soc_details=chip, **fields)


def measure(graph, model, **fields):
    """The rewrites that were made, and the SQNR of a verified call against the float model."""
    with qairt.compile(model, config=configure(**fields)) as compiled:
        result = compiled(graph.sample, verify="always")
    assert result.run.verified.status == "passed"
    return compiled.rewrites, sqnr_db(on_cpu(graph.make_proto(), graph.sample)["y"], result["y"])


FORMS = {
    "pack-pixels": lambda: graphs.stem(32, kernel=7),
    "fold-signals": lambda: graphs.signal(240, 8, kernel=5, stride=2, dilation=2),
    "fold-transposes": graphs.classifier,
    "drop-nan-checks": lambda: graphs.transformer(8, checks_nan=True),
    "drop-empty-masks": lambda: graphs.transformer(8, mask="zeros"),
    "spread-masks": lambda: graphs.transformer(mask="keys", blocks=2),
    "split-heads": lambda: graphs.transformer(17, mask="keys", batch=2),
    "tile-tokens": lambda: graphs.transformer(120),
    "split-tables": graphs.embedding,
}


@pytest.mark.parametrize(("bits", "chip"), [(None, "SM8650"), (8, "QCS6490"), (16, "SM8650")])
@pytest.mark.parametrize("name", FORMS)
def test_a_rewrite_keeps_the_accuracy(name, bits, chip):
    graph = FORMS[name]()
    model, chip = graph.convert(bits), "SM8650" if name == "drop-nan-checks" else chip
    none, before = measure(graph, model, chip=chip, rewrites=False)
    made, after = measure(graph, model, chip=chip, rewrites=FORCED)
    assert (none, name in made) == ([], (name, bits) != ("split-tables", 8))
    assert after > min(before, 55) - 1.5


@pytest.mark.parametrize(
    ("name", "graph", "bits", "gain"),
    [
        ("pack-pixels", graphs.stem(224, kernel=3), 8, 1.5),
        ("fold-signals", graphs.signal(1000, 64), None, 3),
        ("fold-transposes", graphs.classifier(4, 64, 128), 8, 1.2),
        ("split-tables", graphs.embedding(), None, 2),
        ("split-tables", graphs.embedding(), 16, 2),
        ("drop-nan-checks", graphs.transformer(197, 96, 3, checks_nan=True), None, 1.2),
        ("fold-scales", graphs.transformer(32, 384, 6), None, 1.05),
        ("linear-as-conv", graphs.transformer(77, 256, 4), 16, 1.1),
        ("tile-tokens", graphs.transformer(900, 128, 2), 8, 1.1),
    ],
)
def test_a_default_rewrite_gains_by_both_timing_models(name, graph, bits, gain):
    model = graph.convert(bits)
    for chip in ("SA8775", "SA8797"):
        without = qairt.estimate(model, config=configure(chip, rewrites={name: False}))
        assert without.latency > gain * qairt.estimate(model, soc_details=chip).latency


def test_a_rewrite_that_may_lose_is_made_only_by_name():
    model = graphs.transformer().convert()
    assert qairt.compile(model).rewrites == ["fold-scales"]
    asked = configure(rewrites={"split-heads": True, "fold-scales": False})
    assert qairt.compile(model, config=asked).rewrites == ["split-heads"]


@pytest.mark.parametrize("bits", [None, 16])
def test_profiles_and_outputs_keep_the_names_and_values_of_the_source(bits):
    graph = graphs.transformer(64)
    proto, model = graph.make_proto(), graph.convert(bits)
    scores = next(node.input[0] for node in proto.graph.node if node.op_type == "Div")
    config = configure(rewrites=FORCED, profiling_level="detailed")
    compiled = qairt.compile(model, config=config)
    source_map = (
        compiled(graph.sample, profiling_level="detailed").profiling_data.graphs[0].source_map
    )
    traced = {name for origin in source_map.origins.values() for name in origin.nodes}
    layers = {node.name for node in proto.graph.node if node.op_type in ("MatMul", "Softmax")}
    assert layers <= traced <= {node.name for node in proto.graph.node}

    config = configure(rewrites=FORCED, set_output_tensors=[scores])
    found = qairt.compile(model, config=config)(graph.sample)[scores]
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info(scores))
    assert sqnr_db(on_cpu(proto, graph.sample)[scores], found) > 25


def test_a_table_with_faint_rows_stays_in_floats_and_negative_indices_count_from_the_end():
    graph = graphs.embedding()
    graph.sample["x0"][0, :2] = -1, -16384
    assert measure(graph, graph.convert())[0] == ["split-tables"]
    table = onnx.numpy_helper.to_array(graph.constants[0]).copy()
    table[-1] /= 1000
    graph.constants[0] = onnx.numpy_helper.from_array(table, graph.constants[0].name)
    assert measure(graph, graph.convert())[0] == []


def test_a_relu_that_is_only_an_encoding_keeps_its_place_before_the_bias():
    g = graphs.Graph()

    def round_to(x, scale, zero):
        stored = g("QuantizeLinear", x, scale, np.uint16(zero))
        return g("DequantizeLinear", stored, scale, np.uint16(zero))

    weights = g.random.integers(-127, 127, (16, 16)).astype(np.int8)
    x = round_to(g.input(1, 8, 16), 2e-4, 32768)
    product = round_to(g("MatMul", x, g("DequantizeLinear", weights, 0.004, np.int8(0))), 2e-4, 0)
    bias = g("DequantizeLinear", np.arange(16, dtype=np.uint16), 0.1, np.uint16(8))
    round_to(g("Neg", round_to(g("Add", product, bias), 4e-4, 32768)), 4e-4, 32768)
    made, decibels = measure(g, g.convert())
    assert (made, decibels > 40) == (["linear-as-conv"], True)


def test_rewrites_that_the_provider_rejects_are_left_out_unless_they_were_asked_for(
    monkeypatch, cache_dir
):
    attempt = lowering._Provider.attempt

    def reject_rewritten(provider, model):
        is_rewritten = any(node.op_type == "SpaceToDepth" for node in model.graph)
        return LowerResult((), "no") if is_rewritten else attempt(provider, model)

    monkeypatch.setattr(lowering._Provider, "attempt", reject_rewritten)
    graph = graphs.stem()
    assert measure(graph, graph.convert())[0] == []
    with pytest.raises(qairt.QairtError, match="with the rewrites 'pack-pixels': the NPU rejects"):
        measure(graph, graph.convert(), rewrites={"pack-pixels": True})


def test_rewrites_that_cannot_be_made_are_refused():
    model = graphs.stem().convert()
    with pytest.raises(ValueError, match=r"no rewrite named 'pack-pixel'.*'pack-pixels'"):
        qairt.compile(model, config=configure(rewrites={"pack-pixel": True}))
    for fields in ({"debug": True}, {"repairs": False}):
        assert qairt.compile(model, config=configure(**fields)).rewrites == []
        with pytest.raises(ValueError, match="asks for 'pack-pixels', but rewrites are made only"):
            qairt.compile(model, config=configure(rewrites={"pack-pixels": True}, **fields))
