"""Each option of a call has its effect, on the CPU and on HTP."""

import importlib.util
import logging
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qairt
from qairt import CompileConfig, ExecutionConfig
from qairt._runtime.loaded import LoadedGraph
from qairt.api.common.backends.aic import AicRuntimeConfig
from qairt.api.common.backends.htp.config import HtpDeviceConfig, HtpGraphConfig, HtpMemoryConfig
from qairt.api.configs.common import ContextExecuteConfig
from qairt.api.converter.converter_config import OutputTensorConfig
from tests.support.graphs import (
    conv,
    normal,
    on_cpu,
    parse,
    quantized_conv,
    slow_on_the_emulator,
    sqnr_db,
    two_heads,
)
from tests.support.processes import worker_behind
from tests.support.rigs import require_rig

PAIR = {"a": normal(1, 4), "b": normal(1, 4, seed=1)}
XS = [normal(1, 3, 8, 8, seed=seed) for seed in range(3)]


def context(**fields):
    return {"context_execute_custom_config": ContextExecuteConfig(**fields)}


def with_optional_gap():
    gap = OutputTensorConfig(name="gap", optional=True)
    return qairt.convert(two_heads(), output_tensor_config=[gap])


@pytest.fixture
def both():
    return qairt.compile([qairt.convert(conv()), with_optional_gap()])


def test_keywords_override_the_config(model, x):
    config = ExecutionConfig(backend="htp", num_inferences=3)
    run = model(x, config=config, num_inferences=2).run
    assert (run.backend, run.inferences, config.num_inferences) == ("HTP", 2, 3)


def test_a_compiled_model_refuses_another_backend(compiled, x):
    with pytest.raises(ValueError, match="compiled for HTP and cannot run on CPU"):
        compiled(x, backend="cpu")


@pytest.mark.parametrize("given_as", [list, iter])
def test_num_inferences_cycles_through_the_inputs(model, backend, given_as):
    each = model(XS, backend=backend)["y"]
    cycled = model(given_as(XS), backend=backend, num_inferences=7)["y"]
    assert_array_equal(cycled, [*each, *each, each[0]])
    assert len(model(XS, backend=backend, num_inferences=2).data) == 2
    assert len(model(XS[0], backend=backend, num_inferences=1).data) == 1


def test_duration_ends_by_the_clock_and_the_first_limit_wins(model, backend, x, monkeypatch):
    model.initialize(backend=backend)
    # Each run takes a second, those of verification too, which must not count.
    runs, run = [], LoadedGraph.run
    monkeypatch.setattr(LoadedGraph, "run", lambda *given: runs.append(None) or run(*given))
    monkeypatch.setattr("qairt._runtime.loops.perf_counter", lambda: len(runs))
    assert model(x, duration=4).run.inferences == 4
    assert model(x, duration=4, num_inferences=2).run.inferences == 2
    assert model(x, duration=4, num_inferences=9).run.inferences == 4


@pytest.mark.parametrize("keep", [0, 2])
def test_keep_num_outputs(model, backend, keep):
    result = model(XS, backend=backend, num_inferences=5, keep_num_outputs=keep)
    assert (len(result.data), result.run.inferences) == (keep, 5)
    assert len(list(model.map(XS, backend=backend, keep_num_outputs=keep))) == keep


def test_counts_apply_to_each_graph(both, x):
    result = both({"conv": x, "heads": PAIR}, num_inferences=3, keep_num_outputs=2)
    assert ([len(each) for _, each in result], result.run.inferences) == ([2, 2], 6)


@pytest.mark.parametrize("make", [conv, quantized_conv, lambda: conv("N")])
def test_batch_multiplier_equals_separate_runs(make, backend):
    model = qairt.convert(make())
    together = model(np.concatenate(XS), backend=backend, batch_multiplier="3")
    assert_array_equal(together["y"], np.concatenate(model(XS, backend=backend)["y"]))
    with pytest.raises(ValueError, match="dimension 0 is 2 times"):
        model(XS[0], backend=backend, batch_multiplier=2)


def test_batch_multiplier_holds_where_dimension_0_is_no_batch(backend):
    model = qairt.convert(
        parse("g (float[2,3] x) => (float[3,2] y) { s = Softmax<axis=0>(x)  y = Transpose(s) }")
    )
    parts = [normal(2, 3, seed=seed) for seed in range(2)]
    together = model(np.concatenate(parts), backend=backend, batch_multiplier=2)["y"]
    assert_array_equal(together, np.concatenate(model(parts, backend=backend)["y"]))


