"""Two small models that are right for some inputs and wrong for others."""

import numpy as np

import qairt
from tests.numerics.cases import case
from tests.support.graphs import normal

SQUARE = case("q = Mul(x, x) y = Div(q, x)", np.ones((1, 8), np.float32)).model


def full(value, shape=(1, 8)):
    return np.full(shape, value, np.float32)


def pixels(seed=0):
    return np.random.default_rng(seed).random((1, 3, 8, 8), np.float32)


CONV = case("c = Conv(x, w) y = Relu(c)", pixels(), w=normal(4, 3, 3, 3)).model


def quantize_conv(source=CONV):
    """Calibrated on 0 to 1."""
    calibration = qairt.CalibrationConfig(dataset=[pixels(seed) for seed in range(1, 9)])
    return qairt.convert(source, calibration_config=calibration)
