"""The backend-extension JSON of the backends whose options exist in no other form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from qairt._core.backends import AIC, HTP_MCP, LPAI, BackendSpec
from qairt._core.errors import ArgumentError, UnsupportedError, suggest
from qairt.api.common.backends.aic.config import AicConfigHelper
from qairt.api.common.backends.htp_mcp.config import (
    HtpMcpConfigHelper,
    HtpMcpContextConfig,
    HtpMcpDeviceConfig,
    HtpMcpGraphConfig,
)
from qairt.api.configs._soc import find_one_chip

_Config = TypeVar("_Config")
HTP_FIELDS = ("graph_custom_configs", "device_custom_configs", "context_custom_configs")


class Dialect(NamedTuple):
    """How one backend takes a CompileConfig or an ExecutionConfig."""

    fields: tuple[str, ...]
    """The config's fields that it reads."""
    write: Callable[[object, Sequence[str]], dict[str, Any]]
    """Makes its JSON of a config and the names of the graphs."""


def write_extension(
    backend: BackendSpec, config: object, graph_names: Sequence[str]
) -> dict[str, object]:
    """Make a backend's JSON; it is empty for a backend whose options the C API takes."""
    return DIALECTS[backend].write(config, graph_names) if backend in DIALECTS else {}


def is_in_dialect(backend: BackendSpec, field: str) -> bool:
    return backend in DIALECTS and field in DIALECTS[backend].fields


def _write_aic(config: object, graph_names: Sequence[str]) -> dict[str, Any]:
    return AicConfigHelper.to_backend_extension_dict(
        getattr(config, "compiler_custom_configs", None),
        getattr(config, "runtime_custom_config", None),
        graph_names,
    )


def _write_htp_mcp(config: object, graph_names: Sequence[str]) -> dict[str, Any]:
    graphs = _get_entries(config, "graph_custom_configs", HtpMcpGraphConfig)
    for graph in graphs:
        if graph.name not in graph_names:
            raise ArgumentError(
                f"HtpMcpGraphConfig names the graph {graph.name!r}, which the model does not have. "
                f"{suggest(graph.name, graph_names)}"
            )
    return HtpMcpConfigHelper.to_backend_extension_dict(
        _get_entries(config, "context_custom_configs", HtpMcpContextConfig),
        graphs,
        _get_entries(config, "device_custom_configs", HtpMcpDeviceConfig),
    )


def _get_entries(config: object, field: str, expected: type[_Config]) -> list[_Config]:
    entries = list(getattr(config, field, None) or ())
    for entry in entries:
        if not isinstance(entry, expected):
            raise ArgumentError(
                f"{field} holds an {type(entry).__name__}, which the HTP_MCP backend does not "
                f"read. Use {expected.__name__}."
            )
    return entries


def _write_lpai(config: object, _: Sequence[str]) -> dict[str, object]:
    """Write LPAI's one setting, the hardware version, which follows from the chip."""
    details = getattr(config, "soc_details", None)
    if details is None:
        return {}
    chip = find_one_chip(details)
    if chip.lpai_version is None:
        raise UnsupportedError(
            f"{chip.name} has no known LPAI hardware version. Name a chip that has one, such as "
            "SM8750 or SM8850, or leave soc_details out to take the library's default."
        )
    return {"lpai_backend": {"target_env": "adsp", "enable_hw_ver": chip.lpai_version}}


DIALECTS = {
    AIC: Dialect(("compiler_custom_configs", "runtime_custom_config"), _write_aic),
    HTP_MCP: Dialect(HTP_FIELDS, _write_htp_mcp),
    LPAI: Dialect((), _write_lpai),
}
