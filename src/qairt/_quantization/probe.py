"""Measures how much noise the rounding of one tensor adds to a float model's outputs."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from qairt._core.metrics import measure_error
from qairt._core.parallel import collect_in_order, estimate_capacity, is_dask_client, submit
from qairt._core.tensors import Array, Values
from qairt._formats.external_data import WEIGHTS_FILE
from qairt._graph.evaluation import start_session
from qairt._graph.graphs import save_model
from qairt._protocol.scratch import make_scratch_folder
from qairt._quantization.plan import Choice


class Rounding(NamedTuple):
    """One trial: a tensor, and the encoding to which it alone is rounded."""

    tensor: str
    choice: Choice


def measure_noise(expected: Iterable[Sequence[Array]], actual: Iterable[Sequence[Array]]) -> Array:
    """Measure each output's error over its signal, as energies over all samples."""
    totals = measure_energies(expected, actual).sum(0)
    return np.asarray(totals[:, 1] / np.maximum(totals[:, 0], 1e-30))


def measure_energies(
    expected: Iterable[Sequence[Array]], actual: Iterable[Sequence[Array]]
) -> Array:
    """Measure the signal and the error, as [samples, outputs, 2]."""
    samples = []
    for wanted, found in zip(expected, actual, strict=True):
        energies = []
        for reference, output in zip(wanted, found, strict=True):
            # An output whose shape depends on the data counts as lost when the shapes differ.
            comparable = output if output.shape == reference.shape else np.zeros_like(reference)
            energies.append([np.sum(part**2) for part in measure_error(reference, comparable)])
        samples.append(energies)
    return np.array(samples)


class Probe:
    """The float model on disk, and samples. Sent to another process, it takes the weights too."""

    def __init__(self, model: ir.Model, samples: Sequence[Values], outputs: Sequence[int]) -> None:
        self._folder = make_scratch_folder()
        path = Path(self._folder.name, "model.onnx")
        save_model(model, path)
        self._graph, self._samples, self._outputs = path.read_bytes(), samples, outputs
        self._expected = self._run(onnx.load_from_string(self._graph))

    def __getstate__(self) -> dict[str, Any]:
        weights = Path(self._folder.name, WEIGHTS_FILE)
        return vars(self) | {"_folder": weights.read_bytes() if weights.exists() else b""}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._folder = make_scratch_folder()
        Path(self._folder.name, WEIGHTS_FILE).write_bytes(state["_folder"])

    def close(self) -> None:
        self._folder.cleanup()

    def measure(self, trials: Sequence[Rounding], executor: Any = None) -> list[float]:
        """Measure the relative noise of each trial, summed over the outputs."""
        if executor is None:
            return [self._measure_one(trial) for trial in trials]
        # One share for each worker, so that the weights travel once.
        size = math.ceil(len(trials) / estimate_capacity(executor))
        shares = [trials[start : start + size] for start in range(0, len(trials), size)]
        probe = executor.scatter(self, broadcast=True) if is_dask_client(executor) else self
        found = collect_in_order(
            lambda share: submit(executor, Probe.measure, probe, share), shares, len(shares)
        )
        return [noise for share in found for noise in share]

    def _measure_one(self, trial: Rounding) -> float:
        model = onnx.load_from_string(self._graph)
        _round(model.graph, trial, self._folder.name)
        return float(measure_noise(self._expected, self._run(model)).sum())

    def _run(self, model: onnx.ModelProto) -> list[list[Array]]:
        settings = {
            # Integer kernels would round more than the one tensor.
            "disable_quant_qdq": "1",
            # For so few runs, packing the weights costs more than it saves, and doubles memory.
            "disable_prepacking": "1",
            "model_external_initializers_file_folder_path": self._folder.name,
        }
        run = start_session(model.SerializeToString(), optimize=True, settings=settings)
        names = [model.graph.output[index].name for index in self._outputs]
        return [[found[name] for name in names] for found in map(run, self._samples)]


def _round(graph: onnx.GraphProto, trial: Rounding, folder: str) -> None:
    """Have all that reads a tensor read it rounded. ONNX Runtime sorts the nodes itself."""
    name, choice = trial
    stored, rounded, scale, zero_point = (
        f"{name}/probe/{part}" for part in ("stored", "rounded", "scale", "zero_point")
    )
    for node in graph.node:
        if name in node.input:
            node.input[:] = [rounded if used == name else used for used in node.input]
    for output in graph.output:
        if output.name == name:
            output.name = rounded
    if constant := next((each for each in graph.initializer if each.name == name), None):
        # No QuantizeLinear would give fitted steps, or those of blocks.
        values = choice.encoding.round_values(
            onnx.numpy_helper.to_array(constant, folder), choice.axis
        )
        graph.initializer.append(onnx.numpy_helper.from_array(values, rounded))
        return
    for values, label in zip(choice.make_parameters(), (scale, zero_point), strict=True):
        graph.initializer.append(onnx.numpy_helper.from_array(values, label))
    for op_type, source, result in (
        ("QuantizeLinear", name, stored),
        ("DequantizeLinear", stored, rounded),
    ):
        inputs = [source, scale, zero_point]
        graph.node.append(onnx.helper.make_node(op_type, inputs, [result], axis=choice.axis))
