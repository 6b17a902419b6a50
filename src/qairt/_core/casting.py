"""Changes an array's dtype only where no value changes."""

from typing import Any

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array


def cast_keeping_values(array: Array, dtype: np.dtype[Any], what: str) -> Array:
    """Cast an array, named `what` in errors, if no value changes. float64 may round to float32."""
    if array.dtype == dtype:
        return array
    if dtype.hasobject and array.dtype.kind in "US":
        return array.astype(dtype)
    # bfloat16 and its like are of kind V, as raw bytes and records are.
    if array.dtype.kind not in "biufV" or array.dtype.type is np.void or dtype.hasobject:
        raise ArgumentError(
            f"{what} has dtype {array.dtype}, but the model takes {dtype}. Pass {dtype}."
        )
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if array.dtype.kind == "f" and array.itemsize >= 4 and dtype == np.float32:
            lost = np.isinf(cast) & ~np.isinf(array)
        else:
            # Both ways, since a cast can wrap and wrap back, and a comparison can round.
            lost = (cast != array) | (cast.astype(array.dtype) != array)
            lost &= (array == array) | (cast == cast)
    if lost.any():
        raise ArgumentError(
            f"{what} has dtype {array.dtype}, but the model takes {dtype}, which cannot hold its "
            f"value {array[lost].flat[0]}. If that loss is fine, convert it with "
            f".astype('{dtype}')."
        )
    return cast
