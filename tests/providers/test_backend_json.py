"""The backend-extension JSON of AIC, HTP MCP and LPAI."""

from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from qairt._core.backends import AIC, HTP_MCP, LPAI
from qairt._core.errors import ArgumentError, QairtWarning, UnsupportedError
from qairt.api.common.backends._extensions import write_extension
from qairt.api.common.backends.aic import AicCompilerConfig, AicConfigHelper, AicRuntimeConfig
from qairt.api.common.backends.htp.config import HtpGraphConfig
from qairt.api.common.backends.htp_mcp.config import (
    HtpMcpConfigHelper,
    HtpMcpContextConfig,
    HtpMcpDeviceConfig,
    HtpMcpGraphConfig,
)


def test_aic_json_is_flat_and_keeps_qualcomms_capitals():
    compiler = AicCompilerConfig(
        hardware_version="2.0",
        num_of_cores=14,
        retained_state=True,
        mxfp6_matmul_weights=False,
        stat_level=10,
        mdp_load_partition_config="parts.json",
        extra_options={"compiler_printDDRStats": True},
    )
    assert write_extension(AIC, SimpleNamespace(compiler_custom_configs=compiler), ["a", "b"]) == {
        "graph_names": ["a", "b"],
        "compiler_compilation_target": "hardware",
        "compiler_hardware_version": "2.0",
        "compiler_num_of_cores": 14,
        "compiler_convert_to_FP16": True,
        "compiler_do_DDR_to_multicast": True,
        "compiler_retained_state": True,
        "compiler_enable_depth_first": True,
        "compiler_mxfp6_matmul_weights": False,
        "compiler_stat_level": 10,
        "compiler_mdp_load_partition_config": "parts.json",
        "compiler_printDDRStats": True,
    }


def test_an_aic_key_whose_spelling_is_unpublished_warns():
    with pytest.warns(QairtWarning, match="'crc_stride'.*extra_options"):
        written = AicConfigHelper.to_backend_extension_dict(AicCompilerConfig(crc_stride=64))
    assert written["compiler_crc_stride"] == 64


def test_aic_runtime_json():
    config = SimpleNamespace(runtime_custom_config=AicRuntimeConfig(device_ids=[1, 2]))
    assert write_extension(AIC, config, ["g"]) == {
        "graph_names": ["g"],
        "runtime_device_ids": [1, 2],
    }


def test_htp_mcp_json_has_htps_sections():
    assert HtpMcpConfigHelper.to_backend_extension_dict(
        [HtpMcpContextConfig(mode="manual")],
        [HtpMcpGraphConfig(name="g", optimization_type=3, fp16_relaxed_precision=True)],
        [HtpMcpDeviceConfig(device_id=1)],
    ) == {
        "context": [{"mode": "manual"}],
        "graphs": [{"graph_names": ["g"], "O": 3, "fp16_relaxed_precision": 1}],
        "devices": [{"device_id": 1}],
    }


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (HtpMcpGraphConfig(name="encodr"), "Did you mean 'encoder'"),
        (HtpGraphConfig(name="encoder"), "Use HtpMcpGraphConfig"),
    ],
)
def test_a_graph_config_that_htp_mcp_would_not_apply_is_refused(graph, message):
    with pytest.raises(ArgumentError, match=message):
        write_extension(HTP_MCP, SimpleNamespace(graph_custom_configs=[graph]), ["encoder"])


@pytest.mark.parametrize(("chipset", "version"), [("SM8750", "v5"), ("SM8850", "v6")])
def test_lpai_json_follows_from_the_chip(chipset, version):
    assert write_extension(LPAI, SimpleNamespace(soc_details=f"chipset:{chipset}"), ["g"]) == {
        "lpai_backend": {"target_env": "adsp", "enable_hw_ver": version}
    }


def test_a_chip_without_lpai_is_refused():
    with pytest.raises(UnsupportedError, match="SM8350 has no known LPAI"):
        write_extension(LPAI, SimpleNamespace(soc_details="chipset:SM8350"), ["g"])


@pytest.mark.parametrize("backend", ["AIC", "HTP_MCP", "LPAI", "HTP"])
def test_nothing_set_gives_no_json(backend):
    config = SimpleNamespace(
        runtime_custom_config=AicRuntimeConfig(), device_custom_configs=[HtpMcpDeviceConfig()]
    )
    assert write_extension(backend, config, ["g"]) == {}


def test_the_helpers_list_options_and_name_their_libraries():
    assert "num_of_cores" in AicConfigHelper.list_options()["AicCompilerConfig"]
    assert "device_ids" in AicRuntimeConfig.list_config_options()
    assert "mode" in HtpMcpConfigHelper.list_config_options()["HtpMcpContextConfig"]
    assert "QnnAicNetRunExtensions" in AicConfigHelper.shared_library_path()
    assert "QnnHtpMcpNetRunExtensions" in HtpMcpConfigHelper.shared_library_path()
    with pytest.raises(ValidationError, match="Did you mean 'num_of_cores'"):
        AicCompilerConfig(num_cores=4)
