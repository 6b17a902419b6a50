"""Qualcomm's compiler, driven through a worker: lowering, finalizing and reading its files."""

import contextlib
import gc
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from qairt._compiler.artifact import AnyModel
from qairt._compiler.lower.budget import Budget, ModelSize
from qairt._compiler.request import CompileOptions
from qairt._compiler.source import Source
from qairt._core.digests import make_stamp
from qairt._core.errors import (
    ArgumentError,
    CompileError,
    CompilerFailedError,
    ExecutionError,
    UnsupportedError,
    WorkerLostError,
    cite,
)
from qairt._core.tensors import format_shape
from qairt._protocol import messages
from qairt._protocol.messages import Description, Dlc, Libraries, LowerResult
from qairt._protocol.options import FileFormat
from qairt._protocol.platforms import name_library
from qairt._targets import libraries as installed
from qairt._targets.local import LOCAL, find_local_libraries
from qairt._targets.process import ProcessChannel
from qairt._targets.worker import Worker
from qairt._worker.process import return_freed_memory

_MAX_TENSOR_BYTES = (1 << 32) - 1
_READING_SECONDS = 120.0
# A worker keeps the memory that it has used. Past this size, that costs more than a new start.
_LARGE_BYTES = 150 << 20
_Reply = TypeVar("_Reply", LowerResult, Description)


def require_compilable(model: AnyModel, options: CompileOptions) -> None:
    """Refuse a model or a DLC whose inputs and outputs alone show that it cannot be compiled."""
    if isinstance(model, Source):
        _require_sizes(model)
    tensors = (t for graph in model.graphs.values() for t in (*graph.inputs, *graph.outputs))
    floats = not model.quantized and any(tensor.dtype.kind == "f" for tensor in tensors)
    if floats and options.backend.per_chip and options.chip.fp16 is False:
        if isinstance(model, Source) and (kept := explain_kept_floats(model)):
            raise UnsupportedError(
                f"Cannot compile {model.name!r} for {options.chip}. This chip has no floating "
                f"point. {kept}"
            )
        what, whose = ("", "the") if isinstance(model, Source) else ("the DLC ", "the ONNX")
        raise UnsupportedError(
            f"Cannot compile {what}{model.name!r} for {options.chip}. This chip has no floating "
            f"point: quantize {whose} model with `qairt.convert(..., calibration_config=...)`."
        )


def explain_kept_floats(source: Source) -> str | None:
    """Say why a model that went through the quantizer is still a float model, and what to do."""
    if "float_nodes" not in source.report:
        return None
    return (
        "Quantizing left the whole model in floats, since its nodes need exact values, are "
        f"branches, or have float encodings: {cite(source.report['float_nodes'])}. Give the model "
        "whole numbers, choose a newer chip, or run it with backend='CPU'."
    )


def _require_sizes(source: Source) -> None:
    inputs = source.spec.inputs
    if unfixed := [tensor for tensor in inputs if not tensor.is_fixed]:
        symbols = dict.fromkeys(s for t in unfixed for s in t.shape or () if isinstance(s, str))
        example = f"define_symbol={[(symbol, 1) for symbol in symbols]}" if symbols else "batch"
        found = ", ".join(f"{tensor.name!r} {format_shape(tensor.shape)}" for tensor in unfixed)
        raise ArgumentError(
            f"Cannot compile {source.name!r}: the NPU needs fixed shapes, but these inputs have "
            f"open dimensions: {found}. Fix them in `convert` with {example} or "
            "input_tensor_config, pass `shapes=` to `compile`, or call the model, which compiles "
            "for the shapes that it is given."
        )
    for tensor in inputs:
        if tensor.nbytes > _MAX_TENSOR_BYTES:
            raise ArgumentError(
                f"Input {tensor} has {tensor.nbytes} bytes, and a QNN tensor holds less than 4 GB. "
                "Use a smaller batch."
            )


def describe(path: Path, format: FileFormat) -> Description:
    """Read a binary's or a DLC's own account of itself."""
    system = installed.find_system_library()
    worker = LOCAL.get_helper("describe", system)
    request = messages.Describe(format, str(path), str(system))
    try:
        return worker.request(request, Description, "read it", timeout=_READING_SECONDS)[0]
    finally:
        worker.stop_when_idle()


def collect_graphs() -> None:
    """Free the graphs that are done with. Each refers to itself, so its weights would stay."""
    gc.collect()
    return_freed_memory()


def _measure_graph(source: Source, graph: bytes) -> ModelSize:
    import onnx

    body = onnx.load_from_string(graph).graph
    shapes = (value.type.tensor_type.shape for value in (*body.value_info, *body.output))
    return ModelSize(
        len(graph) + sum(path.stat().st_size for path in source.companions),
        len(body.node),
        sum(math.prod(size.dim_value for size in shape.dim) for shape in shapes),
    )


def _measure_dlcs(dlcs: Sequence[Dlc]) -> ModelSize:
    paths = [Path(dlc.path) for dlc in dlcs]
    described = [describe(path, FileFormat.DLC) for path in paths]
    return ModelSize(
        sum(path.stat().st_size for path in paths),
        sum(len(graph.nodes or ()) for dlc in described for graph in dlc.graphs),
        sum(dlc.elements for dlc in described),
    )


