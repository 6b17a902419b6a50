"""Says which weights were asked to have blocks, and cannot have them on the NPU."""

from collections.abc import Mapping

from qairt._core.errors import ArgumentError, cite
from qairt._formats.encodings import Blocks
from qairt._quantization.plan import Widths
from qairt._quantization.recipe import Recipe

_WHICH = "linear layers and 1 x 1 convolutions with a multiple of 32 inputs, and several outputs"


def warn_of_blocks(widths: Widths, recipe: Recipe, given: Mapping[str, Blocks]) -> list[str]:
    unpacked, plain, count = dict.fromkeys(given), [], 0
    for layer, precision in widths.items():
        if layer.weight is None or layer.weight.axis is None:
            continue
        name = layer.weight.source_name
        if (own := given.get(name)) and own.is_lpbq and precision.activations == 16:
            if layer.fit_blocks(own.size) and own.size % 16 == 0:
                unpacked.pop(name, None)
        elif recipe.block_size and layer.fit_blocks(recipe.block_size):
            count += 1
        elif recipe.block_size and precision.weights == 4:
            plain.append(layer.name)
    if recipe.block_size and not count:
        raise ArgumentError(
            f"block_size is for {_WHICH}, and this model leaves none to it. Leave it out."
        )
    warnings = []
    if plain:
        warnings.append(
            f"{len(plain)} layer(s) have a scale for each channel in spite of block_size: "
            f"{cite(plain)}. The NPU takes blocks only in {_WHICH}."
        )
    if unpacked:
        warnings.append(
            f"The weights {cite(unpacked)} keep their rounding by blocks, but take 8 bits each in "
            f"the binary. For 4 bits, export LPBQ with 16-bit activations, for {_WHICH}."
        )
    return warnings