@pytest.mark.parametrize("make", [conv, quantized_conv])
@pytest.mark.parametrize("fields", [{"debug": True}, {"set_output_tensors": ["c"]}])
def test_layers_come_under_source_names_and_layouts(make, fields, backend, x):
    result = qairt.convert(make())(x, backend=backend, **fields)
    plain = parse(
        "g (float[1,3,8,8] x) => (float[1,4,6,6] c) { c = Conv(x, w) }",
        w=normal(4, 3, 3, 3, seed=1),
    )
    assert next(iter(result.data)) == "y"
    assert sqnr_db(on_cpu(plain, {"x": x})["c"], result["c"]) > (55 if make is conv else 25)


def test_an_unknown_tensor_gets_the_nearest_names(backend):
    with pytest.raises(ValueError, match="'twise', which no node computes. Did you mean 'twice'"):
        qairt.convert(two_heads())(PAIR, backend=backend, set_output_tensors=["twise"])


def test_a_binary_gives_layers_only_if_compiled_with_them(model, compiled, x, tmp_path):
    with pytest.raises(qairt.QairtError, match=r"CompileConfig\(debug=True\)"):
        compiled(x, debug=True)
    with pytest.raises(qairt.QairtError, match=r"CompileConfig\(set_output_tensors=\['c'\]\)"):
        compiled(x, set_output_tensors=["c"])
    models = [model, qairt.convert(two_heads())]
    path = qairt.compile(models, config=CompileConfig(backend="HTP", debug=True)).save(tmp_path)
    loaded, inputs = qairt.load(path), {"conv": x, "heads": PAIR}
    assert [list(outputs) for _, outputs in loaded(inputs)] == [["y"], ["total", "gap"]]
    assert list(loaded(inputs, debug=True)["heads"]) == ["total", "gap", "twice"]
    assert list(loaded(inputs, set_output_tensors=["c"])["conv"]) == ["y", "c"]
    named = qairt.compile(models, config=CompileConfig(backend="HTP", set_output_tensors=["c"]))
    assert list(named(x, graph_names="conv").data) == ["y", "c"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (None, ["total", "gap"]),
        ([], ["total"]),
        (["gap"], ["total", "gap"]),
        ({"heads": []}, ["total"]),
    ],
)
def test_optional_outputs(backend, names, expected):
    result = with_optional_gap()(PAIR, backend=backend, optional_output_tensor_names=names)
    assert list(result.data) == expected


def test_optional_outputs_by_graph(both, x):
    inputs = {"conv": x, "heads": PAIR}
    assert list(both(inputs, optional_output_tensor_names={"heads": []})["heads"]) == ["total"]
    assert len(both(inputs, optional_output_tensor_names={"heads": None})["heads"]) == 2
    for wrong, message in [
        (["gap"], "Give a dict by graph"),
        ({"head": []}, "Did you mean 'heads'"),
        ({"heads": ["gab"]}, "Did you mean 'gap'"),
    ]:
        with pytest.raises(ValueError, match=message):
            both(inputs, optional_output_tensor_names=wrong)


@pytest.mark.parametrize(
    "native", [{"use_native_input_data": True}, {"native_input_tensor_names": ["x"]}]
)
def test_native_inputs_and_outputs(backend, native, x, tmp_path):
    model = qairt.convert(quantized_conv())
    model.initialize(backend=backend)
    stored, real = np.clip(np.rint(x * 32) + 128, 0, 255).astype(np.uint8), model(x)["y"]
    assert_array_equal(model(stored, **native)["y"], real)
    integers = model(x, use_native_output_data=True)["y"]
    assert integers.dtype == np.uint8
    assert_array_equal(integers / 16, real)
    for array, fields in ((stored, native), (x, {})):
        array.tofile(tmp_path / "x.raw")
        (tmp_path / "list.txt").write_text("x.raw\n")
        assert_array_equal(model(tmp_path / "list.txt", **fields)["y"], [real])
    with pytest.raises(ValueError, match="real numbers, but the model takes quantized uint8"):
        model(x, **native)
    with pytest.raises(ValueError, match="holds NaN"):
        model(x * np.nan)
    with pytest.raises(ValueError, match="'X', which is not an input"):
        model(x, native_input_tensor_names=["X"])


@pytest.mark.parametrize("depth", [0, 3])
def test_asynchronous_reads_ahead_within_its_queue(model, backend, depth):
    inputs, taken, buffer = XS * 5, [], np.empty_like(XS[0])

    def refilled():
        for x in inputs:
            taken.append(None)
            buffer[:] = x
            yield buffer

    fields = context(async_execute_queue_depth=depth) | {"backend": backend, "synchronous": False}
    results = model.map(refilled(), **fields)
    first = next(results)
    assert len(taken) == (depth or 8)
    assert_array_equal([r["y"] for r in (first, *results)], model(inputs, backend=backend)["y"])


