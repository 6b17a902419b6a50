"""Chooses the next token from its logits."""

import math

import numpy as np

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Array

_NUMBERS = (int, float, np.integer, np.floating)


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
        place = (
            self._draw(weights) if self._top_p is None else self._draw_likely(weights, self._top_p)
        )
        return place if tokens is None else int(tokens[place])

    def _draw_likely(self, weights: Array, share: float) -> int:
        """Draw until the larger weights make up less than the share, which spares sorting all."""
        most = share * float(weights.sum())
        while True:
            place = self._draw(weights)
            weights *= weights > weights[place]
            if float(weights.sum()) < most:
                return place

    def _draw(self, weights: Array) -> int:
        """Draw a block and then a place in it, which spares a running sum over all."""
        size = math.isqrt(len(weights))
        start = size * self._draw_plainly(
            np.add.reduceat(weights, np.arange(0, len(weights), size))
        )
        return start + self._draw_plainly(weights[start : start + size])

    def _draw_plainly(self, weights: Array) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(sums.searchsorted(self._random.random() * sums[-1], side="right"))
