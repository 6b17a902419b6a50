"""The JSON that Qualcomm's tools take as `--config_file`, and the HTP JSON that it points at."""

from collections.abc import Mapping
from typing import Any

from qairt._core.chips import Chip
from qairt._protocol.options import EngineOptions

JSON_KEYS = {"name": "graph_names", "vtcm_size_in_mb": "vtcm_mb", "optimization_type": "O"}
"""The fields of the HTP config classes whose JSON key is not their name."""

OTHER_SPELLINGS = {"soc_id": "soc_model"}
"""Keys that are read as another one, and never written."""

_FIELD_NAMES = {"vtcm_mb": "vtcm_size_in_mb", "optimization_level": "optimization_type"}
# Qualcomm's parser wants 0 and 1 for these, and true and false for other switches.
_NUMERIC_SWITCHES = frozenset({"fp16_relaxed_precision", "dlbc"})


def make_htp_entry(**fields: Any) -> dict[str, Any]:
    """The JSON object for fields named as in the HTP config classes. Unset ones are left out."""
    entry = {}
    for name, value in fields.items():
        if value is None or value == []:
            continue
        if name == "name":
            value = [value]
        entry[JSON_KEYS.get(name, name)] = int(value) if name in _NUMERIC_SWITCHES else value
    return entry


def make_htp_json(options: EngineOptions, chip: Chip | None) -> dict[str, Any]:
    """The HTP backend's JSON for these options; empty if they are all defaults."""
    graphs = [
        make_htp_entry(
            **{_FIELD_NAMES.get(name, name): item for name, item in graph._asdict().items()}
        )
        for graph in options.graphs
    ]
    core = make_htp_entry(
        core_id=options.core_id or None,
        perf_profile=options.perf_profile,
        rpc_control_latency=options.rpc_control_latency,
        rpc_polling_time=options.rpc_polling_time,
    )
    device = make_htp_entry(
        device_id=options.device_id or None,
        soc_model=chip.soc_model if chip else None,
        dsp_arch=f"v{chip.arch}" if chip and chip.arch else None,
        pd_session="signed" if options.signed_pd else None,
        profiling_level="linting" if options.profiling_level == "linting" else None,
        cores=[{"core_id": 0} | core] if core else None,
    )
    sections = {
        "graphs": graphs,
        "devices": [device] if device else None,
        "context": [{"weight_sharing_enabled": True}] if options.weight_sharing else None,
        "memory": {"mem_type": "shared_buffer"} if options.shared_buffers else None,
    }
    return {name: section for name, section in sections.items() if section}


def make_context_json(options: EngineOptions) -> dict[str, Any]:
    """The `context_configs` section for these options; empty if they are all defaults."""
    fields = {
        "context_priority": options.context_priority != "normal" and options.context_priority,
        "enable_graphs": list(options.enable_graphs),
        "memory_limit_hint": options.memory_limit_hint,
        "is_persistent_binary": options.persistent_binary,
    }
    return {name: value for name, value in fields.items() if value}


def make_config_json(
    backend_json_path: str | None, context: Mapping[str, Any] | None = None, *, library: str
) -> dict[str, Any]:
    """What `--config_file` holds: where the backend's JSON is, and the context's options."""
    content: dict[str, Any] = {}
    if backend_json_path is not None:
        content["backend_extensions"] = {
            "shared_library_path": library,
            "config_file_path": backend_json_path,
        }
    if context:
        content["context_configs"] = dict(context)
    return content
