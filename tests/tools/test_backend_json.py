import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from qairt import CompileConfig, ExecutionConfig
from qairt._core.chips import require_chip
from qairt._core.errors import ArgumentError, QairtWarning
from qairt._formats.backend_json import make_config_json, make_context_json, make_htp_json
from qairt._protocol.options import EngineOptions, GraphOptions
from qairt.api._backend_json import read_config_fields, read_config_file, write_backend_json
from qairt.api.common.backends.aic import AicCompilerConfig, AicRuntimeConfig
from qairt.api.common.backends.htp import list_options
from qairt.api.common.backends.htp.config import (
    HtpConfigHelper,
    HtpContextConfig,
    HtpDeviceConfig,
    HtpDeviceCoreConfig,
    HtpGraphConfig,
    HtpMemoryConfig,
)
from qairt.api.common.backends.htp_mcp.config import HtpMcpContextConfig, HtpMcpGraphConfig
from qairt.api.configs.common import ContextExecuteConfig

CORE = {"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}
HTP_JSON = {
    "graphs": [{"graph_names": ["g"], "vtcm_mb": 8, "O": 3, "dlbc": 1}],
    "devices": [{"soc_model": 43, "dsp_arch": "v73", "pd_session": "signed", "cores": [CORE]}],
    "context": [{"weight_sharing_enabled": True}],
    "memory": {"mem_type": "shared_buffer"},
}
HTP_FIELDS = {
    "graph_custom_configs": [
        HtpGraphConfig(name="g", vtcm_size_in_mb=8, optimization_type=3, dlbc=True)
    ],
    "device_custom_configs": [
        HtpDeviceConfig(
            soc_model=43, dsp_arch="v73", pd_session="signed", cores=[HtpDeviceCoreConfig(**CORE)]
        )
    ],
    "context_custom_configs": [HtpContextConfig(weight_sharing_enabled=True)],
    "memory_custom_config": HtpMemoryConfig(mem_type="shared_buffer"),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fields_of(content, backend=None):
    Path("config.json").write_text(json.dumps(content))
    return read_config_fields("config.json", backend)


def test_htp_json_to_configs_and_back():
    assert fields_of(HTP_JSON) == HTP_FIELDS
    written = write_backend_json(SimpleNamespace(**HTP_FIELDS))
    assert json.dumps(written, sort_keys=True) == json.dumps(HTP_JSON, sort_keys=True)


def test_whole_configs():
    Path("htp.json").write_text(
        json.dumps(HTP_JSON | {"context_configs": {"enable_graphs": ["g"]}})
    )
    config = read_config_file(ExecutionConfig, "htp.json", {"backend": "htp"})
    assert config.context_execute_custom_config.enable_graphs == ["g"]
    assert write_backend_json(config) == HTP_JSON
    with pytest.warns(QairtWarning, match="'(context_configs|memory)' is not applied"):
        config = read_config_file(CompileConfig, "htp.json", {"backend": "HTP"})
    assert config.graph_custom_configs == HTP_FIELDS["graph_custom_configs"]
    assert write_backend_json(ExecutionConfig(soc_details="chipset:SM8750")) == {
        "devices": [{"soc_model": 69, "dsp_arch": "v79"}]
    }


def test_engine_options_give_the_same_json():
    options = EngineOptions(
        graphs=(GraphOptions("g", vtcm_mb=8, optimization_level=3, dlbc=True),),
        perf_profile="burst",
        rpc_control_latency=100,
        signed_pd=True,
        weight_sharing=True,
        shared_buffers=True,
    )
    assert make_htp_json(options, require_chip("SM8550")) == HTP_JSON
    assert make_htp_json(EngineOptions(), None) == make_context_json(EngineOptions()) == {}


def test_a_config_file_leads_to_the_backends_json_beside_it():
    Path("configs/htp").mkdir(parents=True)
    Path("configs/htp/b.yaml").write_text(yaml.safe_dump(HTP_JSON), "utf-16")
    context = make_context_json(EngineOptions(context_priority="high", enable_graphs=("g",)))
    outer = make_config_json(r"htp\b.yaml", context, library="libQnnHtpNetRunExtensions.so")
    Path("configs/a.json").write_text(json.dumps(outer))
    expected = ContextExecuteConfig(context_priority="high", enable_graphs=["g"])
    assert read_config_fields("configs/a.json") == HTP_FIELDS | {
        "context_execute_custom_config": expected
    }


def test_other_spellings_read_as_the_clean_ones():
    core = {"core_id": "0", "perf_profile": " BURST", "rpc_control_latency": 100.0}
    assert (
        fields_of(
            {
                "graphs": {"graph_names": "g", "vtcm_mb": "8", "O": "3.0", "dlbc": "True"},
                "devices": [
                    {"soc_id": "43", "dsp_arch": "V73", "pd_session": "Signed", "cores": core}
                ],
                "context": {"weight_sharing_enabled": 1, "extended_udma": None},
                "memory": [{"mem_type": "SHARED_BUFFER"}],
            }
        )
        == HTP_FIELDS
    )


def test_the_helper_keeps_what_it_does_not_know():
    content = {
        "graphs": [{"graph_names": ["a", "b"], "O": 2, "new": 1}],
        "groupContext": {"share_resources": True},
        "other": [1],
    }
    parts = HtpConfigHelper.from_backend_extension_dict(content)
    contexts, graphs, devices, memory, group, others = parts
    assert (contexts, devices, memory, others) == ([], [], None, {"other": [1]})
    assert group.share_resources is True
    assert [(graph.name, graph._extras) for graph in graphs] == [(n, {"new": 1}) for n in "ab"]
    assert HtpConfigHelper.to_backend_extension_dict(*parts) == content | {
        "graphs": [{"graph_names": [name], "O": 2, "new": 1} for name in "ab"]
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"graphs": [{"graph_names": ["g"], "vtcm": 8}]}, "'vtcm' is unknown.*'vtcm_mb'"),
        ({"devices": [{"cores": [{"perf": "burst"}]}]}, "'perf' is unknown"),
        ({"graph": []}, "Did you mean 'graphs'"),
        ({"context_configs": {"priority": "low"}}, "Did you mean 'context_priority'"),
        ({"groupContext": {"share_resources": True}}, "'share_resources' is not applied"),
    ],
)
def test_no_key_is_dropped_silently(content, message):
    with pytest.warns(QairtWarning, match=message):
        fields_of(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"graphs": [{"graph_names": ["g"], "O": 9}]}, "'O' is 9. .* equal to 3"),
        ({"graphs": [{"O": 3}]}, "no 'graph_names'"),
        ({"devices": [{"cores": [{"perf_profile": "brust"}]}]}, "is 'brust'.*'burst'"),
        ({"devices": [{"soc_id": 43, "soc_model": 57}]}, "another spelling"),
        ({"devices": ["v73"]}, "'devices' holds 'v73'"),
        ({"backend_extensions": {"config_file_path": "htp.json"}}, "no file 'htp.json'"),
        ([1], "Expected an object"),
    ],
)
def test_faults_name_the_file_and_the_key(content, message):
    with pytest.raises(ArgumentError, match=rf"^config\.json.*{message}"):
        fields_of(content)


