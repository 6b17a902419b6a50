import enum
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from qairt._core.errors import ArgumentError, QairtWarning
from qairt.api._providers.resolve import resolve_provider
from qairt.api.configs.common import BackendType, DspArchitecture, PerfProfile
from qairt.providers import QnnOptions, XnnpackOptions


def forwarded(**options):
    return resolve_provider("QNN", options)[1]


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("QNN", "QNNExecutionProvider"),
        ("OpenVINO", "OpenVINOExecutionProvider"),
        ("XNNPACK", "XnnpackExecutionProvider"),
        ("WEBNN", "WebNNExecutionProvider"),
        ("WebGPU", "WebGpuExecutionProvider"),
        ("AZURE", "AzureExecutionProvider"),
        ("JS", "JsExecutionProvider"),
        ("VitisAI", "VitisAIExecutionProvider"),
        ("CoreML", "CoreMLExecutionProvider"),
    ],
)
def test_a_provider_goes_by_either_name_in_any_case(short, long):
    for name in (short, long, short.lower(), long.upper()):
        assert resolve_provider(name, None) == (long, {})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("QNM", "Did you mean 'QNN'"),
        ("OpenVinExecutionProvider", "Did you mean 'OpenVINO'"),
        ("CUDA", "Expected one of: 'QNN'"),
        ("CPUExecutionProvider", "always has it"),
        (None, "Unknown execution provider None"),
    ],
)
def test_an_unknown_provider_is_refused(name, message):
    with pytest.raises(ArgumentError, match=message):
        resolve_provider(name, None)


def test_the_defaults_are_onnx_runtimes_and_none_is_forwarded():
    options = QnnOptions()
    assert (options.backend_type, options.profiling_level) == ("htp", "off")
    assert (options.htp_performance_mode, options.qnn_context_priority) == ("default", "normal")
    assert options.soc_model == options.htp_arch == options.device_id == options.vtcm_mb == 0
    assert options.htp_graph_finalization_optimization_mode == 0
    assert {key for key, value in options if value is True} == {
        "enable_htp_fp16_precision",
        "offload_graph_io_quantization",
    }
    assert XnnpackOptions().intra_op_num_threads == 0
    assert options.to_dict() == XnnpackOptions().to_dict() == {}


def test_a_key_that_was_set_is_forwarded_even_at_its_default():
    options = QnnOptions(offload_graph_io_quantization=True, vtcm_mb=None, backend_path=None)
    options.device_id = 0
    assert resolve_provider("QNN", options)[1] == {
        "offload_graph_io_quantization": "1",
        "device_id": "0",
    }


class Level(enum.Enum):
    THOROUGH = 3


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("backend_type", BackendType.HTP, "htp"),
        ("backend_path", Path("lib", "a.so"), str(Path("lib", "a.so"))),
        ("htp_performance_mode", PerfProfile.BURST, "burst"),
        ("htp_performance_mode", " Power_Saver", "power_saver"),
        ("htp_graph_finalization_optimization_mode", Level.THOROUGH, "3"),
        ("htp_arch", DspArchitecture.v79, "79"),
        ("htp_arch", "73,81", "73,81"),
        ("soc_model", 57, "57"),
        ("soc_model", "sm8750", "69"),
        ("soc_model", [43, "SM8650"], "43,57"),
        ("qnn_context_priority", "critical_plus", "critical_plus"),
        ("dump_json_qnn_graph", True, "1"),
        ("dump_json_qnn_graph", "false", "0"),
        ("enable_htp_spill_fill_buffer", 1, "1"),
        ("rpc_control_latency", "100", "100"),
        ("op_packages", ["A:a.so:Get:CPU", r"B:C:\b.dll:Get"], r"A:a.so:Get:CPU,B:C:\b.dll:Get"),
    ],
)
def test_values_become_the_providers_text(key, value, text):
    assert forwarded(**{key: value}) == {key: text}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"htp_performance_mode": "brust"}, "htp_performance_mode: 'brust' .* mean 'burst'"),
        ({"vtcm": 8}, "option 'vtcm'. Did you mean 'vtcm_mb'"),
        ({"backend_tpye": "htp"}, "Did you mean 'backend_type'"),
        ({"soc_model": 9999}, "soc_model 9999"),
        ({"soc_model": "SM8651"}, "Did you mean 'SM8650'"),
        ({"soc_model": 57, "vtcm_mb": 64}, "vtcm_mb is 64, but SM8650 has 8 MB"),
        ({"vtcm_mb": 64}, "no known chip has over 16 MB"),
        ({"soc_model": "57,30", "vtcm_mb": 8}, "SM8350 has 4 MB"),
        ({"soc_model": 57, "htp_arch": 68}, "SM8650 .* has dsp_arch v75, not v68"),
        ({"soc_model": "43,57", "htp_arch": 73}, "2 chip.* and htp_arch 1"),
        ({"vtcm_mb": "2,4"}, "2 sizes for 1 chip"),
        ({"htp_arch": 85}, "give soc_model"),
        ({"backend_type": "htp", "backend_path": "libQnnHtp.so"}, "exclude each other"),
        ({"qnn_saver_path": "s.so", "dump_qnn_ir_dlc": 1}, "exclude each other"),
        ({"backend_path": ""}, "not a path"),
        ({"vtcm_mb": True}, "not a number"),
        ({"device_id": -1}, "not a whole number"),
        ({"rpc_control_latency": 2**31}, "not a whole number"),
        ({"dump_json_qnn_graph": 2}, "'2' is not a valid value"),
        ({"htp_graph_finalization_optimization_mode": 4}, "'0', '1', '2', '3'"),
        ({"op_packages": "a.so:Get"}, "op_type:path:interface"),
        ({"profiling_level": "basic"}, "Set profiling_file_path"),
        ({"soc_model": 57, "htp_bf16_enable": 1}, "88 or more, not 57"),
        ({"soc_model": 57, "extended_udma": 1}, "the chip is v75"),
        ({"num_graph_prepare_threads": 0}, "At least 1"),
        ([("soc_model", 57)], "cannot take list"),
        (XnnpackOptions(), "cannot take XnnpackOptions"),
    ],
)
def test_wrong_qnn_options_are_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        resolve_provider("QNN", options)


