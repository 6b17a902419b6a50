"""How a picture becomes a model's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from qairt._core.errors import ArgumentError, suggest

_CHOICES = {"channels": ("RGB", "BGR"), "resize": ("stretch", "crop", "letterbox")}


@dataclass(frozen=True)
class ImagePreprocess:
    """How a picture becomes an input: it is resized, and then `(pixel * scale - mean) / std`.

    Args:
        mean: One number, or one for each channel in the order of `channels`.
        std: Likewise.
        scale: The factor for pixels from 0 to 255.
        channels: The order that the model takes.
        resize: "stretch" to the input's size, "crop" its middle, or "letterbox" it with grey.
    """

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    scale: float = 1 / 255
    channels: Literal["RGB", "BGR"] = "RGB"
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"

    def __post_init__(self) -> None:
        for field, choices in _CHOICES.items():
            given = getattr(self, field)
            found = [each for each in choices if each.lower() == str(given).strip().lower()]
            if not found:
                raise ArgumentError(f"{field} is {given!r}. {suggest(str(given), choices)}")
            object.__setattr__(self, field, found[0])
        for field in ("mean", "std"):
            if (given := getattr(self, field)) is not None:
                object.__setattr__(self, field, _read_numbers(field, given))
        (scale, *others) = _read_numbers("scale", self.scale)
        object.__setattr__(self, "scale", scale)
        if others or min(scale, *np.ravel(self.std or 1)) <= 0:
            raise ArgumentError(
                f"scale is {scale:g} and std {self.std}. Both must be positive, and scale single."
            )
        if (most := float(np.max(self.mean or 0))) > 255 * scale * 1.001:
            raise ArgumentError(
                f"mean has {most:g}, but with a scale of {scale:g} pixels reach only "
                f"{255 * scale:g}. For a mean of pixels from 0 to 255, give scale=1 (--scale 1)."
            )

    @property
    def normalizes(self) -> bool:
        """Whether it does more to the values than any default."""
        return bool(self.mean or self.std) or self.scale not in (1, ImagePreprocess.scale)

    def find_affine(self, count: int, name: str) -> tuple[Any, Any]:
        """Give each channel's factor and shift, for the input of this name."""
        mean, std = (np.ravel(each or default) for each, default in ((self.mean, 0), (self.std, 1)))
        if {mean.size, std.size} - {1, count}:
            raise ArgumentError(
                f"mean has {mean.size} and std {std.size} numbers, but input {name!r} has {count} "
                f"channel(s). Give one number, or {count}."
            )
        factor, shift = (np.broadcast_to(a, count) for a in (self.scale / std, -mean / std))
        return factor.astype(np.float32), shift.astype(np.float32)

    def list_channels(self, count: int) -> list[int]:
        """List which of red, green, blue and alpha each of the model's channels is."""
        return [2, 1, 0, 3][:count] if self.channels == "BGR" and count > 1 else list(range(count))


def _read_numbers(field: str, given: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(np.asarray(given, float).ravel().tolist())
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ArgumentError(f"{field} is {given!r}. Expected a number, or one for each channel.")
    return numbers
