"""The backend-extension JSON of the backends whose options exist in no other form."""

from collections.abc import Sequence
from typing import Any, TypeVar

from qairt._core.errors import ArgumentError, UnsupportedError, suggest
from qairt.api.common.backends.aic.config import AicConfigHelper
from qairt.api.common.backends.htp_mcp.config import (
    HtpMcpConfigHelper,
    HtpMcpContextConfig,
    HtpMcpDeviceConfig,
    HtpMcpGraphConfig,
)
from qairt.api.configs._soc import chip_of, one_soc

_Config = TypeVar("_Config")


def extension_of(backend: str, config: object, graph_names: Sequence[str]) -> dict[str, object]:
    """The JSON for the MCP, AIC or LPAI options of a CompileConfig or an ExecutionConfig."""
    if backend == "AIC":
        return AicConfigHelper.to_backend_extension_dict(
            getattr(config, "compiler_custom_configs", None),
            getattr(config, "runtime_custom_config", None),
            graph_names,
        )
    if backend == "HTP_MCP":
        return _htp_mcp(config, graph_names)
    if backend == "LPAI":
        return _lpai(config)
    return {}


def _htp_mcp(config: object, graph_names: Sequence[str]) -> dict[str, Any]:
    graphs = _entries(config, "graph_custom_configs", HtpMcpGraphConfig)
    for graph in graphs:
        if graph.name not in graph_names:
            raise ArgumentError(
                f"HtpMcpGraphConfig names the graph {graph.name!r}, which the model does not have. "
                f"{suggest(graph.name, graph_names)}"
            )
    return HtpMcpConfigHelper.to_backend_extension_dict(
        _entries(config, "context_custom_configs", HtpMcpContextConfig),
        graphs,
        _entries(config, "device_custom_configs", HtpMcpDeviceConfig),
    )


def _entries(config: object, field: str, expected: type[_Config]) -> list[_Config]:
    entries = list(getattr(config, field, None) or ())
    for entry in entries:
        if not isinstance(entry, expected):
            raise ArgumentError(
                f"{field} holds an {type(entry).__name__}, which the HTP_MCP backend does not "
                f"read. Use {expected.__name__}."
            )
    return entries


def _lpai(config: object) -> dict[str, object]:
    """LPAI has no config class: its one setting, the hardware version, follows from the chip."""
    details = getattr(config, "soc_details", None)
    if details is None:
        return {}
    chip = chip_of(one_soc(details))
    if chip.lpai_version is None:
        raise UnsupportedError(
            f"{chip.name} has no known LPAI hardware version. Name a chip that has one, such as "
            "SM8750 or SM8850, or leave soc_details out to take the library's default."
        )
    return {"lpai_backend": {"target_env": "adsp", "enable_hw_ver": chip.lpai_version}}
