"""AIC, HTP MCP, LPAI and QNN's CPU backend, against stand-ins for their libraries."""

import tempfile

import pytest

import qairt
from qairt._core.chips import require_chip
from qairt._core.errors import CompileError, ExecutionError, UnsupportedError
from qairt._targets.local import LOCAL
from qairt.api.common.backends.aic import AicCompilerConfig, AicRuntimeConfig
from qairt.api.common.backends.htp_mcp import HtpMcpContextConfig, HtpMcpGraphConfig
from tests.providers.stand_in_sdk import GENERATOR, NET_RUN, WHEEL, Sdk
from tests.support import graphs

X = graphs.normal(1, 3, 8, 8)


@pytest.fixture(scope="module")
def model():
    return qairt.convert(graphs.conv())


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    sdk = Sdk(tmp_path / "an sdk")
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(sdk.root))
    monkeypatch.chdir(tmp_path)
    # Workers start here, and the recording libraries write where they start.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    LOCAL.stop_workers()
    yield sdk
    LOCAL.stop_workers()


def assert_right(result, seed=1):
    expected = graphs.on_cpu(graphs.conv(seed=seed), {"x": X})["y"]
    assert graphs.sqnr_db(expected, result["y"]) > 55


def for_aic(**fields):
    return qairt.CompileConfig(
        backend="AIC", compiler_custom_configs=AicCompilerConfig(num_of_cores=4), **fields
    )


@pytest.mark.parametrize(
    ("backend", "library"),
    [("AIC", "libQnnAic.so"), ("HTP_MCP", "libQnnHtpMcp.so"), ("LPAI", "libQnnLpai.so")],
)
def test_a_missing_library_is_named_with_where_it_was_sought(
    model, backend, library, tmp_path, monkeypatch
):
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(tmp_path))
    message = f"{library}, which was sought in .*{tmp_path}.*QAIRT SDK"
    with pytest.raises(UnsupportedError, match=message):
        qairt.compile(model, backend=backend)
    with pytest.raises(UnsupportedError, match=message):
        model(X, backend=backend)


def test_the_saver_sees_a_dlc_composed_and_executed(model, sdk, tmp_path, monkeypatch):
    model.save("conv.dlc")
    monkeypatch.setenv("QAIRT_CPU_LIBRARY", str(WHEEL / "libQnnSaver.so"))
    with qairt.load("conv.dlc") as dlc, pytest.warns(qairt.QairtWarning, match="only records"):
        assert dlc(X, backend="CPU", verify="off")["y"].shape == (1, 4, 6, 6)
    LOCAL.stop_workers()
    calls = (tmp_path / "saver_output/saver_output.c").read_text()
    steps = ["backendCreate", "contextCreate", '"Conv2d"', "graphFinalize", "graphExecute"]
    places = [calls.index(step) for step in steps]
    assert places == sorted(places)


def test_the_ir_library_is_given_the_graph_and_its_refusal_is_reported(
    model, sdk, tmp_path, monkeypatch
):
    monkeypatch.setenv("QAIRT_AIC_LIBRARY", str(WHEEL / "libQnnIr.so"))
    with pytest.raises(CompileError, match=r"for AIC.*contextGetBinarySize.*NOT_SUPPORTED"):
        qairt.compile(model, backend="AIC")
    assert list(tmp_path.glob("*.dlc")), "the library writes out the graph that it was given"
    model.save("conv.dlc")
    monkeypatch.setenv("QAIRT_CPU_LIBRARY", str(WHEEL / "libQnnIr.so"))
    with (
        pytest.warns(qairt.QairtWarning, match="only records"),
        pytest.raises(ExecutionError, match=r"graphExecute.*NOT_SUPPORTED"),
    ):
        qairt.load("conv.dlc")(X, backend="CPU")


def test_without_options_a_library_of_the_sdk_needs_none_of_its_tools(model, sdk):
    qairt.compile(model, backend="HTP_MCP").save("conv.bin")
    result = qairt.load("conv.bin")(X)
    assert_right(result)
    assert result.run.backend == "HTP_MCP"
    assert sdk.calls(GENERATOR) == sdk.calls(NET_RUN) == []


def test_qnns_cpu_library_runs_a_dlc_and_serves_the_provider(model, sdk):
    model.save("conv.dlc")
    assert_right(qairt.load("conv.dlc")(X, backend="CPU"))
    LOCAL.stop_workers()
    result = model(X, provider="QNN", provider_options={"backend_type": "cpu"})
    assert (result.run.adapter, result.run.cpu_nodes) == ("libQnnCpu.so", ())


