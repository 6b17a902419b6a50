"""Models in stages: how they are divided, and what calls on them give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt._runtime.loaded import LoadedGraph
from qairt.api.common.backends.htp.config import HtpGraphConfig
from tests.stages.models import around_det, detector, gated, gated_inputs
from tests.support.graphs import normal, on_cpu, parse, sqnr_db

X = normal(2, 4, 3, 3) / 2
IMAGE = normal(1, 3, 8, 8)


def staged(proto, shapes=None, **fields):
    model = proto if isinstance(proto, qairt.Model) else qairt.convert(proto)
    config = qairt.CompileConfig(backend="HTP", allow_cpu_fallback=True, **fields)
    return qairt.compile(model, config=config, shapes=shapes)


def outline(compiled):
    return [(stage.kind, *stage.nodes) for stage in compiled.stages]


def test_the_host_runs_only_what_lies_between_the_npus_stages():
    compiled = staged(around_det())
    assert outline(compiled) == [
        ("npu", "MatMul_a"),
        ("host", "Det_d"),
        ("npu", "Tanh_t", "MatMul_y"),
    ]
    result = compiled(X)
    assert sqnr_db(on_cpu(around_det(), {"x": X})["y"], result["y"]) > 40
    assert (result.run.cpu_nodes, result.run.npu_share) == (("Det_d",), 1)
    assert "1 node on the CPU, 100% of the work on the NPU, verification passed" in str(result.run)


def test_a_whole_model_is_one_stage():
    compiled = staged(parse("g (float[1,8] x) => (float[1,8] y) { y = Relu(x) }"))
    assert (outline(compiled), compiled.npu_share) == ([("npu", "Relu_y")], 1)


@pytest.mark.parametrize("chip", ["SM8650", "QCS6490"])
def test_a_detector_is_one_stage_on_each_side(chip):
    data = [normal(1, 3, 8, 8, seed=seed) for seed in range(8)]
    calibration = qairt.CalibrationConfig(dataset=data, act_precision=16)
    model = qairt.convert(detector(), calibration_config=calibration if chip == "QCS6490" else None)
    compiled = staged(model, soc_details=f"chipset:{chip}")
    assert [stage.kind for stage in compiled.stages] == ["npu", "host"]
    assert compiled.cpu_nodes == ["NonMaxSuppression_chosen", "Gather_index", "Gather_found"]
    result, expected = compiled(IMAGE), on_cpu(detector(), {"x": IMAGE})
    assert_array_equal(result["chosen"], expected["chosen"])
    assert_allclose(result["found"], expected["found"], atol=0.02)
    assert result.run.verified.status == "passed"


def test_independent_refusals_share_one_host_stage():
    proto = parse(
        """g (float[4,3,3] x) => (float[4] y) {
            a = MatMul(x, w)  d = Det(a)  b = MatMul(a, w)  e = Det(b)  f = Det(x)
            s = Add(d, e)  y = Add(s, f) }""",
        w=normal(3, 3) / 2,
    )
    assert outline(staged(proto))[1] == ("host", "Det_d", "Det_e", "Det_f")


def test_slivers_between_host_nodes_go_to_the_host():
    steps = " ".join(f"n{i} = Bernoulli(s{i})  s{i + 1} = Sigmoid(n{i})" for i in range(6))
    proto = parse(
        f"g (float[1,256] x) => (float[1,8] s6) {{ a = MatMul(x, w)  s0 = Sigmoid(a) {steps} }}",
        w=normal(256, 8),
    )
    compiled = staged(proto)
    assert sum(stage.kind == "npu" for stage in compiled.stages) == 2
    assert compiled.npu_share == 1


def test_a_stage_after_a_data_dependent_shape_is_compiled_for_each_shape():
    compiled = staged(gated())
    assert [stage.kind for stage in compiled.stages] == ["npu", "host", "npu"]
    for rows in (2, 5, 2):
        result = compiled(gated_inputs(rows))
        assert sqnr_db(on_cpu(gated(), gated_inputs(rows))["y"], result["y"]) > 40
        assert (result.run.cpu_nodes, result.run.npu_share) == (("Compress_rows",), 1)
    with pytest.warns(qairt.QairtWarning, match="'gated_stage3' depend on the data"):
        compiled(gated_inputs(3))


def test_an_empty_tensor_sends_its_stage_to_the_host_and_says_so():
    result = staged(gated())(gated_inputs(0))
    assert result["y"].shape == (0, 4)
    assert "MatMul_b" in result.run.cpu_nodes


def test_several_shapes_are_staged_in_one_binary(tmp_path):
    compiled = staged(around_det("n"), shapes=[{"x": (1, 4, 3, 3)}, {"x": (2, 4, 3, 3)}])
    loaded = qairt.load(compiled.save(tmp_path / "m.bin"))
    assert loaded.cpu_nodes == ["Det_d"]
    for x in (X, X[:1]):
        assert sqnr_db(on_cpu(around_det("n"), {"x": x})["y"], loaded(x)["y"]) > 40


def test_a_graphs_settings_reach_each_stage():
    graphs = [HtpGraphConfig(name="around", vtcm_size_in_mb=2)]
    compiled = staged(around_det(), graph_custom_configs=graphs)
    assert [g.settings["vtcm_mb"] for stage in compiled.stages for g in stage.graphs] == [2, 2]


def test_lists_streams_and_batches_give_what_single_calls_give():
    compiled, items = staged(around_det()), [X, X[::-1].copy(), -X]
    alone = [compiled(x)["y"] for x in items]
    assert_array_equal(compiled(items, streams=2)["y"], alone)
    assert_array_equal(compiled(np.concatenate(items), batch_multiplier=3)["y"], np.vstack(alone))


def test_debug_and_named_tensors_come_from_every_stage():
    model = qairt.convert(around_det())
    expected = model(X, debug=True)
    layers = model(X, backend="HTP", allow_cpu_fallback=True, debug=True)
    assert set(layers.data) == {"a", "d", "t", "y"}
    named = staged(model, set_output_tensors=["d", "t"])(X)
    assert set(named.data) == {"d", "t", "y"}
    for name, array in (*layers, *named):
        assert sqnr_db(expected[name], array) > 40


def test_a_profile_has_the_nodes_of_every_stage():
    with qairt.Profiler(context={"level": "detailed"}) as profiler:
        staged(around_det())(X)
    whole, *stages = profiler.generate_report().data["graphs"]
    assert whole["first_seconds"] == pytest.approx(sum(each["first_seconds"] for each in stages))
    names = [{n for cost in each["nodes"] for n in cost["nodes"]} for each in stages]
    assert names == [{"MatMul_a"}, {"Det_d"}, {"Tanh_t", "MatMul_y"}]


def test_compare_sees_the_layers_of_every_stage():
    model = qairt.convert(around_det())
    comparison = qairt.compare(model, X, compiled=staged(model))
    assert comparison.ok
    assert [layer.name for layer in comparison.layers] == [
        "MatMul_a",
        "Det_d",
        "Tanh_t",
        "MatMul_y",
    ]


def noisy():
    return parse(
        "noisy (float[4,8] x) => (float[4,8] y)"
        "{ n = RandomNormalLike(x)  s = Add(x, n)  y = MatMul(s, w) }",
        w=normal(8, 8),
    )


def test_a_model_that_draws_noise_is_verified_stage_by_stage():
    compiled = staged(noisy())
    # ONNX Runtime's sessions start from one seed, so the reference would draw the same.
    compiled(normal(4, 8), verify="off")
    verified = compiled(normal(4, 8)).run.verified
    assert verified.status == "passed"
    assert verified.reason.startswith("stage by stage")


def test_noise_is_no_excuse_for_a_wrong_stage(monkeypatch):
    make_step = LoadedGraph.make_step

    def spoil(graph, *arguments):
        step = make_step(graph, *arguments)
        if graph.manifest.name == "noisy_stage2" and graph.record.backend == "HTP":
            step.outputs["y"] *= -1
        return step

    monkeypatch.setattr(LoadedGraph, "make_step", spoil)
    with pytest.raises(qairt.AccuracyError, match=r"stage 'noisy_stage2'.*'MatMul_y'"):
        staged(noisy())(normal(4, 8))


def test_a_branch_on_the_host_reads_what_the_npu_gave():
    proto = parse(
        """g (float[3,3] x, bool flag) => (float y, bool same) {
            a = MatMul(x, w)  same = Not(flag)
            y = If(flag) <then_branch = t () => (float p) { p = Det(a) },
                          else_branch = e () => (float q) { q = Det(x) }> }""",
        w=normal(3, 3, seed=1),
    )
    compiled = staged(proto)
    for flag in (True, False):
        inputs = {"x": normal(3, 3), "flag": np.array(flag)}
        assert compiled(inputs)["y"] == pytest.approx(on_cpu(proto, inputs)["y"], rel=0.02)


@pytest.mark.parametrize(("build", "inputs"), [(detector, IMAGE), (gated, gated_inputs(2))])
def test_compare_goes_past_a_data_dependent_shape(build, inputs):
    model = qairt.convert(build())
    comparison = qairt.compare(model, inputs, compiled=staged(model))
    assert comparison.ok
    assert comparison.layers[-1].tensor in ("found", "y")


def test_native_inputs_and_outputs_are_the_integers_of_their_encodings():
    calibration = qairt.CalibrationConfig(dataset=[X])
    compiled = staged(qairt.convert(around_det(), calibration_config=calibration))
    x, y = (side[0].quantization for side in (compiled.input_tensors, compiled.output_tensors))
    stored = np.clip(np.rint(X / x.scale) - x.offset, 0, 255).astype(np.uint8)
    expected = compiled(X)["y"]
    assert_array_equal(compiled(stored, use_native_input_data=True)["y"], expected)
    result = compiled(X, use_native_output_data=True)
    assert (result["y"].dtype, result.run.verified.status) == (np.uint8, "passed")
    assert_allclose((result["y"].astype(int) + y.offset) * y.scale, expected, atol=1e-6)


def test_results_of_unknown_size_are_not_joined_into_a_batch():
    with pytest.raises(qairt.QairtError, match=r"size of .*chosen.* depends on the data"):
        staged(detector())(np.concatenate([IMAGE, -IMAGE]), batch_multiplier=2)


def test_the_hosts_result_is_not_rounded_only_to_be_reshaped():
    proto = parse(
        "g (float[3,3] x) => (float[1] y, int64[2] s)"
        "{ a = Relu(x)  d = Det(a)  y = Reshape(d, one)  s = Shape(a) }",
        one=np.int64([1]),
    )
    result = staged(proto)(np.eye(3) * 100)
    assert result["y"] == pytest.approx([1e6], rel=0.01)
    assert set(result.run.cpu_nodes) - {"Shape_s"} == {"Det_d", "Reshape_y"}


@pytest.mark.parametrize("quantized", [False, True])
def test_a_sequence_stays_on_the_host(quantized, tmp_path):
    proto = parse(
        """g (float[4,8] x) => (float[1,8] y) { a = MatMul(x, w)  s = SplitToSequence(a)
            m = ReduceMax<axes=[1],keepdims=0>(a)  i = ArgMax<keepdims=0>(m)
            y = SequenceAt(s, i) }""",
        17,
        w=normal(8, 8),
    )
    x = normal(4, 8)
    calibration = qairt.CalibrationConfig(dataset=[x]) if quantized else None
    compiled = staged(qairt.convert(proto, calibration_config=calibration))
    assert compiled.cpu_nodes == ["SplitToSequence_s", "SequenceAt_y"]
    loaded = qairt.load(compiled.save(tmp_path / "m.bin"))
    assert sqnr_db(on_cpu(proto, {"x": x})["y"], loaded(x)["y"]) > 30


def test_noise_that_reads_no_input_is_listed_on_the_cpu():
    proto = parse(
        "g (float[1,8] x) => (float[1,8] y) { n = RandomNormal<shape=[1,8]>()  y = Add(x, n) }"
    )
    assert outline(staged(proto)) == [("host", "RandomNormal_n"), ("npu", "Add_y")]
