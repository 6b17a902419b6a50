"""Backends, performance profiles, context options and the result of a call."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias

from pydantic import Field, NonNegativeInt

from qairt._core.tensors import Array
from qairt._runtime.result import ExecutionResult
from qairt.api._base import ANY_CASE, AISWBaseModel, ConfigEnum
from qairt.api.configs._backend import BackendType
from qairt.api.configs._soc import DspArchitecture

__all__ = [
    "AISWBaseModel",
    "BackendType",
    "ContextExecuteConfig",
    "DspArchitecture",
    "ExecutionInputData",
    "ExecutionResult",
    "PerfProfile",
]

_GraphInputs: TypeAlias = (
    Array | Mapping[str, Array] | Sequence[Array | Mapping[str, Array]] | str | os.PathLike[str]
)
ExecutionInputData: TypeAlias = _GraphInputs | Mapping[str, _GraphInputs]


class PerfProfile(ConfigEnum):
    """A balance between speed and power."""

    BALANCED = "balanced"
    BURST = "burst"
    CUSTOM = "custom"
    DEFAULT = "default"
    EXTREME_POWER_SAVER = "extreme_power_saver"
    HIGH_PERFORMANCE = "high_performance"
    HIGH_POWER_SAVER = "high_power_saver"
    INVALID = "invalid"
    LOW_BALANCED = "low_balanced"
    LOW_POWER_SAVER = "low_power_saver"
    NO_USER_INPUT = "no_user_input"
    POWER_SAVER = "power_saver"
    SUSTAINED_HIGH_PERFORMANCE = "sustained_high_performance"
    SYSTEM_SETTINGS = "system_settings"

    @classmethod
    def list_options(cls) -> list[str]:
        return [member.value for member in cls]


class ContextExecuteConfig(AISWBaseModel):
    """How a context is loaded and scheduled. `docs/options.md` gives each field's effect."""

    async_execute_queue_depth: NonNegativeInt = 0
    cache_compatibility_mode: Annotated[Literal["permissive", "strict"], ANY_CASE] = "permissive"
    context_priority: Annotated[Literal["low", "normal", "normal_high", "high"], ANY_CASE] = (
        "normal"
    )
    enable_graphs: list[str] = Field(default_factory=list)
    is_persistent_binary: bool = False
    memory_limit_hint: NonNegativeInt = 0
