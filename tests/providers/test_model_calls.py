"""`model(inputs, provider=...)` and `backend="GPU"`, through the worker."""

import numpy as np
import pytest

import qairt
from qairt._backends import webgpu
from qairt._backends.webgpu import choose_safe_options
from qairt._core.chips import require_chip
from qairt._targets import chip_names
from qairt._targets.local import LOCAL
from qairt._worker import vulkan
from tests.support import graphs, real_models

X = graphs.normal(1, 3, 8, 8)


@pytest.fixture(scope="module")
def model():
    return qairt.convert(graphs.conv())


@pytest.fixture
def software_gpu(lavapipe):
    """A worker takes its Vulkan driver from the environment that it was started in."""
    LOCAL.stop_workers()


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_real_models_on_the_gpu_match_the_cpu(software_gpu, name):
    path = getattr(real_models, name)()
    if name == "minilm":
        inputs = real_models.minilm_inputs("A cat sat on the mat.")
    else:
        inputs = {"image": real_models.photograph("chelsea")}
    with qairt.convert(path) as model:
        result = model(inputs, backend="GPU")
    for output, expected in graphs.on_cpu(path, inputs).items():
        assert graphs.sqnr_db(expected, result[output]) > 100
    assert (result.run.backend, result.run.cpu_nodes, result.run.emulated) == ("GPU", (), True)
    assert result.run.adapter.startswith("llvmpipe")


@pytest.mark.parametrize("channels", [6, 15, 129])
def test_conv_is_right_for_the_channel_counts_that_webgpu_gets_wrong(software_gpu, channels):
    conv = graphs.parse(
        f"g (float[1,{channels},12] x) => (float[1,8,10] y) {{ y = Conv(x, w) }}",
        w=graphs.normal(8, channels, 3, seed=1),
    )
    x = graphs.normal(1, channels, 12)
    result = qairt.convert(conv)(x, backend="GPU")
    assert graphs.sqnr_db(graphs.on_cpu(conv, {"x": x})["y"], result["y"]) > 100


def test_other_models_keep_webgpus_faster_layout(model):
    assert choose_safe_options(model._model) == {}


def test_a_node_that_the_gpu_lacks_is_refused_or_reported(software_gpu):
    model = qairt.convert(
        graphs.parse("g (float[2,3,3] x) => (float[2] y) { r = Relu(x)  y = Det(r) }")
    )
    x = graphs.normal(2, 3, 3)
    with pytest.raises(qairt.QairtError, match=r"(?s)Det 'Det_y'.*allow_cpu_fallback"):
        model(x, backend="GPU")
    result = model(x, backend="GPU", allow_cpu_fallback=True)
    assert result.run.cpu_nodes == ("Det_y",)
    np.testing.assert_allclose(result["y"], np.linalg.det(np.maximum(x, 0)), atol=1e-5)


def test_int64_never_wraps_silently_on_the_gpu(software_gpu):
    model = qairt.convert(graphs.parse("g (int64[1] x) => (int64[1] y) { y = Mul(x, x) }"))
    with pytest.raises(qairt.QairtError, match="32 bits"):
        model(np.array([2**31 + 5]), backend="GPU")
    with pytest.raises(qairt.AccuracyError, match=r"'Mul_y'.*integers have 32 bits"):
        model(np.array([2**20]), backend="GPU")
    assert model(np.array([2**20]), backend="GPU", allow_cpu_fallback=True)["y"] == 2**40


def test_without_a_gpu_nothing_runs_on_the_cpu_instead(no_gpu):
    LOCAL.stop_workers()
    with pytest.raises(qairt.QairtError, match="no Vulkan adapter"):
        qairt.convert(graphs.conv())(X, backend="GPU", allow_cpu_fallback=True)


@pytest.mark.parametrize(
    ("on_arm", "chipset", "local", "route"),
    [
        (False, None, True, "webgpu"),
        (False, "SM8650", True, "webgpu"),
        (True, None, True, "webgpu"),
        (True, "SC8380XP", True, "qnn"),
        (False, "SM8650", False, "qnn"),
        (False, None, False, "webgpu"),
    ],
)
def test_only_an_adreno_takes_qnns_gpu_library(
    monkeypatch, tmp_path, on_arm, chipset, local, route
):
    monkeypatch.setattr(webgpu, "is_arm", lambda: on_arm)
    monkeypatch.setattr(chip_names, "_LINUX_SOURCES", [tmp_path / "absent"])
    assert webgpu.has_adreno(chipset and require_chip(chipset), local) == (route == "qnn")


def test_a_snapdragon_that_is_not_in_the_table_still_has_an_adreno(monkeypatch, tmp_path):
    (tmp_path / "compatible").write_bytes(b"maker,board\0qcom,sm9999\0")
    monkeypatch.setattr(webgpu, "is_arm", lambda: True)
    monkeypatch.setattr(chip_names, "_LINUX_SOURCES", [tmp_path / "compatible"])
    assert webgpu.has_adreno(None, is_local=True)


def test_hardware_is_preferred_to_software():
    software, built_in, card = map(vulkan.VulkanAdapter, "abc", (4, 1, 2))
    assert vulkan.choose_adapter((software, built_in, card), low_power=False) == card
    assert vulkan.choose_adapter((software, card, built_in), low_power=True) == built_in
    assert vulkan.choose_adapter((software, card), low_power=True) == card


def test_the_qnn_provider_runs_an_open_batch_as_a_named_chip():
    result = qairt.convert(graphs.conv("N"))(X, provider="qnn")
    run = result.run
    assert (run.backend, run.chipset, run.emulated, run.cpu_nodes) == ("HTP", "SM8650", True, ())
    assert 55 < graphs.sqnr_db(graphs.on_cpu(graphs.conv(), {"x": X})["y"], result["y"]) < 80


@pytest.mark.filterwarnings("ignore:Results will be incorrect")
def test_the_calls_own_hints_reach_the_qnn_provider(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOCAL.stop_workers()
    result = model(
        X,
        provider="QNN",
        provider_options=qairt.providers.QnnOptions(qnn_saver_path="libQnnSaver.so"),
        context_execute_custom_config={"context_priority": "high"},
        verify="off",
    )
    LOCAL.stop_workers()
    assert not result.run.unapplied
    assert "(Qnn_Priority_t)200" in (tmp_path / "saver_output/saver_output.c").read_text()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"provider_options": {"htp_performance_mode": "brust"}}, "Did you mean 'burst'"),
        ({"provider_options": {"vtcm_mb": 16}}, "SM8650 has 8 MB"),
        ({"provider_options": {"soc_model": "43,57"}}, "one chip"),
        ({"provider_options": {"soc_model": "SM7325"}}, "no floating point"),
        ({"provider_options": {"soc_model": 43}, "soc_details": "chipset:SM8650"}, "not 43"),
        (
            {"provider_options": {"htp_performance_mode": "burst"}, "perf_profile": "balanced"},
            "one",
        ),
        ({"provider_options": {"backend_path": "/no/libQnnHtp.so"}}, "/no/libQnnHtp.so"),
        ({"provider": "JS"}, "only in browsers"),
        ({"provider": "Azure"}, r"(?s)Conv 'Conv_c'.*allow_cpu_fallback"),
    ],
)
def test_a_call_that_a_provider_cannot_honour_is_refused(model, fields, message):
    with pytest.raises(qairt.QairtError, match=message):
        model(X, **{"provider": "QNN", **fields})
