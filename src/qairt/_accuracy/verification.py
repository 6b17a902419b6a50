"""Compares an accelerator's result with the CPU's.

A good result costs one run of the float model on the CPU. Only a suspect one is run again with
every layer exposed, to find the node at fault, or to learn that there is none.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qairt._accuracy import tolerances
from qairt._accuracy.defects import KEEPS_SCALE, PROBABILITIES, Defect, find_defect
from qairt._accuracy.limits import Breach
from qairt._accuracy.reference import Runs
from qairt._accuracy.tolerances import FP16, INTEGERS, Tolerance
from qairt._compiler.conversion import derive, load_graph, specialize
from qairt._compiler.source import Source
from qairt._core import operator_traits as traits
from qairt._core.errors import QairtError, UnsupportedError
from qairt._core.findings import Verification
from qairt._core.fixed_point import dequantize_outputs
from qairt._core.metrics import FEWEST_LEVELS, measure_error, measure_sqnr
from qairt._core.tensors import Array, TensorSpec, Values

if TYPE_CHECKING:
    from qairt._accuracy.replay import Part

ByStage = Callable[[], Verification]
"""Judges each of the NPU's stages on the inputs that it really had."""


class _Deviation(NamedTuple):
    output: str
    defect: Defect
    tolerance: Tolerance
    part: "Part | None" = None


class Verifier:
    """Verifies results against one source. `tensors` are the boundary of the graph that gave them.

    A quantized graph may have only its float model as `source`.
    """

    def __init__(
        self, source: Source, runs: Runs, tensors: Sequence[TensorSpec], is_quantized: bool
    ) -> None:
        self.source, self.runs, self.is_quantized = source, runs, is_quantized
        self.encodings = {tensor.name: tensor.quantization for tensor in tensors}
        self.reference_name = "the CPU's float result"
        self._came_quantized = source.quantized and source.float_source is None
        if self._came_quantized:
            self.reference_name = "the CPU's result of the same quantized weights, unrounded"
        elif source.came_dynamic:
            self.reference_name += " of the file's weights, with activations unrounded"
        self._parts: dict[object, list[Part]] = {}

    @functools.cached_property
    def reference(self) -> Source:
        if not self._came_quantized:
            return self.source.float_source or self.source
        from qairt._accuracy.replay import remove_rounding

        return derive(self.source, ("without rounding",), remove_rounding)

    @functools.cached_property
    def _obstacle(self) -> str | None:
        try:
            self.runs.load_on_cpu(self.reference)
        except QairtError as error:
            return f"the CPU cannot run the model: {error}"
        return None

    @functools.cached_property
    def operators(self) -> dict[str, str]:
        """The operator that gave each output its scale."""
        producers = {n: node for node in self.reference.source_map.graph for n in node.outputs}
        found = {}
        for tensor in self.reference.spec.outputs:
            node = producers.get(tensor.name)
            while node is not None and node.op_type in KEEPS_SCALE:
                node = producers.get(node.inputs[0])
            found[tensor.name] = "" if node is None else node.op_type
        return found

    @functools.cached_property
    def _host_decides(self) -> bool:
        """Whether a right result may differ wholly from the CPU's: by chance, or by a near tie."""
        deciding = traits.RANDOM | traits.SIZED_BY_DATA
        is_open = not all(tensor.is_fixed for tensor in self.reference.spec.outputs)
        return is_open or any(n.op_type in deciding for n in self.reference.source_map.graph)

    def make_real(self, values: Values) -> Values:
        """Give the source's tensors as the reference has them."""
        return dequantize_outputs(values, self.source.spec.outputs if self._came_quantized else ())

    def list_parts(self, output: str, inputs: Values) -> list["Part"]:
        """List what a Concat has joined into an output."""
        from qairt._accuracy.replay import list_parts

        # A GPU runs open shapes as they are, but the places of the parts follow from fixed ones.
        source = self.reference.with_samples(())
        shapes = {t.name: inputs[t.name].shape for t in source.spec.inputs if not t.is_fixed}
        if (key := (output, *shapes.values())) not in self._parts:
            outputs = load_graph(specialize(source, shapes, {}) if shapes else source).graph.outputs
            self._parts[key] = list_parts(next(value for value in outputs if value.name == output))
        return self._parts[key]

    def verify(
        self, inputs: Values, outputs: Values, breach: Breach | None, by_stage: ByStage | None
    ) -> Verification:
        """Judge an accelerator's `outputs`. `breach` tells of an input that is out of range."""
        # Without its float source, a quantized graph's reference cuts the input off too.
        if not (breach and self._came_quantized):
            verdict = self._compare(inputs, outputs, breach, by_stage)
            if not (breach and verdict.status == "skipped"):
                return verdict
        return Verification("failed", str(breach))

    def _compare(
        self, inputs: Values, outputs: Values, breach: Breach | None, by_stage: ByStage | None
    ) -> Verification:
        if self._obstacle is not None:
            return Verification("skipped", self._obstacle)
        inputs = {tensor.name: inputs[tensor.name] for tensor in self.reference.spec.inputs}
        try:
            expected = self.runs.run_on_cpu(self.reference, inputs)
        except QairtError as error:
            return Verification(
                "failed", f"The CPU refuses these inputs, so they have no right result: {error}"
            )
        outputs = self.make_real({n: array for n, array in outputs.items() if n in expected})
        if not outputs:
            return Verification("skipped", "none of the model's own outputs was asked for")
        # Noise that would do for 8 bits is no excuse for an input that was cut off.
        is_cut_off = breach is not None and self.is_quantized
        tolerance = FP16 if is_cut_off or not self.is_quantized else INTEGERS
        case = _Case(self, inputs, expected, tolerance)
        deviations = [found for item in outputs.items() for found in case.find_deviations(*item)]
        deviations.sort(key=lambda deviation: not deviation.defect.is_severe)
        if deviations and by_stage and not is_cut_off and self._host_decides:
            verdict = by_stage()
            if verdict.status != "passed":
                return verdict
            is_alike = all(expected[name].shape == array.shape for name, array in outputs.items())
            whole = self._summarize(expected, outputs) if is_alike else "its shapes differ"
            return Verification("passed", f"stage by stage: {verdict.reason}; as a whole, {whole}")
        if deviations and any(n.op_type in traits.RANDOM for n in self.reference.source_map.graph):
            return Verification("skipped", "the model draws random numbers")
        if is_cut_off and deviations and deviations[0].defect.is_severe:
            output, defect = deviations[0][:2]
            return Verification(
                "failed",
                f"Output {output!r} is far from {self.reference_name}: {defect.description}. "
                f"{breach}",
            )
        if not is_cut_off and (failure := next(filter(None, map(case.explain, deviations)), None)):
            return Verification("failed", f"{breach.finding} {failure}" if breach else failure)
        explained = "; no layer is at fault" if deviations and not is_cut_off else ""
        return Verification("passed", self._summarize(expected, outputs) + explained)

    def _summarize(self, expected: Values, outputs: Values) -> str:
        differing = [name for name in outputs if not np.array_equal(expected[name], outputs[name])]
        floats = (name for name in differing if expected[name].dtype.kind == "f")
        ratios = {name: measure_sqnr(expected[name], outputs[name]) for name in floats}
        if not ratios:
            relation = "only near ties differ from" if differing else "equal to"
            return f"{relation} {self.reference_name}"
        worst = min(ratios, key=ratios.__getitem__)
        if self.operators.get(worst) == "Sigmoid" and ratios[worst] < FP16.quiet_db:
            # A faint probability has a poor SQNR, and is right all the same.
            error = measure_error(expected[worst], outputs[worst])[1].max()
            return f"{worst!r} is within {error:.2g} of {self.reference_name}"
        return f"{worst!r} has an SQNR of {ratios[worst]:.0f} dB against {self.reference_name}"


