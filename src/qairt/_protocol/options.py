"""The options that reach an engine. They are plain values, so that they travel as JSON.

They are no dataclasses, since importing that module is a third of a worker's start in Python.
"""

import enum
from typing import NamedTuple


class FileFormat(enum.Enum):
    """What an engine loads. The value is the name of such a file in a cache entry."""

    BINARY = "model.bin"
    DLC = "model.dlc"
    ONNX = "model.onnx"


class OpPackage(NamedTuple):
    """A library of custom operators."""

    path: str
    interface_provider: str
    target: str | None = None


class GraphOptions(NamedTuple):
    """HTP settings of one graph, applied when it is prepared. None leaves the default."""

    name: str
    vtcm_mb: int | None = None
    optimization_level: int | None = None
    hvx_threads: int | None = None
    fp16_relaxed_precision: bool | None = None
    dlbc: bool | None = None


class EngineOptions(NamedTuple):
    """How an engine compiles, loads and runs. A backend gets only what is not the default."""

    library: str | None = None
    """A backend library to use in place of the backend's usual one."""
    batch_multiplier: int = 1
    profiling_level: str | None = None
    """"basic", "detailed" or "linting"."""
    optrace: bool = False
    log_level: int | None = None
    """A level of Python's `logging`."""
    use_mmap: bool = False
    op_packages: tuple[OpPackage, ...] = ()
    platform_options: str | None = None

    perf_profile: str | None = None
    rpc_control_latency: int | None = None
    rpc_polling_time: int | None = None
    device_id: int = 0
    core_id: int = 0
    signed_pd: bool = False
    shared_buffers: bool = False

    graphs: tuple[GraphOptions, ...] = ()
    weight_sharing: bool = False
    enable_graphs: tuple[str, ...] = ()
    context_priority: str = "normal"
    memory_limit_hint: int = 0
    persistent_binary: bool = False
    shared_spill_fill_mb: int = 0

    provider: str | None = None
    """For ONNX programs: the long name of an execution provider; None is the CPU's."""
    provider_options: tuple[tuple[str, str], ...] = ()
    threads: int = 0
    """Threads of one CPU inference; 0 lets ONNX Runtime choose."""
    exact_quantization: bool = False
    """Compute a quantized ONNX graph as written, without fusing it into integer kernels."""

    extension: str | None = None
    """Backend-extension JSON, for options that only the SDK's own tools can apply."""
    stream: int = 0
    """Sessions with different numbers run in different workers, and so at the same time."""
    host_cores: tuple[int, ...] = ()
    """The only cores that a local worker may use; empty is all."""

    @property
    def backend_settings(self) -> tuple[object, ...]:
        """What a QNN backend takes once, for everything that it then loads."""
        return (self.platform_options, self.signed_pd, self.device_id, self.op_packages)
