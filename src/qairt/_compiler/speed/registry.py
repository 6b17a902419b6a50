"""The rewrites for speed, in the order in which they run on a repaired graph."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from qairt._compiler.speed.convolutions import FOLD_SIGNALS, PACK_PIXELS
from qairt._compiler.speed.heads import SPLIT_HEADS
from qairt._compiler.speed.linear import LINEAR_AS_CONV
from qairt._compiler.speed.masks import DROP_NAN_CHECKS, DROP_ZEROS, SPREAD_MASKS
from qairt._compiler.speed.quantizers import set_quantizers_aside
from qairt._compiler.speed.scales import FOLD_SCALES
from qairt._compiler.speed.tables import SPLIT_TABLES
from qairt._compiler.speed.tokens import TILE_TOKENS
from qairt._compiler.speed.transposes import FOLD_TRANSPOSES
from qairt._core.errors import ArgumentError, suggest
from qairt._graph.graphs import tidy

REWRITES = (
    SPLIT_TABLES,
    PACK_PIXELS,
    FOLD_SIGNALS,
    FOLD_TRANSPOSES,
    DROP_NAN_CHECKS,
    DROP_ZEROS,
    FOLD_SCALES,
    SPREAD_MASKS,
    SPLIT_HEADS,
    TILE_TOKENS,
    LINEAR_AS_CONV,
)
# New weights travel to the provider within the graph, which holds 2 GB.
_MOST_BYTES_TO_COPY = 3 << 29


class Outcome(NamedTuple):
    """The names of the rewrites that were made, and of those that could be made in more places."""

    made: tuple[str, ...] = ()
    declined: tuple[str, ...] = ()


def speed_up(model: ir.Model, asked: Mapping[str, bool]) -> Outcome:
    """Make each rewrite where it is sure to win, unless `asked` says everywhere or nowhere."""
    known = [rewrite.name for rewrite in REWRITES]
    if unknown := [name for name in asked if name not in known]:
        raise ArgumentError(
            f"There is no rewrite named {unknown[0]!r}. {suggest(unknown[0], known)}"
        )
    tensors = (value.const_value for value in model.graph.initializers.values())
    is_large = sum(tensor.nbytes for tensor in tensors if tensor) > _MOST_BYTES_TO_COPY
    made, declined = [], []
    with set_quantizers_aside(model):
        for rewrite in REWRITES:
            if asked.get(rewrite.name, True) and not (is_large and rewrite.copies_weights):
                places, others = rewrite.apply(model, is_forced=rewrite.name in asked)
                declined += [rewrite.name] if others else []
                if places:
                    made.append(rewrite.name)
                    tidy(model)
    return Outcome(tuple(made), tuple(declined))
