"""Starts a call's inputs afresh, for a schedule that goes round them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from qairt._core.errors import ArgumentError
from qairt._core.tensors import Values, copy_values
from qairt._runtime.inputs import Signature

Restart = Callable[[], Iterable[Any]]
_MAX_RECORDED = 4096
_MAX_RECORDED_BYTES = 256 << 20


def make_restart(signature: Signature, inputs: Any, repeats: bool) -> Restart:
    """Make a function that gives the checked inputs afresh on each call."""
    if repeats and isinstance(inputs, list | tuple):
        checked = list(signature.check_each(inputs))
        return lambda: checked
    if repeats and isinstance(inputs, Iterator):
        return Recorder(signature.check_each(inputs))
    return lambda: signature.check_each(inputs)


class Recorder:
    """Copies of an iterator's items, to go through again. An endless one must not fill memory."""

    def __init__(self, items: Iterator[Values]) -> None:
        self._items = items
        self._kept: list[Values] | None = []
        self._bytes = 0

    def __call__(self) -> Iterator[Values]:
        if self._kept is None:
            raise ArgumentError(
                "The iterator of inputs ended before num_inferences or duration, and is too long "
                f"to repeat: at most {_MAX_RECORDED:,} items and {_MAX_RECORDED_BYTES >> 20} MB "
                "are kept. Pass a list or an input list."
            )
        yield from self._kept
        for item in self._items:
            self._bytes += sum(array.nbytes for array in item.values())
            if self._kept is not None:
                fits = len(self._kept) < _MAX_RECORDED and self._bytes <= _MAX_RECORDED_BYTES
                if fits:
                    self._kept.append(copy_values(item))
                else:
                    self._kept = None
            yield item
