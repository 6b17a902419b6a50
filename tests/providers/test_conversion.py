"""From ExecutionConfig to the QNN provider's options, and back."""

import pytest

from qairt import ExecutionConfig
from qairt._core.errors import ArgumentError
from qairt.api.common.backends.htp.config import HtpGraphConfig
from qairt.providers import QnnOptions, to_execution_config, to_qnn_options

CONVERTIBLE = {
    "backend_type": "htp",
    "soc_model": "87",
    "device_id": "1",
    "vtcm_mb": "4",
    "htp_performance_mode": "burst",
    "rpc_control_latency": "100",
    "qnn_context_priority": "high",
    "htp_graph_finalization_optimization_mode": "3",
    "enable_htp_fp16_precision": "1",
    "enable_htp_shared_memory_allocator": "1",
    "extended_udma": "1",
    "htp_reused_io_limit_mb": "64",
    "profiling_level": "optrace",
}


def test_options_land_in_the_configs_fields_and_come_back():
    config, left_out = to_execution_config(CONVERTIBLE, graph_name="g")
    assert left_out == {}
    assert config == ExecutionConfig(
        backend="HTP",
        soc_details="soc_model:87",
        perf_profile="burst",
        profiling_level="detailed",
        profiling_option="optrace",
        context_execute_custom_config={"context_priority": "high"},
        device_custom_configs=[{"device_id": 1, "cores": [{"rpc_control_latency": 100}]}],
        graph_custom_configs=[
            HtpGraphConfig(
                name="g", vtcm_size_in_mb=4, optimization_type=3, fp16_relaxed_precision=True
            )
        ],
        context_custom_configs=[{"extended_udma": True, "reused_io_limit_mb": 64}],
        memory_custom_config={"mem_type": "shared_buffer"},
    )
    options, left_out = to_qnn_options(config)
    assert (options.to_dict(), left_out) == (CONVERTIBLE, {})


def test_defaults_convert_to_defaults():
    assert to_qnn_options(ExecutionConfig()) == (QnnOptions(), {})
    assert to_execution_config({"soc_model": 0, "vtcm_mb": 0, "profiling_level": "off"}) == (
        ExecutionConfig(backend="HTP"),
        {},
    )


def test_fields_without_a_counterpart_are_named():
    config = ExecutionConfig(
        backend="AIC",
        num_inferences=3,
        perf_profile="system_settings",
        profiling_level="client",
        op_packages=["a.so:Get"],
        graph_custom_configs=[HtpGraphConfig(name="g", hvx_threads=2)],
        context_execute_custom_config={"memory_limit_hint": 8},
    )
    options, left_out = to_qnn_options(config)
    assert options.to_dict() == {}
    assert left_out.keys() == {
        "backend",
        "num_inferences",
        "perf_profile",
        "profiling_level",
        "op_packages",
        "graph_custom_configs[].hvx_threads",
        "context_execute_custom_config.memory_limit_hint",
    }
    assert "'system_settings'" in left_out["perf_profile"]


def test_keys_without_a_counterpart_are_named():
    config, left_out = to_execution_config(
        {
            "backend_path": "/sdk/libQnnGpu.so",
            "qnn_context_priority": "critical",
            "dump_json_qnn_graph": True,
            "op_packages": "A:ops.so:Get:CPU,B:ops.so:Get:CPU",
        }
    )
    assert left_out.keys() == {"backend_path", "qnn_context_priority", "dump_json_qnn_graph"}
    assert config == ExecutionConfig(backend="GPU", op_packages=["ops.so:Get:CPU"])
    assert "graph_name" in to_execution_config({"vtcm_mb": 2})[1]["vtcm_mb"]
    assert "one chip" in to_execution_config({"soc_model": "43,57"})[1]["soc_model"]


def test_all_the_vtcm_becomes_the_chips_size():
    graphs = [HtpGraphConfig(name="g", vtcm_size_in_mb=0)]
    named = ExecutionConfig(graph_custom_configs=graphs, soc_details="chipset:SM8350")
    assert to_qnn_options(named)[0].vtcm_mb == 4
    _, left_out = to_qnn_options(ExecutionConfig(graph_custom_configs=graphs))
    assert list(left_out) == ["graph_custom_configs[].vtcm_size_in_mb"]


def test_graphs_that_disagree_are_refused():
    graphs = [HtpGraphConfig(name=n, vtcm_size_in_mb=size) for n, size in (("a", 2), ("b", 4))]
    with pytest.raises(ArgumentError, match="one vtcm_mb for a whole session"):
        to_qnn_options(ExecutionConfig(graph_custom_configs=graphs))


def test_the_configs_own_provider_options_are_kept():
    config = ExecutionConfig(
        backend="HTP", provider="QNN", provider_options={"backend_path": "a.so", "device_id": 1}
    )
    assert to_qnn_options(config)[0].to_dict() == {"backend_path": "a.so", "device_id": "1"}
