"""One input's data from a picture."""

from pathlib import Path
from typing import Any

import numpy as np

from qairt._core.errors import ArgumentError, UnsupportedError
from qairt._core.fixed_point import quantize
from qairt._core.preprocess import ImagePreprocess
from qairt._core.tensors import Array, TensorSpec

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# What detectors are usually trained with.
_BORDER = "#727272"


def find_channel_axis(spec: TensorSpec) -> int | None:
    """Find whether an input's channels are its axis -3 or -1; None if it takes no picture."""
    shape = spec.shape or ()
    if spec.dtype.kind not in "fiu" or not (
        len(shape) == 4 or (len(shape) == 3 and not spec.layout)
    ):
        return None
    first, last = shape[-3] in _MODES, shape[-1] in _MODES
    return -3 if first and not (last and spec.layout == "NHWC") else -1 if last else None


def read_picture(path: Path, spec: TensorSpec, native: np.dtype[Any] | None) -> Array:
    """Read a picture as its input's `preprocess` says. Only bytes can do without one."""
    if (axis := find_channel_axis(spec)) is None:
        raise ArgumentError(
            f"{path} is an image, and input {spec} is not NCHW or NHWC with 1, 3 or 4 channels. "
            "Prepare the data yourself, and give it as an .npy file."
        )
    takes_integers = spec.dtype.kind != "f"
    is_real = not takes_integers or (spec.quantization is not None and spec.dtype.itemsize > 1)
    if spec.preprocess is None and is_real:
        raise ArgumentError(
            f"{path} is a picture, and nothing says how input {spec} wants its pixels scaled. Give "
            "`preprocess=qairt.ImagePreprocess(...)` to `convert` or `load`, or these flags: "
            "--scale 1/255 for 0 to 1, or as for ImageNet, --mean 0.485,0.456,0.406 --std "
            "0.229,0.224,0.225; also --bgr and --resize."
        )
    steps = spec.preprocess or ImagePreprocess()
    sizes = [size if isinstance(size, int) else 0 for size in (spec.shape or ())[-3:]]
    channels = sizes.pop(axis)
    pixels = _decode(path, channels, sizes[0], sizes[1], steps.resize)[
        ..., steps.list_channels(channels)
    ]
    if is_real or (spec.quantization and steps.normalizes):
        factor, shift = steps.find_affine(channels, spec.name)
        values = pixels * factor + shift
        if spec.quantization and (takes_integers or (native is not None and native.kind != "f")):
            values = quantize(values, spec.quantization)
        else:
            values = values.astype(spec.dtype)
    elif spec.quantization:
        # Pixels span the levels of 8 bits, whatever those stand for.
        values = (pixels.astype(int) + np.iinfo(spec.dtype.name).min).astype(spec.dtype)
    else:
        values = pixels
    arranged = np.ascontiguousarray(np.moveaxis(values, -1, axis))
    return arranged[np.newaxis] if len(spec.shape or ()) == 4 else arranged


def _decode(path: Path, channels: int, height: int, width: int, resize: str) -> Array:
    """Give [height, width, channels] bytes, upright. A size of 0 is the picture's own."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise UnsupportedError(
            f"{path} is an image, which needs Pillow. Run `pip install 'open-qairt[images]'`."
        ) from None
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (Image.DecompressionBombError, SyntaxError, ValueError) as error:
        raise OSError(str(error)) from None
    if image.mode.startswith("I;16"):
        # Pillow would clip these to 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image, method = image.convert(_MODES[channels]), Image.Resampling.BILINEAR
    size = (width or image.width, height or image.height)
    if resize == "crop":
        image = ImageOps.fit(image, size, method)
    elif resize == "letterbox":
        image = ImageOps.pad(image, size, method, _BORDER)
    return np.atleast_3d(np.array(image.resize(size, method)))


def list_picture_inputs(inputs: tuple[TensorSpec, ...], steps: ImagePreprocess) -> list[str]:
    """List the inputs that take pictures, or raise if there is none that can take these steps."""
    takers = {tensor: axis for tensor in inputs if (axis := find_channel_axis(tensor))}
    if not takers:
        raise ArgumentError(
            f"`preprocess` is for pictures, but none of the inputs ({', '.join(map(str, inputs))}) "
            "is NCHW or NHWC with 1, 3 or 4 channels. Leave it out."
        )
    for tensor, axis in takers.items():
        steps.find_affine(int((tensor.shape or ())[axis] or 0), tensor.name)
        if steps.normalizes and tensor.dtype.kind != "f" and not tensor.quantization:
            raise ArgumentError(
                f"Input {tensor} takes pixels as they are, so no mean, std or scale applies. Leave "
                "those out; to have the graph apply them, convert its float form with "
                "fold_preprocess=True."
            )
    return [tensor.name for tensor in takers]
