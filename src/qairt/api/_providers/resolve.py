"""Checks a provider's name and options before anything loads."""

import enum
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import TypeAlias, TypeVar

from pydantic import ValidationError

from qairt._core.backends import BACKENDS, GPU, BackendSpec
from qairt._core.chips import Chip, resolve_chip
from qairt._core.errors import ArgumentError, cite, suggest, warn
from qairt._protocol.options import EngineOptions
from qairt._worker.ort_providers import PROVIDERS, QNN
from qairt.api._providers.options import QnnOptions, XnnpackOptions, as_text

Options: TypeAlias = Mapping[str, object] | QnnOptions | XnnpackOptions | None
_Typed = TypeVar("_Typed", QnnOptions, XnnpackOptions)

_SWITCH_OF = {
    "dump_qnn_ir_dlc_dir": "dump_qnn_ir_dlc",
    "qnn_ir_backend_path": "dump_qnn_ir_dlc",
    "skip_backend_op_validation": "dump_qnn_ir_dlc",
    "json_qnn_graph_dir": "dump_json_qnn_graph",
    "dump_qnn_ep_input_graph_dir": "dump_qnn_ep_input_graph",
    "framework_op_trace_dir": "enable_framework_op_trace",
    "profiling_file_path": "profiling_level",
}
_BY_LABEL = BACKENDS | {"WebGPU": GPU}
_HTP_ONLY = ("htp_", "vtcm_", "rpc_", "udma")


def find_long_name(provider: object) -> str:
    """Give the name that ONNX Runtime knows, from a long or a short name in any letter case."""
    wanted = as_text(provider).strip().casefold()
    for name, facts in PROVIDERS.items():
        if wanted in (name.casefold(), facts.short_name.casefold()):
            return name
    stem = wanted.removesuffix("executionprovider")
    if stem == "cpu":
        raise ArgumentError(
            "The CPU is not a provider to add: ONNX Runtime always has it, last in priority. "
            "Leave the provider out to run there."
        )
    short_names = [facts.short_name for facts in PROVIDERS.values()]
    raise ArgumentError(f"Unknown execution provider {provider!r}. {suggest(stem, short_names)}")


def resolve_provider(provider: str, options: Options) -> tuple[str, dict[str, str]]:
    """Give the provider's long name and its options as text. Warn of options that mislead."""
    name = find_long_name(provider)
    if name == QNN:
        qnn = validate_options(QnnOptions, options)
        # Windows can send profiles to its event tracing instead.
        if qnn.profiling_level != "off" and not qnn.profiling_file_path and sys.platform != "win32":
            raise ArgumentError(
                f"QNN option profiling_level is {qnn.profiling_level!r}, but the profile has "
                "nowhere to go. Set profiling_file_path to a .csv file."
            )
        for caution in _list_cautions(qnn):
            warn(caution)
        return name, qnn.to_dict()
    if name == "XnnpackExecutionProvider":
        return name, validate_options(XnnpackOptions, options).to_dict()
    return name, _pass_through(PROVIDERS[name].short_name, options)


def validate_options(kind: type[_Typed], options: Options) -> _Typed:
    if isinstance(options, kind):
        return options
    label = kind.__name__.removesuffix("Options").upper()
    fields = _to_dict(label, options)
    for key in fields:
        if key not in kind.model_fields:
            raise ArgumentError(f"Unknown {label} option {key!r}. {_suggest_key(key, kind)}")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        subject = f"option {first['loc'][0]}" if first["loc"] else "options"
        reason = first["msg"].removeprefix("Value error, ")
        raise ArgumentError(f"{label} {subject}: {reason}") from None


def _suggest_key(key: str, kind: type[_Typed]) -> str:
    """Suggest a key. They are long, so a part of one is a likelier slip than a misspelling."""
    wholes = sorted((name for name in kind.model_fields if key.lower() in name), key=len)
    if len(key) > 2 and wholes:
        return f"Did you mean {' or '.join(map(repr, wholes[:2]))}?"
    return suggest(key, kind.model_fields)


def _to_dict(label: str, options: Options) -> dict[str, object]:
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ArgumentError(
            f"The {label} provider cannot take {type(options).__name__} as its options. "
            "Give a dict of names and values."
        )
    return {as_text(key): value for key, value in options.items()}


