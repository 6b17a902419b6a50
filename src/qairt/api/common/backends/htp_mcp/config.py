"""Options of the HTP MCP backend, and their backend-extension JSON. None leaves a default."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, NonNegativeInt

from qairt.api.common.backends._base import ConfigHelper, JsonSection

__all__ = ["HtpMcpConfigHelper", "HtpMcpContextConfig", "HtpMcpDeviceConfig", "HtpMcpGraphConfig"]


class HtpMcpContextConfig(JsonSection):
    """Options of a whole context."""

    mode: str | None = None


class HtpMcpGraphConfig(JsonSection):
    """Options of the graph called `name`."""

    name: str = Field(min_length=1)
    optimization_type: int | None = Field(default=None, ge=1, le=3, serialization_alias="O")
    fp16_relaxed_precision: int | None = Field(default=None, ge=0, le=1)


class HtpMcpDeviceConfig(JsonSection):
    """Options of one device."""

    device_id: NonNegativeInt | None = None


class HtpMcpConfigHelper(ConfigHelper):
    """Turns HTP MCP configs into the JSON that Qualcomm's tools read."""

    _BACKEND = "HTP_MCP"
    _CONFIGS = (HtpMcpContextConfig, HtpMcpGraphConfig, HtpMcpDeviceConfig)

    @staticmethod
    def to_backend_extension_dict(
        context_configs: Sequence[HtpMcpContextConfig] | None = None,
        graph_configs: Sequence[HtpMcpGraphConfig] | None = None,
        device_configs: Sequence[HtpMcpDeviceConfig] | None = None,
    ) -> dict[str, Any]:
        """Write the sections `context`, `graphs` and `devices`, as for HTP, less the empty ones."""
        sections = {
            "context": [config._as_json() for config in context_configs or ()],
            "graphs": [
                {"graph_names": [config.name], **config._as_json(frozenset({"name"}))}
                for config in graph_configs or ()
            ],
            "devices": [config._as_json() for config in device_configs or ()],
        }
        return {name: entries for name, entries in sections.items() if any(entries)}
