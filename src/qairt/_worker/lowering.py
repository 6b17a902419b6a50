"""Lowers ONNX with ONNX Runtime's QNN provider, which asks the backend about every node."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .._protocol.errors import EngineError
from .ort_engine import import_onnxruntime, nodes_on_cpu, plain

_PROVIDER = "QNNExecutionProvider"
_WARNINGS = 2


def warm_up() -> None:
    import_onnxruntime()
    from . import ort_providers  # noqa: F401


def lower(
    graph: bytes,
    weights_folder: str,
    folder: str,
    provider_options: dict[str, str],
    session_entries: dict[str, str],
) -> dict[str, Any]:
    """Make a session, for the files it writes. Returns the nodes left to the CPU, and why."""
    from .ort_providers import attach

    ort = import_onnxruntime()
    ort.set_default_logger_severity(_WARNINGS)
    settings = ort.SessionOptions()
    settings.log_severity_level = _WARNINGS
    settings.intra_op_num_threads = 1
    entries = session_entries | {
        "session.model_external_initializers_file_folder_path": weights_folder,
        # It merges small constants that are equal, which the provider then prepares only once.
        "optimization.disable_specified_optimizers": "ConstantSharing",
        "session.record_ep_graph_assignment_info": "1",
    }
    for key, value in entries.items():
        settings.add_session_config_entry(key, value)
    tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": folder}
    attach(settings, _PROVIDER, provider_options | tracing)
    try:
        session = ort.InferenceSession(graph, settings, enable_fallback=False)
    except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
        return {"failure": plain(error), "reasons": _reasons(folder), "cpu_nodes": []}
    if _PROVIDER not in session.get_providers():
        raise EngineError("ONNX Runtime did not start the QNN provider")
    return {"failure": None, "reasons": _reasons(folder), "cpu_nodes": nodes_on_cpu(session)}


def _reasons(folder: str) -> dict[str, tuple[str, str]]:
    """The operator and the reason of each rejected node."""
    return {
        node["node_name"]: (node["op_type"], node["reason"])
        for trace in Path(folder).glob("*op_trace*.json")
        for node in json.loads(trace.read_bytes()).get("unsupported_nodes", ())
    }