def _pass_through(label: str, options: Options) -> dict[str, str]:
    fields = {key: value for key, value in _to_dict(label, options).items() if value is not None}
    for key, value in fields.items():
        if not isinstance(value, str | numbers.Real | enum.Enum | os.PathLike):
            raise ArgumentError(
                f"{label} option {key!r} is a {type(value).__name__}. Give text, a number, a bool "
                "or a path; write anything else the way the provider's documentation does."
            )
    return {key: as_text(value) for key, value in fields.items()}


def find_backend_type(options: QnnOptions) -> str:
    """Give `backend_type`, also where it shows only in the name of the library."""
    if options.backend_path is None:
        return options.backend_type
    name = PureWindowsPath(options.backend_path).name.lower()
    return name.removeprefix("lib").removeprefix("qnn").partition(".")[0]


def _list_cautions(options: QnnOptions) -> Iterator[str]:
    backend = find_backend_type(options)
    recorders = {
        f"the {backend} backend": backend in ("saver", "ir"),
        "qnn_saver_path": options.qnn_saver_path is not None,
        "dump_qnn_ir_dlc": options.dump_qnn_ir_dlc,
    }
    if active := [name for name, is_on in recorders.items() if is_on]:
        yield (
            f"Results will be incorrect: with {' and '.join(active)}, QNN records the graph and "
            "does not compute it. Use that for debugging only."
        )
    if not options.enable_htp_fp16_precision and backend == "htp":
        yield (
            "enable_htp_fp16_precision=0 is ignored: this SDK computes a float32 model in float16 "
            "on every chip. Run on the CPU or the GPU if you need float32."
        )
    changed = [key for key, value in options if value != QnnOptions.model_fields[key].default]
    for key in changed:
        if key in _SWITCH_OF and _SWITCH_OF[key] not in changed:
            yield f"{key} has no effect without {_SWITCH_OF[key]}. Set that too, or leave it out."
    if backend in ("cpu", "gpu") and (
        idle := [key for key in changed if any(mark in key for mark in _HTP_ONLY)]
    ):
        yield f"QNN's {backend} backend ignores the HTP options {cite(idle)}. Leave them out."


def apply_provider(
    provider: str, options: Options, chip: Chip | None, engine: EngineOptions
) -> tuple[BackendSpec, Chip | None, EngineOptions]:
    """Give the backend that a provider runs on, and a call's chip and options with its own."""
    name, settings = resolve_provider(provider, options)
    label = PROVIDERS[name].short_name
    if name == QNN:
        label = find_backend_type(validate_options(QnnOptions, options)).upper()
    backend = _BY_LABEL.get(label) or BackendSpec(label)
    if backend.per_chip:
        settings, chip = _join_hints(settings, chip, engine.perf_profile, engine.context_priority)
        engine = engine._replace(perf_profile=None, context_priority="normal")
    return backend, chip, engine._replace(provider=name, provider_options=tuple(settings.items()))


def _join_hints(
    settings: Mapping[str, str], chip: Chip | None, perf_profile: str | None, priority: str
) -> tuple[dict[str, str], Chip | None]:
    """Join QNN's options with the call's hints, and give the chip that they name together."""
    for key in ("soc_model", "htp_arch"):
        if "," in settings.get(key, ""):
            raise ArgumentError(
                f"QNN option {key} is {settings[key]!r}, but a call runs as one chip. Name one; to "
                "compile for several, use append_execution_provider."
            )
    joined = dict(settings)
    for key, field, hint in (
        ("htp_performance_mode", "perf_profile", perf_profile),
        ("qnn_context_priority", "context_priority", priority),
    ):
        if hint is None or hint in ("normal", "system_settings"):
            continue
        if joined.setdefault(key, hint) != hint:
            raise ArgumentError(
                f"{field} is {hint!r}, but the QNN option {key} is {joined[key]!r}. "
                "Give one of the two."
            )
    soc_model, arch = (int(settings.get(key, 0)) or None for key in ("soc_model", "htp_arch"))
    if soc_model or arch:
        chip = resolve_chip(chip.name if chip else None, soc_model, arch)
    return joined, chip
