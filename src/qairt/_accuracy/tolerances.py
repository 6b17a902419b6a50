"""What rounding explains: the one table by which verification and `compare` judge."""

import math
from typing import NamedTuple


class Tolerance(NamedTuple):
    """What a precision explains. Between `quiet_db` and `failing_db`, the layers decide."""

    precision: str
    quiet_db: float
    failing_db: float
    layer_db: float
    """What one layer must reach by itself, given right inputs."""
    largest_error: float
    """As a share of the reference's peak."""
    sigmoid_error: float
    """On the scale of 0 to 1: a faint probability has few correct digits, and needs none."""
    near_tie: float
    """How close two numbers are, as a share of their range, when either may win."""


FP16 = Tolerance("rounding", 30.0, 20.0, 30.0, 0.05, 0.01, 0.01)
# One layer in 8 bits adds noise at 25 to 45 dB. An output has that of all layers.
INTEGERS = Tolerance("quantization", 12.0, 6.0, 15.0, math.inf, 0.1, 0.15)

# The NPU and the CPU round alike, so twice the error of the same integers there is not rounding.
BEHIND_CPU_DB = 6.0
# At three times, the result fails even if no single node is at fault.
FAR_BEHIND_CPU_DB = 10.0

# A slice is lost when its error is half its signal, and far worse than the tensor's as a whole.
LOST_DB, FAR_WORSE_DB = 6.0, 20.0
# Networks have the odd weak channel. A tenth of an axis is a part of the answer.
LOST_SHARE = 0.1

# A few numbers have no statistics, so they may be off by this share of their quantized range.
FEW_ELEMENTS, SHARE_OF_RANGE = 16, 0.04
# They must also lie within this many steps of the float result, or of the same integers on the CPU.
MAX_STEPS = 32

# Calibration clips outliers on purpose. An input is out of range when clipping leaves it under the
# first SQNR and touches more than that share of it, or leaves it under the second.
CLIPPED_DB, CLIPPED_SHARE, BADLY_CLIPPED_DB = 20.0, 0.01, 10.0
