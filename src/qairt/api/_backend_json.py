"""Configs to and from the backend-extension JSON of Qualcomm's command-line tools."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from qairt._core.backends import AIC, HTP, HTP_MCP, BackendSpec
from qairt._core.errors import ArgumentError, suggest, warn
from qairt._formats.backend_json import JSON_KEYS
from qairt._formats.text import find_file, read_config
from qairt.api.common.backends._base import JsonSection
from qairt.api.common.backends._extensions import DIALECTS, write_extension
from qairt.api.common.backends.aic.config import AicCompilerConfig, AicRuntimeConfig
from qairt.api.common.backends.htp.config import (
    _SECTIONS,
    HtpConfigHelper,
    HtpDeviceConfig,
    _HtpConfig,
    _list_objects,
    _split_by_graph,
)
from qairt.api.common.backends.htp_mcp.config import (
    HtpMcpContextConfig,
    HtpMcpDeviceConfig,
    HtpMcpGraphConfig,
)
from qairt.api.configs._backend import get_backend_spec
from qairt.api.configs._soc import find_one_chip
from qairt.api.configs.common import ContextExecuteConfig

_Config = TypeVar("_Config", bound=BaseModel)
_Section = TypeVar("_Section", bound=JsonSection)
_OUTER_SECTIONS = ("backend_extensions", "context_configs")
_EXTENSION_KEYS = ("shared_library_path", "config_file_path")
_HTP_MCP_SECTIONS = ("context", "graphs", "devices")
_SECTIONS_OF_ONE_STEP = {
    "memory_custom_config": ("'memory'", "running"),
    "context_execute_custom_config": ("'context_configs'", "running"),
    "runtime_custom_config": ("each 'runtime_' key", "running"),
    "compiler_custom_configs": ("each 'compiler_' key", "compiling"),
}
_AIC_PREFIXES = (AicCompilerConfig._KEY_PREFIX, AicRuntimeConfig._KEY_PREFIX)


def read_config_fields(
    path: str | os.PathLike[str], backend: str | None = None
) -> dict[str, object]:
    """Read the config fields that a `--config_file`, or a backend's own JSON, stands for.

    Without `backend`, the file tells whose it is. A key that no field takes gives a warning.
    """
    source = Path(path)
    content = _read_object(source)
    fields: dict[str, object] = {}
    try:
        extension, context = (
            _merge_objects(content.pop(name, None), name) for name in _OUTER_SECTIONS
        )
        _warn_unknown(source, extension, _EXTENSION_KEYS)
        _warn_unknown(source, context, ContextExecuteConfig.model_fields)
        if known := {k: v for k, v in context.items() if k in ContextExecuteConfig.model_fields}:
            fields["context_execute_custom_config"] = ContextExecuteConfig(**known)
        if written := extension.get("config_file_path"):
            _warn_unknown(source, content, _OUTER_SECTIONS)
            source = find_file(str(written), source.parent)
            content = _read_object(source)
        library = str(extension.get("shared_library_path"))
        spec = get_backend_spec(backend) if backend else _guess_backend(library, content)
        own = _READERS.get(spec, _read_htp)(source, content)
        return fields | {name: value for name, value in own.items() if value}
    except ValidationError as error:
        raise ArgumentError(f"{source}: {_describe_fault(error)} Correct the file.") from None
    except ArgumentError as error:
        if str(error).startswith(str(source)):
            raise
        raise ArgumentError(f"{source}: {error}") from None


def read_config_file(
    config: type[_Config], path: str | os.PathLike[str], fields: Mapping[str, Any]
) -> _Config:
    """Read a CompileConfig or an ExecutionConfig. `fields` win over the file."""
    read = read_config_fields(path, fields.get("backend"))
    for name in sorted(read.keys() - config.model_fields.keys()):
        section, step = _SECTIONS_OF_ONE_STEP[name]
        warn(f"{path}: {section} is not applied, since it is for {step}. Give the file then too.")
        del read[name]
    return config.model_validate({**read, **fields})


def write_backend_json(config: object) -> dict[str, Any]:
    """Make the backend's own JSON for a CompileConfig or an ExecutionConfig."""
    backend = get_backend_spec(getattr(config, "backend", None) or HTP)
    graphs = getattr(config, "graph_custom_configs", None)
    if backend in DIALECTS:
        return write_extension(backend, config, [graph.name for graph in graphs or ()])
    devices = getattr(config, "device_custom_configs", None)
    if details := getattr(config, "soc_details", None):
        chip = find_one_chip(details)
        named = {"soc_model": chip.soc_model, "dsp_arch": chip.arch and f"v{chip.arch}"}
        devices = [device.model_copy() for device in devices or [HtpDeviceConfig()]]
        for name, value in named.items():
            setattr(devices[0], name, getattr(devices[0], name) or value)
    return HtpConfigHelper.to_backend_extension_dict(
        getattr(config, "context_custom_configs", None),
        graphs,
        devices,
        getattr(config, "memory_custom_config", None),
    )