@pytest.mark.parametrize(
    ("profile", "threads", "spinning"),
    [("burst", 8, "1"), ("balanced", 8, "0"), ("power_saver", 2, "0")],
)
def test_perf_profile_sets_the_cpus_threads(model, x, monkeypatch, profile, threads, spinning):
    monkeypatch.setattr("qairt._worker.ort_engine.count_usable_cores", lambda: 8)
    model(x, perf_profile=profile)
    (session,) = model._judged.executor.loader.pool.sessions.values()
    settings = session.engine.session.get_session_options()
    assert settings.intra_op_num_threads == threads
    assert settings.get_session_config_entry("session.intra_op.allow_spinning") == spinning


@pytest.mark.parametrize("level", ["client", "basic", "detailed"])
def test_profiling_levels(model, backend, level):
    data = model(XS, backend=backend, profiling_level=level).profiling_data
    (graph,) = data.graphs
    assert (data.level, data.emulated, graph.latency.count) == (level, backend == "HTP", 3)
    nodes = {
        n for e in graph.steady_events if e.node for n in graph.source_map.find_sources(e.node)
    }
    assert nodes == ({"Conv_c", "Relu_y"} if level == "detailed" else set())
    assert bool(graph.first_events) == (level == "detailed" or (level, backend) == ("basic", "HTP"))
    assert model(XS, backend=backend).profiling_data is None


def test_the_backend_level_comes_from_the_device_config(model, x):
    device = [HtpDeviceConfig(profiling_level="linting")]
    data = model(x, backend="HTP", profiling_level="backend", device_custom_configs=device)
    assert any("overlap" in e.name.lower() for e in data.profiling_data.graphs[0].first_events)
    with pytest.raises(ValueError, match=r"HtpDeviceConfig\(profiling_level="):
        model(x, backend="HTP", profiling_level="backend")


def test_optrace_leaves_no_file(model, backend, x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = model(x, backend=backend, profiling_option="optrace").profiling_data
    assert (data.level, data.option, list(tmp_path.iterdir())) == ("detailed", "optrace", [])


@pytest.mark.parametrize("level", ["verbose", "10", 10])
def test_native_logs_flow_into_logging(model, backend, x, caplog, capfd, level):
    model(x, backend=backend)
    assert not caplog.records
    model(x, backend=backend, log_level=level)
    assert {record.name for record in caplog.records} == {"qairt.execute"}
    assert min(record.levelno for record in caplog.records) < logging.WARNING
    caplog.clear()
    model(x, backend=backend, log_level="critical")
    assert not caplog.records
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("mapped", [False, True])
def test_use_mmap_maps_the_binary(compiled, x, mapped):
    # The emulator copies what it needs, so only a binary that is kept can be seen.
    with pytest.warns(qairt.QairtWarning, match="is_persistent_binary"):
        compiled(x, use_mmap=mapped, **context(is_persistent_binary=True))
    files = {region.path for region in worker_behind(compiled).memory_maps()}
    assert (str(compiled._artifact.path) in files) == mapped


@pytest.mark.parametrize("mapped", [False, True])
def test_use_mmap_keeps_the_cpus_weights_mapped(mapped):
    import psutil

    weights = normal(300, 300, seed=mapped)
    model = qairt.convert(
        parse("g (float[1,300] x) => (float[1,300] y) { y = MatMul(x, w) }", w=weights)
    )
    assert_allclose(model(np.ones((1, 300)), use_mmap=mapped)["y"][0], weights.sum(0), atol=1e-3)
    files = {region.path for region in psutil.Process().memory_maps()}
    assert (str(model._model.companions[0]) in files) == mapped


@pytest.fixture
def op_library():
    found = importlib.util.find_spec("onnxruntime_extensions")
    require_rig(found, "onnxruntime-extensions, which has no wheel past Python 3.13,")
    return importlib.import_module(found.name).get_library_path()


def test_an_op_package_adds_operators_on_the_cpu(op_library):
    proto = parse(
        "g (float[3] x) => (float[3] low, float[3] high) { low, high = ai.onnx.contrib.NegPos(x) }"
    )
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    model, x = qairt.convert(proto), np.float32([1, -2, 3])
    with pytest.raises(qairt.QairtError, match="NegPos"):
        model(x)
    package = f"{op_library}:RegisterCustomOps:CPU"
    assert_array_equal(model(x, op_packages=[package])["low"], [0, -2, 0])


def test_an_op_package_reaches_the_qnn_backend(compiled, x, op_library):
    package = f"{op_library}:NoSuchProvider"
    with pytest.raises(
        qairt.QairtError, match=r"backendRegisterOpPackage of op package .*onnxruntime_extensions"
    ):
        compiled(x, op_packages=[package])
    with pytest.raises(ValueError, match=r"op package 'absent\.so' is not a file"):
        compiled(x, op_packages=["absent.so:Provider"])


def test_a_refusal_of_platform_options_names_them(model, backend, x):
    with pytest.raises(qairt.QairtError, match="platform_options 'unsignedPD:ON;k:v'"):
        model(x, backend=backend, platform_options={"unsignedPD": "ON", "k": "v"})


def test_graph_and_device_configs_apply_when_a_model_is_compiled_on_demand(model, x):
    graphs, devices = (
        [HtpGraphConfig(name="conv", vtcm_size_in_mb=2)],
        [HtpDeviceConfig(soc_model=43)],
    )
    result = model(x, backend="HTP", graph_custom_configs=graphs, device_custom_configs=devices)
    (dispatcher,) = model._judged.executor._dispatchers.values()
    assert (result.run.chipset, dispatcher.only.manifest.settings["vtcm_mb"]) == ("SM8550", 2)


def test_a_value_fixed_in_a_binary_cannot_change(compiled, x):
    compiled(x, graph_custom_configs=[HtpGraphConfig(name="conv", vtcm_size_in_mb=4)])
    with pytest.raises(qairt.QairtError, match="vtcm_size_in_mb is fixed .* at 4, .* changed to 8"):
        compiled(x, graph_custom_configs=[HtpGraphConfig(name="conv", vtcm_size_in_mb=8)])
    with pytest.raises(qairt.QairtError, match="weight_sharing_enabled is fixed"):
        compiled(x, context_custom_configs=[{"weight_sharing_enabled": True}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"graph_custom_configs": [HtpGraphConfig(name="conv")]}, "configure the HTP backend"),
        ({"memory_custom_config": HtpMemoryConfig()}, "configure the HTP backend"),
        ({"soc_details": "chipset:SM8650"}, "this call runs on CPU"),
        ({"runtime_custom_config": AicRuntimeConfig()}, "is for AIC, not CPU"),
        ({"perf_profile": "custom"}, "core config"),
        ({"platform_options": "novalue"}, "key:value"),
        ({"provider_options": {"a": "b"}}, "without a provider"),
        ({"device": "a1234bc"}, r"Expected qairt\.Device"),
    ],
)
def test_options_for_another_backend_are_refused(model, x, fields, message):
    with pytest.raises(ValueError, match=message):
        model(x, **fields)


