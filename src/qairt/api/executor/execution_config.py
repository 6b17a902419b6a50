"""The options of a call. docs/options.md gives each one's effect on each backend."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from qairt.api._base import to_lowercase
from qairt.api._fields import Backend, BackendConfig, LogLevel, OpPackages, SocSpec
from qairt.api.common.backends.aic.config import AicRuntimeConfig
from qairt.api.common.backends.htp.config import (
    HtpContextConfig,
    HtpDeviceConfig,
    HtpGraphConfig,
    HtpMemoryConfig,
)
from qairt.api.common.backends.htp_mcp.config import HtpMcpContextConfig, HtpMcpDeviceConfig
from qairt.api.configs._profiling import ProfilingLevel, ProfilingOption
from qairt.api.configs.common import ContextExecuteConfig, PerfProfile

__all__ = ["ExecutionConfig"]

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _check_multiplier(value: object) -> object:
    if value is None:
        return None
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise ValueError(f"batch_multiplier must be a positive whole number, not {value!r}.")
    return text


class ExecutionConfig(BackendConfig):
    """How a model runs. Each field can also be given to a call as a keyword, which then wins."""

    backend: Backend | None = None
    batch_multiplier: Annotated[str | None, BeforeValidator(_check_multiplier)] = None
    context_custom_configs: list[HtpContextConfig] | list[HtpMcpContextConfig] | None = None
    context_execute_custom_config: ContextExecuteConfig | None = None
    debug: bool | None = None
    device_custom_configs: list[HtpDeviceConfig] | list[HtpMcpDeviceConfig] | None = None
    duration: _Seconds | None = None
    graph_custom_configs: list[HtpGraphConfig] | None = None
    keep_num_outputs: NonNegativeInt | None = None
    log_level: LogLevel = None
    memory_custom_config: HtpMemoryConfig | None = None
    native_input_tensor_names: list[str] | None = None
    num_inferences: PositiveInt | None = None
    op_packages: OpPackages = None
    optional_output_tensor_names: list[str] | dict[str, list[str] | None] | None = None
    perf_profile: PerfProfile | None = None
    platform_options: str | dict[str, str] | None = None
    profiling_level: ProfilingLevel | None = None
    profiling_option: ProfilingOption | None = None
    runtime_custom_config: AicRuntimeConfig | None = None
    set_output_tensors: list[str] | None = None
    synchronous: bool | None = None
    use_mmap: bool | None = False
    use_native_input_data: bool | None = None
    use_native_output_data: bool | None = None

    soc_details: SocSpec = None
    """The chip to emulate."""
    allow_cpu_fallback: bool = False
    verify: Annotated[Literal["auto", "first", "always", "off"], BeforeValidator(to_lowercase)] = (
        "auto"
    )
    provider: str | None = None
    provider_options: Any = None
    streams: Annotated[int, Field(ge=0, le=1024)] | None = None
    """How many inferences run at once; 0 chooses by measuring."""
    timeout: _Seconds | None = None
    """Seconds that loading, or one inference, may take."""

    @model_validator(mode="after")
    def _check_exclusions(self) -> Self:
        for first, second in (
            ("debug", "set_output_tensors"),
            ("use_native_input_data", "native_input_tensor_names"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{first} and {second} exclude each other. Give one of them.")
        if self.perf_profile is PerfProfile.INVALID:
            usable = ", ".join(profile for profile in PerfProfile if profile != self.perf_profile)
            raise ValueError(f"perf_profile 'invalid' is only a placeholder. Use one of: {usable}.")
        return self
