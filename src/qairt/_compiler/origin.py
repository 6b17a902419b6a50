"""A source's origin: the digests of its ONNX files, and each conversion since. It holds no path."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qairt._compiler.request import ConvertOptions, TensorRequest
from qairt._core.preprocess import ImagePreprocess

# Larger constants would swell the manifest.
_MAX_CONSTANT_ELEMENTS = 4096


def add_step(origin: Mapping[str, Any] | None, options: ConvertOptions) -> dict[str, Any] | None:
    """Extend an origin by one conversion; None if that cannot be described."""
    constants = options.constants
    if origin is None or not all(map(_fits_manifest, constants.values())):
        return None
    step = vars(options) | {
        "inputs": list(map(_request_to_json, options.inputs)),
        "outputs": list(map(_request_to_json, options.outputs)),
        "preprocess": options.preprocess and vars(options.preprocess),
        "constants": {n: [a.dtype.name, a.shape, a.ravel().tolist()] for n, a in constants.items()},
    }
    return {**origin, "steps": [*origin["steps"], step]}


def read_steps(origin: Mapping[str, Any]) -> list[ConvertOptions]:
    return [
        ConvertOptions(
            step["batch"],
            tuple(map(tuple, step["symbols"])),
            tuple(map(_request_from_json, step["inputs"])),
            tuple(map(_request_from_json, step["outputs"])),
            {
                name: np.array(values, dtype).reshape(shape)
                for name, (dtype, shape, values) in step["constants"].items()
            },
            step["label_layouts"],
            None if step["preserved"] is None else tuple(step["preserved"]),
            tuple(step.get("start_at", ())),
            tuple(step.get("end_at", ())),
            step.get("half_boundary", False),
            ImagePreprocess(**step["preprocess"]) if step.get("preprocess") else None,
            step.get("fold_preprocess", False),
        )
        for step in origin["steps"]
    ]


def _fits_manifest(array: np.ndarray) -> bool:
    is_numbers = array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
    return is_numbers and array.size <= _MAX_CONSTANT_ELEMENTS


def _request_to_json(request: TensorRequest) -> dict[str, Any]:
    return request._asdict() | {"dtype": None if request.dtype is None else request.dtype.name}


def _request_from_json(fields: Mapping[str, Any]) -> TensorRequest:
    shape, dtype = fields["shape"], fields["dtype"]
    return TensorRequest(
        fields["name"],
        None if shape is None else tuple(shape),
        fields["layout"],
        dtype and np.dtype(dtype),
        fields["optional"],
    )
