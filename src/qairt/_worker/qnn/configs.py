"""Turns `EngineOptions` into QNN's config arrays. Only what differs from a default is sent."""

from collections.abc import Collection

from ..._protocol.options import EngineOptions, GraphOptions
from .abi import Configs

_PRIORITIES = {"low": 0, "normal": 100, "normal_high": 150, "high": 200}
SHARED_SPILL_FILL = "shared_spill_fill_mb"


def configure_backend(options: EngineOptions) -> Configs:
    configs = Configs()
    if options.platform_options is not None:
        configs.add(2, "Q", configs.keep(options.platform_options.encode()))
    return configs


def configure_device(soc_model: int | None, options: EngineOptions) -> Configs:
    configs = Configs()
    if soc_model is not None:
        configs.add_custom(0, "I", soc_model)
    if options.signed_pd:
        configs.add_custom(2, "I?", options.device_id, True)
    return configs


def list_context_hints(options: EngineOptions) -> dict[str, tuple[int, int]]:
    """The hints that are set, by the user's name for them: the option and its value."""
    hints = {}
    if options.context_priority != "normal":
        hints["context_priority"] = (1, _PRIORITIES[options.context_priority])
    if options.memory_limit_hint:
        hints["memory_limit_hint"] = (6, options.memory_limit_hint)
    if options.persistent_binary:
        hints["is_persistent_binary"] = (7, 1)
    if options.shared_spill_fill_mb:
        hints[SHARED_SPILL_FILL] = (2, options.shared_spill_fill_mb << 20)
    return hints


def configure_context(
    options: EngineOptions, hints: Collection[str] = (), spill_group: int = 0
) -> Configs:
    """Configure a context. `spill_group` is the first of the group to join; 0 starts one."""
    configs = Configs()
    for name in hints:
        option, value = list_context_hints(options)[name]
        if name == SHARED_SPILL_FILL:
            configs.add_custom(option, "QQ", spill_group, value)
        else:
            configs.add(option, "Q", value)
    if options.enable_graphs:
        names = [configs.keep(name.encode()) for name in options.enable_graphs]
        configs.add(5, "Q", configs.keep_pointers(names))
    if options.weight_sharing:
        configs.add_custom(1, "?", True)
    return configs


def configure_graph(graph: GraphOptions) -> Configs:
    configs = Configs()
    if graph.optimization_level is not None:
        configs.add_custom(1, "If", 3, graph.optimization_level)
    if graph.dlbc:
        configs.add_custom(1, "If", 4, 1)
    if graph.fp16_relaxed_precision is not None:
        configs.add_custom(2, "I", graph.fp16_relaxed_precision)
    if graph.vtcm_mb is not None:
        configs.add_custom(3, "I", graph.vtcm_mb)
    if graph.hvx_threads is not None:
        configs.add_custom(6, "Q", graph.hvx_threads)
    return configs
