"""Random operators draw fresh numbers on the CPU, or are refused by name."""

import numpy as np
import pytest

import qairt
from qairt._core.errors import CompileError
from tests.operators.building import model_of

X = np.full(64, 0.5, np.float32)
DRAWS = {
    "uniform like": "r = RandomUniformLike(x)",
    "seeded": "r = RandomUniformLike<seed=1.0>(x)",
    "uniform": "r = RandomUniform<shape=[64]>()",
    "normal": "r = RandomNormal<shape=[64]>()",
    "like a constant": "r = RandomNormalLike(c)",
    "coins of a constant": "r = Bernoulli(c)",
    "dropout": "r = Dropout(x, half, training)",
    "dropout of a constant": "r = Dropout(c, half, training)",
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_noise_is_never_frozen(draw):
    constants = {"c": X, "half": np.float32(0.5), "training": np.True_}
    with qairt.convert(model_of(f"{draw}  y = Add(x, r)", {"x": X}, **constants)) as model:
        with pytest.raises(CompileError, match=r"_r': the NPU cannot draw the random numbers"):
            qairt.compile(model)
        first, second = (
            model(X, backend="HTP", allow_cpu_fallback=True, verify="off")["y"] for _ in range(2)
        )
    assert not np.array_equal(first, second)