def _read_object(path: Path) -> dict[str, Any]:
    content = read_config(path)
    if not isinstance(content, dict):
        raise ArgumentError(
            f"{path} holds {content!r:.60}. Expected an object, with 'backend_extensions' or with "
            "a backend's sections, such as 'graphs' and 'devices'."
        )
    return {str(key): value for key, value in content.items()}


def _merge_objects(section: object, name: str) -> dict[str, Any]:
    return {
        k: v for entry in _list_objects(section, name) for k, v in entry.items() if v is not None
    }


def _guess_backend(library: str, content: Mapping[str, Any]) -> BackendSpec:
    if "QnnAic" in library or any(key.startswith(_AIC_PREFIXES) for key in content):
        return AIC
    return HTP_MCP if "QnnHtpMcp" in library else HTP


def _read_htp(source: Path, content: Mapping[str, Any]) -> dict[str, object]:
    contexts, graphs, devices, memory, group, others = HtpConfigHelper.from_backend_extension_dict(
        content
    )
    _warn_unknown(source, others, [*_SECTIONS, *_OUTER_SECTIONS])
    cores = [core for device in devices for core in device.cores or ()]
    configs: list[_HtpConfig | None] = [*contexts, *graphs, *devices, *cores, memory, group]
    for config in filter(None, configs):
        keys = [JSON_KEYS.get(name, name) for name in type(config).model_fields]
        _warn_unknown(source, config._extras, keys)
        config._extras = {}
    if group and group.share_resources:
        warn(
            f"{source}: 'share_resources' is not applied, since each context is loaded on its own. "
            "To share memory, compile the models together."
        )
    return {
        "context_custom_configs": contexts,
        "graph_custom_configs": graphs,
        "device_custom_configs": devices,
        "memory_custom_config": memory,
    }


def _read_htp_mcp(source: Path, content: Mapping[str, Any]) -> dict[str, object]:
    _warn_unknown(source, content, _HTP_MCP_SECTIONS)
    contexts, graphs, devices = (_list_objects(content.get(n), n) for n in _HTP_MCP_SECTIONS)
    named = [
        {"name" if key == "graph_names" else key: value for key, value in one.items()}
        for entry in graphs
        for one in _split_by_graph(entry)
    ]
    return {
        "context_custom_configs": [_read_section(HtpMcpContextConfig, e) for e in contexts],
        "graph_custom_configs": [_read_section(HtpMcpGraphConfig, e) for e in named],
        "device_custom_configs": [_read_section(HtpMcpDeviceConfig, e) for e in devices],
    }


def _read_aic(_: Path, content: Mapping[str, Any]) -> dict[str, object]:
    runtime = {k: v for k, v in content.items() if k.startswith(AicRuntimeConfig._KEY_PREFIX)}
    compiler = {k: v for k, v in content.items() if k not in runtime and k != "graph_names"}
    return {
        "compiler_custom_configs": compiler and _read_section(AicCompilerConfig, compiler),
        "runtime_custom_config": runtime and _read_section(AicRuntimeConfig, runtime),
    }


def _read_section(config: type[_Section], entry: Mapping[str, Any]) -> _Section:
    """Read a section, keeping keys without a field: these backends get their JSON as it was."""
    names = {
        config._KEY_PREFIX + (field.serialization_alias or name): name
        for name, field in config.model_fields.items()
    }
    fields = {names[key]: value for key, value in entry.items() if key in names}
    extras = {key: value for key, value in entry.items() if key not in names}
    return config.model_validate(fields | {"extra_options": extras})


def _warn_unknown(source: Path, keys: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            warn(f"{source}: the key {key!r} is unknown, and is not applied. {suggest(key, known)}")


def _describe_fault(error: ValidationError) -> str:
    """Describe the first fault, under the key's name in the file."""
    fault = error.errors()[0]
    field = str(fault["loc"][0]) if fault["loc"] else error.title
    reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{JSON_KEYS.get(field, field)!r} is {fault['input']!r:.60}. {reason}."


_READERS = {AIC: _read_aic, HTP_MCP: _read_htp_mcp}
