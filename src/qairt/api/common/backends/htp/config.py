"""HTP's graph, device, context and memory options. A field left at None keeps HTP's default."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, PrivateAttr

from qairt._core.errors import ArgumentError
from qairt._formats.backend_json import JSON_KEYS, OTHER_SPELLINGS, make_htp_entry
from qairt.api._base import ANY_CASE, AISWBaseModel
from qairt.api.common.backends._base import ConfigHelper
from qairt.api.configs.common import DspArchitecture, PerfProfile

__all__ = [
    "HtpConfigHelper",
    "HtpContextConfig",
    "HtpDeviceConfig",
    "HtpDeviceCoreConfig",
    "HtpGraphConfig",
    "HtpGroupContextConfig",
    "HtpMemoryConfig",
    "PerfProfile",
]


class _HtpConfig(AISWBaseModel):
    _extras: dict[str, Any] = PrivateAttr(default_factory=dict)
    """Keys of the JSON that this config was read from and that no field stands for."""

    @classmethod
    def _from_json(cls, entry: Mapping[str, Any]) -> Self:
        names = {JSON_KEYS.get(name, name): name for name in cls.model_fields}
        names |= {name: name for name in cls.model_fields}
        fields: dict[str, Any] = {}
        extras = {}
        for key, value in entry.items():
            name = names.get(OTHER_SPELLINGS.get(key, key))
            if name is None:
                extras[key] = value
            elif str(fields.setdefault(name, value)) != str(value):
                raise ArgumentError(
                    f"{key!r} is {value!r}, but another spelling of that key says "
                    f"{fields[name]!r}. Keep one of the two."
                )
        if "cores" in fields:
            cores = _list_objects(fields["cores"], "cores")
            fields["cores"] = [HtpDeviceCoreConfig._from_json(core) for core in cores]
        config = cls(**fields)
        config._extras = extras
        return config

    def _to_json(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json")
        if isinstance(self, HtpDeviceConfig):
            fields["cores"] = [core._to_json() for core in self.cores or ()]
        return make_htp_entry(**fields) | self._extras


class HtpGraphConfig(_HtpConfig):
    """How one graph is prepared. A context binary has these values fixed in it."""

    name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
    vtcm_size_in_mb: NonNegativeInt | None = None
    """The NPU's own memory that the graph may use; 0 is all that the chip has."""
    optimization_type: Annotated[int, Field(ge=1, le=3)] | None = None
    """1 prepares fastest, 3 optimizes most."""
    hvx_threads: NonNegativeInt | None = None
    fp16_relaxed_precision: bool | None = None
    dlbc: bool | None = None
    """Compress activations on their way to and from main memory."""
    num_cores: PositiveInt | None = None


class HtpDeviceCoreConfig(_HtpConfig):
    """The power settings of one NPU core."""

    core_id: NonNegativeInt | None = None
    perf_profile: PerfProfile | None = None
    rpc_control_latency: NonNegativeInt | None = None
    """Microseconds that the CPU may take to wake for a reply."""
    rpc_polling_time: Annotated[int, Field(ge=0, le=9999)] | None = None
    """Microseconds that the CPU polls for a reply before it sleeps."""


class HtpDeviceConfig(_HtpConfig):
    """The chip, and how it is opened."""

    device_id: NonNegativeInt | None = None
    soc_model: NonNegativeInt | None = None
    dsp_arch: DspArchitecture | None = None
    pd_session: Annotated[Literal["unsigned", "signed"] | None, ANY_CASE] = None
    profiling_level: Annotated[Literal["basic", "detailed", "linting"] | None, ANY_CASE] = None
    """The level that `profiling_level="backend"` stands for."""
    cores: list[HtpDeviceCoreConfig] | None = None


class HtpContextConfig(_HtpConfig):
    """Options of the context that holds a model's graphs."""

    weight_sharing_enabled: bool | None = None
    """Store once the weights that several graphs have in common."""
    extended_udma: bool | None = None
    lora_weight_sharing: bool | None = None
    reused_io_limit_mb: NonNegativeInt | None = None


class HtpMemoryConfig(_HtpConfig):
    """Where a graph's inputs and outputs live."""

    mem_type: Annotated[Literal["shared_buffer"] | None, ANY_CASE] = None


