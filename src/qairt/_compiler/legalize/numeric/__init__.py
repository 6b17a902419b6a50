"""Repairs that keep a graph's numbers within what fp16 and quantized integers can hold."""

from qairt._compiler.legalize.numeric.activations import FUSE_GELU, FUSE_SOFTMAX
from qairt._compiler.legalize.numeric.masks import CLAMP_MASKS, CLAMP_MASKS_FOR_INTEGERS
from qairt._compiler.legalize.numeric.norms import FUSE_NORMS
from qairt._compiler.legalize.numeric.ranges import RESCALE_MEASURED
from qairt._compiler.legalize.numeric.scaling import SCALE_ROOTS, SCALE_SUMS, SPLIT_FACTORS
from qairt._graph.passes import Pass

# Fusions come first, while an Erf is still an Erf.
BEFORE_DECOMPOSITION: tuple[Pass, ...] = (FUSE_GELU, FUSE_NORMS, FUSE_SOFTMAX)
# Decompositions spell out norms and masks of their own. Measuring sees what is left, and
# leaves no factor to split.
AFTER_DECOMPOSITION: tuple[Pass, ...] = (
    FUSE_NORMS,
    CLAMP_MASKS,
    SCALE_ROOTS,
    SCALE_SUMS,
    RESCALE_MEASURED,
    SPLIT_FACTORS,
)
BEFORE_QUANTIZATION: tuple[Pass, ...] = (*BEFORE_DECOMPOSITION, CLAMP_MASKS_FOR_INTEGERS)
