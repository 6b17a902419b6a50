"""The options of `qairt.convert`."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    field_validator,
    model_validator,
)

from qairt._core.atomic import write_atomically
from qairt._core.errors import suggest
from qairt._core.preprocess import ImagePreprocess
from qairt._protocol.scratch import find_scratch_parent
from qairt._quantization.recipe import ALGORITHMS, Method
from qairt.api._base import ANY_CASE, BUILT_ON_IMPORT, AISWBaseModel, to_lowercase, to_uppercase
from qairt.api.configs._backend import Backend

__all__ = ["CalibrationConfig", "ConverterConfig", "InputTensorConfig", "OutputTensorConfig"]

# Qualcomm's tools call the method of least squared error "sqnr" too.
_OTHER_METHOD_NAMES = {"minmax": "min-max", "min_max": "min-max", "sqnr": "mse"}
_OTHER_ALGORITHM_NAMES = {"cle": "equalize", "smoothquant": "smooth"}


def _parse_dtype(value: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(to_lowercase(value))  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"datatype {value!r} is not a numpy number type, such as 'float32'.")
    return dtype.newbyteorder("=")


def _split_shape(value: object) -> object:
    """Split a shape that is text: `1,3,8,8`, `1x3x8x8` or `(1, 3, 8, 8)`."""
    return re.findall(r"[^\s,x]+", value.strip(" ()[]")) if isinstance(value, str) else value


def _parse_layout(value: object) -> object:
    """Read Qualcomm's NONTRIVIAL, which keeps the axes as they are, as no layout."""
    return None if to_uppercase(value) == "NONTRIVIAL" else to_uppercase(value)


def _list_pairs(value: object) -> object:
    return list(value.items()) if isinstance(value, dict) else value


_Datatype = Annotated[
    np.dtype[Any], PlainValidator(_parse_dtype), PlainSerializer(str, when_used="json")
]
_Layouts = Literal[
    "NCDHW", "NDHWC", "NCHW", "NHWC", "HWIO", "OIHW", "NFC", "NCF", "NTF", "TNF", "NF", "NC", "F"
]
_Layout = Annotated[_Layouts | None, BeforeValidator(_parse_layout)]
# Exporters give names that are numbers, and YAML reads them as such.
_Name = Annotated[str, Field(coerce_numbers_to_str=True)]
_Names = Annotated[list[_Name] | None, BeforeValidator(lambda x: [x] if isinstance(x, str) else x)]


class InputTensorConfig(AISWBaseModel):
    """An input as you will pass it. What is left at None stays as in the model."""

    name: _Name
    shape: Annotated[tuple[NonNegativeInt, ...] | None, BeforeValidator(_split_shape)] = None
    layout: _Layout = None
    """If the model's convolutions show that it takes another, a transpose is added."""
    datatype: _Datatype | None = None


class OutputTensorConfig(AISWBaseModel):
    """An output as you want it. What is left at None stays as in the model."""

    name: _Name
    layout: _Layout = None
    datatype: _Datatype | None = None
    optional: bool = False
    """Calls can leave it out, with `optional_output_tensor_names`."""


class ConverterConfig(AISWBaseModel):
    """The keywords of `qairt.convert`. docs/options.md gives each one's effect."""

    model_config = BUILT_ON_IMPORT

    batch: PositiveInt | None = None
    create_custom_io: bool = False
    defer_loading: bool = False
    define_symbol: Annotated[
        list[tuple[str, NonNegativeInt]] | None, BeforeValidator(_list_pairs)
    ] = None
    input_tensor_config: list[InputTensorConfig] | None = None
    output_tensor_config: list[OutputTensorConfig] | None = None
    io_config: Path | None = None
    preserve_io_datatype: Annotated[Literal["all"] | list[str] | None, ANY_CASE] = None
    start_at: _Names = None
    """Tensors that become inputs, in place of the nodes before them."""
    end_at: _Names = None
    """Tensors that become the outputs, in place of the nodes after them."""

    preprocess: InstanceOf[ImagePreprocess] | None = None
    """How pictures become the model's input. The model and its files remember it."""
    fold_preprocess: bool = False
    """Make that a part of the graph, which then takes RGB pixels as uint8 NHWC."""

    backend: Backend | None = None
    """What a DLC is made for, and what `compile` takes for its backend unless told otherwise."""
    float_precision: Literal[16, 32] = 32
    """Of a binary's float inputs and outputs. Within, HTP computes in 16 bits either way."""
    float_bias_precision: Literal[32] = 32
    onnx_simplification: bool = True
    enable_framework_trace: bool = True

    _LACKING: ClassVar[Mapping[str, str]] = {
        "use_quantize_v2": "There is one quantizer here. Leave it out.",
    }

    @field_validator("float_bias_precision", mode="before")
    @classmethod
    def _check_bias_precision(cls, bits: object) -> object:
        if bits == 16:
            raise ValueError("The compiler is always given biases in 32 bits. Leave it out.")
        return bits or 32

    def dump_json(self, output_path: str | os.PathLike[str] | None = None, indent: int = 2) -> str:
        """Write the config as JSON, to a temporary file if no path is given; return the path."""
        if output_path is None:
            handle, output_path = tempfile.mkstemp(
                ".json", "qairt-converter-", find_scratch_parent()
            )
            os.close(handle)
        write_atomically(Path(output_path), self.model_dump_json(indent=indent))
        return os.fspath(output_path)


