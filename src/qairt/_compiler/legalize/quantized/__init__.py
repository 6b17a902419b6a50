"""Repairs of what the NPU gets wrong, or cannot compile, only on integers."""

from qairt._compiler.legalize.quantized.arithmetic import ARITHMETIC
from qairt._compiler.legalize.quantized.functions import FUNCTIONS
from qairt._compiler.legalize.quantized.layers import LAYERS
from qairt._compiler.legalize.quantized.movement import MOVEMENT
from qairt._compiler.legalize.quantized.ranges import RANGES

QUANTIZED = (FUNCTIONS, RANGES, LAYERS, ARITHMETIC, MOVEMENT)
