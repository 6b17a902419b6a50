import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import qairt
from qairt import BackendType, CompileConfig, ExecutionConfig, ExecutionResult
from qairt._core.chips import get_chips, require_chip
from qairt.api.common.backends.htp.config import HtpContextConfig
from qairt.api.configs.common import ContextExecuteConfig, DspArchitecture, PerfProfile
from qairt.api.configs.device import (
    get_soc_details,
    populate_soc_details_from_factory,
    soc_details_from_str,
)
from qairt.api.converter.converter_config import ConverterConfig, InputTensorConfig

SPEC_FIELDS = """backend batch_multiplier context_custom_configs context_execute_custom_config debug
device_custom_configs duration graph_custom_configs keep_num_outputs log_level memory_custom_config
native_input_tensor_names num_inferences op_packages optional_output_tensor_names perf_profile
platform_options profiling_level profiling_option runtime_custom_config set_output_tensors
synchronous use_native_input_data use_native_output_data"""


def test_execution_config_defaults():
    ours = {"soc_details": None, "allow_cpu_fallback": False, "verify": "auto", "provider": None}
    ours |= dict.fromkeys(["provider_options", "shared_spill_fill_mb", "streams", "timeout"])
    assert (
        dict(ExecutionConfig()) == dict.fromkeys(SPEC_FIELDS.split()) | {"use_mmap": False} | ours
    )


def test_context_config_defaults():
    assert dict(ContextExecuteConfig()) == {
        "async_execute_queue_depth": 0,
        "cache_compatibility_mode": "permissive",
        "context_priority": "normal",
        "enable_graphs": [],
        "is_persistent_binary": False,
        "memory_limit_hint": 0,
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_inference": 1}, "Did you mean 'num_inferences'"),
        ({"backend": "NPU"}, "Unknown backend 'NPU'"),
        ({"debug": True, "set_output_tensors": ["c"]}, "exclude each other"),
        ({"use_native_input_data": True, "native_input_tensor_names": ["x"]}, "exclude each other"),
        ({"batch_multiplier": "1.5"}, "positive whole number"),
        ({"batch_multiplier": 0}, "positive whole number"),
        ({"perf_profile": "invalid"}, "placeholder"),
        ({"log_level": "verbos"}, "Did you mean 'verbose'"),
        ({"op_packages": ["lib.so"]}, "path:provider"),
        ({"duration": float("nan")}, "duration"),
        ({"soc_details": "chip:SM8650"}, "Did you mean 'chipset'"),
    ],
)
def test_wrong_fields_are_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        ExecutionConfig(**fields)


def test_a_refused_assignment_changes_nothing():
    config = ExecutionConfig(debug=True, backend="htp", batch_multiplier=2)
    with pytest.raises(ValidationError):
        config.set_output_tensors = ["c"]
    assert (config.set_output_tensors, config.batch_multiplier) == (None, "2")
    assert config.backend is BackendType.HTP
    assert ExecutionConfig.model_validate_json(config.model_dump_json()) == config


def test_op_packages_from_text():
    first, second = ExecutionConfig(op_packages=r"C:\ops\a.dll:Provider:htp,b.so:Other").op_packages
    assert (first.package_path, first.target_name) == (r"C:\ops\a.dll", "HTP")
    assert (second.interface_provider, second.target_name) == ("Other", None)


def test_enums():
    ids = {"CPU": 3, "GPU": 4, "HTP": 6, "AIC": 8, "HTP_MCP": 11, "LPAI": 12}
    assert {str(backend): backend.id for backend in BackendType} == ids
    assert BackendType.from_id(BackendType.backend_to_id("htp")) is BackendType.HTP
    assert BackendType.is_valid_backend("lpai")
    assert not BackendType.is_valid_backend("DSP")
    assert BackendType.offline_preparable_backends() == ["HTP", "HTP_MCP", "AIC"]
    assert BackendType.quantizable_backends() == ["CPU", "HTP", "HTP_MCP", "LPAI"]
    assert DspArchitecture.list_options() == [f"v{n}" for n in (66, 68, 69, 73, 75, 79, 81, 85)]
    assert len(PerfProfile.list_options()) == 14
    with pytest.raises(ValueError, match="No backend has the id 5"):
        BackendType.from_id(5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("chipset:SM8550", [("SM8550", None, None, None)]),
        ("dsp_arch:v73;soc_model:43|50", [(None, "v73", 43, None), (None, "v73", 50, None)]),
        ("chipset:SM8550;dsp_arch:v73;soc_model:43;cores:4", [("SM8550", "v73", 43, 4)]),
        ("chipset:SM8550, chipset:SM8650", [("SM8550", *[None] * 3), ("SM8650", *[None] * 3)]),
        ("dsp_arch:v66;soc_model:21", [(None, "v66", 21, None)]),
    ],
)
def test_soc_specs(text, expected):
    found = get_soc_details(text)
    assert [(d.chipset, d.dsp_arch, d.soc_model, d.cores) for d in found] == expected