def _unify_method(value: object) -> object:
    name = to_lowercase(value)
    return _OTHER_METHOD_NAMES.get(name, name) if isinstance(name, str) else name


class CalibrationConfig(AISWBaseModel):
    """The data and the precisions with which `qairt.convert` quantizes a model."""

    dataset: Any = Field(default=None, repr=False)
    """Typical inputs: any form a model can be called with, an iterable of samples, or a folder."""
    preprocess: InstanceOf[ImagePreprocess] | Callable[[Path], Any] | None = None
    """How the data set's pictures are prepared, or a function from a file's path to a sample."""
    num_of_samples: PositiveInt | None = None
    """Use at most this many samples, from the start."""
    batch_size: PositiveInt | None = None
    """Join this many samples for each run of the model, whose batch it must be."""
    act_precision: Literal[8, 16] = 8
    weights_precision: Literal[4, 8, 16] = 8
    bias_precision: Literal[8, 32] = 32
    act_calibration_method: Annotated[Method, BeforeValidator(_unify_method)] = "min-max"
    percentile_calibration_value: float = Field(default=99.99, ge=90, le=100)
    """The share of values, in percent, that the "percentile" method keeps within range."""
    per_channel_quantization: bool = True
    block_size: Literal[16, 32, 64, 128] | None = None
    """At w4a16: how many weights of a channel share a scale, as LPBQ."""
    algorithms: Annotated[Literal["auto"] | list[str], ANY_CASE] = "auto"
    """Those that help on held-out samples, or those named; `[]` is plain rounding."""
    target_sqnr_db: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Widen the layers that need it until every output is this close to the float model's."""
    state: dict[str, str] | None = None
    """For a streaming model: each output that feeds an input of the next sample."""
    executor: Any = Field(default=None, repr=False, exclude=True)
    """A `concurrent.futures.Executor` or Dask client that shares the search for the target."""

    @field_validator("algorithms")
    @classmethod
    def _check_algorithms(cls, given: str | list[str]) -> str | list[str]:
        names = [] if isinstance(given, str) else [name.strip().lower() for name in given]
        known = [_OTHER_ALGORITHM_NAMES.get(name, name) for name in names]
        if unknown := [name for name in known if name not in ALGORITHMS]:
            raise ValueError(
                f"There is no algorithm {unknown[0]!r}. {suggest(unknown[0], ALGORITHMS)}"
            )
        return given if isinstance(given, str) else known

    @field_validator("executor")
    @classmethod
    def _check_executor(cls, executor: object) -> object:
        if executor is not None and not hasattr(executor, "submit"):
            raise ValueError(
                "executor must be a concurrent.futures.Executor or a Dask client, not "
                f"{type(executor).__name__}."
            )
        return executor

    @model_validator(mode="after")
    def _check_precisions(self) -> Self:
        if self.weights_precision > self.act_precision:
            raise ValueError(
                "The NPU has no kernels for 16-bit weights with 8-bit activations. "
                "Set act_precision=16 first."
            )
        found = self.weights_precision, self.act_precision, self.per_channel_quantization
        if self.block_size and found != (4, 16, True):
            raise ValueError(
                "The NPU has blocks only for 4-bit weights by channel with 16-bit activations. Set "
                "weights_precision=4 and act_precision=16 (--precision w4a16), or leave "
                "block_size out."
            )
        return self
