"""Notes in a model how pictures are prepared for it, or makes that a part of its graph."""

import json
from dataclasses import asdict, replace

import numpy as np
import onnx_ir as ir

from qairt._core.errors import ArgumentError
from qairt._core.preprocess import ImagePreprocess
from qairt._core.tensors import TensorSpec
from qairt._formats.pictures import find_channel_axis, list_picture_inputs
from qairt._graph.builder import build_on
from qairt._graph.graphs import TensorNotes, get_name, tidy

_KEY = "open-qairt.preprocess"


def read_preprocessing(model: ir.Model) -> dict[str, ImagePreprocess]:
    try:
        stored = json.loads(model.metadata_props.get(_KEY, "{}"))
        return {name: ImagePreprocess(**fields) for name, fields in stored.items()}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ArgumentError(
            f"Damaged file: the model's metadata {_KEY!r} cannot be read ({error}). "
            "Save the model again."
        ) from None


def add_preprocessing(
    model: ir.Model, inputs: tuple[TensorSpec, ...], steps: ImagePreprocess | None, fold: bool
) -> None:
    """Note `steps` for each input that takes pictures. With `fold`, those then take bytes."""
    noted = read_preprocessing(model)
    if steps is not None:
        noted = dict.fromkeys(list_picture_inputs(inputs, steps), steps)
    if fold and not noted:
        raise ArgumentError(
            "fold_preprocess has nothing to fold. Give `preprocess`, or --mean, --std or --scale."
        )
    for value, spec in zip(model.graph.inputs, inputs, strict=True):
        if fold and (own := noted.get(spec.name)):
            _fold(model, value, spec, own)
            noted[spec.name] = replace(ImagePreprocess(), scale=1, resize=own.resize)
    model.metadata_props[_KEY] = json.dumps({name: asdict(each) for name, each in noted.items()})


def _fold(model: ir.Model, value: ir.Value, spec: TensorSpec, steps: ImagePreprocess) -> None:
    axis, sizes = find_channel_axis(spec) or -1, list(value.shape or ())
    if spec.dtype.kind != "f" or spec.quantization or len(sizes) != 4:
        raise ArgumentError(
            f"Input {spec} is no batch of float pictures, so nothing can be folded before it. "
            "Convert the float model with fold_preprocess, and quantize that."
        )
    sizes.append(channels := sizes.pop(axis))
    assert isinstance(channels, int)
    value.type, value.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape(sizes)
    factor, shift = steps.find_affine(channels, spec.name)
    pixels = build_on(model, value).cast(np.float32)
    if (order := steps.list_channels(channels)) != sorted(order):
        pixels = pixels.builder("Gather", pixels, order, axis=3)
    scaled = pixels * factor + (shift if shift.any() else 0)
    scaled.cast(spec.dtype).permute((0, 3, 1, 2) if axis == -3 else ()).interpose(value)
    tidy(model)
    notes = TensorNotes.of(model)
    notes.layouts[get_name(value)] = "NHWC"
    notes.store_in(model)
