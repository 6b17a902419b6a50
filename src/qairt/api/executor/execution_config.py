"""The options of a call. docs/options.md gives each one's effect on each backend."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from qairt.api._base import ANY_CASE
from qairt.api._fields import BackendConfig
from qairt.api.common.backends.aic.config import AicRuntimeConfig
from qairt.api.common.backends.htp.config import HtpGraphConfig, HtpMemoryConfig
from qairt.api.configs._backend import Backend
from qairt.api.configs.common import ContextExecuteConfig, PerfProfile

__all__ = ["ExecutionConfig"]

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _check_multiplier(value: object) -> object:
    text = str(value).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0):
        raise ValueError(f"batch_multiplier must be a positive whole number, not {value!r}.")
    return text


class ExecutionConfig(BackendConfig):
    """How a model runs. Each field can also be given to a call as a keyword, which then wins."""

    backend: Backend | None = None
    batch_multiplier: Annotated[str, BeforeValidator(_check_multiplier)] | None = None
    context_execute_custom_config: ContextExecuteConfig | None = None
    duration: _Seconds | None = None
    graph_custom_configs: list[HtpGraphConfig] | None = None
    keep_num_outputs: NonNegativeInt | None = None
    memory_custom_config: HtpMemoryConfig | None = None
    native_input_tensor_names: list[str] | None = None
    num_inferences: PositiveInt | None = None
    optional_output_tensor_names: list[str] | dict[str, list[str] | None] | None = None
    perf_profile: PerfProfile | None = None
    platform_options: str | dict[str, str] | None = None
    runtime_custom_config: AicRuntimeConfig | None = None
    synchronous: bool | None = None
    use_mmap: bool | None = False
    use_native_input_data: bool | None = None
    use_native_output_data: bool | None = None

    verify: Annotated[Literal["auto", "first", "always", "off"], ANY_CASE] = "auto"
    provider: str | None = None
    provider_options: Any = None
    shared_spill_fill_mb: Annotated[int, Field(ge=1, le=1 << 16)] | None = None
    """The size of one spill-fill buffer for all the loaded models that give the same number."""
    streams: Annotated[int, Field(ge=0, le=1024)] | None = None
    """How many inferences run at once; 0 chooses by measuring."""
    timeout: _Seconds | None = None
    """Seconds that loading, or one inference, may take."""

    @model_validator(mode="after")
    def _check_exclusions(self) -> Self:
        if self.use_native_input_data and self.native_input_tensor_names:
            raise ValueError(
                "use_native_input_data and native_input_tensor_names exclude each other. Give one "
                "of them."
            )
        if self.perf_profile is PerfProfile.INVALID:
            usable = ", ".join(profile for profile in PerfProfile if profile != self.perf_profile)
            raise ValueError(f"perf_profile 'invalid' is only a placeholder. Use one of: {usable}.")
        return self
