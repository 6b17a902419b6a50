"""From the API's configs to the plain options of the layers below."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qairt._backends.options import RunOptions
from qairt._compiler.artifact import AnyModel
from qairt._compiler.request import CompileOptions
from qairt._core.backends import BackendSpec
from qairt._core.chips import Chip, resolve_chip
from qairt._core.errors import ArgumentError, UnsupportedError, cite, warn
from qairt._protocol.options import EngineOptions, GraphOptions, OpPackage
from qairt._runtime.record import Recording
from qairt._targets.interface import Schedule
from qairt._targets.local import LOCAL
from qairt.api._fields import BackendConfig, parse_log_level
from qairt.api.common.backends._extensions import HTP_FIELDS, is_in_dialect, write_extension
from qairt.api.common.backends.htp.config import (
    HtpContextConfig,
    HtpDeviceConfig,
    HtpDeviceCoreConfig,
    HtpGraphConfig,
)
from qairt.api.compiler.config import CompileConfig
from qairt.api.configs._backend import get_backend_spec
from qairt.api.configs._soc import find_one_chip, require_one_soc, to_arch_number
from qairt.api.configs.common import ContextExecuteConfig
from qairt.api.executor.execution_config import ExecutionConfig

_DEFAULT_QUEUE_DEPTH = 8
_NO_QUEUE = "there is no queue without synchronous=False"
_KEEPING = "keep-integer-weights"
_HTP_CLASSES = (HtpGraphConfig, HtpDeviceConfig, HtpContextConfig)


class _HtpSettings:
    """The HTP configs of a CompileConfig or an ExecutionConfig, checked for what can be applied."""

    def __init__(self, config: BackendConfig, backend: BackendSpec) -> None:
        entries = {
            field: [] if is_in_dialect(backend, field) else getattr(config, field) or []
            for field in HTP_FIELDS
        }
        for field, given in entries.items():
            for entry in given:
                if not isinstance(entry, _HTP_CLASSES):
                    raise ArgumentError(
                        f"{field} holds an {type(entry).__name__}, but the backend is {backend}. "
                        "Pass backend='HTP_MCP', or the HTP config classes."
                    )
        self.given = tuple(field for field, given in entries.items() if given)
        self.graphs: list[HtpGraphConfig] = entries["graph_custom_configs"]
        self.contexts: list[HtpContextConfig] = entries["context_custom_configs"]
        self.device = _take_only(entries["device_custom_configs"], "devices") or HtpDeviceConfig()
        self.core = _take_only(self.device.cores or [], "cores") or HtpDeviceCoreConfig()
        names = [graph.name for graph in self.graphs]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ArgumentError(
                f"graph_custom_configs has several entries for {cite(repeated)}. Merge them."
            )
        for entry in (*self.graphs, *self.contexts, self.device, self.core):
            unknown = list(entry._extras)
            if isinstance(entry, HtpContextConfig):
                unknown += (key for key, on in entry if on and key != "weight_sharing_enabled")
            if unknown:
                raise UnsupportedError(
                    f"{type(entry).__name__} sets {cite(unknown)}, which open-qairt cannot pass "
                    "to HTP: its place in the C API is not public. Leave it out."
                )

    def find_chip(self, config: BackendConfig) -> Chip | None:
        name = None if config.soc_details is None else find_one_chip(config.soc_details).name
        soc_model, arch = self.device.soc_model or None, to_arch_number(self.device.dsp_arch)
        # Refuses a device config that contradicts soc_details.
        return resolve_chip(name, soc_model, arch) if name or soc_model or arch else None

    def list_graph_options(self, config: BackendConfig) -> tuple[GraphOptions, ...]:
        cores = [graph.num_cores for graph in self.graphs]
        cores += [require_one_soc(config.soc_details).cores] if config.soc_details else []
        if (most := max(filter(None, cores), default=1)) > 1:
            raise UnsupportedError(
                f"The config asks for {most} NPU cores (`cores` or num_cores), and open-qairt runs "
                "a graph on one. Leave the number out."
            )
        return tuple(
            GraphOptions(
                graph.name,
                graph.vtcm_size_in_mb,
                graph.optimization_type,
                graph.hvx_threads or None,
                graph.fp16_relaxed_precision,
                graph.dlbc,
            )
            for graph in self.graphs
        )


def _take_only(entries: Sequence[Any], what: str) -> Any:
    if len(entries) > 1:
        raise UnsupportedError(
            f"device_custom_configs describes {len(entries)} {what}, and a model runs on one. "
            "Keep one entry."
        )
    return entries[0] if entries else None


def _choose_profiling(
    config: BackendConfig, recording: Recording | None
) -> tuple[str | None, bool]:
    """Give the user's level, and whether optrace is on. A call's settings beat a profiler's."""
    level = config.profiling_level or (recording and recording.level)
    optrace = bool(config.profiling_option or (recording and recording.option))
    if optrace and level in ("basic", "client"):
        raise ArgumentError(
            f"profiling_option 'optrace' traces each node, which the level '{level}' does not "
            "measure. Use profiling_level='detailed'."
        )
    return str(level) if level else "detailed" if optrace else None, optrace


