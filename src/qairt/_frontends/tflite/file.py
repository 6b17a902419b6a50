"""The front end for a .tflite file, which is verified against LiteRT's own interpreter."""

import struct
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qairt._core.digests import digest_bytes, digest_file
from qairt._core.errors import ArgumentError, QairtError, UnsupportedError
from qairt._core.metrics import measure_sqnr
from qairt._core.tensors import Array
from qairt._frontends.interface import Examples, Frontend

if TYPE_CHECKING:
    import onnx_ir as ir

# Floats differ only in their order of summing. Integers are rounded otherwise in every layer, and a
# wrong translation leaves nothing of the signal.
_FLOAT_DB, _INTEGER_DB = 50.0, 6.0
_BEHIND_NOISE_DB = 12.0
_ROUNDING, _STEPS = 1e-5, 4
_SHAPES = "If you gave its inputs other shapes, give sizes that it was made for"


class TfliteFile(Frontend):
    """A flatbuffer on disk. Its inputs have the file's shapes, unless the user gives others."""

    def __init__(self, path: Path, examples: Examples) -> None:
        self._path, self.name, self.origin = path, path.stem, repr(str(path))
        self.size, self._batch = path.stat().st_size, examples.batch
        self._shapes = {
            tensor.name: _put_channels_last(tensor.fixed_shape, tensor.layout)
            for tensor in examples.declared
            if tensor.is_fixed
        }

    @property
    def content_key(self) -> tuple[str, ...]:
        # The shapes are in the conversion's own key.
        return (digest_file(self._path), digest_bytes(version("ai-edge-litert").encode()))

    def read(self) -> "ir.Model":
        from onnx.checker import ValidationError
        from onnx.shape_inference import InferenceError

        from qairt._frontends.onnx_reader import complete_model
        from qairt._frontends.tflite.translation import Translator
        from qairt._graph.evaluation import EvaluationError
        from qairt._graph.inference import NoMatchError

        data = self._path.read_bytes()
        failures = (
            *(ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError),
            *(struct.error, EvaluationError, InferenceError, NoMatchError, ValidationError),
        )
        try:
            interpreter = _open_interpreter(data)
            model = Translator(data, self.origin).translate(self._shapes, self._batch)
            self._verify(complete_model(model, self.origin), interpreter)
        except QairtError:
            raise
        except MemoryError:
            raise UnsupportedError(
                f"There is too little memory to run {self.origin} once. {_SHAPES}; otherwise free "
                "some memory, or copy the file again in case it is damaged."
            ) from None
        except failures as error:
            cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
            raise ArgumentError(
                f"Damaged file? {self.origin} ({self.size} bytes) is not a whole TFLite model "
                f"whose parts fit: {cause}. {_SHAPES}; otherwise copy or export it again."
            ) from error
        return model

    def _verify(self, model: "ir.Model", interpreter: Any) -> None:
        from qairt._graph.evaluation import run_on_cpu
        from qairt._graph.graphs import get_name, get_op, get_spec

        graph, generator = model.graph, np.random.default_rng(0)
        feed = {}
        for value, details in zip(graph.inputs, interpreter.get_input_details(), strict=True):
            shape = get_spec(value).fixed_shape
            feed[get_name(value)] = _draw(details, shape, generator)
            if tuple(details["shape"]) != shape:
                interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
        expected = _invoke(interpreter, feed.values())
        (actual,) = run_on_cpu(model, [feed])
        is_exact = not any(get_op(node) == "DequantizeLinear" for node in graph)
        # A network of integers may magnify its rounding. A nudge of its inputs shows how much.
        nudged = (_nudge(array, generator) for array in feed.values())
        rivals = expected if is_exact else _invoke(interpreter, nudged)
        for value, (details, wanted), (_, rival) in zip(
            graph.outputs, expected, rivals, strict=True
        ):
            given = actual[get_name(value)]
            if fault := _find_fault(wanted, given, rival, details["quantization"], is_exact):
                raise UnsupportedError(
                    f"The translation of {self.origin} differs from LiteRT: its output "
                    f"{value.name!r} has {fault}. Report this to open-qairt, and meanwhile "
                    "convert the original model to ONNX."
                )


def _put_channels_last(shape: tuple[int, ...], layout: str | None) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if layout == "NCHW" and len(shape) == 4 else shape


def _open_interpreter(data: bytes) -> Any:
    """Have LiteRT check the flatbuffer. Its delegates would only print, and compute in fp16."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(model_content=data, experimental_op_resolver_type=kernels)


def _invoke(interpreter: Any, inputs: Iterable[Array]) -> list[tuple[Any, Array]]:
    """Give each output's details and values."""
    interpreter.reset_all_variables()
    for array, details in zip(inputs, interpreter.get_input_details(), strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    outputs = {details["index"]: details for details in interpreter.get_output_details()}
    return [(details, interpreter.get_tensor(index)) for index, details in outputs.items()]


def _nudge(array: Array, generator: np.random.Generator) -> Array:
    """Move floats and quantized integers by about one step of 8 bits."""
    steps = generator.integers(0, 2, array.shape, np.int8)
    if array.dtype.kind == "f":
        return np.asarray(array + steps / np.float32(256), array.dtype)
    return np.asarray(array ^ steps, array.dtype) if array.dtype.itemsize <= 2 else array


def _draw(details: Any, shape: Sequence[int], generator: np.random.Generator) -> Array:
    """Draw an input. Integers without a scale are 0 or 1, which is a valid index and mask."""
    dtype = np.dtype(details["dtype"])
    if dtype.kind == "f":
        return np.asarray(0.1 + 0.9 * generator.random(shape, np.float32), dtype)
    is_scaled = details["quantization"][0] and dtype.kind in "iu"
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_scaled else (0, 1)
    return np.asarray(generator.integers(low, high, shape, endpoint=True), dtype)


def _find_fault(
    expected: Array, actual: Array, rival: Array, encoding: tuple[float, int], is_exact: bool
) -> str | None:
    if expected.shape != actual.shape:
        return f"the shape {list(actual.shape)} for {list(expected.shape)}"
    scale, zero_point = encoding
    if not (is_exact or scale or expected.dtype.kind == "f"):
        # An index or a choice may tip at a near tie.
        return None
    expected, actual, rival = (y.astype(np.float64) - zero_point for y in (expected, actual, rival))
    if np.allclose(expected, actual, 0, _STEPS if scale else _ROUNDING, equal_nan=True):
        return None
    reached, noise = measure_sqnr(expected, actual), measure_sqnr(expected, rival)
    least = _FLOAT_DB if is_exact else min(_INTEGER_DB, noise - _BEHIND_NOISE_DB)
    return (
        None if reached >= least else f"an SQNR of {reached:.0f} dB, where {least:.0f} is expected"
    )
