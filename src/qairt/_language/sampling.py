"""Chooses the next token from its logits."""

import math

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array

_NUMBERS = (int, float, np.integer, np.floating)
_BLOCK = 256


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or int(value) < least:
        raise ArgumentError(f"{name} is {value!r}. Expected a whole number from {least} on.")


class Sampler:
    """The likeliest token, or a random one: after `temperature`, `top_k` and then `top_p`."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if not isinstance(temperature, _NUMBERS) or not 0 <= temperature < math.inf:
            raise ArgumentError(f"temperature is {temperature!r}. Expected 0 or more, such as 0.7.")
        if top_p is not None and not (isinstance(top_p, _NUMBERS) and 0 < top_p <= 1):
            raise ArgumentError(f"top_p is {top_p!r}. Expected a share above 0 and up to 1.")
        for name, value, least in (("top_k", top_k, 1), ("seed", seed, 0)):
            if value is not None:
                require_count(name, value, least)
        if temperature == 0 and (top_k, top_p) != (None, None):
            raise ArgumentError(
                "top_k and top_p have no effect at a temperature of 0, which takes the likeliest "
                "token. Set a temperature such as 0.7, or leave them out."
            )
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, top_p
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Array) -> int:
        if self._temperature == 0:
            return int(logits.argmax())
        tokens = None
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        weights = logits - logits.max()
        weights *= 1 / max(self._temperature, 1e-30)
        np.exp(weights, out=weights)
        # Drawing a block and then a place in it spares a running sum over all.
        sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
        start = _BLOCK * self._draw(sums)
        place = start + self._draw(weights[start : start + _BLOCK])
        if self._top_p is not None:
            place = self._keep_likely(weights, place, self._top_p * float(sums.sum()))
        return place if tokens is None else int(tokens[place])

    def _keep_likely(self, weights: Array, place: int, most: float) -> int:
        """Draw again among the larger weights until they sum to less, which spares sorting all."""
        larger = np.flatnonzero(weights > weights[place])
        while float((own := weights[larger]).sum()) >= most:
            place = int(larger[self._draw(own)])
            larger = larger[own > weights[place]]
        return place

    def _draw(self, weights: Array) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(self._random.random() * sums[-1], side="right"))
