"""Resize, one axis at a time, as a few Gathers and their weights: a matrix would not scale."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qairt._core.tensors import Array
from qairt._graph.rules import Obstacle, RuleSet, Site, Tensor

RESIZE = RuleSet("rewrite-resize")

_NATIVE_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
_NATIVE_NEAREST = {
    "asymmetric": "floor",
    "half_pixel": "round_prefer_ceil",
    "align_corners": "round_prefer_ceil",
}
_SCALE_ERROR = 2.0**-15
_FEWEST_CHANNELS = 16
_CUBIC_COEFFICIENT = -0.75
# ONNX Runtime takes a position so near to a half for a tie.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda position: np.floor(position.astype(float) + 0.5 + _TIE),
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
        if mode == "nearest" and (native := _find_native_nearest(op, axes)):
            if is_plain and all(op.attribute(name) == value for name, value in native.items()):
                return None
            return op("Resize", x, None, None, shape, mode=mode, **native)
        if mode != "nearest" and all(_interpolates_natively(op, axis) for axis in axes):
            if is_plain:
                return None
            return op.again(x, None, None, shape, axes=None, keep_aspect_ratio_policy=None)

    if mode != "nearest" and not x.is_float:
        raise Obstacle("the NPU interpolates only floats", "Cast its input to float.")
    # The NPU gathers whole pixels several times faster than single elements.
    is_image = x.rank == 4 and x.shape[1] >= _FEWEST_CHANNELS and all(a.number > 1 for a in axes)
    if is_image:
        x, axes = x.move_axis(1, -1), [axis._replace(number=axis.number - 1) for axis in axes]
    # Shrinking first keeps the tensors in between small. Rows are cheaper to take than columns.
    for axis in sorted(axes, key=lambda a: (a.scale, -a.number if a.scale > 1 else a.number)):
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
    return x.move_axis(-1, 1) if is_image else x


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


def _find_native_nearest(op: Site, axes: list[_Axis]) -> dict[str, str] | None:
    """Find the settings, among the NPU's three, that pick the same elements as the node's."""
    for coordinates, rounding in _NATIVE_NEAREST.items():
        if all(_picks_alike(op, coordinates, axis) for axis in axes):
            return {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    return None


def _picks_alike(op: Site, coordinates: str, axis: _Axis) -> bool:
    steps, old, new = np.arange(axis.new), axis.old, axis.new
    if coordinates == "asymmetric":
        picks = [steps * old // new]
    else:
        is_aligned = coordinates == "align_corners"
        scale = (old - 1) / max(new - 1, 1) if is_aligned else old / new
        # These kernels have a rounded scale, so a position near a boundary may fall on either side.
        scales = (scale - _SCALE_ERROR, scale + _SCALE_ERROR)
        picks = [np.floor(steps * s + 0.5 if is_aligned else (steps + 0.5) * s) for s in scales]
    wanted = _find_nearest(op, axis)
    return axis.region == (0, 1) and all(np.array_equal(wanted, each) for each in picks)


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
