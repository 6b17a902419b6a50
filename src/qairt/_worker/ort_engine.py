"""The ONNX Runtime engine: runs ONNX on the CPU or on another execution provider."""

import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from .._protocol.messages import MICROSECONDS, EngineError, LoadResult, ProfileEvent, Tensor
from .._protocol.options import EngineOptions
from .._protocol.platforms import count_usable_cores
from .._protocol.scratch import make_scratch_folder
from . import ort_library as library
from .ort_library import CPU_PROVIDER, simplify_error

# Python's logging level, and ONNX Runtime's severity from that level up.
_SEVERITIES = {40: 3, 30: 2, 20: 1}
# The share of the cores that a profile uses, and whether idle threads spin.
_PERF_PROFILES = {
    "burst": (1, True),
    "sustained_high_performance": (1, True),
    "high_performance": (1, True),
    "balanced": (1, False),
    "low_balanced": (0.5, False),
    "high_power_saver": (0.5, False),
    "power_saver": (0.25, False),
    "low_power_saver": (0, False),
    "extreme_power_saver": (0, False),
}
# Fusions that fixed shapes make possible. Together they cost MiniLM 16% on the CPU.
_SLOW_ON_CPU = ("SkipLayerNormFusion", "MatMulAddFusion")
# How ONNX Runtime fails to prepare one 8-bit weight for two of its precise integer kernels.
_SHARED_WEIGHT = "Attempt to replace the existing tensor"
_CONTROL_FLOW = ("If", "Loop", "Scan")
_KERNEL_SUFFIX = "_kernel_time"


def _make_session_options(options: EngineOptions) -> Any:
    entries = {
        # The faster integer kernels overflow on x86 processors without VNNI.
        "session.x64quantprecision": "1",
        # Else a model with 4-bit weights would also get 8-bit activations, unasked.
        "session.qdq_matmulnbits_accuracy_level": "1",
        # External weights are mapped, and stay so unless kernels repack them.
        "session.disable_prepacking": str(int(options.use_mmap)),
    }
    threads, severity = options.threads, library.FATAL
    if options.log_level is not None:
        severity = next((s for level, s in _SEVERITIES.items() if options.log_level >= level), 0)
    if options.perf_profile in _PERF_PROFILES:
        share, spins = _PERF_PROFILES[options.perf_profile]
        threads = threads or max(int(count_usable_cores() * share), 1)
        entries["session.intra_op.allow_spinning"] = str(int(spins))
    if options.exact_quantization:
        entries["session.disable_quant_qdq"] = "1"
    if options.provider is not None:
        entries |= library.RECORD_ASSIGNMENT
    settings = library.make_settings(severity, entries)
    settings.intra_op_num_threads = threads
    if options.use_mmap:
        # The layout optimizer copies weights too.
        levels = library.import_onnxruntime().GraphOptimizationLevel
        settings.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
    for package in options.op_packages:
        settings.register_custom_ops_library(package.path)
    return settings


