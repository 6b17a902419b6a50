"""Feeds a streaming model's outputs back into its next inference."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from qairt._core.errors import ArgumentError, suggest
from qairt._core.tensors import Array
from qairt._runtime.inputs import InputForm, Replay


class Feedback:
    """State starts at zeros. An item that gives a state input sets it, at the start or later."""

    def __init__(self, state: Mapping[str, str], form: InputForm) -> None:
        graph = form.graph
        inputs, outputs = ([t.name for t in side] for side in (graph.inputs, graph.outputs))
        if not isinstance(state, Mapping):
            raise ArgumentError(f"state is {state!r}. Expected a dict, {{'output': 'input'}}.")
        for output, input_ in state.items():
            for name, names, role in ((output, outputs, "output"), (input_, inputs, "input")):
                if name not in names:
                    raise ArgumentError(
                        f"state maps outputs to inputs, but {name!r} is not an {role} of "
                        f"{graph.name!r}. {suggest(name, names)}"
                    )
        if len(set(state.values())) < len(state):
            raise ArgumentError(f"state feeds two outputs into one input: {state}. Keep one.")
        self._state, self._form = state, form
        self._others = [name for name in inputs if name not in state.values()]
        self._carried: dict[str, Array] = {}

    def restartable(self, inputs: Any, repeats: bool) -> Callable[[], Iterable[Any]]:
        """Gives the items afresh on each call. An input list has the other inputs' files only."""
        others = self._form.without(self._state.values())
        if repeats and isinstance(inputs, Iterator):
            named = map(self._by_name, inputs)
            return Replay({name: np.asarray(v) for name, v in item.items()} for item in named)
        return lambda: others.items(inputs)

    def _by_name(self, item: Any) -> dict[str, Any]:
        names = [tensor.name for tensor in self._form.tensors]
        arrays = isinstance(item, list | tuple) and all(hasattr(part, "shape") for part in item)
        with_state = arrays and len(item) == len(names)
        return self._form.by_name(item, names if with_state else self._others)

    def completed(self, index: int, item: Any) -> dict[str, Array]:
        given = self._by_name(item)
        for tensor in self._form.tensors:
            if tensor.name in (*self._others, *given, *self._carried):
                continue
            if not tensor.is_fixed:
                raise ArgumentError(
                    f"The state input {tensor} has open dimensions, so it cannot start at zeros. "
                    "Give it in the first item."
                )
            given[tensor.name] = np.zeros(tensor.fixed_shape, tensor.dtype)
        return self._form.checked_at(index, self._carried | given)

    def carry(self, outputs: Mapping[str, Array]) -> None:
        for output in self._state.keys() - outputs.keys():
            raise ArgumentError(
                f"state feeds {output!r} back, which optional_output_tensor_names leaves out. "
                "Add it there."
            )
        # Copies, since the caller owns the results and may change them.
        self._carried = {input_: outputs[output].copy() for output, input_ in self._state.items()}
