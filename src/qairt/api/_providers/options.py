"""Typed options of the QNN and XNNPACK providers."""

import enum
import os
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, model_validator

from qairt._core.chips import Chip, get_chips, require_chip, resolve_chip
from qairt._core.errors import QairtError, suggest
from qairt.api._base import AISWBaseModel

_LARGEST = 2**31 - 1
_FIRST_BF16_SOC_MODEL = 88
_FIRST_EXTENDED_UDMA_ARCH = 81
_OP_PACKAGE = re.compile(r"[^:,]+:([A-Za-z]:[\\/])?[^:,]+:[^:,]+(:[^:,]+)?")

BackendName = Literal["cpu", "gpu", "htp", "saver", "ir"]
ProfilingName = Literal["off", "basic", "detailed", "optrace"]
PerformanceMode = Literal[
    "burst",
    "balanced",
    "default",
    "high_performance",
    "high_power_saver",
    "low_balanced",
    "extreme_power_saver",
    "low_power_saver",
    "power_saver",
    "sustained_high_performance",
]
Priority = Literal[
    "low", "normal_low", "normal", "normal_high", "high", "high_plus", "critical", "critical_plus"
]
GenieLogLevel = Literal["error", "warn", "info", "verbose"]


def as_text(value: object) -> str:
    """Spell a value as ONNX Runtime takes it."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return str(int(value) if isinstance(value, bool) else value)


def _parse_choice(value: object, choices: Collection[str]) -> str:
    word = as_text(value).strip().lower()
    if word not in choices:
        raise ValueError(f"{as_text(value)!r} is not a valid value. {suggest(word, choices)}")
    return word


def _accept_words(literal: object) -> BeforeValidator:
    return BeforeValidator(lambda value: _parse_choice(value, get_args(literal)))


def _parse_switch(value: object) -> bool:
    return _parse_choice(value, ("0", "1", "false", "true")) in ("1", "true")


def _parse_count(value: object) -> int:
    text = as_text(value).strip()
    if isinstance(value, bool) or not re.fullmatch("[0-9]{1,10}", text) or int(text) > _LARGEST:
        raise ValueError(f"{value!r} is not a whole number from 0 to {_LARGEST}.")
    return int(text)


def _parse_threads(value: object) -> int:
    if _parse_count(value) == 0:
        raise ValueError("At least 1 thread is needed.")
    return _parse_count(value)


def _parse_architecture(value: str) -> int:
    choices = ("0", "68", "69", "73", "75", "79", "81")
    number = value.strip().lower().removeprefix("v")
    if number not in choices:
        raise ValueError(
            f"{value!r} is not one of {', '.join(choices)}. For a newer chip, give soc_model."
        )
    return int(number)


def _parse_soc_model(value: str) -> int:
    return require_chip(value).soc_model if re.search("[A-Za-z]", value) else _parse_count(value)


def _accept_per_chip(parse: Callable[[str], int]) -> BeforeValidator:
    def parse_all(value: object) -> int | tuple[int, ...]:
        if isinstance(value, bool):
            raise ValueError(f"{value!r} is not a number.")
        numbers = tuple(map(parse, as_text(value).split(",")))
        return numbers if len(numbers) > 1 else numbers[0]

    return BeforeValidator(parse_all)


def _parse_path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not as_text(value) or "\0" in as_text(value):
        raise ValueError(f"{value!r} is not a path.")
    return as_text(value)


def _parse_op_packages(value: object) -> str:
    entries = [entry.strip() for entry in as_text(value).split(",")]
    for entry in entries:
        if not _OP_PACKAGE.fullmatch(entry):
            raise ValueError(f"{entry!r} is not of the form op_type:path:interface[:target].")
    return ",".join(entries)


_Switch = Annotated[bool, BeforeValidator(_parse_switch)]
_Count = Annotated[int, BeforeValidator(_parse_count)]
_Path = Annotated[str, BeforeValidator(_parse_path)] | None


def _to_tuple(value: int | tuple[int, ...]) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else (value,)


class _ProviderOptions(AISWBaseModel):
    def to_dict(self) -> dict[str, str]:
        """Give the options that were set, as the text that ONNX Runtime takes."""
        return {
            key: as_text(value)
            for key, value in self
            if key in self.model_fields_set and value is not None
        }

    @model_validator(mode="before")
    @classmethod
    def _leave_none_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        defaults = {key: field.default for key, field in cls.model_fields.items()}
        return {k: v for k, v in fields.items() if v is not None or defaults.get(k) is None}


class XnnpackOptions(_ProviderOptions):
    """Options of the XNNPACK provider."""

    intra_op_num_threads: _Count = 0
    """0 takes the size of the session's thread pool."""


