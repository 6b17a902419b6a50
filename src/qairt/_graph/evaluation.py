"""Runs a graph on the CPU, to see what its tensors hold."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qairt._core.tensors import Array, Values
from qairt._graph.graphs import get_shape, save_model
from qairt._protocol.scratch import make_scratch_folder

CpuSession = Callable[[Values], dict[str, Array]]


class EvaluationError(Exception):
    """ONNX Runtime's CPU provider could not load or run a graph."""


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no public class.
        raise EvaluationError(str(error)) from error


def start_session(
    model: Path | bytes, optimize: bool, settings: Mapping[str, str] | None = None
) -> CpuSession:
    """Load a saved model. `settings` are ONNX Runtime's `session.` entries."""
    import onnxruntime

    options: Any = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Several sessions may take turns, and idle threads would spin in each other's way.
    for key, value in {"intra_op.allow_spinning": "0", **(settings or {})}.items():
        options.add_session_config_entry(f"session.{key}", value)
    with _translate_errors():
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    wanted = [tensor.name for tensor in session.get_inputs()]

    def run(sample: Values) -> dict[str, Array]:
        feed = {name: sample[name] for name in wanted}
        with _translate_errors():
            return dict(zip(names, session.run(names, feed), strict=True))

    return run


@contextlib.contextmanager
def open_on_cpu(
    model: ir.Model, tensors: Sequence[str] = (), optimize: bool = False
) -> Iterator[CpuSession]:
    """Open a session that gives the outputs and the named tensors, by default as written."""
    values, outputs = ir.convenience.create_value_mapping(model.graph), model.graph.outputs
    extra = [values[name] for name in tensors if not values[name].is_graph_output()]
    with make_scratch_folder() as folder:
        outputs.extend(extra)
        try:
            save_model(model, path := Path(folder, "model.onnx"))
        finally:
            for _ in extra:
                outputs.pop()
        yield start_session(path, optimize)


def run_on_cpu(
    model: ir.Model, samples: Iterable[Values], tensors: Sequence[str] = (), optimize: bool = False
) -> Iterator[dict[str, Array]]:
    with open_on_cpu(model, tensors, optimize) as run:
        yield from map(run, samples)


def fit_input(array: Array, value: ir.Value) -> Array:
    """Give a sample the type and the shape of an input, which repairs may have changed."""
    array = np.asarray(array, value.dtype.numpy() if value.dtype else None)
    shape = get_shape(value)
    return array if shape is None else array.reshape(shape)


def find_peak(array: Array) -> float:
    """Find the largest magnitude, NaN aside."""
    if array.size == 0:
        return 0.0
    return float(np.nan_to_num(np.fmax.reduce(np.abs(array), axis=None), posinf=np.inf))
