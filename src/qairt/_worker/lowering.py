"""Lowers ONNX with ONNX Runtime's QNN provider, which asks the backend about every node."""

import json
from pathlib import Path

from .._protocol.errors import EngineError
from .._protocol.messages import Lower, LowerResult
from .allocation import return_freed_memory
from .ort_engine import import_onnxruntime, nodes_on_cpu, plain
from .ort_providers import QNN, attach

_WARNINGS = 2


def lower(request: Lower, graph: bytes) -> LowerResult:
    """Make a session, for the files that it writes."""
    failure, cpu_nodes = _make_session(request, graph)
    return_freed_memory()  # The worker that finalizes needs as much next.
    refused = {
        node["node_name"]: (node["op_type"], node["reason"])
        for trace in Path(request.folder).glob("*op_trace*.json")
        for node in json.loads(trace.read_bytes()).get("unsupported_nodes", ())
    }
    if cpu_nodes:
        refused = {name: (op, refused.get(name, ("", ""))[1]) for name, op in cpu_nodes}
    return LowerResult(tuple((name, *verdict) for name, verdict in refused.items()), failure)


def _make_session(request: Lower, graph: bytes) -> tuple[str | None, list[tuple[str, str]]]:
    """Return why it failed, or the nodes that it left to the CPU."""
    ort = import_onnxruntime()
    ort.set_default_logger_severity(_WARNINGS)
    settings = ort.SessionOptions()
    settings.log_severity_level = _WARNINGS
    settings.intra_op_num_threads = 1
    entries = request.session_entries | {
        "session.model_external_initializers_file_folder_path": request.weights_folder,
        # It merges small constants that are equal, which the provider then prepares only once.
        "optimization.disable_specified_optimizers": "ConstantSharing",
        "session.record_ep_graph_assignment_info": "1",
    }
    for key, value in entries.items():
        settings.add_session_config_entry(key, value)
    tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": request.folder}
    attach(settings, QNN, request.provider_options | tracing)
    try:
        session = ort.InferenceSession(graph, settings, enable_fallback=False)
    except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
        return plain(error), []
    if QNN not in session.get_providers():
        raise EngineError("ONNX Runtime did not start the QNN provider")
    return None, nodes_on_cpu(session)