class QnnOptions(_ProviderOptions):
    """Options of the QNN provider. Only those that were set are forwarded.

    `docs/providers.md` describes each. Values may also be text, numbers or enums.
    """

    backend_type: Annotated[BackendName, _accept_words(BackendName)] = "htp"
    backend_path: _Path = None
    skip_qnn_version_check: _Switch = False
    op_packages: Annotated[str, BeforeValidator(_parse_op_packages)] | None = None

    soc_model: Annotated[int | tuple[int, ...], _accept_per_chip(_parse_soc_model)] = 0
    htp_arch: Annotated[int | tuple[int, ...], _accept_per_chip(_parse_architecture)] = 0
    vtcm_mb: Annotated[int | tuple[int, ...], _accept_per_chip(_parse_count)] = 0
    device_id: _Count = 0

    htp_performance_mode: Annotated[PerformanceMode, _accept_words(PerformanceMode)] = "default"
    rpc_control_latency: _Count = 0
    qnn_context_priority: Annotated[Priority, _accept_words(Priority)] = "normal"

    htp_graph_finalization_optimization_mode: Annotated[
        Literal[0, 1, 2, 3], BeforeValidator(lambda mode: int(_parse_choice(mode, tuple("0123"))))
    ] = 0
    enable_htp_fp16_precision: _Switch = True
    enable_htp_fp16_clamp_overflow: _Switch = False
    htp_bf16_enable: _Switch = False
    offload_graph_io_quantization: _Switch = True
    enable_block_quant_weight_optimization: _Switch = False
    enable_htp_monolithic_lstm: _Switch = False
    enable_htp_graph_splitting: _Switch = False
    enable_htp_prepare_only: _Switch = False
    enable_htp_prepare_and_load: _Switch = False
    num_graph_prepare_threads: Annotated[int, BeforeValidator(_parse_threads)] | None = None
    enable_htp_spill_fill_buffer: _Switch = False
    enable_htp_shared_memory_allocator: _Switch = False
    enable_dx12_shared_memory_allocator: _Switch = False
    enable_vtcm_backup_buffer_sharing: _Switch = False
    htp_share_resource_optimization: _Switch = False
    htp_reused_io_limit_mb: _Count = 0
    extended_udma: _Switch = False
    disable_file_mapped_weights: _Switch = False

    profiling_level: Annotated[ProfilingName, _accept_words(ProfilingName)] = "off"
    profiling_file_path: _Path = None
    qnn_saver_path: _Path = None
    dump_qnn_ir_dlc: _Switch = False
    dump_qnn_ir_dlc_dir: _Path = None
    qnn_ir_backend_path: _Path = None
    skip_backend_op_validation: _Switch = False
    dump_json_qnn_graph: _Switch = False
    json_qnn_graph_dir: _Path = None
    dump_qnn_ep_input_graph: _Switch = False
    dump_qnn_ep_input_graph_dir: _Path = None
    enable_framework_op_trace: _Switch = False
    framework_op_trace_dir: _Path = None
    genie_log_level: Annotated[GenieLogLevel, _accept_words(GenieLogLevel)] = "error"

    def to_dict(self) -> dict[str, str]:
        options = super().to_dict()
        if not self.htp_share_resource_optimization:
            # The provider's only way to say no is not to name this key.
            options.pop("htp_share_resource_optimization", None)
        return options

    @model_validator(mode="after")
    def _check_exclusions(self) -> Self:
        if self.backend_path is not None and "backend_type" in self.model_fields_set:
            raise ValueError("backend_type and backend_path exclude each other. Give only one.")
        if self.qnn_saver_path is not None and self.dump_qnn_ir_dlc:
            raise ValueError(
                "qnn_saver_path and dump_qnn_ir_dlc exclude each other: no DLC would be written. "
                "Give only one."
            )
        return self

    @model_validator(mode="after")
    def _check_against_chips(self) -> Self:
        chips = self._list_chips()
        sizes = _to_tuple(self.vtcm_mb)
        if len(sizes) not in (1, len(chips)):
            raise ValueError(
                f"vtcm_mb lists {len(sizes)} sizes for {len(chips)} chip(s). "
                "Give one size, or one for each chip."
            )
        for chip, size in zip(chips, sizes * (len(chips) // len(sizes)), strict=True):
            _check_vtcm(chip, size)
            if self.htp_bf16_enable and (chip is None or chip.soc_model < _FIRST_BF16_SOC_MODEL):
                raise ValueError(
                    f"htp_bf16_enable needs a soc_model of {_FIRST_BF16_SOC_MODEL} or more, not "
                    f"{as_text(self.soc_model)}. Name such a chip, or leave the option out."
                )
        arches = [chip.arch for chip in chips if chip] or _to_tuple(self.htp_arch)
        for arch in filter(None, arches):
            if self.extended_udma and arch < _FIRST_EXTENDED_UDMA_ARCH:
                raise ValueError(
                    f"extended_udma needs HTP v{_FIRST_EXTENDED_UDMA_ARCH} or later, and the chip "
                    f"is v{arch}. Leave the option out."
                )
        return self

    def _list_chips(self) -> list[Chip | None]:
        """List the chips that are compiled for, with None where no soc_model names one."""
        models, arches = _to_tuple(self.soc_model), _to_tuple(self.htp_arch)
        count = max(len(models), len(arches))
        models, arches = (ids * count if ids == (0,) else ids for ids in (models, arches))
        if len(models) != len(arches):
            raise ValueError(
                f"soc_model names {len(models)} chip(s) and htp_arch {len(arches)}. "
                "Give as many of each, or only soc_model."
            )
        chips = [
            resolve_chip(soc_model=model, arch=arch or None) if model else None
            for model, arch in zip(models, arches, strict=True)
        ]
        for chip in filter(None, chips):
            try:
                chip.require_htp()
            except QairtError as error:
                raise ValueError(str(error)) from None
        return chips


def _check_vtcm(chip: Chip | None, size: int) -> None:
    if chip is not None and chip.vtcm_mb is not None:
        most, owner = chip.vtcm_mb, f"{chip.name} has"
    else:
        most, owner = max(known.vtcm_mb or 0 for known in get_chips()), "no known chip has over"
    if size > most:
        raise ValueError(f"vtcm_mb is {size}, but {owner} {most} MB. Lower it or leave it out.")