class HtpGroupContextConfig(_HtpConfig):
    """Options of several contexts that are loaded together."""

    share_resources: bool | None = None


_SECTIONS: dict[str, type[_HtpConfig]] = {
    "graphs": HtpGraphConfig,
    "devices": HtpDeviceConfig,
    "context": HtpContextConfig,
    "memory": HtpMemoryConfig,
    "groupContext": HtpGroupContextConfig,
}


class HtpConfigHelper(ConfigHelper):
    """Converts between the config classes and HTP's backend-extension JSON."""

    _BACKEND = "HTP"
    _CONFIGS = (*_SECTIONS.values(), HtpDeviceCoreConfig)

    @classmethod
    def from_backend_extension_dict(
        cls, backend_ext: Mapping[str, Any]
    ) -> tuple[
        list[HtpContextConfig],
        list[HtpGraphConfig],
        list[HtpDeviceConfig],
        HtpMemoryConfig | None,
        HtpGroupContextConfig | None,
        dict[str, Any],
    ]:
        """Read contexts, graphs, devices, memory, group context, and the unrecognised sections.

        Unrecognised keys of a known section are kept in the config's `_extras`.
        """
        if not isinstance(backend_ext, Mapping):
            raise ArgumentError(
                f"backend_ext is {backend_ext!r:.60}. Expected a dict of sections; for a file, use "
                "CompileConfig.from_backend_extensions."
            )

        def list_section(name: str) -> list[Mapping[str, Any]]:
            return _list_objects(backend_ext.get(name), name)

        def read_single(name: str) -> Any:
            if len(entries := list_section(name)) > 1:
                raise ArgumentError(f"{name!r} is a list of several objects. Expected one object.")
            return _SECTIONS[name]._from_json(entries[0]) if entries else None

        graphs = [one for entry in list_section("graphs") for one in _split_by_graph(entry)]
        return (
            [HtpContextConfig._from_json(entry) for entry in list_section("context")],
            [HtpGraphConfig._from_json(entry) for entry in graphs],
            [HtpDeviceConfig._from_json(entry) for entry in list_section("devices")],
            read_single("memory"),
            read_single("groupContext"),
            {name: content for name, content in backend_ext.items() if name not in _SECTIONS},
        )

    @classmethod
    def to_backend_extension_dict(
        cls,
        context_configs: Sequence[HtpContextConfig] | None = None,
        graph_configs: Sequence[HtpGraphConfig] | None = None,
        device_configs: Sequence[HtpDeviceConfig] | None = None,
        memory_config: HtpMemoryConfig | None = None,
        group_context_config: HtpGroupContextConfig | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Write the JSON for what `from_backend_extension_dict` gives, taken in the same order."""
        sections = {
            "graphs": [config._to_json() for config in graph_configs or ()],
            "devices": [config._to_json() for config in device_configs or ()],
            "context": [config._to_json() for config in context_configs or ()],
            "memory": memory_config and memory_config._to_json(),
            "groupContext": group_context_config and group_context_config._to_json(),
        }
        return {name: section for name, section in sections.items() if section} | dict(extras or {})


def _list_objects(section: object, name: str) -> list[Mapping[str, Any]]:
    """List a section's objects. Older SDKs wrote one object where newer ones write a list."""
    if section is None or section == {}:
        return []
    entries: Sequence[Any] = section if isinstance(section, list | tuple) else [section]
    for entry in entries:
        if not isinstance(entry, Mapping):
            raise ArgumentError(
                f"{name!r} holds {entry!r:.60}. Expected an object, or a list of objects."
            )
    return [{str(key): value for key, value in entry.items()} for entry in entries]


def _split_by_graph(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if "name" in entry and "graph_names" not in entry:
        return [entry]
    names = entry.get("graph_names")
    if not names:
        raise ArgumentError(
            "An entry of 'graphs' has no 'graph_names', so it would apply to nothing. "
            "List the graphs that it is for; `qairt inspect` shows a model's."
        )
    names = names if isinstance(names, list | tuple) else [names]
    return [{**entry, "graph_names": name} for name in names]
