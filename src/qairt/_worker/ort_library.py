"""What every use of ONNX Runtime needs: its import, session options, and plain messages."""

import re
from typing import Any

from .._protocol.messages import EngineError

CPU_PROVIDER = "CPUExecutionProvider"
RECORD_ASSIGNMENT = {"session.record_ep_graph_assignment_info": "1"}
WARNING, ERROR, FATAL = 2, 3, 4
_STATUS_PREFIX = r"\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?"
_SOURCE_LOCATION = r"\S+\.(?:cc|h):\d+ (?:[^\n]*?\)(?: const)? (?:\[with [^\]]*\] )?)?"


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        message = f"onnxruntime cannot be imported ({error}); install it with pip"
        raise EngineError(message, unavailable=True) from None
    return onnxruntime


def make_settings(severity: int, entries: dict[str, str]) -> Any:
    settings = import_onnxruntime().SessionOptions()
    settings.log_severity_level = severity
    for key, value in entries.items():
        settings.add_session_config_entry(key, value)
    return settings


def simplify_error(error: Exception) -> str:
    """Return ONNX Runtime's message without its status codes and C++ locations."""
    return re.sub(_SOURCE_LOCATION, "", re.sub(_STATUS_PREFIX, "", str(error))).strip()


def list_cpu_nodes(session: Any) -> list[tuple[str, str]]:
    """List the names and operators left to the CPU by a session with `RECORD_ASSIGNMENT`."""
    return [
        (node.name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == CPU_PROVIDER
        for node in part.get_nodes()
    ]