def test_on_a_snapdragon_the_gpu_is_qnns_library(sdk, monkeypatch, no_gpu):
    monkeypatch.setenv("QAIRT_GPU_LIBRARY", str(WHEEL / "libQnnHtp.so"))
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr("qairt._targets.local.detect_chip", lambda: require_chip("QCS9075"))
    result = qairt.convert(graphs.conv())(X, backend="GPU")
    assert_right(result)
    assert result.run.backend == "GPU"


@pytest.mark.filterwarnings("ignore:Latencies include")
def test_aic_options_reach_the_generator_and_net_run_under_the_graphs_real_name(model, sdk):
    compiled = qairt.compile(model, config=for_aic())
    (call,) = sdk.calls(GENERATOR)
    assert call["backend"] == str(sdk.lib / "libQnnAic.so")
    assert call["model"] == str(sdk.lib / "libQnnModelDlc.so")
    assert call["reader"] == "libQnnAicNetRunExtensions.so"
    assert call["options"]["compiler_num_of_cores"] == 4
    assert call["options"]["graph_names"] == call["graphs"]
    assert compiled.graph_names == model.graph_names
    assert_right(compiled(X))
    assert sdk.calls(NET_RUN) == []

    assert_right(compiled(X, runtime_custom_config=AicRuntimeConfig(device_ids=[2])))
    (run,) = sdk.calls(NET_RUN)
    assert run["backend"].endswith("libQnnAic.so")
    assert run["reader"] == "libQnnAicNetRunExtensions.so"
    assert run["options"] == {"graph_names": call["graphs"], "runtime_device_ids": [2]}


def test_the_backend_binary_is_written_every_time(model, sdk, tmp_path):
    config = qairt.CompileConfig(backend="AIC", backend_binary_path="card")
    for _ in range(2):
        qairt.compile(model, config=config)
        assert (tmp_path / "card_backend.bin").read_bytes() == b"the card's program"
        (tmp_path / "card_backend.bin").unlink()
    assert len(sdk.calls(GENERATOR)) == 1


def test_htp_mcp_options_reach_their_own_graph(model, sdk):
    other = qairt.convert(graphs.conv(name="other", seed=2))
    config = qairt.CompileConfig(
        backend="HTP_MCP",
        context_custom_configs=[HtpMcpContextConfig(mode="manual")],
        graph_custom_configs=[HtpMcpGraphConfig(name="other", optimization_type=3)],
    )
    compiled = qairt.compile([model, other], config=config)
    (call,) = sdk.calls(GENERATOR)
    assert call["options"] == {
        "context": [{"mode": "manual"}],
        "graphs": [{"graph_names": call["graphs"][1:], "O": 3}],
    }
    assert_right(compiled(X, graph_names="conv"))
    assert_right(compiled(X, graph_names="other"), seed=2)


def test_lpai_is_compiled_for_the_chips_version(model, sdk, monkeypatch):
    monkeypatch.delenv("QAIRT_SDK_ROOT")
    config = qairt.CompileConfig(backend="LPAI", soc_details="chipset:SM8850", sdk_root=sdk.root)
    qairt.compile(model, config=config)
    (call,) = sdk.calls(GENERATOR)
    assert call["reader"] == "libQnnLpaiNetRunExtensions.so"
    assert call["options"] == {"lpai_backend": {"target_env": "adsp", "enable_hw_ver": "v6"}}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo '[ERROR] too many cores'; exit 3", r"(?s)for AIC \(exit status 3\).*too many cores"),
        ("exit 0", "reported success for AIC but wrote nothing"),
    ],
)
def test_a_generator_that_fails_is_quoted(model, sdk, script, message):
    sdk.replace(GENERATOR, script)
    with pytest.raises(CompileError, match=message):
        qairt.compile(model, config=for_aic())


@pytest.mark.parametrize("name", [GENERATOR, "libQnnModelDlc.so", "libQnnAicNetRunExtensions.so"])
def test_a_missing_part_of_the_sdk_is_named(model, sdk, name):
    next(sdk.root.rglob(name)).unlink()
    with pytest.raises(UnsupportedError, match=f"{name} is needed .* not in .*an sdk.*QAIRT SDK"):
        qairt.compile(model, config=for_aic())