def _make_engine_options(
    config: BackendConfig,
    htp: _HtpSettings,
    backend: BackendSpec,
    graphs: Sequence[str],
    profiling: tuple[str | None, bool],
) -> EngineOptions:
    level, optrace = profiling
    if level == "backend":
        level = htp.device.profiling_level
        if level is None:
            raise ArgumentError(
                "profiling_level 'backend' stands for the level in HtpDeviceConfig, and none is "
                "set. Add device_custom_configs=[HtpDeviceConfig(profiling_level=...)]."
            )
    packages = []
    for package in config.op_packages or ():
        path = Path(package.package_path).absolute()
        if not path.is_file():
            raise ArgumentError(f"The op package {package.package_path!r} is not a file.")
        packages.append(OpPackage(str(path), package.interface_provider, package.target_name))
    log_level = config.log_level or os.environ.get("QAIRT_LOG_LEVEL") or None
    extension = write_extension(backend, config, graphs)
    try:
        log_number = None if log_level is None else parse_log_level(log_level)
    except ValueError as error:
        raise ArgumentError(f"QAIRT_LOG_LEVEL: {error}") from None
    return EngineOptions(
        profiling_level=None if level == "client" else level,
        optrace=optrace,
        log_level=log_number,
        op_packages=tuple(packages),
        device_id=htp.device.device_id or 0,
        signed_pd=htp.device.pd_session == "signed",
        graphs=htp.list_graph_options(config),
        weight_sharing=any(context.weight_sharing_enabled for context in htp.contexts),
        extension=json.dumps(extension, sort_keys=True) if extension else None,
    )


def make_compile_options(
    config: CompileConfig, graphs: Sequence[str], recording: Recording | None
) -> tuple[CompileOptions, str | None]:
    """Give the options, and the user's profiling level."""
    # `model_copy(update=...)` validates nothing, and so leaves the former chip's device.
    config._follow_the_chip()
    backend = get_backend_spec(config.backend)
    if not backend.compiles_ahead:
        raise UnsupportedError(
            f"Backend {backend} is not compiled ahead of time. Call the model with "
            f"backend={backend.name!r}, or compile for HTP."
        )
    is_given = config.compiler_custom_configs or config.backend_binary_path
    if is_given and not is_in_dialect(backend, "compiler_custom_configs"):
        raise ArgumentError(
            f"compiler_custom_configs and backend_binary_path are for AIC, not {backend}. Leave "
            "them out."
        )
    htp, profiling = _HtpSettings(config, backend), _choose_profiling(config, recording)
    if htp.given and not backend.per_chip:
        raise ArgumentError(f"{cite(htp.given)} configure HTP, not {backend}. Leave that out.")
    if power := [name for name, value in htp.core if value is not None and name != "core_id"]:
        warn(f"{cite(power)} are not kept in a binary. Pass the device config to the call too.")
    if config.sdk_root is not None and not config.sdk_root.is_dir():
        raise ArgumentError(f"sdk_root {str(config.sdk_root)!r} is not a folder. Give the SDK's.")
    repairs, rewrites = config.repairs, config.rewrites
    options = CompileOptions(
        htp.find_chip(config) or LOCAL.find_default_chip(backend),
        backend,
        None if repairs is True else tuple(repairs or ()),
        config.allow_cpu_fallback,
        bool(config.debug),
        tuple(config.set_output_tensors or ()),
        _make_engine_options(config, htp, backend, graphs, profiling),
        config.sdk_root and config.sdk_root.absolute(),
        _name_backend_binary(config.backend_binary_path) if config.backend_binary_path else None,
        tuple(sorted(rewrites.items())) if isinstance(rewrites, dict) else () if rewrites else None,
        config.keep_integer_weights,
    )
    if config.keep_integer_weights and repairs is not True and _KEEPING not in (repairs or ()):
        raise ArgumentError(
            f"keep_integer_weights needs the repair {_KEEPING!r}. Add it to `repairs`."
        )
    if options.forced_rewrites and not options.may_rewrite:
        raise ArgumentError(
            f"rewrites asks for {cite(options.forced_rewrites)}, but rewrites are made only for "
            "HTP, with all the repairs and without `debug`. Leave one or the other out."
        )
    return options, profiling[0]


def _name_backend_binary(name: str) -> Path:
    stem = name.removesuffix(".bin").removesuffix("_backend")
    return Path(f"{stem}_backend.bin").absolute()