class _Case:
    """One result under examination."""

    def __init__(
        self, verifier: Verifier, inputs: Values, expected: Values, tolerance: Tolerance
    ) -> None:
        self._verifier, self._inputs, self._expected = verifier, inputs, expected
        self._tolerance = tolerance

    @functools.cached_property
    def _quantized_on_cpu(self) -> Values | None:
        verifier = self._verifier
        if not verifier.source.quantized:
            return None
        try:
            return verifier.make_real(verifier.runs.run_on_cpu(verifier.source, self._inputs))
        except QairtError:
            return None

    @functools.cached_property
    def _every_layer(self) -> tuple[Values, Values]:
        verifier = self._verifier
        if verifier.is_quantized and not verifier.source.quantized:
            raise UnsupportedError("only the float model is at hand, and not its quantized form.")
        expected = verifier.runs.run_layers(verifier.reference, self._inputs, on_cpu=True)
        actual = verifier.runs.run_layers(verifier.source, self._inputs, on_cpu=False)
        return expected, verifier.make_real(actual)

    @property
    def _has_faint_input(self) -> bool:
        """Whether an input is lost in its calibrated range, which no small output excuses."""
        return any(
            0 < np.abs(array).max(initial=0) < FEWEST_LEVELS * encoding.scale
            for name, array in self._inputs.items()
            if array.dtype.kind == "f" and (encoding := self._verifier.encodings.get(name))
        )

    def _is_within_steps(self, output: str, actual: Array) -> bool:
        encoding = self._verifier.encodings.get(output)
        if encoding is None or actual.size >= tolerances.FEW_ELEMENTS or self._has_faint_input:
            return False
        span = encoding.scale * 2 ** (8 * encoding.dtype.itemsize)
        error = measure_error(self._expected[output], actual)[1].max()
        if not error <= tolerances.SHARE_OF_RANGE * span:
            return False
        # At 16 bits that share is thousands of steps, which only the weights' rounding explains.
        most = tolerances.MAX_STEPS * encoding.scale
        if error <= most or self._quantized_on_cpu is None:
            return True
        return bool(measure_error(self._quantized_on_cpu[output], actual)[1].max() <= most)

    def _compare_with_integers(self, output: str, actual: Array) -> _Deviation | None:
        """Suspect noise that would do for 8 bits, if the same integers do far better on a CPU."""
        expected = self._expected[output]
        reached = measure_sqnr(expected, actual)
        if reached >= FP16.quiet_db or self._quantized_on_cpu is None:
            return None
        possible = measure_sqnr(expected, self._quantized_on_cpu[output])
        if reached >= possible - tolerances.BEHIND_CPU_DB:
            return None
        description = f"SQNR {reached:.1f} dB, where the same integers give {possible:.1f} on a CPU"
        is_far = reached < possible - tolerances.FAR_BEHIND_CPU_DB
        defect = Defect(description, is_far and actual.size >= tolerances.FEW_ELEMENTS)
        least_db = min(possible - tolerances.BEHIND_CPU_DB, FP16.quiet_db)
        return _Deviation(output, defect, INTEGERS._replace(quiet_db=least_db))

    def find_deviations(self, output: str, actual: Array) -> Iterator[_Deviation]:
        expected, tolerance = self._expected[output], self._tolerance
        operator = self._verifier.operators.get(output, "")
        is_float = expected.shape == actual.shape and expected.dtype.kind == "f" and actual.size
        if is_float and operator == "Concat":
            for part in self._verifier.list_parts(output, self._inputs):
                piece, given = (np.take(whole, part.positions) for whole in (expected, actual))
                if defect := find_defect(piece, given, tolerance, part.operator):
                    yield _Deviation(output, defect, tolerance, part)
        elif is_float and self._is_within_steps(output, actual):
            return
        if defect := find_defect(expected, actual, tolerance, operator):
            yield _Deviation(output, defect, tolerance)
        if defect and defect.is_severe:
            return
        if is_float and tolerance is INTEGERS and operator not in PROBABILITIES:
            yield from filter(None, [self._compare_with_integers(output, actual)])

    def _name(self, node: str, op_type: str) -> str:
        """Name a node of the converted graph as the user knows it."""
        known = self._verifier.reference.source_map.find_sources(node)
        return f"{node if node in known or not known else known[-1]!r} ({op_type})"

    def _find_cause(self, deviation: _Deviation) -> str | None:
        """Say where a deviation comes from and what to do; None if the precision explains it."""
        from qairt._accuracy.diagnosis import Layers

        graph, part = load_graph(self._verifier.reference), deviation.part
        layers = Layers(graph, self._inputs, *self._every_layer, deviation.tolerance)
        tensor = part.tensor if part else deviation.output
        if layers.is_suspect(tensor):
            culprit = layers.find_culprit(tensor)
            if culprit is None or not (culprit.is_at_fault or deviation.defect.is_severe):
                return None
            node = self._name(culprit.node.name or "", culprit.node.op_type)
            if culprit.is_at_fault:
                return f"The first bad node is {node}. {culprit.advice}"
            return f"The first bad node is {node}, where small errors grow large. {culprit.advice}"
        if not deviation.defect.is_severe:
            return None
        if part and self._verifier.is_quantized:
            return (
                f"The first bad node is {self._name(part.concat, 'Concat')}, which puts unlike "
                "ranges on one scale. Make its parts separate outputs, or use `act_precision=16`."
            )
        return (
            "No single node can be named: with every layer exposed the result is right, so the "
            "fault is in how the compiler fuses them. Keep tensors apart with `set_output_tensors`."
        )

    def explain(self, deviation: _Deviation) -> str | None:
        try:
            cause = self._find_cause(deviation)
        except QairtError as error:
            if not deviation.defect.is_severe:
                return None
            cause = f"Its layers could not be inspected: {error}"
        if cause is None:
            return None
        place = f"Output {deviation.output!r}"
        if deviation.part:
            place += f", in the part {deviation.part.tensor!r} of Concat {deviation.part.concat!r},"
        return (
            f"{place} is further from {self._verifier.reference_name} than "
            f"{deviation.tolerance.precision} explains: {deviation.defect.description}. {cause}"
        )
