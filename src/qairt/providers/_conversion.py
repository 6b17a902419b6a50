"""Converts between `ExecutionConfig` and the QNN provider's options."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel

from qairt._core.chips import resolve_chip
from qairt._core.errors import ArgumentError
from qairt._worker.ort_providers import QNN
from qairt.api._providers.options import PerformanceMode, QnnOptions, as_text
from qairt.api._providers.resolve import find_backend_type, find_long_name, validate_options
from qairt.api.configs._soc import find_described_chip, require_one_soc

if TYPE_CHECKING:
    from qairt.api.executor.execution_config import ExecutionConfig

# A provider key, and where an ExecutionConfig keeps the same value. "[]" stands for a list.
_SAME_VALUE = {
    "htp_performance_mode": "perf_profile",
    "profiling_level": "profiling_level",
    "backend_type": "backend",
    "qnn_context_priority": "context_execute_custom_config.context_priority",
    "device_id": "device_custom_configs[].device_id",
    "rpc_control_latency": "device_custom_configs[].cores[].rpc_control_latency",
    "vtcm_mb": "graph_custom_configs[].vtcm_size_in_mb",
    "htp_graph_finalization_optimization_mode": "graph_custom_configs[].optimization_type",
    "enable_htp_fp16_precision": "graph_custom_configs[].fp16_relaxed_precision",
    "extended_udma": "context_custom_configs[].extended_udma",
    "htp_reused_io_limit_mb": "context_custom_configs[].reused_io_limit_mb",
}
_KEY_OF = {place: key for key, place in _SAME_VALUE.items()} | {
    "device_custom_configs[].cores[].perf_profile": "htp_performance_mode",
    "device_custom_configs[].soc_model": "soc_model",
    "device_custom_configs[].dsp_arch": "htp_arch",
}
# The values that both sides know, for the keys where one side has more.
_SHARED_VALUES = {
    "backend_type": ("cpu", "gpu", "htp"),
    "htp_performance_mode": get_args(PerformanceMode),
    "profiling_level": ("basic", "detailed"),
    "qnn_context_priority": ("low", "normal", "normal_high", "high"),
    "htp_arch": ("v68", "v69", "v73", "v75", "v79", "v81"),
}
# Values that only spell out "not set".
_UNSET = {
    ("htp_performance_mode", "no_user_input"),
    ("htp_graph_finalization_optimization_mode", "0"),
    ("profiling_level", "off"),
    ("soc_model", "0"),
    ("htp_arch", "0"),
}
_NO_OPTION = "the QNN provider has no such option"
_NO_FIELD = "ExecutionConfig has no such field; give it in provider_options"
_REASONS = {
    "op_packages": "the QNN provider also needs each package's operator type",
    "allow_cpu_fallback": "it is the session entry session.disable_cpu_ep_fallback, inverted",
    "log_level": "it is SessionOptions.log_severity_level",
}


def to_qnn_options(config: "ExecutionConfig") -> tuple[QnnOptions, dict[str, str]]:
    """Give the options that mean what `config` does, and its fields that have none, with why."""
    from qairt.api.executor.execution_config import ExecutionConfig

    if not isinstance(config, ExecutionConfig):
        raise ArgumentError(f"config is a {type(config).__name__}. Expected an ExecutionConfig.")
    options: dict[str, str] = {}
    sources: dict[str, str] = {}
    left_out: dict[str, str] = {}

    def put(key: str, value: object, source: str) -> None:
        text = as_text(value).lower()
        if (key, text) in _UNSET:
            return
        if text not in _SHARED_VALUES.get(key, (text,)):
            left_out[source] = f"the QNN provider has no {key} {text!r}"
        elif options.setdefault(key, text) != text:
            raise ArgumentError(
                f"{source} is {text!r}, but {sources[key]} is {options[key]!r}, and the QNN "
                f"provider takes one {key} for a whole session. Make them agree."
            )
        sources.setdefault(key, source)

    for place, value in _list_changed_fields(config):
        if place in _KEY_OF:
            put(_KEY_OF[place], value, place)
        elif place == "memory_custom_config.mem_type":
            put("enable_htp_shared_memory_allocator", True, place)
        elif place.partition(".")[0] == "soc_details":
            details = require_one_soc(config.soc_details or "")
            put("soc_model", find_described_chip(details).soc_model, "soc_details")
            if details.cores:
                left_out["soc_details.cores"] = _NO_OPTION
        elif place.startswith("op_packages"):
            left_out["op_packages"] = _REASONS["op_packages"]
        elif place not in ("graph_custom_configs[].name", "provider", "provider_options"):
            left_out[place] = _REASONS.get(place, _NO_OPTION)
    if left_out.pop("profiling_option", None):
        options["profiling_level"] = "optrace"
    if options.get("vtcm_mb") == "0":
        _ask_for_all_vtcm(options, left_out)
    if config.provider is not None and find_long_name(config.provider) != QNN:
        left_out["provider"] = f"it names another provider, {config.provider!r}"
    elif config.provider_options is not None:
        given = validate_options(QnnOptions, config.provider_options).to_dict()
        if "backend_path" in given:
            options.pop("backend_type", None)
        options |= given
    return validate_options(QnnOptions, options), left_out


def _ask_for_all_vtcm(options: dict[str, str], left_out: dict[str, str]) -> None:
    """Name the VTCM's size: to the provider, a graph config's 0 would mean "not set"."""
    del options["vtcm_mb"]
    size = "soc_model" in options and resolve_chip(soc_model=int(options["soc_model"])).vtcm_mb
    if size:
        options["vtcm_mb"] = str(size)
    else:
        left_out[_SAME_VALUE["vtcm_mb"]] = "0 means all of a chip's VTCM, whose size is not known"


def _list_changed_fields(config: BaseModel, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in config:
        if value == type(config).model_fields[name].get_default(call_default_factory=True):
            continue
        if isinstance(value, BaseModel):
            yield from _list_changed_fields(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
            for entry in value:
                yield from _list_changed_fields(entry, f"{prefix}{name}[].")
        elif not (name == "core_id" and value == 0):
            yield prefix + name, value


def to_execution_config(
    provider_options: Mapping[str, object] | QnnOptions, graph_name: str | None = None
) -> tuple["ExecutionConfig", dict[str, str]]:
    """Give the config that means what these options do, and the keys that have none, with why.

    A config holds VTCM size and optimization level for each graph, so they need `graph_name`.
    """
    from qairt.api.executor.execution_config import ExecutionConfig

    options = validate_options(QnnOptions, provider_options)
    fields: dict[str, Any] = {}
    left_out: dict[str, str] = {}
    for key, text in ({"backend_type": find_backend_type(options)} | options.to_dict()).items():
        place = _SAME_VALUE.get(key)
        if (key, text) in _UNSET or (key, text) == ("vtcm_mb", "0"):
            continue
        if isinstance(getattr(options, key), tuple):
            left_out[key] = "a call is for one chip, not a list"
        elif key in ("soc_model", "htp_arch"):
            spec = f"soc_model:{text}" if key == "soc_model" else f"dsp_arch:v{text}"
            fields["soc_details"] = ";".join(filter(None, [fields.get("soc_details"), spec]))
        elif (key, text) == ("profiling_level", "optrace"):
            fields |= {"profiling_level": "detailed", "profiling_option": "optrace"}
        elif key == "op_packages":
            fields[key] = list(dict.fromkeys(entry.partition(":")[2] for entry in text.split(",")))
        elif key == "enable_htp_shared_memory_allocator":
            if options.enable_htp_shared_memory_allocator:
                fields["memory_custom_config"] = {"mem_type": "shared_buffer"}
        elif place is None:
            left_out[key] = _NO_FIELD
        elif text not in _SHARED_VALUES.get(key, (text,)):
            left_out[key] = f"{place} has no value {text!r}"
        elif find_backend_type(options) != "htp" and "[]" in place:
            left_out[key] = "it applies only to the htp backend"
        elif place.startswith("graph_") and graph_name is None:
            left_out[key] = "a config sets it for one graph; give graph_name"
        else:
            _store(fields, place, text if key == "backend_type" else getattr(options, key))
    for graph in fields.get("graph_custom_configs", ()):
        graph["name"] = graph_name
    return ExecutionConfig(**fields), left_out


def _store(fields: dict[str, Any], place: str, value: object) -> None:
    *parents, name = place.split(".")
    for parent in parents:
        if parent.endswith("[]"):
            fields = fields.setdefault(parent.removesuffix("[]"), [{}])[0]
        else:
            fields = fields.setdefault(parent, {})
    fields[name] = value