KEYS = st.sampled_from(
    [*HTP_JSON, *CORE, "graph_names", "O", "cores", "dsp_arch", "context_configs", "compiler_x"]
)
CONTENTS = st.recursive(
    st.sampled_from([None, True, -1, 3, 2.5, "", "g", "burst"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.dictionaries(KEYS, CONTENTS, max_size=2), st.sampled_from(["HTP", "HTP_MCP", "AIC"]))
def test_any_content_is_refused_by_name_or_survives_a_round_trip(content, backend):
    with warnings.catch_warnings(action="ignore"):
        try:
            fields = fields_of(content, backend)
        except ArgumentError as error:
            assert str(error).startswith("config.json")  # noqa: PT017
            return
        written = write_backend_json(SimpleNamespace(backend=backend, **fields))
        again = fields_of(written, backend)
        assert write_backend_json(SimpleNamespace(backend=backend, **again)) == written


def test_aic_and_htp_mcp():
    aic = {"graph_names": ["g"], "compiler_convert_to_FP16": False, "runtime_device_ids": [1]}
    assert fields_of(aic) == {
        "compiler_custom_configs": AicCompilerConfig(convert_to_fp16=False, extra_options={}),
        "runtime_custom_config": AicRuntimeConfig(device_ids=[1], extra_options={}),
    }
    mcp = {"context": [{"mode": "manual"}], "graphs": [{"graph_names": ["g"], "O": 3, "new": 1}]}
    fields = fields_of(mcp, "HTP_MCP")
    assert type(fields["context_custom_configs"][0]) is HtpMcpContextConfig
    assert type(fields["graph_custom_configs"][0]) is HtpMcpGraphConfig
    assert write_backend_json(SimpleNamespace(backend="HTP_MCP", **fields)) == mcp


def test_configs_validate_assignments_and_list_their_fields():
    graph = HtpGraphConfig(name="g")
    with pytest.raises(ValidationError):
        graph.vtcm_size_in_mb = -1
    with pytest.raises(ValidationError, match="Did you mean 'vtcm_size_in_mb'"):
        HtpGraphConfig(name="g", vtcm_size=8)
    assert str(HtpDeviceConfig(dsp_arch="v81").dsp_arch) == "v81"
    assert "hvx_threads" in list_options()["HtpGraphConfig"]


def test_a_path_in_place_of_the_dict_is_told_where_to_go():
    with pytest.raises(ValueError, match="from_backend_extensions"):
        HtpConfigHelper.from_backend_extension_dict("htp.json")
