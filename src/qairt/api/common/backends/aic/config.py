"""Options of the AIC backend, and their backend-extension JSON."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from qairt._core.errors import cite, warn
from qairt.api.common.backends._base import ConfigHelper, JsonSection

__all__ = ["AicCompilerConfig", "AicConfigHelper", "AicRuntimeConfig"]

# Qualcomm documents these fields, but not how their JSON keys are spelt.
_KEY_UNPUBLISHED = frozenset(
    {
        "buffer_dealloc_delay",
        "cluster_sizes",
        "combine_inputs",
        "combine_outputs",
        "compile_threads",
        "crc_stride",
        "direct_api",
        "do_host_preproc",
        "enable_debug",
        "overlap_split_factor",
        "pmu_recipe_opt",
        "size_split_granularity",
    }
)


class AicCompilerConfig(JsonSection):
    """How a model is compiled for AIC. None leaves the compiler's default."""

    _KEY_PREFIX: ClassVar[str] = "compiler_"

    buffer_dealloc_delay: NonNegativeInt = 2
    cluster_sizes: str = "1 2 0"
    combine_inputs: bool = True
    combine_outputs: bool = True
    compilation_target: str = "hardware"
    compile_threads: PositiveInt = 2
    convert_to_fp16: bool = Field(default=True, serialization_alias="convert_to_FP16")
    crc_stride: PositiveInt = 256
    direct_api: bool = True
    do_ddr_to_multicast: bool = Field(default=True, serialization_alias="do_DDR_to_multicast")
    do_host_preproc: bool = True
    enable_debug: bool = True
    enable_depth_first: bool = True
    graph_names: list[str] | None = Field(default=None, exclude=True)
    """The graphs that the options are for; by default, all."""
    hardware_version: str | None = None
    max_out_channel_split: str | None = None
    mdp_load_partition_config: str | None = None
    mxfp6_matmul_weights: bool | None = None
    num_of_cores: PositiveInt | None = None
    overlap_split_factor: PositiveInt | None = None
    perf_warnings: bool | None = Field(default=None, serialization_alias="perfWarnings")
    pmu_recipe_opt: str | None = None
    print_perf_metrics: bool | None = Field(default=None, serialization_alias="printPerfMetrics")
    retained_state: bool | None = None
    size_split_granularity: PositiveInt | None = None
    stat_level: NonNegativeInt | None = None
    stats_batch_size: PositiveInt | None = None


class AicRuntimeConfig(JsonSection):
    """How a model runs on AIC. None leaves the backend's default."""

    _KEY_PREFIX: ClassVar[str] = "runtime_"

    device_ids: list[NonNegativeInt] | None = None
    num_activations: PositiveInt | None = None


class AicConfigHelper(ConfigHelper):
    """Turns AIC configs into the JSON that Qualcomm's tools read."""

    _BACKEND = "AIC"
    _CONFIGS = (AicCompilerConfig, AicRuntimeConfig)

    @staticmethod
    def to_backend_extension_dict(
        compiler_config: AicCompilerConfig | None = None,
        runtime_config: AicRuntimeConfig | None = None,
        graph_names: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Write the configs as one flat object, which is empty when there is nothing to set."""
        options: dict[str, Any] = {}
        if compiler_config is not None:
            graph_names = compiler_config.graph_names or graph_names
            options |= compiler_config._as_json(_KEY_UNPUBLISHED - compiler_config.model_fields_set)
            if guessed := sorted(_KEY_UNPUBLISHED & compiler_config.model_fields_set):
                warn(
                    f"Qualcomm does not publish the JSON keys of {cite(guessed)}, so they are "
                    "written as compiler_<field>, which the backend may ignore. If your SDK's "
                    "manual spells them otherwise, give them in AicCompilerConfig.extra_options."
                )
        if runtime_config is not None:
            options |= runtime_config._as_json()
        return {"graph_names": list(graph_names), **options} if options and graph_names else options