def make_run_options(
    config: ExecutionConfig, model: AnyModel, recording: Recording | None
) -> RunOptions:
    backend, graphs = get_backend_spec(config.backend or model.backend), list(model.graphs)
    if config.runtime_custom_config and not is_in_dialect(backend, "runtime_custom_config"):
        raise ArgumentError(f"runtime_custom_config is for AIC, not {backend}. Leave it out.")
    htp, profiling = _HtpSettings(config, backend), _choose_profiling(config, recording)
    context = config.context_execute_custom_config or ContextExecuteConfig()
    memory = config.memory_custom_config
    if memory is not None and memory._extras:
        raise UnsupportedError(
            f"HtpMemoryConfig has no option {cite(memory._extras)}. Leave it out."
        )
    engine = _make_engine_options(config, htp, backend, graphs, profiling)._replace(
        batch_multiplier=int(config.batch_multiplier or 1),
        use_mmap=bool(config.use_mmap),
        platform_options=_join_platform_options(config.platform_options),
        perf_profile=_choose_perf_profile(config, htp.core),
        rpc_control_latency=htp.core.rpc_control_latency,
        rpc_polling_time=htp.core.rpc_polling_time,
        core_id=htp.core.core_id or 0,
        shared_buffers=memory is not None and memory.mem_type is not None,
        enable_graphs=tuple(context.enable_graphs),
        context_priority=context.context_priority,
        memory_limit_hint=context.memory_limit_hint,
        persistent_binary=context.is_persistent_binary,
        shared_spill_fill_mb=config.shared_spill_fill_mb or 0,
    )
    optional = config.optional_output_tensor_names
    by_graph: dict[Any, Any] = optional if isinstance(optional, dict) else {None: optional}
    depth = context.async_execute_queue_depth
    queued = config.synchronous is False or (depth and (config.streams or 1) > 1)
    options = RunOptions(
        backend=backend if config.backend else None,
        chip=htp.find_chip(config),
        engine=engine,
        allow_cpu_fallback=config.allow_cpu_fallback,
        strict=context.cache_compatibility_mode == "strict",
        htp_configs=(*htp.given, *(["memory_custom_config"] if memory else [])),
        unapplied={"async_execute_queue_depth": _NO_QUEUE} if depth and not queued else {},
        debug=bool(config.debug),
        set_output_tensors=tuple(config.set_output_tensors or ()),
        optional_outputs={g: None if n is None else tuple(n) for g, n in by_graph.items()},
        native_inputs=bool(config.use_native_input_data)
        or tuple(config.native_input_tensor_names or ()),
        native_outputs=bool(config.use_native_output_data),
        verify=config.verify,
        profiling_level=profiling[0],
        schedule=Schedule(config.num_inferences, config.duration, config.keep_num_outputs),
        timeout=config.timeout,
        queue_depth=(depth or _DEFAULT_QUEUE_DEPTH) if queued else None,
        streams=1 if config.synchronous and config.streams is None else config.streams,
    )
    return _add_provider(options, config)


def _join_platform_options(given: str | dict[str, str] | None) -> str | None:
    pairs = list(given.items()) if isinstance(given, dict) else []
    if isinstance(given, str):
        pairs = [part.partition(":")[::2] for part in given.split(";") if part.strip()]
    for key, value in pairs:
        if not key or not value or {":", ";"} & set(key) or ";" in value or "\0" in key + value:
            raise ArgumentError(
                f"platform_options has the entry {key!r}: {value!r}. Write them as "
                "'key:value;key:value', or as a dict with no ':' or ';' in its keys."
            )
    return ";".join(f"{key.strip()}:{value.strip()}" for key, value in pairs) or None


def _choose_perf_profile(config: ExecutionConfig, core: HtpDeviceCoreConfig) -> str | None:
    asked, on_core = (
        None if p == "no_user_input" else p for p in (config.perf_profile, core.perf_profile)
    )
    if asked == "custom" and not core.model_dump(exclude_none=True, exclude={"core_id"}):
        raise ArgumentError(
            "perf_profile 'custom' takes its settings from a core config, and there is none. Add "
            "device_custom_configs=[HtpDeviceConfig(cores=[HtpDeviceCoreConfig(...)])]."
        )
    if on_core == "invalid" or (asked and on_core and asked not in (on_core, "custom")):
        raise ArgumentError(
            f"perf_profile is '{on_core}' in HtpDeviceCoreConfig"
            f"{f', and {asked.value!r} in the call' if asked else ''}. Give one usable profile."
        )
    profile = on_core or asked
    return None if profile is None else profile.value


def _add_provider(options: RunOptions, config: ExecutionConfig) -> RunOptions:
    if config.provider is None:
        if config.provider_options:
            raise ArgumentError("provider_options are given without a provider. Add `provider`.")
        return options
    from qairt.api._providers.resolve import apply_provider

    backend, chip, engine = apply_provider(
        config.provider, config.provider_options, options.chip, options.engine
    )
    if options.backend not in (None, backend):
        raise ArgumentError(
            f"backend is {options.backend}, but the provider {config.provider!r} with these "
            f"options runs on {backend}. Leave `backend` out."
        )
    return replace(options, backend=backend, chip=chip, engine=engine)
