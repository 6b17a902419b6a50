"""Runs PyTorch's exporters quietly, explains their failures, and verifies what they give."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from qairt._core.errors import ArgumentError, QairtError, UnsupportedError, cite, warn
from qairt._core.metrics import measure_sqnr
from qairt._core.tensors import format_shape, to_numpy
from qairt._frontends.pytorch.modules import INNER
from qairt._graph.evaluation import EvaluationError, run_on_cpu
from qairt._graph.graphs import get_inputs, get_name, is_random

# Both sides compute in float32, in another order. Deep networks reach 80 dB or more.
_LEAST_DB = 50.0
_ROUNDING = 1e-6
_MAX_LINES, _MAX_WIDTH = 3, 300
# Frames of PyTorch, of this package and of Python itself, which say nothing of the user's code.
_LIBRARIES = (
    "<",
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[2]),
    str(Path(ir.__file__).parent.with_name("onnx")),
    contextlib.__file__,
)


@contextlib.contextmanager
def explain_failure(action: str, remedy: str) -> Iterator[None]:
    """Turn the pages that PyTorch prints and raises into a few lines. `action` follows "Cannot"."""
    loggers = [logging.getLogger(name) for name in ("torch", "torch.onnx", "torch.export")]
    levels = [logger.level for logger in loggers]
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        # No exporter takes that path, on which an encoder gives zeros for its padding.
        torch.backends.mha.set_fastpath_enabled(False)
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    except (QairtError, MemoryError):
        raise
    except Exception as error:  # noqa: BLE001 - the user's own code may raise anything.
        raise UnsupportedError(f"Cannot {action}: {_summarize(error)}\n{remedy}") from None
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _summarize(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    paragraph = str(error).strip().split("\n\n")[0].splitlines()[:_MAX_LINES]
    lines = [f"{type(error).__name__}: " + " ".join(line[:_MAX_WIDTH] for line in paragraph)]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    lines += (f"  at {frame.filename}:{frame.lineno}: {frame.line}" for frame in own[-1:])
    return "\n".join(lines)


def translate(program: torch.export.ExportedProgram, origin: str) -> ir.Model:
    """Turn an exported program into ONNX. Conversion folds it, and keeps the modules' names."""
    remedy = "Replace that operation in the module."
    # With gradients, attention takes another kernel, whose strides do not fit the traced views.
    with explain_failure(f"translate {origin} to ONNX", remedy), torch.no_grad():
        result = torch.onnx.export(program, dynamo=True, optimize=False, verbose=False)
    assert result is not None
    assert result.exported_program is not None
    signature = result.exported_program.graph_signature
    if changed := [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]:
        names = (name.removeprefix(f"{INNER}.") for name in changed)
        raise ArgumentError(
            f"{origin} changes {cite(names)} on each call, and a model keeps nothing between "
            "calls. Export it after `eval()`. Pass other state in and return it, for `map(state=)`."
        )
    model: ir.Model = result.model
    for index, value in enumerate(model.graph.inputs):
        if value.name in signature.user_inputs_to_mutate.values():
            warn(
                f"{origin} writes into its input {index}, and the model leaves its inputs as they "
                "are. If you need the new values, have `forward` return them."
            )
    weights = model.graph.initializers.values()
    if any(value.dtype == ir.DataType.BFLOAT16 for value in (*model.graph.inputs, *weights)):
        raise UnsupportedError(
            f"{origin} computes in bfloat16, which neither the NPU nor the CPU backend has. "
            "Export it after `float()`, or pass the module itself."
        )
    for node in model.graph:
        # A constant that is cast like the data would count as computed from it.
        if node.op_type == "CastLike" and (dtype := get_inputs(node)[1].dtype):
            node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", dtype)
            node.resize_inputs(1)
    return model


def verify(
    model: ir.Model, inputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], origin: str
) -> None:
    """Refuse a graph that does not give what PyTorch gave for these inputs."""
    graph = model.graph
    random = [node for node in graph.all_nodes() if is_random(node)]
    if dropouts := [get_name(node) for node in random if node.op_type == "Dropout"]:
        raise ArgumentError(
            f"{origin} drops values at random in {cite(dropouts)}, as in training. Export it "
            "after `eval()`, and pass `training=self.training` to functional dropout."
        )
    feed = {get_name(value): to_numpy(x) for value, x in zip(graph.inputs, inputs, strict=True)}
    shapes = ", ".join(format_shape(array.shape) for array in feed.values())
    try:
        (actual,) = run_on_cpu(model, [feed])
    except EvaluationError as error:
        raise UnsupportedError(
            f"ONNX Runtime cannot run the export of {origin} on inputs of {shapes}: {error}\n"
            "Replace that operation in the module, or convert it for one shape at a time."
        ) from None
    for value, tensor in zip(graph.outputs, expected, strict=True):
        wanted, given = to_numpy(tensor), actual[get_name(value)]
        if wanted.shape != given.shape and not random:
            found = f"the shape {list(given.shape)} for {list(wanted.shape)}"
        elif random or np.allclose(wanted, given, 0, _ROUNDING, equal_nan=True):
            continue
        elif (reached := measure_sqnr(wanted, given)) < _LEAST_DB:
            found = f"an SQNR of {reached:.0f} dB, where {_LEAST_DB:.0f} is expected"
        else:
            continue
        raise UnsupportedError(
            f"The export of {origin} differs from PyTorch: its output {value.name!r} has {found}, "
            f"on inputs of {shapes}. Look for code that acts otherwise when exported, such as a "
            "branch on an open size, or Python's own random numbers or counters, and report it to "
            "PyTorch if there is none."
        )
