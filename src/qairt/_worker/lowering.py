"""Lowers ONNX with ONNX Runtime's QNN provider, which asks the backend about every node."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from .._protocol.messages import EngineError, Lower, LowerResult
from .._protocol.scratch import find_scratch_parent
from . import ort_library as library
from .ort_providers import QNN, attach
from .process import return_freed_memory
from .windows_paths import is_beyond_qnn


def lower(request: Lower, graph: bytes) -> LowerResult:
    """Make a session, for the files that it writes."""
    make_session = _make_session_in_scratch if is_beyond_qnn(request.folder) else _make_session
    failure, cpu_nodes = make_session(request, graph)
    return_freed_memory()  # The worker that finalizes needs as much next.
    refused = {
        node["node_name"]: (node["op_type"], node["reason"])
        for trace in Path(request.folder).glob("*op_trace*.json")
        for node in json.loads(trace.read_bytes()).get("unsupported_nodes", ())
    }
    if cpu_nodes:
        refused = {name: (op, refused.get(name, ("", ""))[1]) for name, op in cpu_nodes}
    return LowerResult(tuple((name, *verdict) for name, verdict in refused.items()), failure)


def _make_session_in_scratch(
    request: Lower, graph: bytes
) -> tuple[str | None, list[tuple[str, str]]]:
    """Have the files written where the provider can, and then copy them to their folder."""
    parent = find_scratch_parent()
    if is_beyond_qnn(parent):
        parent = str(Path(os.environ["SYSTEMROOT"], "Temp"))
    with tempfile.TemporaryDirectory(
        prefix="qairt-", dir=parent, ignore_cleanup_errors=True
    ) as folder:
        options = {
            k: folder if v == request.folder else v for k, v in request.provider_options.items()
        }
        outcome = _make_session(request._replace(folder=folder, provider_options=options), graph)
        for file in list(Path(folder).iterdir()):
            # A copy, unlike a move, takes on the permissions of its new folder.
            shutil.copyfile(file, Path(request.folder, file.name))
    return outcome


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