def test_soc_details_are_completed_from_the_table():
    (details,) = soc_details_from_str("chipset:SM8650")
    assert (details.dsp_arch, details.soc_model, details.vtcm_size_in_mb) == ("v75", 57, 8)
    (preset,) = get_soc_details("chipset:SM8550;soc_model:57;dsp_arch:v68")
    populate_soc_details_from_factory(preset)
    assert (preset.dsp_arch, preset.soc_model) == ("v73", 43)


@given(st.text("chipsetdar_ocml:;|,v0123456789 SM", max_size=40) | st.text(max_size=20))
def test_any_soc_spec_parses_or_is_explained(text):
    try:
        found = get_soc_details(text)
    except qairt.QairtError as error:
        found = [error]
        assert isinstance(error, ValueError)  # noqa: PT017
    assert found


@pytest.mark.parametrize("name", ["sm8750", "SM8750-AC", "Snapdragon 8 Elite", "qcom,sm8750"])
def test_chips_are_found_by_any_name(name):
    assert require_chip(name).soc_model == 69


def test_every_chip_is_found_by_its_own_name():
    assert all(require_chip(chip.name) == chip for chip in get_chips())


def test_compile_config_fills_in_the_device_and_follows_the_chip():
    config = CompileConfig(backend="HTP", soc_details="chipset:SM8850")
    assert str(config.device_custom_configs[0].dsp_arch) == "v81"
    config.context_custom_configs = [HtpContextConfig(weight_sharing_enabled=True)]
    config.soc_details = "dsp_arch:v73;soc_model:60"
    assert config.device_custom_configs[0].soc_model == 60
    copy = CompileConfig(**config.model_dump())
    assert copy.device_custom_configs[0].dsp_arch == "v73"


def test_converter_config_as_json(tmp_path):
    tensor = InputTensorConfig(name="x", shape=(1, 3), layout="nf", datatype=np.dtype("float16"))
    path = ConverterConfig(input_tensor_config=[tensor]).dump_json(tmp_path / "c.json")
    stored = json.loads(Path(path).read_text())
    expected = {"name": "x", "shape": [1, 3], "layout": "NF", "datatype": "float16"}
    assert stored["input_tensor_config"] == [expected]
    assert ConverterConfig(**stored).input_tensor_config == [tensor]


def test_a_result_is_indexed_and_iterated_by_name():
    assert list(ExecutionResult([{"y": 1}, {"y": 2}])) == [("y", [1, 2])]
    assert ExecutionResult({"g": {"y": 1}})["g"] == {"y": 1}
    with pytest.raises(KeyError, match="Did you mean 'logits'"):
        ExecutionResult({"logits": 1})["logit"]


def test_configs_convert_to_and_from_backend_json(tmp_path):
    graphs = [{"name": "g", "vtcm_size_in_mb": 2}]
    config = CompileConfig(backend="HTP", soc_details="SM8550", graph_custom_configs=graphs)
    (tmp_path / "htp.json").write_text(json.dumps(config.to_backend_extensions()))
    read = ExecutionConfig.from_backend_extensions(tmp_path / "htp.json", backend="HTP")
    assert read.graph_custom_configs == config.graph_custom_configs
    assert read.device_custom_configs[0].soc_model == 43


def test_any_white_space_may_surround_a_number_in_a_soc_spec():
    assert [soc.soc_model for soc in get_soc_details("soc_model:22\x1f|57")] == [22, 57]
