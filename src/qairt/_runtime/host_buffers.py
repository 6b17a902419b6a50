"""Buffers and chains for sessions that have none of their own, such as those of `qnn-net-run`."""

from collections.abc import Sequence

import numpy as np

from qairt._core.tensors import Array, TensorSpec
from qairt._targets.interface import Buffer, Chain, Inference, RunChain


class HostBuffer(Buffer):
    """An array in this process. `read` gives it as it is, and `write` replaces it."""

    is_lost = False

    def __init__(self, tensor: TensorSpec) -> None:
        self.tensor = tensor
        self._array = np.zeros(tensor.fixed_shape, tensor.dtype)

    def read(self) -> Array:
        return self._array

    def write(self, array: Array) -> None:
        self._array = array.reshape(self.tensor.fixed_shape)


def plan_on_host(chain: Chain) -> RunChain:
    def run_chain(arrays: Sequence[Array], slots: tuple[int, int, int]) -> Inference:
        for buffer, array in zip(chain.writes, arrays, strict=True):
            buffer.write(array)
        seconds, (first, to, count) = 0.0, slots
        for session, graph, inputs, outputs in chain.links:
            inference = session.run(graph, [buffer.read() for buffer in inputs])
            seconds += inference.seconds
            for buffer, array in zip(outputs, inference.outputs or (), strict=True):
                buffer.write(array)
        reads = [buffer.read().copy() for buffer in chain.reads]
        for *pair, axis in chain.splices:
            source, target = (buffer.read().swapaxes(0, axis) for buffer in pair)
            target[to : to + count] = source[first : first + count]
        return Inference(reads, seconds)

    return run_chain
