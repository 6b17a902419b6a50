import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qairt._core.backends import HTP
from qairt._core.errors import ExecutionError
from qairt._core.tensors import GraphSpec, TensorSpec
from qairt._protocol.options import EngineOptions, FileFormat, GraphOptions, OpPackage
from qairt._targets.interface import Program, Schedule
from qairt._targets.remote import net_run_command as command
from qairt._targets.remote.net_run_profile import UnreadableProfileError, parse_profile

# A value for each option, and what it must put in the flags or the JSON.
TRANSLATIONS = {
    "batch_multiplier": (2, "--batch_multiplier=2"),
    "profiling_level": ("linting", '"profiling_level": "linting"'),
    "optrace": (True, "--profiling_option=optrace"),
    "log_level": (10, "--log_level=verbose"),
    "use_mmap": (True, "--use_mmap"),
    "op_packages": ((OpPackage("/a/libOps.so", "P", "HTP"),), "--op_packages=libOps.so:P:HTP"),
    "platform_options": ("a:1;b:2", "--platform_options=a:1;b:2"),
    "perf_profile": ("burst", "--perf_profile=burst"),
    "rpc_control_latency": (100, '"rpc_control_latency": 100'),
    "rpc_polling_time": (9999, '"rpc_polling_time": 9999'),
    "device_id": (1, '"device_id": 1'),
    "core_id": (1, '"core_id": 1'),
    "signed_pd": (True, '"pd_session": "signed"'),
    "shared_buffers": (True, "--shared_buffer"),
    "graphs": ((GraphOptions("g", vtcm_mb=4),), '"vtcm_mb": 4'),
    "weight_sharing": (True, '"weight_sharing_enabled": true'),
    "enable_graphs": (("g",), '"enable_graphs": ["g"]'),
    "context_priority": ("high", '"context_priority": "high"'),
    "memory_limit_hint": (64, '"memory_limit_hint": 64'),
    "persistent_binary": (True, '"is_persistent_binary": true'),
    "extension": ('{"lpai_backend": {}}', '{"lpai_backend": {}}'),
}
# ONNX Runtime's, and those that choose a library or a process.
NOT_FOR_THE_TOOL = {"provider", "provider_options", "threads", "exact_quantization"}
NOT_FOR_THE_TOOL |= {"library", "stream", "host_cores", "shared_spill_fill_mb"}


def graph(name="g", inputs=("x",), outputs=("y",), dtype="float32"):
    def tensors(names):
        return tuple(TensorSpec(name, (1,), np.dtype(dtype)) for name in names)

    return GraphSpec(name, tensors(inputs), tensors(outputs))


def everything_sent(options, graphs=("g",)):
    program = Program(FileFormat.BINARY, Path("m.bin"), HTP, tuple(map(graph, graphs)))
    files = command.make_config_files(program, options, "libExtensions.so")
    flags = command.make_flags(program, options, "g", Schedule(), timed=False)
    return " ".join([*flags, *map(bytes.decode, files.values())])


@pytest.mark.parametrize(
    "name", [name for name in EngineOptions._fields if name not in NOT_FOR_THE_TOOL]
)
def test_every_option_reaches_the_tool(name):
    value, expected = TRANSLATIONS[name]
    assert expected in everything_sent(EngineOptions(**{name: value}))
    assert expected not in everything_sent(EngineOptions())


def test_a_spill_fill_buffer_has_nobody_to_share_with():
    program = Program(FileFormat.BINARY, Path("m.bin"), HTP, ())
    unapplied = command.list_unapplied(program, EngineOptions(shared_spill_fill_mb=8))
    assert list(unapplied) == ["shared_spill_fill_mb"]


@pytest.mark.parametrize("enabled", [(), ("g",)])
def test_other_graphs_are_skipped(enabled):
    options = EngineOptions(enable_graphs=enabled)
    assert "--input_list=__,inputs.txt,__ " in everything_sent(options, "fgh")


def test_inputs_go_by_name_unless_a_name_would_break_the_list():
    assert command.make_input_list(graph(inputs=["a.1", "b"]), 1) == (
        b"a.1:=input_0_0.raw b:=input_0_1.raw\n"
    )
    assert command.make_input_list(graph(inputs=["a b"]), 2) == b"input_0_0.raw\ninput_1_0.raw\n"


@pytest.mark.parametrize(
    "written", ["Result_0/_fc_y_native.raw", "Result_0/fc/y.raw", "g_1/Result_0/_fc_y.raw"]
)
def test_outputs_are_found_under_each_spelling(written):
    [path] = command.find_output_paths(graph("g.1", outputs=["/fc/y"], dtype="uint8"), {written})
    assert "Result_0".join(path) == written


@pytest.mark.parametrize(
    ("outputs", "written"), [(["a.b", "a_b"], "Result_0/a_b.raw"), (["../y"], "Result_0/../y.raw")]
)
def test_an_output_without_a_file_of_its_own_is_an_error(outputs, written):
    with pytest.raises(ExecutionError, match="no file of its own"):
        command.find_output_paths(graph(outputs=outputs), {written})


def test_the_viewers_json_gives_times_and_nodes():
    nodes = [{"identifier": "conv:OpId_17 (cycles)", "value": 700}]
    events = [
        {"identifier": "QNN accelerator (execute) time", "value": 90},
        {"identifier": "Accelerator (execute) time (cycles)", "value": 800, "sub-events": nodes},
    ]
    times = {"appMetrics": {"startTime": 1000, "stopTime": 3000}}
    messages = [
        {"method": "APP_CONTEXT_CREATE", **times},
        {"method": "BACKEND_EXECUTE", "profilingEvents": events, **times},
    ]
    loading, [inference] = parse_profile(json.dumps({"messages": messages}).encode())
    assert loading.seconds == inference.seconds == 0.002
    assert [event[1:] for event in inference.events] == [
        (90, "us", None),
        (800, "cycles", None),
        (700, "cycles", "conv"),
    ]


KEYS = ["appMetrics", "startTime", "stopTime", "profilingEvents", "identifier", "value"]
values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@given(values, values)
def test_any_json_is_a_profile_or_refused(metrics, events):
    times = metrics or {"startTime": 0, "stopTime": 1}
    message = {"method": "BACKEND_EXECUTE", "appMetrics": times, "profilingEvents": events}
    with contextlib.suppress(UnreadableProfileError):
        [inference] = parse_profile(json.dumps({"messages": [message]}).encode()).inferences
        assert inference.seconds >= 0
