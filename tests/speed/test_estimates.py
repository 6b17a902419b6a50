import json

import onnx
import pytest

import qairt
from benchmarks import npu_stock, repairs
from qairt.api.common.backends.common import tuner
from qairt.api.common.backends.htp.config import HtpGraphConfig
from tests.speed import graphs
from tests.support.graphs import conv, parse, quantized_conv


@pytest.fixture
def path(tmp_path):
    onnx.save(graphs.classifier(16).make_proto(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def test_the_estimate_is_the_one_that_stock_gets(path):
    estimate = qairt.estimate(path, soc_details="SA8775")
    seconds, _, _ = npu_stock.call_apart(npu_stock.estimate, str(path), 52, {})
    assert (estimate.latency, estimate.chipset, estimate.simulated_as) == (seconds, *["SA8775"] * 2)
    low, high = estimate.latency_bounds
    assert 0 < low < estimate.latency < high
    assert estimate.cycles == pytest.approx(1.5e9 * seconds, rel=0.05)
    assert estimate.ddr_bytes > path.stat().st_size / 2
    assert json.loads(json.dumps(estimate.to_dict())) == estimate.to_dict()
    assert "not measured" in str(estimate)
    assert "Simulated as" not in str(estimate)


@pytest.mark.parametrize(
    ("chip", "timed"),
    [(None, "SA8775"), ("SM8750", "SA8797"), ("QCS6490", "SA8775"), ("SM8635", "SA8775")],
)
def test_a_chip_without_a_timing_model_is_simulated_as_the_nearest(chip, timed):
    estimate = qairt.estimate(quantized_conv(), soc_details=chip)
    assert (estimate.chipset, estimate.simulated_as) == (chip or "SM8650", timed)
    assert estimate.cycles > 0
    assert f"Simulated as {timed}, since the compiler has no timing model" in str(estimate)


def test_less_vtcm_spills_and_takes_longer():
    model = graphs.stem(640, kernel=3).convert()
    small = [HtpGraphConfig(name=model.name, vtcm_size_in_mb=1)]
    tight = qairt.estimate(
        model, config=qairt.CompileConfig(backend="HTP", graph_custom_configs=small)
    )
    roomy = qairt.estimate(model)
    assert tight.spill_bytes > roomy.spill_bytes
    assert tight.ddr_bytes > roomy.ddr_bytes
    assert tight.latency > roomy.latency


def test_nodes_that_the_latency_leaves_out_are_named():
    config = qairt.CompileConfig(backend="HTP", soc_details="SA8797", rewrites=False)
    estimate = qairt.estimate(graphs.embedding(30522, 384, 128).convert(), config=config)
    assert estimate.untimed_nodes == ("gather0",)
    assert "Too low by 1 step that the timing model lacks, in 'gather0'" in str(estimate)
    staged = parse("g (float[1,8,8] x) => (float[1] y) { a = MatMul(x, x)  y = Det(a) }")
    config = qairt.CompileConfig(backend="HTP", allow_cpu_fallback=True)
    assert "Too low by 1 node on the CPU: 'Det_y'" in str(qairt.estimate(staged, config=config))


def test_a_compiled_model_is_estimated_as_it_was_compiled(path, tmp_path):
    shapes = [{"x": (1, 3, 8, 8)}, {"x": (64, 3, 8, 8)}]
    estimate = qairt.estimate(qairt.compile(qairt.convert(conv("N")), shapes=shapes))
    small, large = estimate.graphs.values()
    assert small < large < estimate.latency == pytest.approx(small + large)

    model = qairt.convert(path)
    timed = qairt.compile(model, config=qairt.CompileConfig(backend="HTP", soc_details="SA8797"))
    saved = timed.save(tmp_path / "timed.bin")
    assert qairt.estimate(saved).latency == qairt.estimate(model, soc_details="SA8797").latency
    with pytest.raises(ValueError, match="already compiled for SA8797"):
        qairt.estimate(timed, soc_details="SM8650")
    with pytest.raises(ValueError, match=r"holds no estimate.*Pass the model"):
        qairt.estimate(qairt.compile(model).save(tmp_path / "phone.bin"))
    assert qairt.estimate(model.save(tmp_path / "net.dlc")).latency == qairt.estimate(path).latency


def test_the_tuner_scores_memory_traffic():
    graph = graphs.classifier(16)
    compiled = qairt.compile(graph.convert())
    with qairt.Profiler(context={"level": "basic"}) as profiler:
        compiled(graph.sample)
    score, _ = tuner.get_report_details(profiler, tuner.Criteria.BANDWIDTH)
    assert score == qairt.estimate(compiled).ddr_bytes


def test_the_commands_print_the_estimate(path, tmp_path, run):
    assert json.loads(run("estimate", path, "--json")) == qairt.estimate(path).to_dict()
    assert run("estimate", path, "--chip", "SM8850").startswith("net on SM8850: ")
    assert "by Qualcomm's estimate" in run("compile", path, "--chip", "SA8775", "-o", tmp_path)
    assert "estimate" not in run("compile", path, "-o", tmp_path).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "case", ["Resize, nearest, to 70, asymmetric", "AveragePool, ceil_mode", "Pad, edge"]
)
def test_common_repairs_are_cheap(case):
    assert 0 < repairs.measure(repairs.CASES[case], None)[1] < 1.5
