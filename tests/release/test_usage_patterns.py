"""The ways in which published programs, such as WinML's and Olive's, call Qualcomm's package."""

import json
import shutil

import numpy as np
import onnx
import pytest
from packaging.version import Version

import qairt
from qairt.api.common.backends.htp.config import HtpContextConfig, HtpGraphConfig
from qairt.api.compiler.config import CompileConfig
from qairt.api.converter.converter_config import CalibrationConfig, InputTensorConfig
from tests.support.graphs import conv, normal, sqnr_db
from tests.support.processes import run_python

X = normal(1, 3, 8, 8)


@pytest.fixture
def path(tmp_path):
    onnx.save(conv("N"), tmp_path / "net.onnx")
    return str(tmp_path / "net.onnx")


def test_explicit_inputs_graph_options_and_saving_into_a_folder(path, tmp_path):
    tensor = InputTensorConfig(name="x", shape=X.shape, layout=None, datatype=np.dtype("float32"))
    model = qairt.convert(path, input_tensor_config=[tensor], preserve_io_datatype="all")
    graph = HtpGraphConfig(name=model.name, optimization_type=3, hvx_threads=4, vtcm_size_in_mb=8)
    config = CompileConfig(backend="HTP", graph_custom_configs=[graph])
    qairt.compile(model, config=config).save(str(tmp_path))
    assert qairt.load(tmp_path / "net.bin")(X, device=None)["y"].shape == (1, 4, 6, 6)


def test_configs_changed_after_they_are_built(path):
    model = qairt.convert(path, create_custom_io=True, batch=1)
    graphs = [HtpGraphConfig(name="net")]
    config = CompileConfig(
        backend="HTP", soc_details="dsp_arch:v73;soc_model:60", graph_custom_configs=graphs
    )
    config.graph_custom_configs[0].vtcm_size_in_mb = 2
    assert int(str(config.device_custom_configs[0].dsp_arch).lstrip("v")) == 73
    assert qairt.compile(model, config=config)._artifact.manifest.graphs[0].settings["vtcm_mb"] == 2
    config.context_custom_configs = [HtpContextConfig(weight_sharing_enabled=True)]
    config.context_custom_configs[0].extended_udma = True
    with pytest.raises(qairt.QairtError, match="extended_udma"):
        qairt.compile(model, config=config)


def test_a_board_script_quantizes_from_an_input_list_and_dumps_the_binarys_info(path, tmp_path):
    from qairt.api.compiler.config_util import HtpGraphConfig

    X.tofile(tmp_path / "x.raw")
    (listing := tmp_path / "list.txt").write_text(f"{tmp_path}/x.raw\n")
    calibration = CalibrationConfig(
        dataset=str(listing), per_channel_quantization=True, batch_size=1, num_of_samples=512
    )
    model = qairt.convert(path, batch=1, calibration_config=calibration, backend="HTP")
    model.save(str(tmp_path / "net_w8a8.dlc"))
    graphs = [HtpGraphConfig(name=model.name, vtcm_size_in_mb=0)]
    config = CompileConfig(
        backend="HTP", soc_details="chipset:QCS6490", graph_custom_configs=graphs
    )
    info = json.loads(json.dumps(qairt.compile(model, config=config).module.info.as_dict()))
    assert (info["chipset"], info["quantized"]) == ("QCS6490", True)


def test_a_board_script_compiles_a_dlc_for_a_spelt_out_chip(path, tmp_path):
    from qairt.api.compiler.backends.htp import HtpGraphConfig

    calibration = CalibrationConfig(dataset=[X], bias_precision=8)
    dlc = qairt.convert(path, batch=1, calibration_config=calibration).save(tmp_path / "net.dlc")
    config = CompileConfig(
        backend="HTP",
        soc_details="chipset:SM7325;dsp_arch:v68;soc_model:35",
        graph_custom_configs=[HtpGraphConfig(name="net", vtcm_size_in_mb=2)],
    )
    qairt.compile(qairt.load(str(dlc)), config=config).save(str(tmp_path))
    assert qairt.CompiledModel.load(tmp_path / "net.bin").chipset == "SM7325"


@pytest.mark.parametrize(("preserved", "dtype"), [(None, "float16"), ("all", "float32")])
def test_half_precision_shows_at_the_binarys_boundary(path, tmp_path, preserved, dtype):
    model = qairt.convert(
        path,
        batch=1,
        float_precision=16,
        float_bias_precision=32,
        preserve_io_datatype=preserved,
        defer_loading=True,
        onnx_simplification=False,
    )
    config = CompileConfig(backend="HTP", soc_details="chipset:SM8750", log_level="info")
    compiled = qairt.compile(model, config=config)
    assert compiled(inputs=X)["y"].dtype == np.float32
    bare = qairt.load(shutil.copyfile(compiled.module.path, tmp_path / "bare.bin"))
    assert [tensor.dtype for tensor in (*bare.input_tensors, *bare.output_tensors)] == [dtype] * 2
    assert sqnr_db(model(X)["y"], bare(X.astype(dtype))["y"]) > 50


