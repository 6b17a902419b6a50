"""How a model is calibrated and quantized."""

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from qairt._compiler.conversion import Rewritten, derive
from qairt._compiler.source import Source, arrays_key
from qairt._core.digests import file_digest
from qairt._core.errors import AccuracyWarning, ArgumentError, listed, warn
from qairt._core.tensors import copy_values
from qairt._formats.encodings import read_encodings
from qairt._quantization.recipe import Method, Recipe, Sample
from qairt.api._base import AISWBaseModel, lowercase
from qairt.api.converter._dataset import read_samples, rereadable

if TYPE_CHECKING:
    import onnx_ir as ir

    from qairt._graph.passes import PassContext

# On which a binary is verified when it is saved.
_KEPT_SAMPLES = 3
# Qualcomm's tools call the method of least squared error "sqnr" too.
_OTHER_METHOD_NAMES = {"minmax": "min-max", "min_max": "min-max", "sqnr": "mse"}


def _method_name(value: object) -> object:
    name = lowercase(value)
    return _OTHER_METHOD_NAMES.get(name, name) if isinstance(name, str) else name


class CalibrationConfig(AISWBaseModel):
    """The data and the precisions with which `qairt.convert` quantizes a model."""

    dataset: Any = Field(default=None, repr=False)
    """Typical inputs: any form a model can be called with, an iterable of samples, or a folder."""
    num_of_samples: PositiveInt | None = None
    """Use at most this many samples, from the start."""
    act_precision: Literal[8, 16] = 8
    weights_precision: Literal[4, 8, 16] = 8
    bias_precision: Literal[8, 32] = 32
    act_calibration_method: Annotated[Method, BeforeValidator(_method_name)] = "min-max"
    percentile_calibration_value: float = Field(default=99.99, ge=90, le=100)
    """The share of values, in percent, that the "percentile" method keeps within range."""
    per_channel_quantization: bool = True
    target_sqnr_db: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """Widen the layers that need it until every output is this close to the float model's."""
    state: dict[str, str] | None = None
    """For a streaming model: each output that feeds an input of the next sample."""
    executor: Any = Field(default=None, repr=False, exclude=True)
    """A `concurrent.futures.Executor` or Dask client that shares the search for the target."""

    @field_validator("executor")
    @classmethod
    def _can_submit(cls, executor: object) -> object:
        if executor is not None and not hasattr(executor, "submit"):
            raise ValueError(
                "executor must be a concurrent.futures.Executor or a Dask client, not "
                f"{type(executor).__name__}."
            )
        return executor

    @model_validator(mode="after")
    def _has_a_kernel(self) -> Self:
        if self.weights_precision > self.act_precision:
            raise ValueError(
                "The NPU has no kernels for 16-bit weights with 8-bit activations. "
                "Set act_precision=16 first."
            )
        return self


def _recipe_of(config: CalibrationConfig) -> Recipe:
    method = config.act_calibration_method
    if method != "percentile" and config.percentile_calibration_value != Recipe.percentile:
        raise ArgumentError(
            f"percentile_calibration_value has no effect on the method {method!r}. "
            "Set act_calibration_method='percentile', or leave the value out."
        )
    return Recipe(
        activation_bits=config.act_precision,
        weight_bits=config.weights_precision,
        bias_bits=config.bias_precision,
        method=method,
        percentile=config.percentile_calibration_value,
        per_channel=config.per_channel_quantization,
        target_sqnr_db=config.target_sqnr_db,
        state=dict(config.state or {}),
    )


def quantized(
    source: Source,
    calibration_config: CalibrationConfig | None,
    encodings: str | os.PathLike[str] | None,
) -> Source:
    """Quantize a source. The result is cached by content, that of the data included."""
    config = CalibrationConfig() if calibration_config is None else calibration_config
    recipe = _recipe_of(config)
    _require_data(source, config, has_encodings=encodings is not None)
    given = {} if encodings is None else read_encodings(encodings)

    def read() -> Iterator[Sample]:
        if config.dataset is not None:
            samples = read_samples(config.dataset, source.spec, recipe.state)
            yield from map(_finite, itertools.islice(samples, config.num_of_samples))

    with rereadable(config.dataset, read) as samples:

        def rewrite(model: "ir.Model", context: "PassContext") -> Rewritten:
            from qairt._quantization.quantizer import quantize, require_known_names

            nodes = source.source_map.source
            require_known_names(model, given, {name for node in nodes for name in node.outputs})
            data = None if config.dataset is None else samples
            return Rewritten(*quantize(model, context, recipe, data, given, config.executor))

        data_key = [arrays_key(sample.inputs) for sample in samples()]
        file_key = None if encodings is None else file_digest(Path(encodings))
        result = derive(source, ("quantize", recipe, data_key, file_key), rewrite)
        # With `state`, only the first sample has every input.
        first = [
            copy_values(sample.inputs) for sample in itertools.islice(samples(), _KEPT_SAMPLES)
        ]
    _warn_about(result.report)
    whole = [sample for sample in first if len(sample) == len(source.spec.inputs)]
    return replace(result, calibration_samples=whole)


def _require_data(source: Source, config: CalibrationConfig, has_encodings: bool) -> None:
    if source.quantized:
        raise ArgumentError(
            f"The model {source.name!r} is already quantized. Convert it without "
            "calibration_config and encodings, or start from its float form."
        )
    if config.executor is not None and config.target_sqnr_db is None:
        raise ArgumentError(
            "An executor shares only the search for target_sqnr_db, and no target is set. "
            "Set one, or leave the executor (--cluster) out."
        )
    if config.dataset is None and not (has_encodings and config.target_sqnr_db is None):
        raise ArgumentError(
            f"Quantizing {source.name!r} needs a dataset of typical inputs. Give "
            "CalibrationConfig(dataset=...) arrays, an input list or a folder."
        )


def _finite(sample: Sample) -> Sample:
    for name, array in sample.inputs.items():
        # Minus infinity may be a mask, which only the graph can tell.
        if array.dtype.kind == "f" and not (finite := array < np.inf).all():
            place = [int(index) for index in np.unravel_index(finite.argmin(), array.shape)]
            raise ArgumentError(
                f"Cannot use {sample.label}: input {name!r} holds {array[tuple(place)]} at "
                f"{place}, and calibration needs finite values. Correct that sample or remove it."
            )
    return sample


def _warn_about(report: Mapping[str, Any]) -> None:
    for message in report["warnings"]:
        warn(message, AccuracyWarning)
    if unused := report["unused_encodings"]:
        warn(
            f"{len(unused)} of the given encodings were not applied, because their tensors are "
            f"inside a fused operator or need none: {listed(unused)}. Remove them from the file "
            "to silence this."
        )