class OrtProgram:
    """An ONNX file, loaded in ONNX Runtime and ready to run."""

    def __init__(self, path: str, options: EngineOptions) -> None:
        start = perf_counter()
        self._ort = library.import_onnxruntime()
        self._path, self._options = path, options
        self._trace: _Trace | None = None
        self._warm = False
        self.traces = options.profiling_level == "detailed"
        self.report = LoadResult(0.0, _list_unapplied(options))
        self.session = self._open_session()
        self.output_names = [tensor.name for tensor in self.session.get_outputs()]
        self.report = self.report._replace(seconds=perf_counter() - start)
        self.optimized_graph = b""
        """With `traces`, on the CPU: the graph that really runs, whose names a profile has."""
        if self.traces and options.provider is None:
            self.optimized_graph = self._optimize()

    def _optimize(self) -> bytes:
        settings = _make_session_options(self._options)
        with make_scratch_folder() as folder:
            path = Path(folder, "optimized.onnx")
            settings.optimized_model_filepath = str(path)
            entry = "session.optimized_model_external_initializers_file_name"
            settings.add_session_config_entry(entry, "weights")
            try:
                self._open_on_cpu(settings)
            except Exception as error:
                raise EngineError(simplify_error(error)) from error
            return path.read_bytes()

    def _open_on_cpu(self, settings: Any) -> Any:
        options = {"enable_fallback": False, "disabled_optimizers": _SLOW_ON_CPU}
        try:
            return self._ort.InferenceSession(self._path, settings, [CPU_PROVIDER], **options)
        except Exception as error:
            if _SHARED_WEIGHT not in str(error):
                raise
        # Floats give the same result, from the same rounded values.
        settings.add_session_config_entry("session.disable_quant_qdq", "1")
        return self._ort.InferenceSession(self._path, settings, [CPU_PROVIDER], **options)

    def _open_session(self, trace_prefix: str | None = None) -> Any:
        ort, options = self._ort, self._options
        try:
            settings = _make_session_options(options)
            if trace_prefix is not None:
                settings.enable_profiling, settings.profile_file_prefix = True, trace_prefix
            if options.provider is None:
                return self._open_on_cpu(settings)
            from .ort_providers import attach

            ort.set_default_logger_severity(settings.log_severity_level)
            adapter = attach(settings, options.provider, dict(options.provider_options))
            session = ort.InferenceSession(self._path, settings, enable_fallback=False)
        except EngineError:
            raise
        except Exception as error:
            raise EngineError(simplify_error(error)) from error
        self.report = self.report._replace(
            adapter=adapter.name,
            software_adapter=adapter.software,
            cpu_nodes=tuple(name for name, _ in library.list_cpu_nodes(session)),
        )
        return session

    def run(self, feed: dict[str, Any], timeout: float | None = None) -> tuple[list[Any], float]:
        """Run once, and return the outputs and the seconds taken."""
        parts = self._options.batch_multiplier
        if parts == 1:
            return self._run_once(feed, timeout)
        import numpy as np

        pieces = {name: np.split(array, parts) for name, array in feed.items()}
        runs = [
            self._run_once({name: pieces[name][part] for name in feed}, timeout)
            for part in range(parts)
        ]
        outputs = [np.concatenate(same) for same in zip(*(run[0] for run in runs), strict=True)]
        return outputs, sum(run[1] for run in runs)

    def take_events(self) -> list[list[ProfileEvent]]:
        """Return the nodes' times in each traced `run` since the last call."""
        trace, self._trace = self._trace, None
        runs, parts = trace.finish() if trace else [], self._options.batch_multiplier
        return [
            [event for events in runs[start : start + parts] for event in events]
            for start in range(0, len(runs), parts)
        ]

    def run_on_bytes(
        self, tensors: Sequence[Tensor], data: Sequence[bytearray | memoryview]
    ) -> tuple[tuple[Tensor, ...], list[memoryview], float, Sequence[ProfileEvent]]:
        """Run for a request. Returns the outputs' forms and bytes, the seconds and the events."""
        import numpy as np

        feed = {
            tensor.name: np.frombuffer(blob, tensor.dtype).reshape(tensor.shape)
            for tensor, blob in zip(tensors, data, strict=True)
        }
        try:
            outputs, seconds = self.run(feed)
        finally:
            events = [event for run in self.take_events() for event in run]
        if any(array.dtype.hasobject for array in outputs):
            raise EngineError("string outputs can only be had from the local CPU backend")
        named = zip(self.output_names, outputs, strict=True)
        forms = tuple(Tensor(name, a.dtype.name, a.shape, a.nbytes) for name, a in named)
        flat = (np.ascontiguousarray(array).reshape(-1) for array in outputs)
        return forms, [array.view(np.uint8).data for array in flat], seconds, events

    def _run_once(self, feed: dict[str, Any], timeout: float | None) -> tuple[list[Any], float]:
        alarm = settings = None
        if timeout is not None:
            settings = self._ort.RunOptions()
            alarm = threading.Timer(timeout, setattr, (settings, "terminate", True))
            alarm.start()
        try:
            session = self._get_traced_session(feed) if self.traces else self.session
            start = perf_counter()
            outputs = session.run(self.output_names, feed, settings)
            return outputs, perf_counter() - start
        except Exception as error:
            if settings is not None and settings.terminate:
                raise EngineError(f"it took longer than the timeout of {timeout:g} s") from None
            raise EngineError(simplify_error(error)) from error
        finally:
            if alarm is not None:
                alarm.cancel()

    def _get_traced_session(self, feed: dict[str, Any]) -> Any:
        if self._trace is None:
            self._trace = _Trace(self._open_session, feed if self._warm else None)
            self._warm = True
        return self._trace.session


class _Trace:
    """A session that records a trace. It gives that only once, so each trace takes a new one."""

    def __init__(self, new_session: Callable[[str], Any], warm_up: dict[str, Any] | None) -> None:
        self._folder = make_scratch_folder()
        self.session = new_session(str(Path(self._folder.name, "trace")))
        self._warm_ups = 0 if warm_up is None else 1
        if warm_up is not None:
            self.session.run(None, warm_up)

    def finish(self) -> list[list[ProfileEvent]]:
        with self._folder:
            trace = json.loads(Path(self.session.end_profiling()).read_bytes())
        runs: list[list[ProfileEvent]] = [[]]
        starts: list[int] = []
        for event in trace:
            if event["name"] == "model_run":
                runs.append([])
                starts.clear()
            elif event["name"].endswith(_KERNEL_SUFFIX):
                node = event["name"].removesuffix(_KERNEL_SUFFIX)
                # A node is logged as it ends, after the nodes of its subgraphs, which it includes.
                while (
                    event["args"]["op_name"] in _CONTROL_FLOW
                    and starts
                    and starts[-1] >= event["ts"]
                ):
                    del starts[-1], runs[-1][-1]
                starts.append(event["ts"])
                runs[-1].append(ProfileEvent("node", event["dur"], MICROSECONDS, node))
        return runs[self._warm_ups : -1]


def _list_unapplied(options: EngineOptions) -> dict[str, str]:
    hints = {
        "context_priority": options.context_priority != "normal",
        "memory_limit_hint": options.memory_limit_hint,
        "is_persistent_binary": options.persistent_binary,
        "shared_spill_fill_mb": options.shared_spill_fill_mb,
        "memory_custom_config": options.shared_buffers,
    }
    return {name: "ONNX Runtime has no such setting" for name, given in hints.items() if given}
