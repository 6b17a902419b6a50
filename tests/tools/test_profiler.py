import collections
import json

import numpy as np
import onnx
import pytest

import qairt
from qairt._cli.main import main
from qairt._protocol.messages import ProfileEvent
from qairt._runtime.record import ProfilingData
from qairt.api.common.backends.common import tuner
from qairt.api.common.backends.htp.config import HtpDeviceConfig
from qairt.api.profiler.report import OpTraceReport, ProfilingReport
from tests.support import real_models
from tests.support.graphs import conv, normal, parse

X = normal(1, 3, 8, 8)


def nodes_of(model, inputs, **fields):
    with model, qairt.Profiler({"level": "detailed"}) as profiler:
        model(inputs, verify="off", **fields)
    (graph,) = profiler.generate_report().data["graphs"]
    return graph["nodes"]


def groups(nodes):
    return [node["nodes"] for node in nodes if node["kind"] in ("node", "fused")]


def test_around_compile_and_execute():
    with qairt.Profiler(context={"level": "detailed", "option": "optrace"}) as profiler:
        compiled = qairt.compile(qairt.convert(conv(seed=31)))
        compiled(X, num_inferences=3)
    assert compiled(X).profiling_data is None
    assert tuner.get_graph_names(compiled) == ["conv"]
    compiling, running = profiler.generate_reports()
    assert compiling.data["compile_seconds"] > 0
    assert "Stage" in str(compiling)
    assert isinstance(running, OpTraceReport)
    (graph,) = running.data["graphs"]
    assert (running.data["emulated"], graph["inferences"]) == (True, 3)
    assert groups(graph["nodes"]) == [["Conv_c", "Relu_y"]]
    assert ["Transpose"] in [n["op_types"] for n in graph["nodes"] if n["kind"] == "inserted"]
    (total,) = (c["steady"] for c in graph["counters"] if c["unit"] == graph["node_unit"])
    assert sum(node["steady"] for node in graph["nodes"]) == pytest.approx(total, rel=0.01)


def test_a_cached_compilation_says_so():
    data = ProfilingData("compile", "m", "detailed", None, "HTP", None, False, load_seconds=0.001)
    data.load_events = [ProfileEvent("QNN (finalize) time", 900_000, "us")]
    assert "from the cache" in str(ProfilingReport(data))
    data.load_seconds = 1.0
    assert "from the cache" not in str(ProfilingReport(data))


def test_the_backends_own_level_gives_more_figures():
    linting = [HtpDeviceConfig(profiling_level="linting")]
    with qairt.Profiler({"level": "backend"}) as profiler:
        qairt.convert(conv())(X, backend="HTP", device_custom_configs=linting)
    (graph,) = profiler.generate_report().data["graphs"]
    assert any(node["details"] for node in graph["nodes"])


def test_map_is_one_event_and_the_inner_profiler_captures_it():
    with qairt.Profiler() as outer, qairt.Profiler({"level": "client"}) as inner:
        list(qairt.convert(conv()).map([X] * 4))
    assert outer.get_events() == []
    (report,) = inner.generate_reports()
    assert report.data["graphs"][0]["inferences"] == 4


def test_a_branch_is_counted_once():
    model = parse(
        """g (bool c, float[4] x) => (float[4] y) {
            t = Exp(x)
            y = If(c) <then_branch = a () => (float[4] p) { p = Sin(t) },
                       else_branch = b () => (float[4] q) { q = Cos(t) }>
        }"""
    )
    nodes = nodes_of(qairt.convert(model), {"c": np.array(True), "x": normal(4)})
    assert [node["executed"] for node in nodes] == [["Exp_t"], ["If_y"]]


def assert_each_node_once(model, nodes):
    counts = collections.Counter(name for group in groups(nodes) for name in group)
    assert counts == {node.name: 1 for node in model._model.source_map.source}
    heavy = ("Conv", "MatMul", "Gemm")
    assert all(sum(map(node["op_types"].count, heavy)) <= 1 for node in nodes)
    assert sum(node["share"] for node in nodes if node["kind"] == "support") < 0.05


@pytest.mark.parametrize("backend", ["CPU", "HTP"])
@pytest.mark.parametrize("quantized", [False, True])
def test_resnet18(backend, quantized):
    cat = real_models.photograph("chelsea")
    calibration = qairt.CalibrationConfig(dataset=[cat]) if quantized else None
    model = qairt.convert(real_models.resnet18(), calibration_config=calibration)
    nodes = nodes_of(model, cat, backend=backend)
    assert_each_node_once(model, nodes)
    assert ["conv1", "bn1", "act1"] in groups(nodes)
    assert ["layer2.0.conv1", "layer2.0.bn1", "layer2.0.act1"] in groups(nodes)
    assert ["fc"] in groups(nodes)


@pytest.mark.parametrize("backend", ["CPU", "HTP"])
def test_minilm(backend):
    sizes = [("batch_size", 1), ("sequence_length", 32)]
    model = qairt.convert(real_models.minilm(), define_symbol=sizes)
    nodes = nodes_of(model, real_models.minilm_inputs("A cat sits."), backend=backend)
    assert_each_node_once(model, nodes)
    layer = "/encoder/layer.3/attention"
    fused = [f"{layer}/self/key/MatMul", f"{layer}/self/key/Add"]
    assert (fused if backend == "HTP" else fused[:1]) in groups(nodes)
    (norm,) = (group for group in groups(nodes) if f"{layer}/output/LayerNorm/Sqrt" in group)
    assert sum("LayerNorm" in name for name in norm) == 9


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(conv(), "conv.onnx")

    def run(arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(arguments.split())
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


def test_the_profile_command(cli, tmp_path):
    shown = cli("profile conv.onnx --chip SM8750 -n 2 -o p.trace.json -o p.csv")
    assert "HTP SM8750 (emulated)" in shown
    assert "Conv_c + Relu_y (fused)" in shown
    assert json.loads((tmp_path / "p.trace.json").read_text())["traceEvents"]
    assert "Conv_c + Relu_y" in (tmp_path / "p.csv").read_text()
    assert json.loads(cli("profile conv.onnx --json"))["graphs"][0]["node_unit"] == "us"
    assert "does not tell a report's format" in cli("profile conv.onnx -o p.pdf", status=1)


def test_the_bench_command(cli):
    figures = json.loads(cli("bench conv.onnx -n 6 --json"))
    assert (figures["run"]["backend"], figures["run"]["inferences"]) == ("CPU", 6)
    assert figures["inferences_per_second"] == 1 / figures["steady_seconds"]["mean"]
    shown = cli("bench conv.onnx -b htp -n 3")
    assert "Emulated:" in shown
    assert "inferences a second" in shown


def test_linting_is_reached_through_the_backends_level():
    with pytest.raises(ValueError, match="Use the level 'backend'"):
        qairt.Profiler({"level": "linting"})
