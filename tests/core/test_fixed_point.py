import numpy as np
import pytest

from qairt._core.fixed_point import quantize
from qairt._core.tensors import Quantization


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [2, 1 << 16], ids=["numpy", "kernel"])
def test_a_mask_of_the_lowest_float_saturates_quietly(size):
    limits = np.finfo(np.float32)
    real = np.resize(np.float32([limits.min, limits.max]), size)
    encoding = Quantization(scale=0.01, offset=-100, dtype=np.dtype(np.uint8))
    assert quantize(real, encoding)[:2].tolist() == [0, 255]
