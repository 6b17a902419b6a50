"""Lowers ONNX with ONNX Runtime's QNN provider, which asks the backend about every node."""

import json
from pathlib import Path

from .._protocol.messages import EngineError, Lower, LowerResult
from . import ort_library as library
from .ort_providers import QNN, attach
from .process import return_freed_memory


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
    ort = library.import_onnxruntime()
    ort.set_default_logger_severity(library.WARNING)
    entries = {
        "session.model_external_initializers_file_folder_path": request.weights_folder,
        # It merges small constants that are equal, which the provider then prepares only once.
        "optimization.disable_specified_optimizers": "ConstantSharing",
    }
    settings = library.make_settings(library.WARNING, entries | library.RECORD_ASSIGNMENT)
    settings.intra_op_num_threads = 1
    tracing = {"enable_framework_op_trace": "1", "framework_op_trace_dir": request.folder}
    attach(settings, QNN, request.provider_options | tracing)
    try:
        session = ort.InferenceSession(graph, settings, enable_fallback=False)
    except Exception as error:  # noqa: BLE001 - ONNX Runtime's errors share no other base.
        return library.simplify_error(error), []
    if QNN not in session.get_providers():
        raise EngineError("ONNX Runtime did not start the QNN provider")
    return None, library.list_cpu_nodes(session)