def test_dlcs_are_copied_from_their_modules_and_compiled_together(tmp_path):
    models = []
    for name in ("first", "second"):
        calibration = CalibrationConfig(dataset=[X], act_precision=16, num_of_samples=1)
        converted = qairt.convert(
            conv(name=name),
            calibration_config=calibration,
            backend="HTP",
            float_precision=32,
            input_tensor_config=[{"name": "x", "layout": "NONTRIVIAL"}],
            output_tensor_config=[],
            use_quantize_v2=False,
        )
        assert converted.module.graph_names() == [g.name for g in converted.graphs_info] == [name]
        models.append(
            qairt.Model.load(shutil.copy(converted.module.path, tmp_path / f"{name}.dlc"))
        )
    graphs = [{"name": model.name, "optimization_type": 3} for model in models]
    compiled = qairt.compile(
        models, config=CompileConfig(backend="HTP", graph_custom_configs=graphs)
    )
    assert sqnr_db(converted(X)["y"], compiled(X, graph_names="second")["y"]) > 40


def test_a_mode_turns_weight_sharing_on():
    from qairt.api.compiler.config import CompilerModes

    config = CompileConfig(backend="HTP", soc_details="chipset:SM8750", data_format_config=None)
    config.set_mode(
        CompilerModes.WEIGHT_SHARING, graph_names=["a", "b"], soc_model=69, dsp_arch="v79"
    )
    compiled = qairt.compile([qairt.convert(conv(name=name)) for name in "ab"], config=config)
    assert (compiled.chipset, compiled._artifact.manifest.weight_sharing) == ("SM8750", True)


def test_a_wrapper_loads_initializes_and_destroys_a_model(path, tmp_path):
    from qairt.api.configs import BackendType, Device

    assert (Device, qairt.RemoteDeviceIdentifier(serial_id="a").serial_id) == (qairt.Device, "a")
    model = qairt.Model.load(str(qairt.convert(path, batch=1).save(tmp_path / "net.dlc")))
    model.initialize(backend=BackendType.HTP)
    assert sqnr_db(qairt.convert(path)(X)["y"], model(X, backend=BackendType.HTP).data["y"]) > 50
    model.destroy()
    with pytest.raises(ValueError, match=r"is not compiled.*qairt\.load"):
        qairt.CompiledModel.load(path)


def test_what_is_lacking_raises_with_its_equivalent(path):
    with pytest.raises(qairt.QairtError, match="Merge each into the weights"):
        qairt.convert(path).lora_use_cases = "adapters.yaml"
    with pytest.raises(ValueError, match="Pass debug=True"):
        CompileConfig(backend="HTP", enable_intermediate_outputs=True)
    with pytest.raises(ValueError, match="biases in 32 bits"):
        qairt.convert(path, float_bias_precision=16)


def test_a_cloud_scripts_options_reach_the_backends_json():
    from qairt.api.common.backends.aic import AicCompilerConfig

    options = AicCompilerConfig(
        graph_names=["prefill"], stats_batch_size=1, print_perf_metrics=True, perf_warnings=True
    )
    config = CompileConfig(backend="AIC", debug=False, compiler_custom_configs=options)
    written = config.to_backend_extensions()
    assert (written["graph_names"], written["compiler_printPerfMetrics"]) == (["prefill"], True)


def test_the_backend_of_a_conversion_is_compiles_default(path):
    with pytest.raises(qairt.QairtError, match="AIC"):
        qairt.compile(qairt.convert(path, batch=1, backend="AIC"))


def test_calibration_joins_samples_into_batches(path):
    data = [X, 3 * X, -2 * X]
    joined = qairt.convert(
        path, batch=2, calibration_config=CalibrationConfig(dataset=data, batch_size=2)
    )
    single = qairt.convert(path, batch=1, calibration_config=CalibrationConfig(dataset=data))
    assert joined.input_tensors[0].quantization == single.input_tensors[0].quantization
    with pytest.raises(ValueError, match=r"batch_size is 4.*batch=4"):
        qairt.convert(
            path, batch=1, calibration_config=CalibrationConfig(dataset=data, batch_size=4)
        )


def test_versions():
    assert Version(qairt.__sdk_version__) >= Version("2.45.0")
    assert Version(qairt.__dev_version__) == Version(qairt.__version__)


def test_quantize_compile_and_run_on_a_named_platform(path):
    model = qairt.convert(path, batch=1, calibration_config=CalibrationConfig(dataset=[X, -X]))
    config = qairt.CompileConfig(backend=qairt.BackendType.HTP.value, soc_details="chipset:QCS6490")
    device = qairt.Device(type=qairt.DevicePlatformType.X86_64_LINUX)
    result = qairt.compile(model, config=config)(X, device=device)
    assert (result.run.chipset, result.run.verified.status) == ("QCS6490", "passed")


def test_settings_from_the_environment(path, tmp_path):
    script = """
        import logging, os, sys
        os.environ["QAIRT_LOG_LEVEL"] = "INFO"
        logging.basicConfig(stream=sys.stdout, format="%(name)s")
        sys.addaudithook(lambda event, arguments: event == "tempfile.mkdtemp" and print(*arguments))
        qairt.convert(sys.argv[1])(np.ones((1, 3, 8, 8)))
        qairt.check(qairt.convert(sys.argv[1], batch=1), samples=np.ones((1, 3, 8, 8)))
    """
    (tmp_path / "scratch").mkdir()
    printed = run_python(script, path, QAIRT_TMP_DIR=tmp_path / "scratch").stdout
    assert "qairt.execute" in printed
    assert f"{tmp_path}/scratch/qairt-" in printed