class Toolchain:
    """Qualcomm's compiler for one chip and backend, in two workers."""

    def __init__(self, options: CompileOptions) -> None:
        self._options = options
        self._on_htp = options.backend.per_chip
        self._soc_model = options.chip.soc_model if self._on_htp else None
        if self._on_htp:
            options.chip.require_htp()
            if not LOCAL.can_compile_for(options.chip):
                raise UnsupportedError(
                    f"Cannot compile for {options.chip} on this {LOCAL.find_default_chip()}: on a "
                    "Snapdragon, Qualcomm's compiler builds only for that chip. Leave soc_details "
                    "out. For other chips, and for estimates and tuning, use an x86 machine."
                )

    @property
    def key(self) -> object:
        """Stands for the libraries in a cache key; the wheel's version is in every key."""
        library = Path(self._libraries.backend)
        wheel = installed.find_wheel()
        in_wheel = wheel is not None and library.parent == wheel.folder
        others = [Path(package.path) for package in self._options.engine.op_packages]
        others += [] if in_wheel else [library]
        return library.name, [(str(path), make_stamp(path.stat())) for path in others]

    @property
    def _libraries(self) -> Libraries:
        options = self._options
        return find_local_libraries(options.backend, options.engine.library, options.sdk_root)

    @property
    def _lowerer(self) -> Worker:
        return LOCAL.get_helper("lower", self._soc_model)

    @property
    def _finalizer(self) -> Worker:
        # Not the lowerer: each of ONNX Runtime's sessions frees state that the library has once.
        settings = self._options.engine.backend_settings
        return LOCAL.get_helper("finalize", self._libraries, self._soc_model, settings)

    def start(self) -> None:
        """Let the worker load ONNX Runtime while the host rewrites the graph."""
        self._lowerer.prefetch(messages.Identify())

    def lower(self, source: Source, graph: bytes, folder: Path) -> LowerResult:
        """Write a DLC into `folder`."""
        # Other backends judge the nodes when they compose the DLC.
        wheel = installed.require_wheel().folder
        provider = {
            "backend_path": str(wheel / name_library("Htp" if self._on_htp else "Ir")),
            "offload_graph_io_quantization": "0",
            "enable_block_quant_weight_optimization": "1",
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": str(folder),
            "qnn_ir_backend_path": str(wheel / name_library("Ir")),
        }
        if self._on_htp:
            provider["soc_model"] = str(self._soc_model)
            # The next worker starts on the core that the host is about to leave idle.
            self._finalizer.prefetch(messages.Identify(self._libraries.backend))
        request = messages.Lower(str(source.path.parent), str(folder), provider)
        return self._ask(
            self._lowerer,
            request,
            LowerResult,
            source.name,
            lambda: _measure_graph(source, graph),
            graph,
        )

    def finalize(self, dlcs: Sequence[Dlc], name: str, path: Path) -> Description:
        """Write the DLCs' graphs as one context binary, and describe it."""
        options, libraries = self._options, self._libraries
        if options.engine.extension is not None or options.backend_binary is not None:
            from qairt._compiler.lower.sdk_tools import generate_binary

            own_names = {
                dlc.graph_name: describe(Path(dlc.path), FileFormat.DLC).graphs[0].name
                for dlc in dlcs
                if dlc.graph_name is not None
            }
            generate_binary(dlcs, own_names, options, Path(libraries.backend), path)
            return describe(path, FileFormat.BINARY)
        engine = options.engine._replace(enable_graphs=())
        request = messages.Compile(tuple(dlcs), libraries, self._soc_model, engine, str(path))
        size = sum(Path(dlc.path).stat().st_size for dlc in dlcs)
        if is_large := options.saves_memory or size > _LARGE_BYTES:
            self._lowerer.stop()
            collect_graphs()
        binary = self._ask(self._finalizer, request, Description, name, lambda: _measure_dlcs(dlcs))
        if is_large:
            self._finalizer.stop()
        return binary

    def _ask(
        self,
        worker: Worker,
        request: messages.Request,
        expected: type[_Reply],
        name: str,
        measure: Callable[[], ModelSize],
        *blobs: bytes,
    ) -> _Reply:
        action = f"compile {name!r} for {self._options.backend} of {self._options.chip}"
        budget = Budget(action, measure)

        def attempt() -> _Reply:
            with worker.lock:
                channel = worker.start()
                assert isinstance(channel, ProcessChannel)
                with channel.watch(budget.check):
                    return worker.request(request, expected, action, blobs)[0]

        try:
            if worker.has_answered:
                # Qualcomm's compiler keeps state between graphs, which may be what crashed it.
                with contextlib.suppress(WorkerLostError):
                    return attempt()
            return attempt()
        except CompileError:
            worker.stop()
            raise
        except ExecutionError as error:
            # What failed may have left the compiler in any state.
            worker.stop()
            raise CompilerFailedError(str(error)) from error
        finally:
            worker.forward_log(self._options.engine.log_level)
            worker.stop_when_idle()
