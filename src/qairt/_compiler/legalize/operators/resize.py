"""Resize, one axis at a time, as a few Gathers and their weights: a matrix would not scale."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qairt._core.tensors import Array
from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

RESIZE = RuleSet("rewrite-resize")

_NATIVE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_CUBIC_COEFFICIENT = -0.75
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


class _Axis(NamedTuple):
    """An axis that a Resize changes, with its old and its new size."""

    number: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]


@RESIZE.rule(
    "Resize",
    "written in a form whose sampling positions the NPU gets right",
    fault="the NPU's Resize samples at other positions than ONNX's for these settings",
)
def _resize(
    op: Site, x: Tensor, region: Tensor | None, scales: Tensor | None, sizes: Tensor | None
) -> Tensor | None:
    axes = _list_axes(op, x, region, scales, sizes)
    mode, coordinates = op.attribute("mode", "nearest"), _get_coordinates(op)
    shape = list(x.shape)
    for axis in axes:
        shape[axis.number] = axis.new

    if axes and x.is_float and x.rank == 4 and shape[:2] == list(x.shape[:2]):
        is_plain = op.attribute("axes") is None and _get_policy(op) == "stretch"
        if mode == "nearest" and all(_only_repeats(op, axis) for axis in axes):
            native = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            if is_plain and all(op.attribute(name) == value for name, value in native.items()):
                return None
            return op("Resize", x, None, None, shape, mode=mode, **native)
        if mode != "nearest" and all(_interpolates_natively(op, axis) for axis in axes):
            if is_plain:
                return None
            return op.again(x, None, None, shape, axes=None, keep_aspect_ratio_policy=None)

    if mode != "nearest" and not x.is_float:
        raise Obstacle("the NPU interpolates only floats", "Cast its input to float.")
    # Shrinking first keeps the tensors in between small.
    for axis in sorted(axes, key=lambda axis: axis.scale):
        if mode == "nearest":
            x = x.take(_find_nearest(op, axis), axis.number)
        else:
            x = _blend(op, x, axis)
    if coordinates == "tf_crop_and_resize":
        for axis in axes:
            positions = _locate(op, axis)
            is_inside = (positions >= 0) & (positions <= axis.old - 1)
            if not is_inside.all():
                mask = op.constant(_align(is_inside, axis, x))
                x = op.where(mask, x, op.attribute("extrapolation_value", 0.0))
    return x


def _get_coordinates(op: Site) -> str:
    return str(op.attribute("coordinate_transformation_mode", "half_pixel"))


def _get_policy(op: Site) -> str:
    return str(op.attribute("keep_aspect_ratio_policy", "stretch"))


def _list_axes(
    op: Site, x: Tensor, region: Tensor | None, scales: Tensor | None, sizes: Tensor | None
) -> list[_Axis]:
    indices = [index % x.rank for index in op.attribute("axes", range(x.rank))]
    old = np.array([x.shape[index] for index in indices], np.float32)
    # In float32, as ONNX Runtime, so that both agree where a position falls on a boundary.
    if sizes and sizes.size:
        new = op.known(sizes).astype(np.float32)
        factors = new / old
        if _get_policy(op) != "stretch":
            factors[:] = factors.min() if _get_policy(op) == "not_larger" else factors.max()
            new = np.floor(factors * old + 0.5)
    else:
        assert scales is not None
        factors = op.known(scales)
        new = np.floor(factors * old)
    regions = [(0.0, 1.0)] * len(indices)
    if region and _get_coordinates(op) == "tf_crop_and_resize":
        regions = [(start, end) for start, end in op.known(region).reshape(2, -1).T.tolist()]
    axes = map(_Axis, indices, map(int, old), map(int, new), factors.tolist(), regions)
    return [axis for axis in axes if axis.scale != 1 or axis.region != (0, 1)]


def _locate(op: Site, axis: _Axis) -> Array:
    """Find where in the input each output element lies."""
    mode, scale = _get_coordinates(op), np.float32(axis.scale)
    steps = np.arange(axis.new, dtype=np.float32)
    if mode == "asymmetric":
        return steps / scale
    if mode == "tf_half_pixel_for_nn":
        return (steps + 0.5) / scale
    if mode == "tf_crop_and_resize":
        start, end = axis.region
        if axis.new == 1:
            return steps + (start + end) / 2 * (axis.old - 1)
        return start * (axis.old - 1) + steps * (end - start) * (axis.old - 1) / (axis.new - 1)
    if axis.new == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return steps
    if mode == "align_corners":
        return steps * (axis.old - 1) / (axis.new - 1)
    offset = (axis.old - axis.new / scale) / 2 if mode == "half_pixel_symmetric" else 0
    return np.asarray(offset + (steps + 0.5) / scale - 0.5)


def _find_nearest(op: Site, axis: _Axis) -> Array:
    rounding = _ROUNDINGS[op.attribute("nearest_mode", "round_prefer_floor")]
    return np.asarray(rounding(_locate(op, axis))).clip(0, axis.old - 1).astype(np.int32)


def _only_repeats(op: Site, axis: _Axis) -> bool:
    repeated = np.arange(axis.old).repeat(axis.new // axis.old)
    return axis.region == (0, 1) and np.array_equal(_find_nearest(op, axis), repeated)


def _interpolates_natively(op: Site, axis: _Axis) -> bool:
    """Whether the NPU can: it scales by the two sizes, with one cubic and no antialiasing."""
    is_other_cubic = op.attribute("mode") == "cubic" and (
        op.attribute("cubic_coeff_a", _CUBIC_COEFFICIENT) != _CUBIC_COEFFICIENT or op.quantized
    )
    return (
        _get_coordinates(op) in _NATIVE_COORDINATES
        and not (is_other_cubic or op.attribute("antialias") or op.attribute("exclude_outside"))
        and min(axis.old, axis.new) > 1
        and math.isclose(axis.old * axis.scale, axis.new, abs_tol=1e-3)
    )


def _weigh_cubic(distance: Array, a: float) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _blend(op: Site, x: Tensor, axis: _Axis) -> Tensor:
    is_cubic = op.attribute("mode") == "cubic"
    narrowing = min(axis.scale, 1) if op.attribute("antialias", 0) else 1
    radius = math.ceil((2 if is_cubic else 1) / narrowing)
    positions = _locate(op, axis).astype(np.float64)
    taps = np.floor(positions) + np.arange(1 - radius, radius + 1)[:, None]
    distance = np.abs(taps - positions) * narrowing
    if is_cubic:
        weights = _weigh_cubic(distance, op.attribute("cubic_coeff_a", _CUBIC_COEFFICIENT))
    else:
        weights = np.maximum(1 - distance, 0)
    if op.attribute("exclude_outside", 0):
        weights = np.where((taps >= 0) & (taps < axis.old), weights, 0)
    total = weights.sum(axis=0)
    weights /= np.where(total == 0, 1, total)
    terms = [
        x.take(tap.clip(0, axis.old - 1), axis.number) * _align(weight, axis, x)
        for tap, weight in zip(taps, weights, strict=True)
        if weight.any()
    ]
    return sum(terms[1:], terms[0])


def _align(values: Array, axis: _Axis, x: Tensor) -> Array:
    return values.reshape(-1, *[1] * (x.rank - 1 - axis.number))
