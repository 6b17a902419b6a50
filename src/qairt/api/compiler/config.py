"""The options of `qairt.compile`."""

from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr, model_validator

from qairt._core.errors import QairtError
from qairt.api._base import BUILT_ON_IMPORT
from qairt.api._fields import Backend, BackendConfig
from qairt.api.common.backends.aic.config import AicCompilerConfig
from qairt.api.common.backends.htp.config import HtpDeviceConfig, HtpGraphConfig
from qairt.api.common.backends.htp_mcp.config import HtpMcpGraphConfig
from qairt.api.configs._backend import get_backend_spec
from qairt.api.configs._soc import DspArchitecture, find_one_chip

__all__ = ["CompileConfig"]


class CompileConfig(BackendConfig):
    """What to compile for, and how. With no chip named, it is SM8650."""

    model_config = BUILT_ON_IMPORT

    backend: Backend
    graph_custom_configs: list[HtpGraphConfig] | list[HtpMcpGraphConfig] | None = None
    compiler_custom_configs: AicCompilerConfig | None = None
    backend_binary_path: str | None = None
    repairs: bool | list[str] = True
    """All the repairs, none, or those named."""
    sdk_root: Path | None = None
    """Compile with this SDK's libraries, for a device that has no newer ones."""

    _filled_for: Any = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self._follow_the_chip()
        return self

    def _follow_the_chip(self) -> None:
        given = "device_custom_configs" in self.model_fields_set and self.device_custom_configs
        per_chip = get_backend_spec(self.backend).per_chip
        if per_chip and not given and self._filled_for != self.soc_details:
            self.__dict__["device_custom_configs"] = self._make_devices()
            self._filled_for = self.soc_details

    def _make_devices(self) -> list[HtpDeviceConfig] | None:
        if self.soc_details is None:
            return None
        try:
            chip = find_one_chip(self.soc_details)
        except QairtError:
            # `compile` says what is wrong with a spec that parses but cannot be compiled for.
            return None
        arch = DspArchitecture._missing_(chip.arch)
        return [HtpDeviceConfig(soc_model=chip.soc_model, dsp_arch=arch)]
