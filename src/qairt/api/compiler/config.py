"""The options of `qairt.compile`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from qairt._core.errors import ArgumentError, QairtError
from qairt.api._base import BUILT_ON_IMPORT, AISWBaseModel, ConfigEnum
from qairt.api._fields import BackendConfig
from qairt.api.common.backends.aic.config import AicCompilerConfig
from qairt.api.common.backends.htp.config import HtpContextConfig, HtpDeviceConfig, HtpGraphConfig
from qairt.api.common.backends.htp_mcp.config import HtpMcpGraphConfig
from qairt.api.configs._backend import Backend, get_backend_spec
from qairt.api.configs._soc import DspArchitecture, find_one_chip

__all__ = ["CompileConfig", "CompilerModes", "TuneConfig"]


class CompilerModes(ConfigEnum):
    """A set of options that `CompileConfig.set_mode` turns on."""

    WEIGHT_SHARING = "weight_sharing"


class TuneConfig(AISWBaseModel):
    """How to search for the fastest way to compile. `tune=True` stands for the defaults."""

    seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 300
    """No trial starts after this time."""
    device: Any = None
    """A `Device` with an NPU, whose measured time ranks the trials in place of the estimate."""
    executor: Any = None
    """A `concurrent.futures.Executor` or a Dask client that shares the estimates."""


class CompileConfig(BackendConfig):
    """What to compile for, and how. With no chip named, it is SM8650, or a Snapdragon's own."""

    model_config = BUILT_ON_IMPORT

    backend: Backend
    graph_custom_configs: list[HtpGraphConfig] | list[HtpMcpGraphConfig] | None = None
    compiler_custom_configs: AicCompilerConfig | None = None
    backend_binary_path: str | None = None
    repairs: bool | list[str] = True
    """All the repairs, none, or those named."""
    rewrites: bool | dict[str, bool] = True
    """The rewrites for speed where they win, or none. A dict forces some on or off."""
    keep_integer_weights: bool = False
    """Store a float model's 8-bit matrices as they are, for a smaller and far slower binary."""
    tune: bool | TuneConfig = False
    """Search the rewrites and the compiler's options for the fastest binary."""
    sdk_root: Path | None = None
    """Compile with this SDK's libraries, for a device that has no newer ones."""

    _filled_for: Any = PrivateAttr(default=None)

    _LACKING: ClassVar[Mapping[str, str]] = {
        "data_format_config": "Tensors are always dense and row-major here. Leave it out.",
        "enable_intermediate_outputs": "Pass debug=True.",
    }

    def set_mode(
        self,
        mode: CompilerModes | str,
        *,
        graph_names: Sequence[str] = (),
        soc_model: int | None = None,
        dsp_arch: DspArchitecture | str | None = None,
    ) -> Self:
        """Turn weight sharing on.

        Args:
            mode: "weight_sharing".
            graph_names: Graphs that get a config of their own, if they have none.
            soc_model: The chip, where `soc_details` does not name it.
            dsp_arch: Its architecture.

        Returns:
            This config.
        """
        CompilerModes._parse(mode, "compiler mode")
        if not get_backend_spec(self.backend).per_chip:
            raise ArgumentError(f"Weight sharing is for HTP, but the backend is {self.backend}.")
        contexts: list[Any] = list(self.context_custom_configs or [HtpContextConfig()])
        shared = {"weight_sharing_enabled": True}
        self.context_custom_configs = [context.model_copy(update=shared) for context in contexts]
        graphs: list[Any] = list(self.graph_custom_configs or ())
        named = {graph.name for graph in graphs}
        graphs += (HtpGraphConfig(name=name) for name in graph_names if name not in named)
        self.graph_custom_configs = graphs or None
        if chip := {k: v for k, v in (("soc_model", soc_model), ("dsp_arch", dsp_arch)) if v}:
            device, *_ = self.device_custom_configs or [HtpDeviceConfig()]
            self.device_custom_configs = [HtpDeviceConfig(**device.model_dump() | chip)]
        return self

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
