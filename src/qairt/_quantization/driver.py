"""Quantizes a source, through the cache. The graph libraries are imported only after a miss."""

import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qairt._compiler.conversion import Rewritten, derive
from qairt._compiler.source import Source, make_arrays_key
from qairt._core.digests import digest_file
from qairt._core.errors import AccuracyWarning, ArgumentError, cite, warn
from qairt._core.tensors import copy_values
from qairt._formats.encodings import EncodingsFile, read_encodings
from qairt._quantization.recipe import Recipe
from qairt._runtime.samples import Sample, make_rereadable, read_samples

if TYPE_CHECKING:
    import onnx_ir as ir

    from qairt._graph.passes import PassContext

# On which a binary is verified when it is saved.
_KEPT_SAMPLES = 3


def quantize_source(
    source: Source,
    recipe: Recipe,
    dataset: Any,
    max_samples: int | None,
    encodings: str | os.PathLike[str] | None,
    executor: Any,
) -> Source:
    """Quantize a source. The result is cached by content, that of the data included."""
    if source.quantized:
        raise ArgumentError(
            f"The model {source.name!r} is already quantized. Convert it without "
            "calibration_config and encodings, or start from its float form."
        )
    if executor is not None and recipe.target_sqnr_db is None:
        raise ArgumentError(
            "An executor shares only the search for target_sqnr_db, and no target is set. "
            "Set one, or leave the executor (--cluster) out."
        )
    if dataset is None and (encodings is None or recipe.target_sqnr_db is not None):
        raise ArgumentError(
            f"Quantizing {source.name!r} needs a dataset of typical inputs. Give "
            "CalibrationConfig(dataset=...) arrays, an input list or a folder."
        )
    given = EncodingsFile({}, {}) if encodings is None else read_encodings(encodings)

    def read() -> Iterator[Sample]:
        if dataset is not None:
            samples = read_samples(dataset, source.spec, recipe.state)
            yield from map(_require_finite, itertools.islice(samples, max_samples))

    with make_rereadable(dataset, read) as samples:

        def rewrite(model: "ir.Model", context: "PassContext") -> Rewritten:
            from qairt._quantization.npu import run_on_npu
            from qairt._quantization.quantizer import quantize, require_known_names

            nodes = source.source_map.source
            outputs = {name for node in nodes for name in node.outputs}
            require_known_names(model, [*given.entries, *given.blocks], outputs)
            data = None if dataset is None else samples
            run = functools.partial(run_on_npu, source, key, context)
            return quantize(model, context, recipe, data, given, run, executor)

        data_key = [make_arrays_key(sample.inputs) for sample in samples()]
        file_key = None if encodings is None else digest_file(Path(encodings))
        key = "quantize", recipe, data_key, file_key
        result = derive(source, key, rewrite)
        # With `state`, only the first sample has every input.
        first = [copy_values(inputs) for _, inputs in itertools.islice(samples(), _KEPT_SAMPLES)]
    _warn_about(result.report)
    whole = [sample for sample in first if len(sample) == len(source.spec.inputs)]
    return replace(result, calibration_samples=whole)


def _require_finite(sample: Sample) -> Sample:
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
            f"inside a fused operator, need none, or cannot have that form: {cite(unused)}. "
            "Remove them from the file to silence this."
        )