def test_an_assignment_is_checked_against_the_other_options():
    options = QnnOptions(soc_model=57)
    with pytest.raises(ValidationError, match="SM8650 has 8 MB"):
        options.vtcm_mb = 9
    with pytest.raises(ValidationError, match="Did you mean 'burst'"):
        options.htp_performance_mode = "brust"
    assert options.to_dict() == {"soc_model": "57"}


def test_backend_path_can_be_assigned_but_not_beside_backend_type():
    options = QnnOptions()
    options.backend_path = "libQnnHtp.so"
    with pytest.raises(ValidationError, match="exclude each other"):
        options.backend_type = "htp"
    assert options.to_dict() == {"backend_path": "libQnnHtp.so"}


def test_options_survive_a_dump():
    options = QnnOptions(soc_model="43,57", vtcm_mb=4, backend_path="a.so")
    assert QnnOptions(**options.to_dict()) == options
    assert QnnOptions.model_validate_json(options.model_dump_json(exclude_unset=True)) == options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend_type": "saver"}, "incorrect: with the saver backend"),
        ({"backend_type": "ir"}, "incorrect: with the ir backend"),
        ({"backend_path": r"C:\sdk\QnnSaver.dll"}, "incorrect: with the saver backend"),
        ({"qnn_saver_path": "libQnnSaver.so"}, "incorrect: with qnn_saver_path"),
        ({"dump_qnn_ir_dlc": "1"}, "incorrect: with dump_qnn_ir_dlc"),
        ({"enable_htp_fp16_precision": 0}, "enable_htp_fp16_precision=0 is ignored"),
        ({"json_qnn_graph_dir": "out"}, "no effect without dump_json_qnn_graph"),
        ({"profiling_file_path": "p.csv"}, "no effect without profiling_level"),
        ({"backend_type": "gpu", "vtcm_mb": 2}, "gpu backend ignores .*'vtcm_mb'"),
    ],
)
def test_misleading_options_warn_at_the_callers_line(options, message):
    with pytest.warns(QairtWarning, match=message) as caught:
        resolve_provider("QNN", options)
    assert [warning.filename for warning in caught] == [__file__]


def test_xnnpack_has_one_option():
    assert resolve_provider("xnnpack", {"intra_op_num_threads": 2})[1] == {
        "intra_op_num_threads": "2"
    }
    with pytest.raises(ArgumentError, match="Did you mean 'intra_op_num_threads'"):
        resolve_provider("xnnpack", {"threads": 2})
    with pytest.raises(ArgumentError, match="XNNPACK option intra_op_num_threads: 'many'"):
        resolve_provider("xnnpack", {"intra_op_num_threads": "many"})


def test_other_providers_options_pass_through_as_text():
    given = {"Any Key": "AsIs", "n": 4, "on": True, "type": BackendType.GPU, "unset": None}
    assert resolve_provider("CoreML", given)[1] == {
        "Any Key": "AsIs",
        "n": "4",
        "on": "1",
        "type": "GPU",
    }
    with pytest.raises(ArgumentError, match="OpenVINO option 'load_config' is a dict"):
        resolve_provider("OpenVINO", {"load_config": {"CPU": {}}})


values = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-1, 130),
    st.floats(),
    st.text("0157,:v SM\0", max_size=8),
    st.lists(st.integers(0, 90), max_size=3),
)


@pytest.mark.filterwarnings("ignore::qairt._core.errors.QairtWarning")
@given(st.dictionaries(st.sampled_from(sorted(QnnOptions.model_fields)), values, max_size=2))
def test_any_options_are_refused_or_become_text_that_reads_back(options):
    try:
        text = forwarded(**options)
    except ArgumentError:
        return
    assert text.keys() <= options.keys()
    assert forwarded(**text) == text