def test_enable_graphs(both, x):
    only_heads = context(enable_graphs=["heads"])
    assert "total" in both(PAIR, graph_names="heads", **only_heads)
    with pytest.raises(ValueError, match="'conv' is not loaded"):
        both({"conv": x, "heads": PAIR}, **only_heads)
    with pytest.raises(ValueError, match="Did you mean 'heads'"):
        both(PAIR, graph_names="heads", **context(enable_graphs=["heds"]))


def test_compatibility_modes(model, compiled, x):
    strict = context(cache_compatibility_mode="strict")
    whole = [HtpGraphConfig(name="conv", vtcm_size_in_mb=8)]
    full = qairt.compile(model, config=CompileConfig(backend="HTP", graph_custom_configs=whole))
    assert full(x, **strict).run.chipset == model(x, backend="HTP", **strict).run.chipset
    assert full(x, soc_details="SM8750").run.chipset == "SM8750"
    with pytest.raises(qairt.QairtError, match=r"SM8650 \(v75\).*SM8750 \(v79\).*recommended"):
        full(x, soc_details="SM8750", **strict)
    with pytest.raises(qairt.QairtError, match="4 MB of VTCM.*less than the 8 MB.*recommended"):
        compiled(x, **strict)
    with pytest.raises(qairt.QairtError, match=r"8 MB of VTCM on SM8650.*SAR2230P.* has 4 MB"):
        full(x, soc_details="SAR2230P")


def test_hints_that_cannot_apply_warn_once_and_are_listed(model, backend, x):
    hints = context(context_priority="high", memory_limit_hint=64, is_persistent_binary=True)
    expected = {"memory_limit_hint", "is_persistent_binary"}
    if backend == "HTP":
        hints["memory_custom_config"] = HtpMemoryConfig(mem_type="shared_buffer")
    expected.add("memory_custom_config" if backend == "HTP" else "context_priority")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [model(x, backend=backend, **hints) for _ in range(2)]
    assert set(results[1].run.unapplied) == expected
    assert sorted(str(warning.message).split()[0] for warning in caught) == sorted(expected)
    assert_array_equal(results[0]["y"], model(x, backend=backend, **context())["y"])


def test_timeout_stops_an_inference_and_the_next_call_works(backend, model, x):
    slow = qairt.convert(slow_on_the_emulator())
    slow.initialize(backend=backend, verify="off")
    with pytest.raises(qairt.QairtError, match=r"timeout of 0\.001 s"):
        slow(np.zeros((1, 64, 128, 128), np.float32), timeout=0.001)
    assert model(x, backend=backend, timeout=300).run.inferences == 1
